"""A routine rescan goes a slice at a time, in ordinary passes."""

import pytest

from gapless.sequencer.passes import sweeping
from support.rig import ids, only
from support.sweeps import REASON, begin, one_slice, sweep, unnoticed


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(sweeping, "FIRST_STEP", 3)


def make_birds(source, count, key="PRIMARY KEY"):
    rows = ", ".join(f"({n}, 'wren')" for n in range(1, count + 1))
    source.execute(f"CREATE TABLE birds (id integer {key}, name varchar(20))", f"INSERT INTO birds VALUES {rows}")


def test_it_mends_what_capture_missed_while_passes_publish_the_queue_and_servers_restart(source, rig):
    make_birds(source, 12)
    rig.follow()
    unnoticed(
        rig,
        "DELETE FROM birds WHERE id IN (2, 12)",
        "UPDATE birds SET name = 'rook' WHERE id = 9",
        "INSERT INTO birds VALUES (0, 'kite')",
    )
    assert not rig.sync()
    begin(rig)
    began = rig.state().sweep.began

    for n in range(100, 200):
        source.execute(f"UPDATE birds SET name = 'n{n}' WHERE id IN (1, 7)")
        assert one_slice(rig) is None
        assert {(1, f"n{n}"), (7, f"n{n}")} <= set(rig.rows())
        rig.fetch()
        if not rig.state().sweep:
            break
        if n % 4 == 0:
            rig.start()

    assert 105 < n < 120
    assert rig.rows() == source.query("SELECT * FROM birds ORDER BY id")
    assert (rig.state().rescanned, rig.state().rescan_reason) == (began, REASON)


def test_a_slice_is_bounded_by_keys_however_many_rows_are_hidden(source, rig):
    make_birds(source, 30)
    rig.follow("[tables.birds]\ndeleted_when = \"name = 'wren'\"\nwatermark = {}")
    unnoticed(rig, "UPDATE birds SET name = 'rook' WHERE id = 30")

    assert sweep(rig) == [None] * 12
    assert ids(rig.fetch().put) == [30]


def test_a_slice_takes_more_steps_while_it_has_time(source, rig):
    make_birds(source, 100)
    begin(rig.follow())

    assert one_slice(rig, seconds=60) is None
    assert not (rig.state().sweep or rig.fetch())


def test_composite_spelled_keys_are_walked_in_the_order_of_their_index(source, rig):
    rows = ", ".join(f"('{name}', {n})" for name in ("a", "B", "é", "it''s") for n in (-1, 2, 10))
    source.execute(
        "CREATE TABLE birds (name varchar(20), n integer)",
        "CREATE INDEX by_both ON birds (n, name)",
        f"INSERT INTO birds VALUES {rows}",
    )
    rig.follow('[tables.birds]\npk = ["name", "n"]\nprefixes = { n = "n_" }\nrename = { n = "id" }\nwatermark = {}')
    unnoticed(rig, "UPDATE birds SET n = 3 WHERE name = 'B' AND n = 2")

    assert not any(sweep(rig))
    changes = rig.fetch()
    assert (changes.deleted, changes.put) == ([{"name": "B", "id": "n_2"}], [{"name": "B", "id": "n_3"}])


@pytest.mark.parametrize("settings", ['[tables.birds]\npk = ["id"]', "[tables.birds]"])
def test_a_table_with_no_index_on_its_key_or_no_key_is_rescanned_whole(source, rig, settings):
    make_birds(source, 10, key="")
    rig.follow(settings)
    unnoticed(rig, "DELETE FROM birds WHERE id > 1")

    assert sweep(rig) == [REASON]
    assert rig.rows() == [(1, "wren")]


@only("sqlite")
def test_a_key_that_cannot_be_looked_up_is_not_taken_for_deleted(source, rig):
    source.execute("CREATE TABLE birds (id text PRIMARY KEY)", "INSERT INTO birds VALUES (CAST(x'61ff' AS TEXT))")
    rig.follow()

    assert sweep(rig) == [None, REASON]
    assert not rig.fetch()


@only("sqlite")
@pytest.mark.parametrize("declared", ["", "text", "boolean", "real", "text COLLATE NOCASE"])
@pytest.mark.parametrize("spelling", ["", 'prefixes = { id = "b_" }'])
def test_sqlite_keys_of_mixed_types_are_all_found(source, rig, declared, spelling):
    values = "1", "0", "-7", "0.1 + 0.2", "1e300", "9e999", "x'01'", "x''", "'word'", "'é' || char(0)", f"'{'9' * 30}'"
    source.execute(f"CREATE TABLE birds (id {declared} PRIMARY KEY, n)")
    source.execute(*(f"INSERT INTO birds VALUES ({value}, 0)" for value in values))
    rig.follow(f"[tables.birds]\n{spelling}\nwatermark = {{}}")
    unnoticed(rig, "UPDATE birds SET n = 1")

    assert not any(sweep(rig))
    changes = rig.fetch()
    assert (len(changes.put), changes.deleted) == (len(values), [])


@only("sqlite")
def test_it_works_with_a_postgres_store(source, rig, make_database):
    rig.site.store = make_database("postgres").url
    make_birds(source, 10)
    rig.follow()
    source.execute("DELETE FROM birds WHERE id < 5")
    rig.sync()
    unnoticed(rig, "UPDATE birds SET id = 11 WHERE id = 8")

    assert not any(sweep(rig))
    assert rig.rows() == source.query("SELECT * FROM birds ORDER BY id")
