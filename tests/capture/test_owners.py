"""A row has one owner, found in the row or through its foreign keys."""

import pytest

from gapless.errors import ConfigError
from support.rig import ids, only

THROUGH_TWO = '[tables.birds]\ntombstones = "row"\nowner_column = "cage.aviary.zoo"\n[tables.birds.watermark]'


@pytest.fixture
def zoos(source, rig):
    source.execute(
        "CREATE TABLE aviaries (id integer PRIMARY KEY, zoo text)",
        "CREATE TABLE cages (id integer PRIMARY KEY, label text UNIQUE, aviary integer REFERENCES aviaries)",
        "CREATE TABLE birds (id integer PRIMARY KEY, name text, cage text REFERENCES cages (label))",
        "INSERT INTO aviaries VALUES (1, 'north'), (2, 'south')",
        "INSERT INTO cages VALUES (1, 'a', 1), (2, 'b', 2)",
        "INSERT INTO birds VALUES (1, 'wren', 'a'), (2, 'rook', 'b'), (3, 'kite', NULL)",
    )
    rig.follow(THROUGH_TWO)
    assert [ids(rig.fetch(owner=zoo).put) for zoo in ("north", "south")] == [[1], [2]]
    return rig


@pytest.mark.parametrize(
    "move",
    [
        "UPDATE birds SET cage = 'b' WHERE id = 1",
        "UPDATE cages SET aviary = 2",
        "UPDATE aviaries SET zoo = 'south'",
    ],
)
def test_a_move_is_a_deletion_for_the_old_owner_and_one_change_for_a_reader_of_all(source, zoos, move):
    source.execute("UPDATE birds SET name = 'secret' WHERE id = 1", move)
    everyone = zoos.sync()

    assert (ids(everyone.put), everyone.deleted, everyone.rescanned) == ([1], [], False)
    assert zoos.fetch(owner="north").deleted == [{"id": 1, "name": "wren", "cage": "a"}]
    assert ids(zoos.fetch(owner="south").put) == [1]


def test_a_row_can_go_back_and_forth_and_die_between_a_clients_visits(source, zoos):
    for write in ("UPDATE birds SET cage = 'b'", "UPDATE birds SET cage = 'a'", "DELETE FROM birds WHERE id = 1"):
        source.execute(write)
        zoos.sequencer.passes["birds"].run(wait=1)
    source.execute("INSERT INTO birds VALUES (1, 'owl', 'b')")
    everyone, north, south = zoos.sync(), zoos.fetch(owner="north"), zoos.fetch(owner="south")

    assert (ids(everyone.put), everyone.deleted) == ([1, 2, 3], [])
    assert (ids(north.put), ids(north.deleted)) == ([2, 3], [1])
    assert (ids(south.put), ids(south.deleted)) == ([1], [2, 3])


def test_a_write_to_a_parent_that_moves_nothing_sends_nothing(source, zoos):
    source.execute("UPDATE cages SET id = id + 10")

    assert not zoos.sync()


def test_another_owner_column_expires_checkpoints_and_leaves_no_old_tombstone(source, zoos):
    source.execute("DELETE FROM birds WHERE id = 1")
    zoos.sync()
    changes = zoos.start(THROUGH_TWO.replace("cage.aviary.zoo", "name")).sync(owner="north")

    assert (changes.expired, changes.put, changes.deleted) == (True, [], [])


def test_a_path_through_a_column_that_is_no_foreign_key_is_refused(zoos):
    with pytest.raises(ConfigError, match="'name' of 'birds', which is no foreign key"):
        zoos.start(THROUGH_TWO.replace("cage.", "name."))


@only("sqlite")
@pytest.mark.parametrize(
    ("parent", "child", "key", "reference"),
    [("integer", "", "7", "'7'"), ("text COLLATE NOCASE", "text", "'a'", "'A'"), ("text", "integer", "'7'", "7")],
)
def test_sqlite_rows_follow_a_parent_that_their_column_compares_differently_from(
    source, rig, parent, child, key, reference
):
    source.execute(
        "PRAGMA foreign_keys = on",
        f"CREATE TABLE cages (id {parent} PRIMARY KEY, zoo text)",
        f"CREATE TABLE birds (id integer PRIMARY KEY, cage {child} REFERENCES cages)",
        f"INSERT INTO cages VALUES ({key}, 'north')",
        f"INSERT INTO birds VALUES (1, {reference})",
    )
    rig.follow('[tables.birds]\nowner_column = "cage.zoo"')

    source.execute("UPDATE cages SET zoo = 'south'")
    assert ids(rig.sync(owner="south").put) == [1]
    source.execute("DELETE FROM cages")
    assert ids(rig.sync(owner="south").deleted) == [1]
