"""The ways in which a SQLite source can mislead a reader."""

from contextlib import closing

import apsw
import pytest

from gapless.source.sqlite import catalog
from gapless.source.sqlite.capture import RING, queue_name
from support.rig import ids, only
from support.site import eventually

pytestmark = only("sqlite")


@pytest.mark.parametrize(
    ("schema", "write"),
    [
        ("name text UNIQUE)", "REPLACE INTO birds VALUES (3, 'wren')"),
        ("name text UNIQUE)", "UPDATE OR REPLACE birds SET name = 'wren' WHERE id = 2"),
        ("name text UNIQUE ON CONFLICT REPLACE)", "INSERT INTO birds VALUES (3, 'wren')"),
        ("name text); CREATE UNIQUE INDEX lowered ON birds (lower(name))", "REPLACE INTO birds VALUES (3, 'WREN')"),
    ],
)
def test_a_row_evicted_by_replace_is_deleted(source, rig, schema, write):
    source.execute(*f"CREATE TABLE birds (id integer PRIMARY KEY, {schema}".split(";"))
    source.execute("INSERT INTO birds VALUES (1, 'wren'), (2, 'rook')")
    rig.follow()
    source.execute(write)
    changes = rig.sync()

    assert (ids(changes.deleted), changes.rescanned) == ([1], False)


def test_a_row_evicted_through_its_own_key_under_nocase_is_deleted(source, rig):
    source.execute("CREATE TABLE birds (id text COLLATE NOCASE PRIMARY KEY)", "INSERT INTO birds VALUES ('bob')")
    rig.follow()
    source.execute("REPLACE INTO birds VALUES ('BOB')")

    assert ids(rig.sync().deleted) == ["bob"]


@pytest.mark.parametrize(
    "write",
    [
        "REPLACE INTO birds (rowid, id) VALUES (1, 'c')",
        "REPLACE INTO birds (rowid, id) VALUES (1, 'b')",
        "UPDATE OR REPLACE birds SET _ROWID_ = 1 WHERE id = 'b'",
    ],
)
def test_a_row_evicted_through_its_rowid_is_deleted(source, rig, write):
    source.execute("CREATE TABLE birds (id text PRIMARY KEY, oid)", "INSERT INTO birds (id) VALUES ('a'), ('b')")
    rig.follow()
    source.execute(write)
    changes = rig.sync()

    assert (ids(changes.deleted), changes.rescanned) == (["a"], False)


def test_the_application_notices_only_what_the_manual_says(source, rig):
    source.execute("CREATE TABLE birds (id text PRIMARY KEY, name text)", "INSERT INTO birds VALUES ('a', 'wren')")
    rig.follow()

    with closing(source.connect()) as db:
        db.execute("INSERT INTO birds VALUES ('b', 'rook'), ('c', 'kite'), ('d', 'tern')")
        assert (db.changes(), db.last_insert_rowid(), db.total_changes()) == (3, 4, 6)
        site = rig.sequencer.site
        with closing(site.source.snapshot(site.store.id)), pytest.raises(apsw.BusyError):
            db.pragma("journal_mode", "delete")
        db.execute("ALTER TABLE birds RENAME COLUMN id TO code; ALTER TABLE birds DROP COLUMN name")


@pytest.mark.parametrize("clause", ["IGNORE", "REPLACE", "FAIL", "ROLLBACK"])
def test_the_writers_conflict_clause_loses_no_entry(source, birds, clause):
    for name in ("raven", "crow"):
        source.execute(f"UPDATE OR {clause} birds SET name = '{name}' WHERE id = 2")
        assert birds.sync().put == [{"id": 2, "name": name}]


def test_the_ring_stays_small_and_an_overflow_before_its_first_entry_is_read_loses_nothing(source, birds):
    source.execute(
        "DELETE FROM birds WHERE id = 1",
        "BEGIN",
        "INSERT INTO birds WITH RECURSIVE n (i) AS (SELECT 10 UNION ALL SELECT i + 1 FROM n WHERE i < 1009)"
        " SELECT i, 'extra' FROM n",
        *["UPDATE birds SET name = name WHERE id > 3"] * (RING // 1000 + 5),
        "DELETE FROM birds WHERE id > 3",
        "COMMIT",
    )
    [(ring,)] = source.query("SELECT name FROM sqlite_schema WHERE type = 'table' AND name <> 'birds'")
    changes = birds.sync()

    assert source.query(f"SELECT count(*) FROM {ring}")[0][0] <= RING + 1024
    assert (ids(changes.deleted), changes.put, changes.rescanned) == ([1], [], True)


def test_triggers_that_were_dropped_and_put_back_hide_nothing(source, birds):
    [(name, sql)] = source.query("SELECT name, sql FROM sqlite_schema WHERE name GLOB '*_delete'")
    source.execute(f"DROP TRIGGER {name}", "DELETE FROM birds WHERE id = 1", sql)

    assert ids(birds.sync().deleted) == [1]


def test_a_ring_that_is_gone_makes_no_work_for_the_other_tables(source, birds):
    source.execute("CREATE TABLE cages (id integer PRIMARY KEY)")
    birds.follow("[tables.birds.watermark]\n[tables.cages]")
    source.execute("DROP TABLE cages", f"DROP TABLE {queue_name('cages')}")
    birds.sync()

    assert birds.with_work() == {"cages"}


def test_a_write_into_a_blob_arrives_with_the_daily_rescan(source, birds):
    with closing(source.connect()) as db, db.blob_open("main", "birds", "name", 1, writeable=True) as blob:
        blob.write(b"W")

    birds.jump(23 * 3600)
    assert not birds.sync()
    birds.jump(3600)
    assert birds.sync().put == [{"id": 1, "name": "Wren"}]


def test_text_that_is_not_utf8_is_mended_with_a_warning(source, birds, caplog):
    source.execute(
        "INSERT INTO birds WITH RECURSIVE n (i) AS (SELECT 10 UNION ALL SELECT i + 1 FROM n WHERE i < 199)"
        " SELECT i, iif(i = 150, CAST(x'6361ff66' AS text), 'é') FROM n"
    )
    put = birds.sync().put

    assert ids(put) == list(range(10, 200))
    assert {row["name"] for row in put} == {"é", "ca\ufffdf"}
    assert "not UTF-8" in caplog.text


def test_a_utf16_database_has_the_same_rows_and_owners(source, rig):
    source.execute(
        "PRAGMA encoding = 'UTF-16le'",
        "CREATE TABLE birds (id integer PRIMARY KEY, keeper)",
        "INSERT INTO birds VALUES (1, 'Zoë'), (2, 7), (3, NULL)",
    )
    rig.follow('[tables.birds]\nowner_column = "keeper"')

    assert rig.rows(owner="Zoë".encode()) == [(1, "Zoë")]
    assert rig.rows(owner=b"7") == [(2, 7)]


def test_generated_columns_and_tables_without_rowid_work(source, rig):
    source.execute("CREATE TABLE birds (name text, id real PRIMARY KEY, loud AS (upper(name))) WITHOUT ROWID")
    rig.follow()

    source.execute("INSERT INTO birds VALUES ('wren', '1')")
    assert rig.sync().put == [{"name": "wren", "id": 1, "loud": "WREN"}]
    source.execute("DELETE FROM birds")
    assert ids(rig.sync().deleted) == [1]


def test_the_catalog_reads_the_schema_once_for_all_tables_and_again_when_it_changes(source):
    db, statements = apsw.Connection(source.url), []
    db.execute('CREATE TABLE "Äb" (id); CREATE TABLE b (id); CREATE VIEW c AS SELECT 1')
    db.exec_trace = lambda _, sql, __: statements.append(sql) or True
    found = [catalog.describe(db, name) for name in ("ÄB", "b", "c")]
    assert [(table.name, table.watchable) for table in found] == [("Äb", True), ("b", True), ("c", False)]
    assert not catalog.describe(db, "äb") and not catalog.shadow_tables(db)
    assert sum("sqlite_schema" in sql for sql in statements) == 1

    db.execute("BEGIN; CREATE TABLE undone (id)")
    assert catalog.describe(db, "undone")
    db.execute("ROLLBACK; CREATE TABLE made (id)")  # which gets the same schema_version
    assert catalog.describe(db, "made") and not catalog.describe(db, "undone")
    db.close()


def test_a_poll_reads_nothing_unless_there_was_a_commit_or_it_reads_the_clock(source, rig):
    def only_the_clock_has_work():
        for table in tables:
            rig.sync(table)
        assert rig.with_work() == {"timed"}

    tables = ("birds", "named", "timed")
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, name text); INSERT INTO birds VALUES (1, 'wren')",
        "CREATE VIEW named AS SELECT upper(name) AS name FROM birds",
        "CREATE VIEW timed AS SELECT id, unixepoch() AS seen FROM birds",
    )
    rig.start('poll = "1s"\n' + "".join(f"[tables.{table}]\n" for table in tables))
    eventually(only_the_clock_has_work)  # a file that has just been written may hide another write in its time
    assert [rig.sync(table).rescanned for table in tables] == [False, False, True]
    source.execute("UPDATE birds SET name = 'rook'")
    assert rig.with_work() == {*tables}
    assert rig.sync("named").put == [{"name": "ROOK"}]
