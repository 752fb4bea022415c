"""Every kind of value, and every kind of name."""

import json

import pytest

from gapless.db import quote
from gapless.store.facets import wanted_facet
from support.keys import walkable
from support.rig import ids, only

TYPES = """
    CREATE TYPE mood AS ENUM ('calm', 'a, "b"'); CREATE TYPE pair AS (n int, word text);
    CREATE DOMAIN weight AS numeric(5, 2); CREATE DOMAIN moment AS timestamptz; CREATE DOMAIN moments AS moment[];
"""

POSTGRES = [  # a type, a value as PostgreSQL reads it, and its JSON
    ("bigint", "-9223372036854775808", "-9223372036854775808"),
    ("numeric", "123456789012345678901234567890.1200", "123456789012345678901234567890.1200"),
    ("numeric", "NaN", '"NaN"'),
    ("numeric", "-Infinity", '"-Infinity"'),
    ("float8", "0.30000000000000004", "0.30000000000000004"),
    ("float8", "Infinity", '"Infinity"'),
    ("float4", "1.1", "1.1"),
    ("boolean", "t", "true"),
    ("text", 'é "\\\n😀', r'"é \"\\\n😀"'),
    ("bytea", "\\x" + "00ff10" * 30, '"' + "AP8Q" * 30 + '"'),
    ("date", "2026-04-03", '"2026-04-03"'),
    ("time", "10:00:00.5", '"10:00:00.5"'),
    ("timetz", "01:00+02", '"23:00:00Z"'),
    ("timestamp", "2026-04-03 10:00:00.000001", '"2026-04-03T10:00:00.000001"'),
    ("timestamp", "infinity", '"infinity"'),
    ("timestamptz", "2026-04-03 01:00+02", '"2026-04-02T23:00:00Z"'),
    ("timestamptz", "-infinity", '"-infinity"'),
    ("interval", "1 year 2 hours", '"1 year 02:00:00"'),
    ("jsonb", '{"a": [1.10, null]}', '{"a": [1.10, null]}'),
    ("uuid", "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11", '"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"'),
    ("inet", "192.0.2.1", '"192.0.2.1"'),
    ("int4range", "[1,3]", '"[1,4)"'),
    ("mood", "calm", '"calm"'),
    ("pair", "(,)", '"(,)"'),
    ("weight", "1.5", "1.50"),
    ("moment", "2026-04-03 01:00+02", '"2026-04-02T23:00:00Z"'),
    ("int[]", "{{1,2},{3,NULL}}", "[[1,2],[3,null]]"),
    ("float8[]", "{NaN,1.5}", '["NaN",1.5]'),
    ("mood[]", r'{calm,"a, \"b\"",NULL}', r'["calm","a, \"b\"",null]'),
    ("pair[]", '{"(1,x)"}', '["(1,x)"]'),
    ("bytea[]", r'{{"\\x22"},{NULL}}', '[["Ig=="],[null]]'),
    ("timestamptz[]", "{}", "[]"),
    ("moments", '{"2026-04-03 01:00+02",NULL}', '["2026-04-02T23:00:00Z",null]'),
]

SQLITE = [  # an expression, and its JSON
    ("-9223372036854775808", "-9223372036854775808"),
    ("0.1 + 0.2", "0.30000000000000004"),
    ("9e999", '"Infinity"'),
    ("-9e999", '"-Infinity"'),
    ("x'01'", '"AQ=="'),
    ("x''", '""'),
    ("'{\"a\":null}'", r'"{\"a\":null}"'),
    ("'é' || char(0, 10, 128512)", r'"é\u0000\n😀"'),
]


@only("postgres")
def test_postgres_values_are_exact_as_columns_and_as_keys_whatever_the_databases_defaults(source, rig):
    columns = [f"c{n}" for n in range(len(POSTGRES))]
    declared = ", ".join(f"{column} {type_}" for column, (type_, _, _) in zip(columns, POSTGRES, strict=True))
    insert = f"INSERT INTO birds VALUES ({', '.join(f'$${value}$$' for _, value, _ in POSTGRES)})"
    source.execute(TYPES, f"CREATE TABLE birds ({declared})", "CREATE TABLE nulls (LIKE birds)", insert)
    source.execute("INSERT INTO nulls DEFAULT VALUES")
    for setting in (
        "TimeZone = 'Asia/Kolkata'",
        "DateStyle = German",
        "bytea_output = escape",
        "extra_float_digits = 0",
    ):
        source.execute(f"ALTER DATABASE {source.url.rpartition('/')[2]} SET {setting}")
    rig.follow(f"[tables.nulls]\n[tables.birds]\npk = {json.dumps(columns)}\n[tables.birds.watermark]")

    expected = ",".join(f'"{column}":{text}' for column, (_, _, text) in zip(columns, POSTGRES, strict=True))
    assert rig.listing().decode() == f"{{{expected}}}"
    assert rig.rows("nulls") == [(None,) * len(columns)]

    source.execute("UPDATE birds SET c0 = 1")
    changes = rig.sync()
    assert (len(changes.deleted), len(changes.put), changes.rescanned) == (1, 1, False)


@only("postgres")
@pytest.mark.parametrize(
    "document",
    ["[" * 5000 + "]" * 5000, r'"\ud800 \u0000 }"', '{"id": 9,\n"id": 1e999}', "9" * 5000],
    ids=["deep", "lone surrogate", "repeated field", "long number"],
)
def test_json_that_postgres_accepts_cannot_stop_a_table(source, rig, document):
    source.execute("CREATE TABLE birds (notes json, id int PRIMARY KEY, name text)")
    passes = rig.start('[tables.birds]\nfilters = ["name", "notes"]\n[tables.birds.position]').sequencer.passes["birds"]

    source.execute(f"INSERT INTO birds VALUES ('{document}', 1, 'wren'), ('1', 2, 'rook')")
    passes.run(wait=1)
    assert rig.listing(equal={0: b"wren"}).decode() == f'{{"notes":{document},"id":1,"name":"wren"}}'

    source.execute("DELETE FROM birds WHERE id = 1")
    passes.run(wait=1)
    assert rig.rows() == [(1, 2, "rook")]


@only("sqlite")
@pytest.mark.parametrize("declared", ["", "integer", "boolean", "blob", "datetime"])
def test_sqlite_values_go_as_stored_in_any_column_and_as_keys(source, rig, declared):
    source.execute(f"CREATE TABLE birds (id {declared} NOT NULL, other {declared}, PRIMARY KEY (id)) WITHOUT ROWID")
    rig.follow()
    for expression, text in SQLITE:
        source.execute("DELETE FROM birds", f"INSERT INTO birds VALUES ({expression}, {expression})")
        assert not rig.sync().rescanned
        assert rig.listing().decode() == f'{{"id":{text},"other":{text}}}'


@only("sqlite")
def test_only_ones_and_zeros_in_a_sqlite_boolean_column_are_booleans(source, rig):
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY, a BOOL, b boolean, c boolean, d boolean, e int)")
    source.execute("INSERT INTO birds VALUES (1, 1, 0, 2, NULL, 1)")

    assert rig.follow().listing() == b'{"id":1,"a":true,"b":false,"c":2,"d":null,"e":1}'


def test_filters_match_a_value_however_it_is_written(source, rig):
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, grams numeric(6, 2), ringed boolean, song text)",
        f"INSERT INTO birds VALUES (1, 10.5, true, '{'la' * 100}'), (2, 100, false, '{'la' * 101}')",
    )
    rig.follow('[tables.birds]\nfilters = ["grams", "ringed", "song"]')

    def matching(facet, text, type_):
        return [row[0] for row in rig.rows(equal={facet: wanted_facet(text, type_)})]

    assert [matching(0, text, "decimal") for text in ("10.5", "10.500", "100", "100.0", "1")] == [
        [1],
        [1],
        [2],
        [2],
        [],
    ]
    assert [matching(1, text, "boolean") for text in ("true", "0")] == [[1], [2]]
    assert matching(2, "la" * 101, "text") == [2]


@pytest.mark.parametrize("name", ['say "hi"', "it's 100%s", "$1 ? :x $$", "a.b", "Select", "né\\\nw", "rendered"])
def test_any_name_works_for_a_table_and_the_columns_of_a_composite_key(source, rig, name):
    table, first, second = quote(name), quote(name), quote(f"{name}2")
    source.execute(
        f"CREATE TABLE {table} (id int, {second} text, {first} int, PRIMARY KEY ({first}, {second}))",
        f"INSERT INTO {table} VALUES (1, 'b', 10), (2, 'a', 10), (3, 'z', 9)",
    )
    text = json.dumps(name)
    rig.follow(f'[tables.{text}]\napi_name = "odd"\nowner_column = "id"\nfilters = [{text}]\n[tables.{text}.position]')
    assert rig.rows(name) == [(3, "z", 9), (2, "a", 10), (1, "b", 10)]

    source.execute(f"UPDATE {table} SET {second} = 'c' WHERE id = 2")
    changes = rig.sync(name)
    assert changes.deleted == [{f"{name}2": "a", name: 10}]
    assert (ids(changes.put), changes.rescanned) == ([2], False)
    assert rig.sequencer.site.source.uninstall() == 1


@only("postgres")
def test_tables_of_one_name_in_different_schemas_stay_apart(source, birds):
    source.execute('CREATE SCHEMA "Zoo"', 'CREATE TABLE "Zoo".birds (id int PRIMARY KEY)')
    birds.follow('[tables.birds]\n[tables."Zoo.birds"]')
    source.execute('INSERT INTO "Zoo".birds VALUES (7)')

    assert ids(birds.sync("Zoo.birds").put) == [7]
    assert not birds.sync()


@only("postgres")
def test_postgres_rows_are_found_again_by_their_published_keys(source, rig):
    types = {f"c{n}": type_ for n, (type_, _, _) in enumerate(POSTGRES)}
    values = ", ".join(f"$${value}$$" for _, value, _ in POSTGRES)
    source.execute(
        TYPES,
        f"CREATE TABLE birds (id int, {', '.join(map(' '.join, types.items()))})",
        f"INSERT INTO birds VALUES (2, {values}), (1, {values})",
        *(f"CREATE INDEX ON birds ({column}, id)" for column in types),
    )

    others = {types[column] for column in types.keys() - walkable(rig.start("[tables.birds]"), types)}
    assert {type_ for type_ in others if not type_.endswith("[]")} == {"timetz", "jsonb", "moments"}
