"""Every kind of value is published exactly, as a column, as a key and within a list."""

import json
import random
import struct
from contextlib import closing
from decimal import Decimal
from functools import partial

import pytest

import gapless
from gapless.source.interface import RejectedChangeError
from support.hosted import Api
from support.keys import walkable
from support.rig import ids

KEYABLE = [  # a type, a value as SQL, and its JSON
    ("bigint unsigned", "18446744073709551615", "18446744073709551615"),
    ("bigint", "-9223372036854775808", "-9223372036854775808"),
    ("int(5) zerofill", "7", "7"),
    ("year", "2026", "2026"),
    ("bit(64)", "18446744073709551615", "18446744073709551615"),
    ("decimal(40, 4)", "123456789012345678901234567890.12", "123456789012345678901234567890.1200"),
    ("float", "0.1", "0.1"),
    ("float", "1234.5625", "1234.5625"),
    ("float", "1.2345678", "1.2345678"),
    ("double", "0.1e0 + 0.2e0", "0.30000000000000004"),
    ("double", "-2.2250738585072014e-308", "-2.2250738585072014e-308"),
    ("double", "-1.2345678901234567e-7", "-0.00000012345678901234566"),
    ("double(5, 2)", "1.5", "1.5"),
    ("varchar(20)", "'é \"\\\n😀'", r'"é \"\\\n😀"'),
    ("varchar(3)", "x'000102'", r'"\u0000\u0001\u0002"'),
    ("char(3) CHARACTER SET latin1", "'é'", '"é"'),
    ("varchar(3) CHARACTER SET utf16", "'😀 '", '"😀 "'),
    ("varchar(4)", "'null'", '"null"'),
    ("enum('calm', 'a, \"b\"')", "2", r'"a, \"b\""'),
    ("set('a', 'b')", "'b,a'", '"a,b"'),
    ("blob", f"x'{'00ff10' * 30}'", f'"{"AP8Q" * 30}"'),
    ("binary(2)", "x'ff'", '"/wA="'),
    ("date", "'2026-04-03'", '"2026-04-03"'),
    ("date", "'0000-00-00'", '"0000-00-00"'),
    ("time(6)", "'10:00:00.5'", '"10:00:00.5"'),
    ("time", "'-838:59:50'", '"-838:59:50"'),
    ("datetime(6)", "'2026-04-03 10:00:00.000001'", '"2026-04-03T10:00:00.000001"'),
    ("datetime(3)", "'2026-04-03 10:00:00'", '"2026-04-03T10:00:00"'),
    ("datetime", "'0000-00-00'", '"0000-00-00 00:00:00"'),
    ("timestamp NULL", "'2026-04-03 01:00:00'", '"2026-04-02T23:00:00Z"'),
    ("timestamp(6) NULL", "'2026-04-03 01:00:00.25'", '"2026-04-02T23:00:00.25Z"'),
    ("timestamp NULL", "'0000-00-00'", '"0000-00-00 00:00:00"'),
]
OTHERS = [("boolean", "1", "true"), ("boolean", "0", "false"), ("boolean", "2", "2")]
OTHERS += [("json", "'{\"a\": [1.5, null]}'", '{"a": [1.5, null]}'), ("point", "POINT(1, 2)", '"POINT(1 2)"')]
IN_ANOTHER_ZONE = "SET time_zone = '+02:00'"


def create(source, values):
    columns = [f"c{n}" for n in range(len(values))]
    declared = ", ".join(f"{column} {type_}" for column, (type_, _, _) in zip(columns, values, strict=True))
    source.execute(f"CREATE TABLE birds (id integer UNIQUE, {declared})")
    insert = f"INSERT INTO birds VALUES (1, {', '.join(value for _, value, _ in values)})"
    expected = ",".join(f'"{column}":{text}' for column, (_, _, text) in zip(columns, values, strict=True))
    return columns, insert, expected


def test_values_are_exact_in_a_row_and_in_its_children(source, rig):
    columns, insert, expected = create(source, KEYABLE + OTHERS)
    source.execute(IN_ANOTHER_ZONE, insert, "INSERT INTO birds (id) VALUES (2)")
    rig.follow(f"""
        references = {{ "birds.id" = "birds.id" }}
        [tables.birds]
        pk = ["id"]
        fields.same = {{ children = "birds.id", columns = {columns}, order = ["c0"] }}""")

    nulls = ",".join(f'"{column}":null' for column in columns)
    rows = (f'{{"id":{id_},{fields},"same":[{{{fields}}}]}}' for id_, fields in ((1, expected), (2, nulls)))
    assert rig.listing().decode().split(",") == ",".join(rows).split(",")


def test_values_are_exact_through_a_foreign_key(source, rig):
    columns, insert, expected = create(source, KEYABLE + OTHERS)
    source.execute(
        IN_ANOTHER_ZONE, insert, "CREATE TABLE eggs (bird integer PRIMARY KEY)", "INSERT INTO eggs VALUES (1)"
    )
    fields = "".join(f'{column} = "bird.{column}"\n' for column in columns)
    rig.follow(f'references = {{ "eggs.bird" = "birds.id" }}\n[tables.eggs.fields]\n{fields}')

    assert rig.listing("eggs").decode().split(",") == f'{{"bird":1,{expected}}}'.split(",")


def test_values_are_exact_as_keys_whatever_the_writers_time_zone(source, rig):
    columns, insert, expected = create(source, KEYABLE)
    rig.follow(f"[tables.birds]\npk = {columns}\n[tables.birds.watermark]")

    source.execute(IN_ANOTHER_ZONE, insert)
    assert not rig.sync().rescanned
    assert rig.listing().decode() == f'{{"id":1,{expected}}}'

    source.execute(IN_ANOTHER_ZONE, "UPDATE birds SET c0 = 1")
    changes = rig.sync()
    assert (len(changes.deleted), len(changes.put), changes.rescanned) == (1, 1, False)


def test_the_two_instants_of_a_repeated_hour_stay_apart(source, rig):
    source.server.admin(
        "REPLACE INTO time_zone VALUES (1, 'N'); REPLACE INTO time_zone_name VALUES ('Autumn', 1);"
        "REPLACE INTO time_zone_transition_type VALUES (1, 0, 7200, 1, 'S'), (1, 1, 3600, 0, 'W');"
        "REPLACE INTO time_zone_transition VALUES (1, 1774746000, 0), (1, 1792890000, 1)",  # 2026-10-25 01:00 UTC
        "mysql",
    )
    source.execute(
        "CREATE TABLE birds (id timestamp PRIMARY KEY DEFAULT '2000-01-01', legs integer)",
        "SET time_zone = '+00:00'",
        "INSERT INTO birds VALUES ('2026-10-25 00:30', 1), ('2026-10-25 01:30', 1)",
    )
    rig.follow()
    source.execute("SET time_zone = 'Autumn'", "UPDATE birds SET legs = 2")

    assert ids(rig.sync().put) == ["2026-10-25T00:30:00Z", "2026-10-25T01:30:00Z"]


def test_a_key_is_its_bytes_whatever_its_collation(source, rig):
    source.execute(
        "CREATE TABLE birds (id varchar(9) COLLATE utf8mb4_general_ci PRIMARY KEY)", "INSERT INTO birds VALUES ('a')"
    )
    rig.follow()
    for old, new in (("a", "A"), ("A", "A "), ("A ", "á")):
        source.execute(f"UPDATE birds SET id = '{new}'")
        changes = rig.sync()
        assert (ids(changes.deleted), ids(changes.put), changes.rescanned) == ([old], [new], False)


def test_a_parents_change_of_case_reaches_its_children(source, rig):
    source.execute(
        "CREATE TABLE cages (id integer PRIMARY KEY, keeper varchar(9) COLLATE utf8mb4_general_ci)",
        "CREATE TABLE birds (id integer PRIMARY KEY, cage integer REFERENCES cages)",
        "INSERT INTO cages VALUES (1, 'ada'); INSERT INTO birds VALUES (1, 1)",
    )
    rig.follow('[tables.birds]\nfields.keeper = "cage.keeper"')
    source.execute("UPDATE cages SET keeper = 'Ada'")
    rig.sync()

    assert rig.rows() == [(1, 1, "Ada")]


def test_text_that_only_the_server_takes_for_valid_cannot_stop_a_table(source, rig):
    source.execute("CREATE TABLE birds (id varchar(9) PRIMARY KEY, notes json)")
    rig.follow()
    lenient = source.server.engine == "mariadb"
    source.execute(f"SET sql_mode = ''; INSERT INTO birds VALUES (x'61eda080', '{'1.' if lenient else '1'}')")
    rig.sync()

    [(id_, notes)] = rig.rows()
    assert (id_[0], notes) == ("a", "1." if lenient else 1)


@pytest.mark.parametrize("field", ['"cage.notes"', '{ parent = "cage", columns = ["notes"] }', "children"])
def test_a_row_that_the_server_would_cut_off_is_left_out_and_named(source, rig, field):
    source.execute(
        "CREATE TABLE cages (id integer PRIMARY KEY, notes blob)",
        "CREATE TABLE birds (id integer PRIMARY KEY, cage integer REFERENCES cages)",
        "CREATE TABLE eggs (id integer PRIMARY KEY, bird integer REFERENCES birds, notes text)",
        "INSERT INTO cages VALUES (1, REPEAT('a', 60000)); INSERT INTO birds VALUES (7, 1), (8, NULL)",
        *(f"INSERT INTO eggs VALUES ({n}, 7, REPEAT('é', 10000))" for n in range(4)),
    )
    field = '{ children = "eggs.bird", value = "notes" }' if field == "children" else field
    source.server.admin("SET GLOBAL max_allowed_packet = 65536")
    try:
        rig.follow(f"[tables.birds]\nfields.notes = {field}")
        assert rig.state().bad_rows[0].problem.startswith("The row 7 of table 'birds' is larger")
        assert [row[0] for row in rig.rows()] == [8]
    finally:
        source.server.admin("SET GLOBAL max_allowed_packet = DEFAULT")

    rig.start(f"[tables.birds]\nfields.notes = {field}").sequencer.rescan("birds")
    assert len(rig.listing()) > 80000


def test_a_patch_writes_each_kind_of_value_and_refuses_what_does_not_fit(source, rig):
    source.execute(
        "CREATE TABLE birds (id binary(2) PRIMARY KEY, seen timestamp(3) NULL, hatched date, sings time, grams float,"
        " price decimal(22, 2), ringed boolean, notes json, name varchar(4) CHARACTER SET latin1, mood enum('calm'),"
        " legs tinyint CHECK (legs < 3))",
        "INSERT INTO birds (id) VALUES (x'00ff')",
    )
    rig.follow()

    def patch(**values):
        written = rig.sequencer.site.source.update(rig.state().spec, [b"\0\xff"], None, values)
        return json.loads(written, parse_float=Decimal)

    good = {"hatched": "2026-04-03", "sings": "05:30:00", "grams": Decimal("0.1"), "ringed": True, "name": "é'\\"}
    good |= {"price": Decimal("12345678901234567890.10"), "notes": {"a": ["é", None]}, "mood": "calm", "legs": 2}
    row = patch(seen="2026-04-03T01:00:00.5+02:00", **good)
    assert row == {"id": "AP8=", "seen": "2026-04-02T23:00:00.5Z", **good}

    bad = [("seen", "soon"), ("hatched", "0000-00-00"), ("sings", "12"), ("grams", Decimal("NaN")), ("legs", 3)]
    bad += [("grams", Decimal("1e99")), ("price", Decimal("1e999999")), ("name", "😀"), ("name", "kestrel")]
    for column, value in [*bad, ("mood", "cross"), ("legs", -999)]:
        with pytest.raises(RejectedChangeError):
            patch(**{column: value})
    assert patch() == row


@pytest.mark.parametrize("destination", ["sqlite", "duckdb"])
@pytest.mark.parametrize("source", ["mariadb"], indirect=True)
def test_a_mirror_takes_every_kind_of_value(source, make_database, tmp_path, destination):
    _, insert, _ = create(source, KEYABLE + OTHERS)
    source.execute(insert)
    copy = make_database(destination, "copy")
    with closing(Api(tmp_path, source, "store")) as api:
        api.serve('[tables.birds]\npk = ["id"]\n[tables.birds.watermark]')
        gapless.mirror(api.host.url, copy.url, api_key=api.key(raw=True))
    assert copy.query("SELECT id, c13 FROM birds") == [(1, 'é "\\\n😀')]


@pytest.mark.parametrize(("type_", "key"), [("date", "'2020-02-31'"), ("char(1) CHARSET cp1250", "_cp1250 x'81'")])
def test_a_key_that_the_server_stores_but_cannot_look_up_keeps_its_row(source, rig, type_, key):
    lax = "SET sql_mode = 'ALLOW_INVALID_DATES'"
    source.execute(f"CREATE TABLE birds (id {type_} PRIMARY KEY, n int)", lax, f"INSERT INTO birds VALUES ({key}, 1)")
    [(published, _)] = rig.follow().rows()
    source.execute(lax, "UPDATE birds SET n = 2")
    rig.sync()

    assert rig.rows() == [(published, 2)]


def test_rows_are_found_again_by_their_published_keys(source, rig):
    columns, insert, _ = create(source, KEYABLE)
    types = {column: type_ for column, (type_, _, _) in zip(columns, KEYABLE, strict=True)}
    indexes = (f"ADD INDEX ({column}{'(9)' if type_ == 'blob' else ''}, id)" for column, type_ in types.items())
    source.execute(insert.replace("(1,", "(2,", 1), insert, f"ALTER TABLE birds {', '.join(indexes)}")

    others = types.keys() - walkable(rig.start("[tables.birds]"), columns)
    assert {types[column].partition("(")[0] for column in others} == {"enum", "set", "blob"}


def test_a_key_with_a_second_encoding_is_followed(source, rig):
    source.execute("CREATE TABLE birds (id varchar(9) CHARACTER SET cp932 PRIMARY KEY, n integer)")
    rig.follow()
    for write, rows, rescanned in (
        ("INSERT INTO birds VALUES (x'eee0', 1)", [("髙", 1)], True),
        ("UPDATE birds SET n = 2", [("髙", 2)], True),
        ("INSERT INTO birds VALUES ('鳥', 3)", [("髙", 2), ("鳥", 3)], False),
        ("DELETE FROM birds WHERE n = 2", [("鳥", 3)], True),
    ):
        source.execute(write)
        assert (rig.sync().rescanned, rig.rows()) == (rescanned, rows)


def test_a_float_has_the_fewest_digits_that_stand_for_it(source, rig):
    def single(number):
        return struct.unpack("f", struct.pack("f", float(number)))[0]

    def shortest(number):
        return next(Decimal(text) for n in range(5, 9) if single(text := f"{number:.{n}e}") == number)

    draw = random.Random(1)
    numbers = [48.85661, 0, 16777216, 1e-45, *(draw.uniform(-3, 3) * 10 ** draw.randint(-37, 38) for _ in range(500))]
    rows = ", ".join(f"({n}, {single(number):.17e})" for n, number in enumerate(numbers))
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY, grams float)", f"INSERT INTO birds VALUES {rows}")
    source.execute("INSERT INTO birds VALUES (998, 3.4028234663852886e38), (999, NULL)")

    published = dict(rig.follow().rows())
    assert (published.pop(998), published.pop(999)) == (Decimal("3.4028234663852886e38"), None)
    assert published == {n: shortest(single(number)) for n, number in enumerate(numbers)}


def test_a_point_has_its_longitude_first_and_a_patch_keeps_its_reference_system(source, rig):
    paris = "x'E6100000010100000000000000000000400000000000004840'"  # as both servers store 2°E 48°N, in system 4326
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, seen point,"
        " nest point /*!80000 SRID 4326 */ /*M! REF_SYSTEM_ID = 4326 */)",
        f"INSERT INTO birds VALUES (1, {paris}, NULL)",
    )
    assert rig.follow().rows() == [(1, "POINT(2 48)", None)]
    patch = partial(rig.sequencer.site.source.update, rig.state().spec, [1], None)

    patch({"seen": "POINT(2 48)", "nest": "POINT(2 48)"})
    with pytest.raises(RejectedChangeError):
        patch({"seen": "Paris"})
    assert source.query(f"SELECT HEX(seen) = HEX({paris}), HEX(nest) = HEX({paris}) FROM birds") == [(1, 1)]


def test_a_tinyint_1_is_a_number_if_it_is_unsigned_or_a_key(source, rig):
    source.execute(
        "CREATE TABLE kinds (id tinyint(1) PRIMARY KEY)",
        "CREATE TABLE birds (id tinyint(1), kind tinyint(1) REFERENCES kinds, legs tinyint(1) unsigned, ringed bool)",
        "INSERT INTO kinds VALUES (1); INSERT INTO birds VALUES (1, 1, 1, 1)",
    )
    rig.follow("[tables.kinds.watermark]\n[tables.birds]\npk = ['id']\n[tables.birds.watermark]")
    assert (rig.listing("kinds"), rig.listing()) == (b'{"id":1}', b'{"id":1,"kind":1,"legs":1,"ringed":true}')

    source.execute("CREATE TABLE other (id integer)", "DELETE FROM birds")
    changes = rig.sync()
    assert (ids(changes.deleted), changes.rescanned) == ([1], False)
