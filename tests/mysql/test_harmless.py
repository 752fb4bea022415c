"""G6: the application sees no difference, and does not wait for us."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from gapless.errors import TryAgainError
from gapless.source.mysql import installer
from support.rig import ids, only
from support.site import eventually

IMPATIENT = "SET lock_wait_timeout = 1, innodb_lock_wait_timeout = 1"


@pytest.fixture
def app(source):
    with closing(source.connect()) as db:
        db.execute(IMPATIENT)
        yield db


def test_a_session_sees_the_same_ids_counts_and_warnings(source, rig, app):
    def session():
        seen = []
        for statement in (
            "INSERT INTO cages VALUES (NULL), (NULL)",
            "INSERT INTO birds (cage) VALUES (1), (1), (2)",
            "INSERT INTO birds (cage) SELECT id FROM cages",
            "INSERT IGNORE INTO birds VALUES (1, 1)",
            "INSERT INTO birds VALUES (1, 2) ON DUPLICATE KEY UPDATE cage = 2",
            "UPDATE birds SET cage = 2",
            "REPLACE INTO birds VALUES (2, 1)",
            "UPDATE cages SET id = 9 WHERE id = 1",
            "DELETE FROM cages WHERE id = 2",
        ):
            cursor = app.execute(statement)
            seen += [cursor.rowcount, cursor.lastrowid, cursor.warning_count]
            seen += app.execute("SELECT LAST_INSERT_ID(), ROW_COUNT()").fetchall()
        return seen

    schema = (
        "DROP TABLE IF EXISTS birds, cages",
        "CREATE TABLE cages (id integer AUTO_INCREMENT PRIMARY KEY)",
        "CREATE TABLE birds (id integer AUTO_INCREMENT PRIMARY KEY,"
        " cage integer REFERENCES cages ON DELETE CASCADE ON UPDATE CASCADE)",
    )
    source.execute(*schema)
    without = session()
    source.execute(*schema)
    rig.follow()

    assert session() == without


def test_lock_tables_works_and_holds_up_neither_other_writers_nor_other_tables(source, birds, app):
    source.execute("CREATE TABLE cages (id integer PRIMARY KEY)")
    birds.follow("[tables.birds.watermark]\n[tables.cages.watermark]")
    app.execute("LOCK TABLES birds WRITE; DELETE FROM birds WHERE id = 1")

    source.execute(IMPATIENT, "INSERT INTO cages VALUES (1)")
    assert ids(birds.sync("cages").put) == [1]
    assert birds.with_work() == {"birds"}
    with pytest.raises(TryAgainError, match="holds a lock"):
        birds.sync()

    app.execute("UNLOCK TABLES")
    assert ids(birds.sync().deleted) == [1]


def test_every_kind_of_write_works_under_lock_tables_after_the_queues_were_read(source, rig, app):
    source.execute(
        "CREATE TABLE cages (id integer PRIMARY KEY)",
        "CREATE TABLE birds (id integer PRIMARY KEY,"
        " cage integer REFERENCES cages ON DELETE CASCADE ON UPDATE CASCADE)",
        "INSERT INTO cages VALUES (1), (2); INSERT INTO birds VALUES (1, 1), (2, 2)",
    )
    rig.follow('[tables.birds.watermark]\n[tables.birds.fields]\nhome = "cage.id"')
    for locked, write in (
        ("birds", "INSERT INTO birds VALUES (3, 1)"),
        ("birds", "UPDATE birds SET id = 4 WHERE id = 3"),
        ("birds WRITE, cages", "REPLACE INTO birds VALUES (4, 2)"),
        ("birds WRITE, cages", "UPDATE cages SET id = 9 WHERE id = 1"),
        ("cages", "DELETE FROM cages WHERE id = 2"),
    ):
        app.execute(f"LOCK TABLES {locked} WRITE; {write}; UNLOCK TABLES")
        assert not rig.sync().rescanned
        assert rig.rows() == source.query("SELECT id, cage, cage FROM birds ORDER BY id")


def test_emptying_the_queue_neither_waits_for_an_open_transaction_nor_holds_one_up(source, birds, app):
    source.execute("UPDATE birds SET name = 'jay' WHERE id = 1")
    app.execute("BEGIN; INSERT INTO birds VALUES (4, 'swift')")
    source.execute("UPDATE birds SET name = 'tit' WHERE id = 2")

    assert ids(birds.sync().put) == [1, 2]
    assert birds.sequencer.site.source.backlog(birds.state().spec, "") == 0
    app.execute("INSERT INTO birds VALUES (5, 'owl'); COMMIT")
    assert ids(birds.sync().put) == [4, 5]


@pytest.mark.parametrize("statement", ["ALTER TABLE birds ADD legs integer", "LOCK TABLES birds WRITE"])
def test_a_long_read_gives_way(source, birds, app, statement):
    site, state = birds.sequencer.site, birds.state()
    with (
        closing(site.source.snapshot(site.store.id)) as snapshot,
        closing(snapshot.table(state.spec, state.bookmark)) as table,
    ):
        app.execute(f"SET lock_wait_timeout = 20; {statement}")
        with pytest.raises(TryAgainError, match="gave way"):
            list(table.all_rows())


def test_installing_gives_up_rather_than_let_the_application_queue_behind_it(source, rig, app):
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY)")
    app.execute("BEGIN; INSERT INTO birds VALUES (1)")
    rig.start()
    with pytest.raises(TryAgainError, match="holds a lock"):
        rig.sync()

    app.execute("COMMIT")
    assert ids(rig.sync().put) == [1]


@pytest.mark.parametrize(
    "migration",
    [
        "ALTER TABLE cages RENAME COLUMN id TO number",
        "ALTER TABLE birds RENAME COLUMN id TO number",
        "RENAME TABLE birds TO away",
        "DROP TABLE birds",
        "DROP TABLE {queues}",
    ],
)
def test_no_migration_makes_a_trigger_fail_a_write(source, rig, app, migration):
    source.execute(
        "CREATE TABLE cages (id integer PRIMARY KEY)",
        "CREATE TABLE birds (id integer PRIMARY KEY, cage integer REFERENCES cages ON DELETE CASCADE)",
        "INSERT INTO cages VALUES (1), (2); INSERT INTO birds VALUES (1, 1)",
    )
    rig.follow().stop()
    queues = [name for (name,) in source.query("SHOW TABLES LIKE '_gapless_birds%'")]
    source.execute(migration.format(queues=", ".join(queues)))

    writes = ["DELETE FROM cages LIMIT 1"]
    if source.query("SHOW TABLES LIKE 'birds'"):
        writes += ["INSERT INTO birds VALUES (2, 2)", "UPDATE birds SET cage = NULL", "DELETE FROM birds"]
    for write in writes:
        cursor = app.execute(write)
        assert (cursor.rowcount, cursor.warning_count) == (1, 0), write


def test_a_table_that_is_slow_to_open_fails_no_write(source, birds, app):
    """MariaDB parses a table's triggers as it opens it. If a time limit ends that, it keeps them as broken."""
    source.execute(f"CREATE TRIGGER slow BEFORE DELETE ON birds FOR EACH ROW DO 0 IN ({'1,' * 700_000}1)")
    birds.sync()
    source.server.admin("FLUSH TABLES")
    with suppress(TryAgainError):
        birds.sync()

    assert app.execute("UPDATE birds SET name = 'jay' WHERE id = 1").rowcount == 1


def test_a_key_that_is_no_longer_a_number_fails_no_write(source, rig, app):
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY, name text)")
    rig.follow().stop()
    source.execute("ALTER TABLE birds DROP id", "ALTER TABLE birds ADD id point")

    assert app.execute("INSERT INTO birds VALUES ('wren', POINT(1, 2))").rowcount == 1


def test_a_dump_restores_under_another_name_and_writes_only_to_its_own_queue(source, birds, make_database):
    staging = make_database(source.server.engine)
    dump = source.server.client("mysqldump", source.url, "--single-transaction", user="root")
    source.server.client("mysql", staging.url, user="root", script=dump)
    staging.execute("DELETE FROM birds")

    assert birds.sequencer.site.source.backlog(birds.state().spec, "") == 0


def test_a_restore_is_not_raced_by_a_repair(source, birds, monkeypatch):
    def wait_for_the_restore_to_move_on(_seconds):
        """In place of a fixed pause, which a stall between two of the restore's statements would outlast."""
        filling = "SELECT 1 FROM information_schema.processlist WHERE state = 'User sleep'"
        while not restored.wait(0.02) and not source.server.admin(filling):
            pass

    restored = threading.Event()
    monkeypatch.setattr(installer, "time", SimpleNamespace(sleep=wait_for_the_restore_to_move_on))
    dump = source.server.client("mysqldump", source.url, user="root")
    slow_dump = dump.replace("INSERT INTO `birds`", "DO SLEEP(0.7); INSERT INTO `birds`")
    assert slow_dump != dump
    source.execute("DELETE FROM birds")
    birds.sequencer.start()
    birds.sequencer.scheduler.listen(1)  # as for a long poll: it looks at the source all the time
    try:
        source.server.client("mysql", source.url, user="root", script=slow_dump)
    finally:
        restored.set()
    source.execute("DELETE FROM birds WHERE id = 1")

    def converged():
        assert birds.rows() == [(2, "rook"), (3, "kite")]

    eventually(converged)


def test_a_receipt_does_not_get_in_the_way_of_a_restore_of_the_receipts(source, birds):
    [dumped] = source.query("SELECT name, token FROM _gapless_receipts")
    source.execute("DELETE FROM _gapless_receipts", "DELETE FROM birds WHERE id = 1")  # as if it were just made anew
    birds.sync()
    source.execute(f"INSERT INTO _gapless_receipts VALUES {dumped!r}", "DELETE FROM birds WHERE id = 2")

    assert ids(birds.sync().deleted) == [2]
    assert source.query("SELECT count(*) FROM _gapless_receipts") == [(1,)]


def test_writers_at_the_default_isolation_level_never_deadlock_with_passes(source, birds):
    def write(lane):
        with closing(source.connect()) as db:
            db.execute(IMPATIENT)
            for id_ in range(100 + lane, 400, 3):
                db.execute(f"BEGIN; INSERT INTO birds VALUES ({id_}, 'a')")
                time.sleep(0.002)  # so that a pass finds this transaction open
                db.execute(f"UPDATE birds SET name = 'b' WHERE id = {id_}; COMMIT")

    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(write, lane) for lane in range(3)]
        while not all(writer.done() for writer in writers):
            birds.sync()
    assert [writer.result() for writer in writers] == [None] * 3
    birds.sync()
    assert birds.rows() == source.query("SELECT * FROM birds ORDER BY id")


@pytest.mark.parametrize("limit", ["max_join_size = 10", "sql_safe_updates = 1, sql_select_limit = 1"])
def test_a_sessions_limits_neither_stop_a_trigger_nor_are_changed_by_it(source, rig, app, limit):
    source.execute(
        "CREATE TABLE cages (id integer PRIMARY KEY)",
        "CREATE TABLE birds (id integer PRIMARY KEY, cage integer REFERENCES cages ON DELETE CASCADE)",
        "INSERT INTO cages VALUES (1)",
        f"INSERT INTO birds VALUES {', '.join(f'({n}, 1)' for n in range(500))}",
    )
    rig.follow()
    limits = "SELECT @@max_join_size, @@sql_big_selects"
    before = app.execute(f"SET {limit}; {limits}").fetchall()

    assert app.execute(f"DELETE FROM cages WHERE id = 1; {limits}").fetchall() == before
    changes = rig.sync()
    assert (len(changes.deleted), changes.rescanned) == (500, False)


@only("mariadb")
def test_a_cascade_to_a_row_that_is_newer_than_its_snapshot_is_not_rolled_back(source, rig, app):
    source.execute(
        "CREATE TABLE cages (id integer PRIMARY KEY)",
        "CREATE TABLE birds (id integer PRIMARY KEY, cage integer REFERENCES cages ON DELETE CASCADE, name text)",
        "INSERT INTO cages VALUES (1)",
    )
    rig.follow("[tables.birds]\npk = ['name']\n[tables.birds.watermark]")
    app.execute("SET innodb_snapshot_isolation = 1; START TRANSACTION WITH CONSISTENT SNAPSHOT")  # as from 11.6 on
    source.execute("INSERT INTO birds VALUES (1, 1, 'wren')")
    rig.sync()
    app.execute("DELETE FROM cages; COMMIT")

    assert len(rig.sync().deleted) == 1


@pytest.mark.parametrize("grant", ["SELECT, LOCK TABLES, TRIGGER ON *", "SELECT, LOCK TABLES ON *"])
def test_a_backup_user_can_still_dump_the_database(source, birds, user, grant):
    dump = source.server.client("mysqldump", source.url, "--no-tablespaces", user=user(grant).name)

    assert "'wren'" in dump
