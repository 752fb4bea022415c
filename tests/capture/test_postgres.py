"""The ways in which a PostgreSQL source can mislead a reader."""

import threading
from contextlib import closing

import pytest

from gapless.errors import GaplessError, TryAgainError
from gapless.source.postgres import captures
from support.database import Database
from support.rig import ids, only
from support.site import eventually

pytestmark = only("postgres")

PARTITIONED = (
    "CREATE TABLE birds (id int PRIMARY KEY, name text) PARTITION BY RANGE (id);"
    "CREATE TABLE low PARTITION OF birds FOR VALUES FROM (0) TO (10);"
    "CREATE TABLE high PARTITION OF birds FOR VALUES FROM (10) TO (20);"
    "INSERT INTO birds VALUES (1, 'wren'), (11, 'rook')"
)


def test_a_table_that_is_truncated_and_refilled_never_looks_empty(source, birds, monkeypatch):
    def commit_once_the_pass_waits():
        while not done.wait(0.01) and not db.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount:
            pass
        db.execute("COMMIT")

    done = threading.Event()
    with closing(source.connect()) as db:
        db.execute("BEGIN; TRUNCATE birds; INSERT INTO birds VALUES (1, 'wren'), (2, 'rook'), (3, 'kite')")
        with pytest.raises(TryAgainError, match="lock"):
            birds.sync()
        monkeypatch.setattr(captures, "BEGIN", f"{captures.BEGIN} SET LOCAL lock_timeout = '60s';")
        committer = threading.Thread(target=commit_once_the_pass_waits)
        committer.start()
        try:
            birds.sequencer.rescan("birds")
        finally:
            done.set()
            committer.join()

    assert not birds.sync()


def test_forced_row_security_is_reported_and_is_no_mass_deletion(source, birds):
    source.execute("ALTER TABLE birds ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")

    with pytest.raises(GaplessError, match=r"row-level security.*BYPASSRLS"):
        birds.sync()
    assert not birds.fetch()


@pytest.mark.parametrize(
    ("type_", "key"),
    [
        ("date", "2026-04-03"),
        ("timestamptz", "2026-04-03 10:00:00.000001+00"),
        ("interval", "-1 day -2 hours"),
        ("float8", "0.30000000000000004"),
        ("bytea", r"\x00225c"),
        ("char(4)", "ab"),
        ("int[]", "{1,NULL}"),
    ],
)
def test_a_writers_settings_do_not_change_how_its_key_is_queued(source, rig, type_, key):
    source.execute(f"CREATE TABLE birds (id {type_} PRIMARY KEY)", f"INSERT INTO birds VALUES ('{key}')")
    rig.follow()
    source.execute(
        "SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Kolkata'; SET IntervalStyle = 'sql_standard';"
        "SET extra_float_digits = -3; SET bytea_output = 'escape'; SET standard_conforming_strings = off",
        "DELETE FROM birds",
    )
    changes = rig.sync()

    assert (len(changes.deleted), changes.rescanned) == (1, False)


def test_writers_need_no_rights_on_our_schema_and_cannot_bypass_it(birds, role, as_superuser):
    role("INSERT ON birds").execute("SET search_path = ''", "INSERT INTO public.birds VALUES (4, 'swift')")
    as_superuser("SET session_replication_role = replica; INSERT INTO birds VALUES (5, 'tern')")
    changes = birds.sync()

    assert (ids(changes.put), changes.rescanned) == ([4, 5], False)


def test_writes_straight_to_a_partition_and_moves_between_them_arrive(source, rig):
    source.execute(PARTITIONED)
    rig.follow()
    source.execute("INSERT INTO high VALUES (12, 'kite')", "UPDATE birds SET id = 13 WHERE id = 1")
    changes = rig.sync()

    assert (ids(changes.put), ids(changes.deleted), changes.rescanned) == ([12, 13], [1], False)


@pytest.mark.parametrize(
    "change",
    [
        "TRUNCATE high",
        "DROP TABLE high",
        "ALTER TABLE birds DETACH PARTITION high",
        "CREATE TABLE top AS TABLE high; ALTER TABLE top ALTER id SET NOT NULL; UPDATE top SET id = 21;"
        " ALTER TABLE birds ATTACH PARTITION top DEFAULT",
        "ALTER TABLE birds DETACH PARTITION high; UPDATE high SET name = 'raven';"
        " ALTER TABLE birds ATTACH PARTITION high FOR VALUES FROM (10) TO (20)",
    ],
)
def test_changes_to_partitions_arrive(source, rig, change):
    source.execute(PARTITIONED)
    rig.follow()
    source.execute(change)

    assert rig.sync()
    assert rig.rows() == source.query("SELECT * FROM birds ORDER BY id")


def test_a_new_partition_is_read_with_no_rescan(source, rig):
    source.execute(PARTITIONED)
    rig.follow()
    source.execute("CREATE TABLE empty PARTITION OF birds FOR VALUES FROM (20) TO (30)")
    changes = rig.sync()
    assert (changes.put, changes.rescanned) == ([], False)

    source.execute(
        "CREATE TABLE filled (LIKE birds); INSERT INTO filled VALUES (31, 'kite')",
        "ALTER TABLE birds ATTACH PARTITION filled DEFAULT; INSERT INTO birds VALUES (21, 'tern')",
    )
    changes = rig.sync()
    assert (ids(changes.put), changes.rescanned) == ([21, 31], False)


def test_a_partition_whose_detaching_was_cancelled_halfway_leaves_the_feed(source, rig, threads):
    source.execute(PARTITIONED)
    assert rig.follow().with_work() == set()
    with closing(source.connect()) as reader, closing(source.connect()) as migration:
        reader.execute("BEGIN; SELECT FROM birds")
        detaching = threads.submit(migration.execute, "ALTER TABLE birds DETACH PARTITION high CONCURRENTLY")

        def halfway():
            assert source.query("SELECT FROM pg_inherits WHERE inhdetachpending")

        eventually(halfway)
        migration.cancel()
        assert detaching.exception()

    assert rig.with_work() == {"birds"}
    assert ids(rig.sync().deleted) == [11]


def test_a_partition_that_is_a_foreign_table_needs_poll(source, rig, as_superuser):
    source.execute("CREATE TABLE birds (id int) PARTITION BY RANGE (id)")
    rig.follow(settings := '[tables.birds]\npk = ["id"]')
    as_superuser(
        "CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;"
        "CREATE FOREIGN TABLE far PARTITION OF birds DEFAULT SERVER files OPTIONS (program 'echo 7')"
    )

    with pytest.raises(GaplessError, match=r"foreign table.*poll"):
        rig.sync()
    assert rig.follow(f'{settings}\npoll = "1m"').rows() == [(7,)]


def test_a_table_that_becomes_a_partition_gets_the_writes_made_through_its_parent(source, birds):
    source.execute(
        "CREATE TABLE animals (LIKE birds) PARTITION BY RANGE (id); ALTER TABLE animals ATTACH PARTITION birds DEFAULT",
        "DELETE FROM animals WHERE id = 1",
    )
    assert ids(birds.sync().deleted) == [1]

    source.execute("DELETE FROM animals WHERE id = 2")
    changes = birds.sync()
    assert (ids(changes.deleted), changes.rescanned) == ([2], False)


def test_a_table_that_inherits_later_is_watched_too(source, birds):
    source.execute("CREATE TABLE owls () INHERITS (birds)", "INSERT INTO owls VALUES (4, 'barn')")
    assert ids(birds.sync().put) == [4]

    source.execute("DELETE FROM owls")
    assert ids(birds.sync().deleted) == [4]


def test_the_application_can_add_partitions_when_gapless_has_a_role_of_its_own(source, rig, role):
    source.execute(PARTITIONED)
    rig.site.source = role("app", "CREATE ON DATABASE {database}")
    rig.follow()
    source.execute("CREATE TABLE top PARTITION OF birds DEFAULT", "INSERT INTO birds VALUES (21, 'kite')")

    assert ids(rig.sync().put) == [21]


def test_a_role_named_like_our_schema_still_finds_the_applications_tables(source, rig, role):
    source.execute("CREATE TABLE store AS SELECT 1 AS mine")
    rig.site.source = role("app", name="gapless")  # so "$user" puts our schema first in its search_path
    rig.follow("[tables.store]")

    assert rig.rows("store") == [(1,)]


def test_a_role_that_may_only_read_is_told_to_poll_and_can(source, rig, role):
    source.execute("CREATE TABLE birds AS SELECT 1 AS id")
    rig.site.source = role("SELECT ON birds")

    rig.start("[tables.birds]")
    with pytest.raises(GaplessError, match=r"gapless install.*poll"):
        rig.sync()
    assert rig.follow('[tables.birds]\npoll = "1m"').rows() == [(1,)]


def test_a_role_that_cannot_create_our_schema_is_told_so_and_can_be_given_one(source, rig, as_superuser):
    source.execute("CREATE TABLE birds (id int PRIMARY KEY)")
    as_superuser(f"REVOKE CREATE ON DATABASE {source.url.rpartition('/')[2]} FROM app")
    with pytest.raises(GaplessError, match="CREATE on the database"):
        rig.start().sync()

    as_superuser("CREATE SCHEMA gapless AUTHORIZATION app")
    rig.follow().sequencer.site.source.uninstall()
    assert source.query("SELECT nspname FROM pg_namespace WHERE nspname = 'gapless'") == [("gapless",)]


def test_the_queue_can_be_emptied_under_a_publication_of_all_tables(source, birds, as_superuser):
    as_superuser("CREATE PUBLICATION everything FOR ALL TABLES")
    source.execute("DELETE FROM birds WHERE id = 1")

    assert ids(birds.sync().deleted) == [1]
    assert birds.sequencer.site.source.backlog(birds.state().spec, "") == 0


def test_all_works_through_a_transaction_pooler_and_leaves_nothing_in_its_sessions(source, rig, cluster, pooler):
    source.execute("CREATE TABLE birds (id int PRIMARY KEY)")
    pooled = rig.site.source = Database(pooler(cluster).url(source.url))
    rig.follow()
    for n in range(5):
        source.execute(f"INSERT INTO birds VALUES ({n})")
        changes = rig.sync()
        assert (ids(changes.put), changes.rescanned) == ([n], False)

    for _ in range(5):
        assert (
            pooled.query(
                "SELECT name FROM pg_settings WHERE source = 'session' AND name !~ '^(application|transaction)_'"
            )
            == []
        )
    here = "(SELECT oid FROM pg_database WHERE datname = current_database())"
    assert source.query(f"SELECT FROM pg_locks WHERE locktype = 'advisory' AND database = {here}") == []
    assert source.query("SELECT FROM pg_proc WHERE pronamespace = 'gapless'::regnamespace AND prosrc ~* 'notify'") == []


def test_the_databases_time_limits_do_not_end_a_long_read(source, rig):
    source.execute(
        "CREATE TABLE birds (id int PRIMARY KEY); INSERT INTO birds VALUES (1)",
        "CREATE VIEW slow AS SELECT id FROM birds, pg_sleep(1.5)",
    )
    limits = source.query("SELECT name FROM pg_settings WHERE name ~ '(statement|transaction.*)_timeout'")
    source.execute(*(f"ALTER DATABASE {source.url.rpartition('/')[2]} SET {limit} = '1s'" for (limit,) in limits))

    assert rig.follow('[tables.birds]\n[tables.slow]\npoll = "1h"').rows("slow") == [(1,)]


def test_a_standby_and_a_view_are_named_as_the_cause_and_init_polls_them(site, rig, pair):
    site.source = primary = Database(pair.url)
    primary.execute("CREATE TABLE birds AS SELECT 1 AS id; CREATE VIEW seen AS TABLE birds")
    with pytest.raises(GaplessError, match=r"is a view.*poll"):
        rig.start("[tables.seen]")

    pair.fall_behind()
    site.source = Database(pair.standby.url(pair.name))
    with pytest.raises(GaplessError, match=r"standby.*poll"):
        rig.start("[tables.birds]")

    site.config.unlink()
    site.run("init", site.source.url)
    site.run("rescan")
    assert site.config.read_text().count("\npoll = ") == 2  # for all, and the view's own
    assert "primary" in site.run("init", site.source.url, "--capture", "log", "--config", "log.toml", code=None).stderr
