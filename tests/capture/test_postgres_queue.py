"""The queue that a PostgreSQL source's tables share: what goes in, who is told, and how it is emptied."""

from contextlib import closing

import psycopg
import pytest

from gapless.errors import TryAgainError
from gapless.source.postgres.triggers import MOST_KEYS
from support.database import Database
from support.postgres import Cluster
from support.rig import ids, only
from support.site import eventually

pytestmark = only("postgres")

TWO = "[tables.birds.watermark]\n[tables.cages]"


@pytest.fixture
def two(source, birds):
    source.execute("CREATE TABLE cages (id int PRIMARY KEY, size int)", "CREATE TABLE unserved (id int)")
    return birds.follow(TWO)


def entries(source):
    return source.query("SELECT count(*) FROM gapless.queue_entries")[0][0]


def lose_an_acknowledgement(source, rig):
    with closing(source.connect()) as db:
        db.execute("BEGIN; LOCK gapless.queue_receipts IN SHARE MODE")
        with pytest.raises(TryAgainError, match="lock"):
            rig.sync()
    return rig.fetch()


@pytest.mark.parametrize(
    "change",
    [
        "INSERT INTO birds VALUES (4)",
        "TRUNCATE birds",
        "ALTER TABLE birds RENAME name TO species",
        "ALTER TABLE birds DROP name",
        "ALTER TABLE birds RENAME TO away",
        "ALTER TABLE birds DISABLE TRIGGER USER; ALTER TABLE birds ENABLE TRIGGER USER",
        "ALTER TABLE birds DROP CONSTRAINT birds_pkey",
        "ALTER TABLE birds ENABLE ROW LEVEL SECURITY",
        "CREATE TABLE owls () INHERITS (birds)",
        "DROP TABLE birds",
    ],
)
def test_only_the_table_that_was_changed_has_work(source, two, change):
    assert two.with_work() == set()
    source.execute("INSERT INTO unserved VALUES (1)", "ALTER TABLE unserved ADD n int", "ANALYZE", "VACUUM FREEZE")
    assert two.with_work() == set()

    source.execute(change)
    assert two.with_work() == two.with_work() == {"birds"}


@pytest.mark.parametrize(
    "change",
    [
        "TRUNCATE gapless.queue_entries",
        "DROP SCHEMA gapless CASCADE",
        "UPDATE gapless.queue_reader SET id = 'another store'",
    ],
)
def test_every_table_has_work_when_the_queue_itself_was_touched(source, two, change):
    assert two.with_work() == set()
    source.execute(change)

    assert two.with_work() == {"birds", "cages"}


def test_a_write_that_commits_long_after_it_began_is_work(source, two):
    with closing(source.connect()) as slow:
        slow.execute("BEGIN; DELETE FROM birds WHERE id = 1")
        source.execute("DELETE FROM birds WHERE id = 2")
        assert ids(two.sync().deleted) == [2]
        assert two.with_work() == set()
        slow.execute("COMMIT")

    assert two.with_work() == {"birds"}
    changes = two.sync()
    assert (ids(changes.deleted), changes.rescanned, entries(source)) == ([1], False, 0)


def test_a_bookmark_that_another_worker_has_passed_is_work(source, two):
    earlier = two.watched()
    assert two.with_work() == set()
    source.execute("DELETE FROM birds WHERE id = 1")
    two.sync()

    assert two.with_work(earlier) == {"birds"}
    assert two.with_work() == set()


def test_a_lost_acknowledgement_costs_no_rescan_and_the_next_makes_up_for_it(source, two):
    source.execute("DELETE FROM birds WHERE id = 1")
    assert ids(lose_an_acknowledgement(source, two).deleted) == [1]
    assert (two.with_work(), entries(source)) == (set(), 1)

    source.execute("DELETE FROM birds WHERE id = 2")
    changes = two.start(TWO).sync()
    assert (ids(changes.deleted), changes.rescanned, entries(source)) == ([2], False, 0)


def test_a_failover_that_loses_a_commit_whose_acknowledgement_was_lost_too_is_noticed(rig, pair):
    source = rig.site.source = Database(pair.url)
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", "INSERT INTO birds VALUES (1)")
    rig.follow()
    pair.fall_behind()
    source.execute("UPDATE birds SET id = 2")
    lose_an_acknowledgement(source, rig)
    pair.fail_over()

    assert rig.with_work() == {"birds"}
    assert ids(rig.sync().deleted) == [2]


def test_a_crash_empties_an_unlogged_table_in_the_feed_and_rescans_no_other(rig, cluster):
    own = Cluster()
    try:
        source = rig.site.source = Database(own.create_database())
        source.execute("CREATE UNLOGGED TABLE birds (id int PRIMARY KEY)", "INSERT INTO birds VALUES (1)")
        source.execute("CREATE TABLE cages (id int PRIMARY KEY)")
        rig.follow(TWO)
        source.execute("INSERT INTO cages VALUES (1)")  # its commit also makes the acknowledgements durable
        with pytest.raises(psycopg.OperationalError):  # only that backend dies, and the server recovers
            own.admin("COPY (SELECT) TO PROGRAM 'kill -9 $PPID'")

        def recovered():
            try:
                assert source.query("SELECT * FROM birds") == []
            except psycopg.OperationalError as error:
                raise AssertionError from error

        eventually(recovered)
        assert ids(rig.sync().deleted) == [1]
        changes = rig.sync("cages")
        assert (ids(changes.put), changes.rescanned) == ([1], False)
    finally:
        own.remove()


def test_entries_from_another_servers_dump_do_not_stay_for_ever(source, two):
    source.execute("INSERT INTO gapless.queue_entries (xid, name, tap, size) VALUES ('9000000000', 'birds', 0, 1)")
    two.sync()

    assert (two.with_work(), entries(source)) == (set(), 0)


def test_a_statement_queues_one_entry_and_none_if_it_wrote_no_row(source, birds):
    source.execute("UPDATE birds SET name = 'none' WHERE false", "INSERT INTO birds VALUES (1) ON CONFLICT DO NOTHING")
    assert entries(source) == 0

    source.execute("INSERT INTO birds SELECT generate_series(4, 5000)")
    assert entries(source) == 1
    changes = birds.sync()
    assert (len(changes.put), changes.rescanned) == (4997, False)


def test_a_statement_with_too_many_keys_queues_the_whole_table(source, rig):
    source.execute("CREATE TABLE birds (id int)")
    rig.follow('[tables.birds]\npk = ["id"]\ndeleted_when = "id > 2"')
    source.execute(f"INSERT INTO birds SELECT generate_series(1, {MOST_KEYS + 1})")

    assert source.query("SELECT keys FROM gapless.queue_entries") == [(None,)]
    assert ids(rig.sync().put) == [1, 2]


@pytest.mark.parametrize("role", ["origin", "replica"])
def test_a_parents_unused_column_queues_nothing_and_a_null_key_is_reported(source, rig, as_superuser, role):
    def write(statement):
        as_superuser(f"SET session_replication_role = {role}; {statement}")

    source.execute(
        "CREATE TABLE cages (id int PRIMARY KEY, zoo numeric, note text)",
        "CREATE TABLE birds (id int, cage int REFERENCES cages)",
        "INSERT INTO cages VALUES (1, 1.0), (2, 2); INSERT INTO birds VALUES (1, 1), (2, 2)",
    )
    rig.follow('[tables.birds]\npk = ["id"]\nowner_column = "cage.zoo"')
    write("UPDATE cages SET note = 'swept', zoo = zoo")
    assert entries(source) == 0

    write("UPDATE cages SET zoo = 1.00 WHERE id = 1")
    assert not rig.sync().rescanned
    assert rig.rows(owner=b"1.00") == [(1, 1)]

    write("INSERT INTO birds VALUES (NULL, 1)")
    rig.sync()
    assert "has a key that is null" in rig.state().bad_rows[0].problem


@pytest.mark.parametrize("key", ["PRIMARY KEY (kind, id)", "UNIQUE (kind, id)"])
def test_the_columns_of_a_composite_key_stay_paired_in_a_statement_that_spills_to_disk(source, rig, key):
    source.execute(f"CREATE TABLE birds (kind text, id int, {key})")
    rig.follow('[tables.birds]\npk = ["kind", "id"]\n[tables.birds.watermark]')
    for write in (
        "INSERT INTO birds SELECT md5(n::text), n FROM generate_series(1, 2000) AS n",
        "UPDATE birds SET id = -id WHERE id % 4 > 0",
        "DELETE FROM birds WHERE id % 3 <> 0",
    ):
        source.execute(f"SET work_mem = '64kB'; {write}")
        assert not rig.sync().rescanned
        assert sorted(rig.rows()) == sorted(source.query("SELECT * FROM birds"))


def test_a_null_key_is_reported_though_the_triggers_were_made_for_a_primary_key(source, rig):
    source.execute("CREATE TABLE birds (id int PRIMARY KEY)")
    rig.follow('[tables.birds]\npk = ["id"]')
    source.execute("ALTER TABLE birds DROP CONSTRAINT birds_pkey, ALTER id DROP NOT NULL")
    rig.sync()
    source.execute("INSERT INTO birds VALUES (NULL)")

    rig.sync()
    assert "has a key that is null" in rig.state().bad_rows[0].problem


def test_a_pass_skips_the_entries_that_an_open_transaction_keeps_from_vacuum(source, birds):
    def index_entries_read():
        birds.stop()  # a session reports its counts when it ends

        def alone():
            assert not source.query(
                "SELECT FROM pg_stat_activity WHERE application_name = 'gapless' AND datname = current_database()"
            )

        eventually(alone)
        return source.query("SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE schemaname = 'gapless'")[0][0]

    source.execute("VACUUM ANALYZE")
    with closing(source.connect()) as forgotten:
        forgotten.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
        source.execute("DO $$ BEGIN FOR n IN 1..3000 LOOP UPDATE birds SET name = n WHERE id = 1; END LOOP; END $$")
        for _ in range(30):
            source.execute("UPDATE birds SET name = name || '.' WHERE id = 2")
            birds.sync()
        before = index_entries_read()

        assert birds.start().with_work() == set()
        source.execute("DELETE FROM birds WHERE id = 3")
        assert birds.with_work() == {"birds"}
        assert ids(birds.sync().deleted) == [3]
        assert index_entries_read() - before < 30
        scans = "SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 'queue_entries'"
        assert source.query(scans) == [(0,)]


def test_finding_the_work_takes_as_many_statements_for_many_tables_as_for_one(source, rig, cluster, as_superuser):
    def statements(tables):
        assert rig.with_work(tables) == set()
        source.execute(f"INSERT INTO {(written := tables[0].spec.table)} VALUES (DEFAULT)")
        logged = len(log.read_bytes())
        assert rig.with_work(tables) == {written}
        return log.read_bytes()[logged:].count(b"LOG:  duration")

    log = cluster.home / "log"
    source.execute(*(f"CREATE TABLE t{n} (id serial PRIMARY KEY)" for n in range(12)))
    rig.follow(settings := "".join(f"[tables.t{n}]\n" for n in range(12)))
    as_superuser(f"ALTER DATABASE {source.url.rpartition('/')[2]} SET log_duration = on")
    tables = rig.start(settings).watched()

    assert 0 < statements(tables[:1]) == statements(tables[1:])
