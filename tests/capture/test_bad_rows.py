"""A row that cannot be published stops no other."""

import pytest

import gapless
from gapless.errors import GaplessError
from gapless.sequencer.passes import bad_rows
from support.rig import ids, only
from support.sweeps import sweep, unnoticed

LEAST = -(2**63)  # no engine can take abs() of it
OWNED = '[tables.birds]\nowner_column = "zoo"\nwatermark = {}\n'
FIELD = OWNED + 'fields.size = { sql = "abs(grams)" }'
HIDING = OWNED + 'deleted_when = "abs(grams) > 1000"'


def make_birds(source, count=5):
    rows = ", ".join(f"({n}, {n % 2}, {n}, 'bird {n}')" for n in range(1, count + 1))
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, zoo integer, grams bigint, name varchar(20))",
        f"INSERT INTO birds VALUES {rows}",
    )


def listed(rig):
    return [(row.key, row.owners) for row in rig.state().bad_rows]


def rescan(rig):
    rig.sequencer.passes["birds"].run(wait=1, forced="a test asked for it")
    return rig.fetch()


@pytest.mark.parametrize("settings", [FIELD, HIDING])
def test_a_failing_expression_keeps_its_row_as_it_was_until_that_is_mended_or_deleted(source, rig, settings):
    make_birds(source)
    rig.follow(settings)
    source.execute(
        f"UPDATE birds SET grams = {LEAST}, zoo = 7 WHERE id IN (2, 3)",
        "UPDATE birds SET grams = 40 WHERE id = 4",
        "DELETE FROM birds WHERE id = 5",
    )
    changes = rig.sync()
    assert (ids(changes.put), ids(changes.deleted), changes.rescanned) == ([4], [5], False)
    assert listed(rig) == [("2", [b"0", b"7"]), ("3", [b"1", b"7"])]
    assert rig.state().bad_rows[0].problem.startswith("The row 2 of table 'birds' cannot be read: ")
    assert [row[:3] for row in rig.rows()] == [(1, 1, 1), (2, 0, 2), (3, 1, 3), (4, 0, 40)]

    before = rig.state().bad_rows
    source.execute("UPDATE birds SET grams = 10 WHERE id = 1")
    assert ids(rig.sync().put) == [1]
    assert not rescan(rig)
    assert rig.state().bad_rows == before

    source.execute("UPDATE birds SET grams = 20 WHERE id = 2", "DELETE FROM birds WHERE id = 3")
    changes = rig.sync()
    assert (ids(changes.put), ids(changes.deleted), listed(rig)) == ([2], [3], [])


@pytest.mark.parametrize("settings", [FIELD, HIDING])
def test_a_first_read_and_a_sweep_go_on_past_it(source, rig, settings):
    make_birds(source, 600)
    source.execute(f"UPDATE birds SET grams = {LEAST} WHERE id IN (1, 400, 401)")
    rig.follow(settings)
    assert (len(rig.rows()), [key for key, _ in listed(rig)]) == (597, ["1", "400", "401"])

    unnoticed(
        rig,
        "UPDATE birds SET grams = 1 WHERE id = 1",
        "DELETE FROM birds WHERE id IN (6, 400)",
        f"UPDATE birds SET grams = {LEAST} WHERE id = 7",
    )
    assert not any(sweep(rig))
    changes = rig.fetch()
    assert (ids(changes.put), ids(changes.deleted)) == ([1], [6])
    assert {key for key, _ in listed(rig)} == {"401", "7"}


def test_a_change_to_a_parent_spoils_its_rows_and_mends_them(source, rig):
    make_birds(source)
    source.execute("CREATE TABLE zoos (id integer PRIMARY KEY, acres bigint)", "INSERT INTO zoos VALUES (0, 1), (1, 1)")
    field = 'fields.at = { parent = "zoo", sql = "abs(acres)" }'
    rig.follow(f'references = {{ "birds.zoo" = "zoos.id" }}\n[tables.birds]\n{field}\nwatermark = {{}}')

    source.execute(f"UPDATE zoos SET acres = {LEAST} + id * 9")
    assert (ids(rig.sync().put), listed(rig)) == ([1, 3, 5], [("2", []), ("4", [])])

    source.execute("UPDATE zoos SET acres = 1 WHERE id = 0")  # as it was, so nothing is sent
    assert (bool(rig.sync()), listed(rig)) == (False, [])


@pytest.mark.parametrize(
    ("name", "key", "owners", "problem"),
    [("'bird 1'", '"bird 1"', [b"1", b"9"], "shares its key with another"), ("NULL", None, [b"9"], "key that is null")],
)
def test_a_repeated_or_null_key_is_left_out(source, rig, name, key, owners, problem):
    make_birds(source)
    rig.follow(OWNED + 'pk = ["name"]')
    source.execute("DELETE FROM birds WHERE id = 2", f"INSERT INTO birds VALUES (9, 9, 9, {name})")

    changes = rig.sync()
    assert (changes.put, changes.deleted, listed(rig)) == ([], [{"name": "bird 2"}], [(key, owners)])
    assert problem in rig.state().bad_rows[0].problem

    source.execute("UPDATE birds SET grams = 0 WHERE id = 3")
    assert (ids(rig.sync().put), listed(rig)) == ([3], [(key, owners)])

    source.execute("UPDATE birds SET name = 'new' WHERE id = 9")
    assert (ids(rig.sync().put), listed(rig)) == ([9], [])


def test_a_repeated_key_is_found_however_far_apart_its_rows_are(source, rig):
    make_birds(source, 4500)
    rig.follow(OWNED + 'pk = ["name"]')
    source.execute("INSERT INTO birds VALUES (9999, 9, 9, 'bird 1')")

    assert (bool(rescan(rig)), listed(rig)) == (False, [('"bird 1"', [b"1", b"9"])])


def test_a_join_that_leads_to_one_of_two_rows_with_a_key_publishes_neither(source, rig):
    make_birds(source, 2)
    source.execute("CREATE TABLE zoos (id integer PRIMARY KEY, acres bigint)", "INSERT INTO zoos VALUES (0, 1), (1, 1)")
    rig.follow('references = { "birds.zoo" = "zoos.id" }\n[tables.birds]\npk = ["name"]\nfields.at = "zoo.acres"')
    source.execute("UPDATE birds SET name = 'bird 1'")
    rig.sync()

    source.execute("UPDATE zoos SET acres = 2 WHERE id = 0")
    assert (bool(rig.sync()), listed(rig)) == (False, [('"bird 1"', [])])


@only("sqlite")
def test_a_key_or_an_owner_too_long_for_a_postgres_store_is_left_out(source, rig, make_database):
    rig.site.store = make_database("postgres").url
    source.execute("CREATE TABLE birds (id text PRIMARY KEY, zoo text)")
    rig.follow(OWNED)
    source.execute(f"INSERT INTO birds VALUES ('{'k' * 2200}', 'a'), ('b', '{'o' * 600}'), ('c', 'c')")

    assert ids(rig.sync().put) == ["c"]
    assert listed(rig) == [('"b"', [b"o" * 512]), ('"' + "k" * 199, [b"a"])]

    source.execute("DELETE FROM birds WHERE zoo = 'a'", "UPDATE birds SET zoo = 'b' WHERE id = 'b'")
    assert (ids(rig.sync().put), listed(rig)) == (["b"], [])


@only("sqlite")
@pytest.mark.parametrize("settings", [FIELD, HIDING])
def test_rows_that_replace_evicts_are_found_beside_one_that_was_never_published(source, rig, settings):
    make_birds(source)
    source.execute("CREATE UNIQUE INDEX by_name ON birds (name)", f"UPDATE birds SET grams = {LEAST} WHERE id = 1")
    rig.follow(settings)

    source.execute("REPLACE INTO birds VALUES (6, 0, 6, 'bird 2')")
    assert (ids(rig.sync().deleted), listed(rig)) == ([2], [("1", [b"1"])])

    source.execute("REPLACE INTO birds VALUES (7, 0, 7, 'bird 1')")
    assert (ids(rig.sync().put), listed(rig)) == ([7], [])


def test_too_many_stop_the_table(source, rig, monkeypatch):
    monkeypatch.setattr(bad_rows, "MOST", 2)
    make_birds(source)
    rig.follow(FIELD)
    source.execute(f"UPDATE birds SET grams = {LEAST} WHERE id < 3")
    rig.sync()
    source.execute(f"UPDATE birds SET grams = {LEAST} + id - 3 WHERE id > 2")

    with pytest.raises(GaplessError, match=r"More than 2 rows cannot be published.* The row 1 of table 'birds'"):
        rig.sync()
    assert not rig.fetch()


@only("sqlite")
def test_one_stops_a_table_with_no_key(source, rig):
    source.execute("CREATE TABLE birds (zoo, grams)", f"INSERT INTO birds VALUES (1, {LEAST})")

    with pytest.raises(GaplessError, match="A row of table 'birds' cannot be read: integer overflow"):
        rig.follow('[tables.birds]\nfields.size = { sql = "abs(grams)" }')


def test_its_last_good_version_loses_a_column_that_is_hidden_meanwhile(source, rig):
    make_birds(source)
    rig.follow(FIELD)
    source.execute(f"UPDATE birds SET grams = {LEAST} WHERE id = 2")
    rig.sync()
    rig.start(FIELD + '\nhidden = ["grams"]').sequencer.passes["birds"].run(wait=30)
    assert len(rig.rows()) == 5 and "grams" not in str(rig.history())


@only("sqlite")
def test_erasing_warns_that_its_last_good_version_stays(source, rig):
    make_birds(source)
    rig.follow(FIELD)
    source.execute(f"UPDATE birds SET name = 'forgotten', grams = {LEAST} WHERE id = 2")

    [warning] = gapless.erase("birds", config=rig.site.config).warnings
    assert "last good version" in warning and "The row 2 of table 'birds'" in warning
