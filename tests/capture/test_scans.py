"""Polls of PostgreSQL, which read only the rows whose `xmin` is new."""

from contextlib import closing

import pytest

from gapless.clock import DAY, HOUR
from gapless.sequencer.passes import rescans
from gapless.source.postgres import by_scans
from support.database import Database
from support.rig import Rig, ids, only
from support.site import Site

pytestmark = only("postgres")

FLOCKS = """
poll = "1s"
[tables.birds]
fields.songs = { children = "songs.bird", value = "tune" }
watermark = {}
"""


@pytest.fixture
def birds(source, rig):
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, name text)",
        "CREATE TABLE songs (id integer PRIMARY KEY, bird integer REFERENCES birds ON DELETE CASCADE, tune text)",
        "INSERT INTO birds VALUES (1, 'wren'), (2, 'rook'), (3, 'kite')",
        "INSERT INTO songs VALUES (10, 1, 'trill'), (11, 1, 'churr'), (12, 2, 'caw')",
    )
    return rig.follow(FLOCKS)


def scanned(rig):
    """The ids that a poll put and deleted. It must not have read every row."""
    changes = rig.sync()
    assert not (changes.rescanned or changes.expired), rig.state().rescan_reason
    return ids(changes.put), ids(changes.deleted)


def test_a_subtransaction_that_was_open_at_the_last_poll_is_found(source, birds):
    with closing(source.connect()) as slow:
        slow.execute("BEGIN; SAVEPOINT s; UPDATE birds SET name = 'tit' WHERE id = 1; RELEASE s")
        source.execute("UPDATE birds SET name = 'crow' WHERE id = 2")  # which puts the first within the snapshot
        assert scanned(birds) == ([2], [])
        for name in ("hawk", "owl"):  # the open one holds the scan back, and nothing is sent twice
            source.execute(f"UPDATE birds SET name = '{name}' WHERE id = 3")
            assert scanned(birds) == ([3], [])
        slow.execute("COMMIT")
    assert scanned(birds) == ([1], [])
    assert birds.with_work() == set()


@pytest.mark.parametrize("most_keys", [1, 100])
def test_deletions_are_found_though_the_count_stays_the_same(source, birds, most_keys, monkeypatch):
    monkeypatch.setattr(by_scans, "MOST_KEYS", most_keys)
    source.execute("DELETE FROM birds WHERE id = 2", "INSERT INTO birds VALUES (4, 'jay')")
    source.execute("UPDATE birds SET id = 5 WHERE id = 3")
    assert scanned(birds) == ([4, 5], [2, 3])
    source.execute("DELETE FROM birds WHERE id = 4")
    assert birds.with_work() == {"birds"}
    assert scanned(birds) == ([], [4])


def test_rows_with_no_reader_or_several_hide_no_deletion_from_the_count(source, rig):
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, keeper integer, vet integer, is_gone boolean)",
        "INSERT INTO birds VALUES (1, NULL, NULL, false), (2, 7, 8, false), (3, 7, 7, false), (4, 7, 8, true)",
    )
    rules = '[{ owner_column = "keeper" }, { owner_column = "vet", owner = "vet" }]'
    rig.follow(f'poll = "1s"\n[tables.birds]\ndeleted_when = "is_gone"\nvisible_to = {rules}\nwatermark = {{}}')
    for gone in (3, 2):
        source.execute(f"DELETE FROM birds WHERE id = {gone}")
        assert set(scanned(rig)[1]) == {gone}


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_a_childs_old_parent_is_known(source, birds, store, make_database):
    if store == "postgres":
        birds.site.store = make_database("postgres").url
        birds.follow(FLOCKS)
    for write, put in {
        "UPDATE songs SET bird = 3 WHERE id = 10": [1, 3],
        "DELETE FROM songs WHERE id = 12; INSERT INTO songs VALUES (13, NULL, 'hum')": [2],
        "UPDATE songs SET bird = 2 WHERE id = 13": [2],
        "UPDATE songs SET tune = tune": [],
        "DELETE FROM songs WHERE id = 11": [1],
        "TRUNCATE songs; INSERT INTO songs VALUES (10, 3, 'trill')": [2],
    }.items():
        source.execute(write)
        assert scanned(birds) == (put, []), write
    assert birds.rows() == [(1, "wren", []), (2, "rook", []), (3, "kite", ["trill"])]
    birds.stop()


def test_children_with_no_key_cost_a_rescan_only_when_they_change(source, birds):
    source.execute("ALTER TABLE songs DROP CONSTRAINT songs_pkey")
    assert not birds.sync()
    source.execute("UPDATE birds SET name = 'tit' WHERE id = 1")
    assert scanned(birds) == ([1], [])
    source.execute("DELETE FROM songs WHERE id = 12")
    assert ids(birds.sync().put) == [2]


@pytest.mark.parametrize(
    "migration",
    [
        "ALTER TABLE birds ALTER name TYPE text USING upper(name)",
        "ALTER TABLE birds DROP name, ADD name text DEFAULT 'dodo'",
        "CREATE TABLE owls (LIKE birds); INSERT INTO owls VALUES (7, 'owl'); ALTER TABLE owls INHERIT birds",
    ],
)
def test_a_migration_that_writes_no_row_is_found(source, birds, migration):
    *earlier, last = migration.split("; ")
    source.execute(*earlier, "SELECT pg_current_xact_id()")
    birds.sync()
    source.execute(last)
    assert birds.with_work() == {"birds"}
    assert birds.sync().put
    assert [row[:2] for row in birds.rows()] == source.query("SELECT id, name FROM birds ORDER BY id")


def test_a_foreign_key_that_is_given_another_target_is_found(source, birds):
    source.execute("ALTER TABLE birds ADD ring integer UNIQUE", "UPDATE birds SET ring = 3 - id")
    birds.sync()
    source.execute("ALTER TABLE songs DROP CONSTRAINT songs_bird_fkey, ADD FOREIGN KEY (bird) REFERENCES birds (ring)")
    assert {row["id"]: row["songs"] for row in birds.sync().put} == {1: ["caw"], 2: ["churr", "trill"]}


def test_ids_from_too_long_ago_are_not_trusted(source, birds, monkeypatch):
    monkeypatch.setattr(by_scans, "FARTHEST", 2)
    source.execute(*["UPDATE birds SET name = name || '!' WHERE id = 1"] * 3)
    changes = birds.sync()
    assert (changes.rescanned, ids(changes.put)) == (True, [1])


def test_a_role_with_grants_on_columns_scans_once_it_may_read_xmin(source, birds, role):
    reader = role("SELECT (id, name) ON birds", "SELECT (id, bird, tune) ON songs")
    owner, birds.site.source = birds.site.source, reader
    birds.follow(FLOCKS)
    source.execute("UPDATE birds SET name = 'tit' WHERE id = 1")
    changes = birds.sync()
    assert (changes.rescanned, ids(changes.put)) == (True, [1])
    assert "xmin" in birds.state().rescan_reason
    assert "xmin" in birds.site.run("check").stdout

    birds.site.source = owner
    name = reader.url.partition("//")[2].partition("@")[0]
    listed = FLOCKS.replace("watermark", 'columns = ["id", "name"]\nwatermark')
    script = birds.site.configure(listed).run("install", "--sql", "--role", name).stdout
    assert "CREATE" not in script
    source.execute(script)
    birds.sync()
    source.execute("UPDATE songs SET bird = 3 WHERE id = 12")
    assert scanned(birds) == ([2, 3], [])


def test_rows_that_cannot_be_published_are_forgotten_once_they_are_deleted(source, rig):
    source.execute("CREATE TABLE birds (id integer, name text)", "INSERT INTO birds VALUES (1, 'wren'), (2, 'rook')")
    rig.follow('poll = "1s"\n[tables.birds]\npk = ["id"]\nwatermark = {}')
    for values, name in (("(1, 'twin')", "twin"), ("(NULL, 'ghost')", "ghost")):
        source.execute(f"INSERT INTO birds VALUES {values}")
        assert not rig.sync()
        assert rig.state().bad_rows
        source.execute(f"DELETE FROM birds WHERE name = '{name}'")
        assert not rig.sync()
        assert not rig.state().bad_rows


def test_keys_of_any_type_lead_back_to_their_rows(source, rig):
    source.execute(
        "CREATE TABLE birds (a text, b bytea, c numeric, d timestamptz, e char(3), n int, PRIMARY KEY (a, b, c, d, e))",
        r"""INSERT INTO birds VALUES ('it''s \ "{%s}"', '\x00ff', 1.0, '2020-01-01 00:00:00.123456+02', 'x', 0)""",
    )
    rig.follow('poll = "1s"\n[tables.birds.watermark]')
    source.execute("UPDATE birds SET n = 1")
    changes = rig.sync()
    assert ([row["n"] for row in changes.put], changes.rescanned) == ([1], False)
    source.execute("UPDATE birds SET c = 1.00")
    changes = rig.sync()
    assert ([str(row["c"]) for row in (*changes.deleted, *changes.put)], changes.rescanned) == (["1.0", "1.00"], False)


def test_a_standby_is_scanned_and_a_failover_costs_one_rescan(source, pair, tmp_path):
    primary, standby = Database(pair.primary.url(pair.name)), Database(pair.standby.url(pair.name))
    primary.execute("CREATE TABLE birds (id int PRIMARY KEY, name text)", "INSERT INTO birds VALUES (1, ''), (2, '')")
    pair.catch_up()
    rig = Rig(Site(tmp_path, standby)).follow('poll = "1s"\n[tables.birds.watermark]')
    with closing(primary.connect()) as older, closing(primary.connect()) as oldest:
        oldest.execute("BEGIN; SELECT pg_current_xact_id()")
        older.execute("BEGIN; SAVEPOINT s; UPDATE birds SET name = 'wren' WHERE id = 1")
        primary.execute("UPDATE birds SET name = 'rook' WHERE id = 2")
        pair.catch_up()
        assert scanned(rig) == ([2], [])
        older.execute("COMMIT")  # the standby's snapshot reads the same before and after this
        pair.catch_up()
        assert rig.with_work() == {"birds"}
        assert scanned(rig) == ([1], [])

    pair.fall_behind()
    pair.fail_over()
    standby.execute("DELETE FROM birds WHERE id = 1")
    assert ids(rig.sync().deleted) == [1]
    pair.standby.stop("fast")
    pair.standby.run("pg_resetwal", "--epoch", "3", "data")  # its ids are now past 2^32
    pair.standby.start()
    standby.execute("INSERT INTO birds VALUES (3, 'kite')")
    changes = rig.sync()
    assert (changes.rescanned, ids(changes.put), changes.expired) == (True, [3], False)
    standby.execute("UPDATE birds SET name = 'owl' WHERE id = 3")
    assert scanned(rig) == ([3], [])
    rig.stop()


def test_a_tables_own_poll_is_a_scan_too_but_for_the_first_of_each_day(source, birds):
    birds.frozen = birds.now() // DAY * DAY + DAY + HOUR
    birds.follow(FLOCKS.replace('poll = "1s"', "") + 'poll = "1m"')
    for hours, reason in ((1, rescans.POLL), (24, rescans.FIRST_POLL)):
        source.execute(f"UPDATE songs SET tune = '{hours}' WHERE id = 12")
        assert not birds.sync()
        birds.frozen += hours * HOUR
        assert (ids(birds.sync().put), birds.state().rescan_reason) == ([2], reason)


def test_shapes_paths_and_whole_foreign_keys_are_followed(source, rig):
    source.execute(
        "CREATE TABLE woods (id integer PRIMARY KEY, is_closed boolean)",
        "CREATE TABLE nests (wood integer REFERENCES woods, id integer, PRIMARY KEY (wood, id))",
        "CREATE TABLE eggs (id integer PRIMARY KEY, w integer, nest integer, FOREIGN KEY (w, nest) REFERENCES nests)",
        "INSERT INTO woods VALUES (1, false), (2, false); INSERT INTO nests VALUES (1, 1), (2, 1)",
        "INSERT INTO eggs VALUES (10, 1, 1)",
    )
    rig.follow(
        'poll = "1s"\n[tables.nests]\nfields.eggs = { children = "eggs.nest", value = "id" }\n'
        '[tables.open]\nfrom = "nests"\ndeleted_when = "wood.is_closed"'
    )
    source.execute("UPDATE eggs SET w = 2", "UPDATE woods SET is_closed = true WHERE id = 1")
    assert not any(rig.sync(table).rescanned for table in ("nests", "open"))
    assert (rig.rows("nests"), rig.rows("open")) == ([(1, 1, []), (2, 1, [10])], [(2, 1)])


def test_a_condition_on_the_clock_is_met_with_no_write(source, rig):
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY, leaves timestamptz)")
    rig.follow('poll = "1s"\n[tables.birds]\ndeleted_when = "leaves < now()"\nwatermark = {}')
    source.execute("INSERT INTO birds VALUES (1, NULL)")
    assert ids(rig.sync().put) == [1]
    assert rig.with_work() == {"birds"}
    assert rig.sync().rescanned
