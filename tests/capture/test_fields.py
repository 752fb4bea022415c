"""An object is made from several tables, and a write to any of them reaches it."""

import json
from decimal import Decimal

import pytest

from gapless.config.spec import MAX_CHILDREN
from gapless.errors import GaplessError
from support.rig import ids, only

FIELDS = """
[tables.birds]
columns = ["id", "name"]
tombstones = "row"
[tables.birds.watermark]
[tables.birds.fields]
keeper = "cage.keeper"
foods = { children = "diets.bird", value = "food.name" }
eggs = { children = "eggs.bird", columns = ["id", "grams"], order = ["-grams"] }
"""


@pytest.fixture
def aviary(source, rig):
    source.execute(
        "CREATE TABLE cages (id integer PRIMARY KEY, keeper text, cleaned int, closed int, door int UNIQUE)",
        "CREATE TABLE birds (id integer PRIMARY KEY, name text, cage integer REFERENCES cages,"
        " mother integer REFERENCES birds)",
        "CREATE TABLE foods (id integer PRIMARY KEY, name text)",
        "CREATE TABLE diets (bird integer REFERENCES birds, food integer REFERENCES foods ON DELETE CASCADE)",
        "CREATE TABLE eggs (id integer PRIMARY KEY, bird integer REFERENCES birds, grams int, ring text)",
        "INSERT INTO cages VALUES (1, 'Ada', 0, 0, 1), (2, 'Bo', 0, 0, 2)",
        "INSERT INTO birds VALUES (1, 'wren', 1, NULL), (2, 'rook', 2, 1), (3, 'kite', NULL, 1)",
        "INSERT INTO foods VALUES (1, 'seed'), (2, 'grub')",
        "INSERT INTO diets VALUES (1, 1), (1, 2), (2, 2)",
        "INSERT INTO eggs VALUES (10, 1, 5, 'a'), (11, 1, 7, 'b')",
    )
    return rig.follow(FIELDS)


def objects(rig, table="birds"):
    return json.loads(b"[%s]" % rig.listing(table), parse_float=Decimal)


def test_an_object_has_its_columns_then_its_fields_with_no_spaces(aviary):
    assert aviary.listing() == (
        b'{"id":1,"name":"wren","keeper":"Ada","foods":["grub","seed"],"eggs":[{"id":11,"grams":7},{"id":10,"grams":5}]},'
        b'{"id":2,"name":"rook","keeper":"Bo","foods":["grub"],"eggs":[]},'
        b'{"id":3,"name":"kite","keeper":null,"foods":[],"eggs":[]}'
    )


@pytest.mark.parametrize(
    ("writes", "changed"),
    [
        (["UPDATE eggs SET bird = 3 WHERE id = 10"], [1, 3]),
        (["UPDATE eggs SET bird = NULL"], [1]),
        (["BEGIN", "DELETE FROM diets WHERE food = 1", "DELETE FROM foods WHERE id = 1", "COMMIT"], [1]),
        (["DELETE FROM foods WHERE id = 2"], [1, 2]),
        (["UPDATE cages SET keeper = 'ADA' WHERE id = 1"], [1]),
        (["DELETE FROM diets WHERE food = 1", "INSERT INTO diets VALUES (1, 1)"], []),
    ],
)
def test_a_write_to_a_part_sends_the_objects_that_it_changed(source, aviary, writes, changed):
    source.execute(*(["PRAGMA foreign_keys = on"] if source.engine == "sqlite" else []), *writes)
    changes = aviary.sync()

    assert (ids(changes.put), changes.deleted, changes.rescanned) == (changed, [], False)


def test_an_update_that_changes_no_column_in_use_queues_nothing(source, aviary):
    source.execute("UPDATE cages SET keeper = keeper, cleaned = 1, door = door + 10", "UPDATE eggs SET ring = 'c'")
    site = aviary.sequencer.site

    assert site.source.backlog(aviary.state().spec, aviary.state().bookmark) == 0


def test_a_table_can_be_its_own_parent_and_child_and_be_reached_twice(source, aviary):
    aviary.follow(f"""{FIELDS}
        mother = {{ parent = "mother", columns = ["name"], fields = {{ keeper = "cage.keeper" }} }}
        chicks = {{ children = "birds.mother", value = "name" }}""")
    source.execute("UPDATE birds SET name = 'owl' WHERE id = 3")
    assert [(row["id"], row["chicks"]) for row in aviary.sync().put] == [(3, []), (1, ["owl", "rook"])]

    source.execute("UPDATE cages SET keeper = 'Cy' WHERE id = 1")
    assert ids(aviary.sync().put) == [1, 2, 3]
    assert objects(aviary)[2]["mother"] == {"name": "wren", "keeper": "Cy"}


def test_rows_go_and_return_with_a_parent_and_with_its_parent(source, aviary):
    aviary.follow("""
        [tables.cages]
        deleted_when = "cages.closed = 1"
        [tables.birds]
        deleted_with = "cage"
        [tables.eggs]
        deleted_with = "bird"
        [tables.eggs.watermark]""")
    source.execute("INSERT INTO eggs VALUES (12, 3, 1, 'c'), (13, NULL, 1, 'd')", "UPDATE cages SET closed = 1")
    changes = aviary.sync("eggs")
    assert (ids(changes.put), ids(changes.deleted), changes.rescanned) == ([12, 13], [10, 11], False)

    source.execute("UPDATE birds SET cage = NULL WHERE id = 1")
    assert ids(aviary.sync("eggs").put) == [10, 11]


def test_a_child_table_that_is_emptied_or_rebuilt_is_followed(source, aviary):
    source.execute("DELETE FROM diets" if source.engine == "sqlite" else "TRUNCATE diets")
    assert ids(aviary.sync().put) == [1, 2]

    source.execute(
        "CREATE TABLE fresh (id integer PRIMARY KEY, bird integer REFERENCES birds, grams int)",
        "INSERT INTO fresh VALUES (10, 2, 5)",
        "ALTER TABLE eggs RENAME TO old_eggs",
    )
    with pytest.raises(GaplessError, match=r"Field 'eggs' .* no table 'eggs'"):
        aviary.sync()
    source.execute("ALTER TABLE fresh RENAME TO eggs")
    assert ids(aviary.sync().put) == [1, 2]
    source.execute("DELETE FROM eggs", "INSERT INTO old_eggs (id, bird) VALUES (12, 1)")
    assert ids(aviary.sync().put) == [2]


def test_a_child_table_that_is_rebuilt_with_its_columns_in_another_order_sends_nothing(source, aviary):
    source.execute(
        "CREATE TABLE fresh (grams int, bird integer REFERENCES birds, id integer PRIMARY KEY)",
        "INSERT INTO fresh SELECT grams, bird, id FROM eggs",
        "DROP TABLE eggs",
        "ALTER TABLE fresh RENAME TO eggs",
    )
    assert not aviary.sync()


def test_a_column_that_only_a_field_reads_can_be_dropped_and_stops_the_table_until_it_is_back(source, aviary):
    source.execute("ALTER TABLE cages DROP COLUMN keeper", "UPDATE cages SET cleaned = 1")
    with pytest.raises(GaplessError, match=r"Field 'keeper' .* 'cages' has no column 'keeper'|cages' has no column"):
        aviary.sync()
    assert objects(aviary)[0]["keeper"] == "Ada"

    source.execute("ALTER TABLE cages ADD COLUMN keeper text", "UPDATE cages SET keeper = 'Bo'")
    assert ids(aviary.sync().put) == [1]


@only("sqlite")
@pytest.mark.parametrize(
    ("index", "write", "changed"),
    [
        ("(ring)", "REPLACE INTO eggs VALUES (10, 2, 5, 'z')", [1, 2]),
        ("(ring)", "REPLACE INTO eggs VALUES (20, 2, 5, 'a')", [1, 2]),
        ("(ring)", "UPDATE OR REPLACE eggs SET ring = 'a' WHERE id = 11", [1]),
        ("(ring COLLATE NOCASE DESC)", "REPLACE INTO eggs VALUES (20, 2, 5, 'A')", [1, 2]),
        (
            "(substr(ring, 1, 1) ASC, grams) WHERE grams < 6 -- light",
            "REPLACE INTO eggs VALUES (20, 2, 5, 'ax')",
            [1, 2],
        ),
        ("(ring)", "REPLACE INTO cages VALUES (3, 'Cy', 0, 0, 2)", [2]),
        ("(ring)", "REPLACE INTO diets (rowid, bird, food) VALUES (3, 3, 1)", [2, 3]),
    ],
)
def test_sqlite_sees_a_child_or_parent_that_replace_removes(source, aviary, index, write, changed):
    source.execute(f"CREATE UNIQUE INDEX rings ON eggs {index}")
    aviary.sync()
    source.execute(write)
    changes = aviary.sync()

    assert (ids(changes.put), changes.rescanned) == (changed, False)
    source.execute("DROP INDEX rings", "ALTER TABLE eggs DROP COLUMN ring", "INSERT INTO eggs VALUES (30, 1, 1)")


@only("sqlite")
def test_sqlite_follows_generated_columns_and_foreign_keys_of_another_type(source, rig):
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY)",
        "CREATE TABLE eggs (bird REFERENCES Birds (ID), grams, ounces AS (grams / 28))",
        "INSERT INTO birds VALUES (1), (2)",
        "INSERT INTO eggs VALUES (1, 28), ('1', 56)",
    )
    rig.follow('[tables.birds.fields]\nounces = { children = "eggs.bird", value = "ounces" }')
    source.execute("UPDATE eggs SET grams = 84 WHERE grams = 56")

    assert rig.sync().put == [{"id": 1, "ounces": [1, 3]}]


TYPED = {
    "sqlite": {
        "blob": "x'01'",
        "boolean": "1",
        "bool": "7",
        "bigint": "9007199254740993",
        "real": "0.30000000000000004",
        "float": "-9e999",
        "decimal": "12.5",
        "text": "'[1, \"é\"]' || char(0, 10)",
        "varchar": "CAST(x'61ff' AS TEXT)",
        "int": "NULL",
    },
    "postgres": {
        "bytea": "'\\x00ff'",
        "boolean": "true",
        "numeric": "12345678901234567890.10",
        "float8": "'-Infinity'",
        "timestamptz": "'2026-01-02 03:04:05+02'",
        "timestamp": "'infinity'",
        "interval": "'36 hours'",
        "inet": "'10.0.0.1'",
        "char(3)": "'a'",
        "point": "'(1,2)'",
        "json": "'{\"a\": [1.10]}'",
        "timestamptz[]": "ARRAY['2026-01-02 03:04:05+02'::timestamptz]",
        "int": "NULL",
    },
    "mysql": {
        "blob": "x'00ff'",
        "boolean": "true",
        "bit(64)": "18446744073709551615",
        "decimal(22, 2)": "12345678901234567890.10",
        "float": "0.1",
        "timestamp(3) NULL": "'2026-01-02 03:04:05.5'",
        "datetime": "'0000-00-00'",
        "time": "'-36:00'",
        "enum('é', 'b')": "'é'",
        "char(3) CHARACTER SET latin1": "'é'",
        "point": "POINT(1, 2)",
        "json": "'{\"a\": [1.5]}'",
        "int(5) zerofill": "7",
        "int": "NULL",
    },
}


def test_a_value_renders_the_same_at_every_depth_and_as_a_string(source, rig):
    typed = TYPED[source.engine]
    columns = [f"c{n}" for n in range(len(typed))]
    strings = [column for column, type_ in zip(columns, typed, strict=True) if type_ not in ("json", "timestamptz[]")]
    declared = ", ".join(f"{column} {type_}" for column, type_ in zip(columns, typed, strict=True))
    source.execute(
        f"CREATE TABLE birds (id integer PRIMARY KEY, self integer REFERENCES birds, {declared})",
        f"INSERT INTO birds VALUES (1, 1, {', '.join(typed.values())})",
    )
    rig.follow(
        f"[tables.birds.fields]\nparent = {{ parent = 'self', columns = {columns} }}\n"
        f"children = {{ children = 'birds.self', columns = {columns} }}\n"
        f"texts = {{ parent = 'self', columns = {strings}, strings = {strings} }}\n"
        + "".join(f"path_{c} = 'self.{c}'\n" for c in columns)
        + "".join(f"list_{c} = {{ children = 'birds.self', value = '{c}', order = ['id'] }}\n" for c in columns)
    )
    [bird] = objects(rig)
    own = {column: bird[column] for column in columns}

    assert repr(bird["parent"]) == repr(bird["children"][0]) == repr(own)
    assert [(bird[f"path_{c}"], bird[f"list_{c}"]) for c in columns] == [(own[c], [own[c]]) for c in columns]
    assert bird["texts"] == {c: "true" if own[c] is True else None if own[c] is None else str(own[c]) for c in strings}


def test_an_expression_has_the_type_that_is_declared_or_that_the_engine_knows(source, aviary):
    aviary.follow(f"""{FIELDS}
        first = {{ sql = "birds.id = 1  -- the oldest", type = "boolean" }}
        grams = {{ children = "eggs.bird", sql = "sum(eggs.grams)" }}
        loud = {{ parent = "cage", sql = "upper(keeper) || ' 100%?'", type = "text" }}
        tag = {{ sql = "'{{\\"a\\":[1]}}'", type = "json" }}""")
    types = {column.field: column.type for column in aviary.state().layout.columns[5:]}

    assert list(objects(aviary)[0].values())[5:] == [True, 12, "ADA 100%?", {"a": [1]}]
    assert types == {
        "first": "boolean",
        "grams": {"sqlite": "any", "postgres": "integer", "mysql": "decimal"}[source.engine],
        "loud": "text",
        "tag": "json",
    }


def test_too_many_children_leave_out_that_row_alone(source, aviary):
    numbers = f"WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < {MAX_CHILDREN})"
    source.execute(f"CREATE TABLE mites AS {numbers} SELECT i, 2 AS bird FROM n")
    aviary.start(f"{FIELDS}mites = {{ children = 'mites.bird', value = 'i' }}\n[references]\n'mites.bird' = 'birds.id'")
    assert 2 not in ids(aviary.sync().put)
    [bad] = aviary.state().bad_rows
    assert "The row 2 of table 'birds' has more than 100,000 children in 'mites'" in bad.problem

    source.execute("DELETE FROM mites WHERE i = 0")
    assert len(aviary.sync().put[0]["mites"]) == MAX_CHILDREN
    assert not aviary.state().bad_rows


def test_tombstones_and_old_versions_follow_new_settings_at_every_depth(source, aviary):
    source.execute(
        "DELETE FROM eggs", "DELETE FROM diets", "UPDATE birds SET mother = NULL", "DELETE FROM birds WHERE id = 1"
    )
    aviary.sync()
    aviary.follow(
        FIELDS.replace('"cage.keeper"', '"cage.door"')
        .replace('["id", "grams"]', '["id"], prefixes = { id = "egg_" }, rename = { id = "egg" }')
        .replace('"name"]', '"name"]\nprefixes = { foods = "f_" }')
    )
    wren = {"id": 1, "name": "wren", "foods": ["f_grub", "f_seed"], "eggs": [{"egg": "egg_11"}, {"egg": "egg_10"}]}

    assert [body for body in aviary.history() if body["id"] == 1] == [wren, wren]
    assert not any(word in str(aviary.history()) for word in ("grams", "Ada", "Bo"))


def test_children_that_a_new_condition_leaves_out_stay_in_no_tombstone(source, aviary):
    source.execute(
        "DELETE FROM eggs", "DELETE FROM diets", "UPDATE birds SET mother = NULL", "DELETE FROM birds WHERE id = 1"
    )
    aviary.sync()
    assert "grams" in str(aviary.history())
    aviary.follow(FIELDS.replace('["id", "grams"]', '["id", "grams"], deleted_when = "id > 0"'))
    assert "grams" not in str(aviary.history())


def test_a_polled_view_can_have_fields_through_references(source, aviary):
    source.execute("CREATE VIEW wrens AS SELECT id FROM birds WHERE name = 'wren'")
    aviary.follow("""
        [references]
        "eggs.bird" = "wrens.id"
        [tables.wrens]
        poll = "1h"
        pk = ["id"]
        fields = { eggs = { children = "eggs.bird", value = "id" } }""")

    assert objects(aviary, "wrens") == [{"id": 1, "eggs": [10, 11]}]
