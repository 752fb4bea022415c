"""On SQLite, DDL on other tables costs nothing, and DDL that leaves a table's definition as it was hides nothing."""

import pytest

from support.rig import ids, only

pytestmark = only("sqlite")

UNRELATED = ("CREATE TABLE scratch (x)", "ALTER TABLE scratch ADD y", "DROP TABLE scratch")
OURS = "SELECT type, name, sql FROM sqlite_schema WHERE name GLOB '_gapless*' AND type = 'trigger' ORDER BY rowid"
WITH_CAGE = '[tables.birds]\nfields.zoo = "cage.zoo"\nwatermark = {}'


@pytest.fixture
def caged(source, rig):
    source.execute(
        "PRAGMA auto_vacuum = full",  # dropping a table then moves the pages of others
        "CREATE TABLE older (x)",
        "CREATE TABLE cages (id integer PRIMARY KEY, zoo text)",
        "CREATE TABLE birds (id integer PRIMARY KEY, cage integer REFERENCES cages)",
        "ALTER TABLE birds ADD COLUMN name text DEFAULT nameless",
        "ALTER TABLE birds ADD COLUMN flown text",
        "INSERT INTO cages VALUES (1, 'north'), (2, 'south')",
        "INSERT INTO birds VALUES (1, 1, 'wren', NULL), (2, 2, 'rook', NULL), (3, 2, 'kite', NULL)",
    )
    return rig.follow(WITH_CAGE)


@pytest.mark.parametrize("ddl", [UNRELATED, ["DROP TABLE older"], ["CREATE INDEX by_cage ON birds (cage)"]])
def test_ddl_that_changes_no_watched_table_costs_no_rescan(source, caged, ddl):
    source.execute("UPDATE cages SET zoo = 'east' WHERE id = 1", *ddl, "DELETE FROM birds WHERE id = 2")
    changes = caged.sync()
    assert (ids(changes.put), ids(changes.deleted), changes.rescanned) == ([1], [2], False)

    source.execute(*UNRELATED)
    assert not caged.sync().rescanned
    assert caged.with_work() == set()


@pytest.mark.parametrize("vacuumed", [False, True])
def test_all_triggers_dropped_and_put_back_in_their_order_hide_nothing(source, birds, vacuumed):
    if vacuumed:
        source.execute("VACUUM")
        birds.sync()
    ours = source.query(OURS)
    source.execute(
        *(f"DROP TRIGGER {name}" for _, name, _ in ours), "DELETE FROM birds WHERE id = 1", *(sql for *_, sql in ours)
    )

    assert ids(birds.sync().deleted) == [1]


def test_a_table_made_again_with_its_triggers_hides_nothing(source, birds):
    made = [sql for (sql,) in source.query("SELECT sql FROM sqlite_schema WHERE tbl_name = 'birds' ORDER BY rowid")]
    source.execute("DROP TABLE birds", *made)

    assert ids(birds.sync().deleted) == [1, 2, 3]


def test_last_columns_that_are_dropped_and_added_again_hide_nothing(source, caged):
    def redo(table, *columns):
        before = source.query("SELECT sql FROM sqlite_schema")
        source.execute(*(f"ALTER TABLE {table} DROP COLUMN {column.split()[0]}" for column in columns))
        source.execute(*(f"ALTER TABLE {table} ADD COLUMN {column}" for column in columns))
        assert source.query("SELECT sql FROM sqlite_schema") == before

    source.execute("UPDATE birds SET flown = 'far' WHERE id = 1")
    caged.sync()
    redo("birds", "flown text")
    source.execute("UPDATE birds SET flown = 'near' WHERE id = 2")
    assert [(row["id"], row["flown"]) for row in caged.sync().put] == [(1, None), (2, "near")]

    source.execute("UPDATE birds SET flown = NULL", *UNRELATED)
    caged.sync()
    redo("birds", "name text DEFAULT nameless", "flown text")
    assert {row["name"] for row in caged.sync().put} == {"nameless"}

    redo("cages", "zoo text")
    assert [row["zoo"] for row in caged.sync().put] == [None] * 3


def test_a_row_evicted_through_a_unique_index_that_is_gone_again_is_deleted(source, birds):
    source.execute(
        "CREATE UNIQUE INDEX named ON birds (name)", "REPLACE INTO birds VALUES (4, 'wren')", "DROP INDEX named"
    )

    assert ids(birds.sync().deleted) == [1]


def test_after_a_vacuum_only_the_first_such_ddl_costs_a_rescan(source, birds):
    rescans = []
    for statements in (["VACUUM"], UNRELATED, UNRELATED):
        source.execute(*statements)
        rescans.append(birds.sync().rescanned)

    assert rescans == [True, True, False]
