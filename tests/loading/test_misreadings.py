"""A value or a row changes its meaning only when the file or a setting says so."""

import csv
import datetime as dt
import io
import itertools
import re
import zipfile

import duckdb
import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gapless


def export(*cells):
    return "id\tv\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells))


def workbook(*rows, change=lambda worksheet: None):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save(saved)
    return saved.getvalue()


def with_xml_replaced(content, old, new):
    saved = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as before, zipfile.ZipFile(saved, "w") as after:
        for name in before.namelist():
            after.writestr(name, re.sub(old, new, before.read(name)))
    return saved.getvalue()


# Numbers


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("u.xlsx", workbook(["id", "v"], [1, 1.125], [2, "2,5"], [3, 3.375])),
        ("u.jsonl", '{"id":1,"v":1.125}\n{"id":2,"v":"2,5"}\n{"id":3,"v":3.375}'),
    ],
    ids=["workbook", "JSON"],
)
def test_a_value_that_is_stored_as_a_number_is_never_parsed_again(sqlite_load, name, content):
    sqlite_load("id,v\n1,0.5\n")

    sqlite_load(content, name)

    assert sqlite_load.column("v") == [1.125, 2.5, 3.375]


@pytest.mark.parametrize("other", ["1.250,50", "4,50 €", "0,125", "1.250.000", "25.12.2026"])
def test_a_point_is_in_doubt_if_any_cell_shows_decimal_commas(sqlite_load, other):
    rows = [["id", "v", "w"], *([n, "1.500", None] for n in range(300)), [300, "2.000", other]]

    assert "--decimal" in sqlite_load.warnings(workbook(*rows), "u.xlsx")
    assert sqlite_load.column("v")[0] == "1.500"


@pytest.mark.parametrize("declared", ["int", "numeric(10, 2)"])
def test_a_point_is_in_doubt_if_the_column_has_no_room_for_three_places(load, declared):
    load.source.execute(f"CREATE TABLE units (id int, v {declared})")

    assert "'2000' (pass --decimal ,)" in load.refusal(export("2.000"))
    assert "'2000' (pass --decimal ,)" in load.refusal('[{"id": 1, "v": "2.000"}]', "u.json")
    load('[{"id": 1, "v": 2.000}]', "u.json")
    assert load.column("v") == [2]


@pytest.mark.parametrize("declared", ["double precision", "numeric"])
def test_a_point_is_in_doubt_if_the_column_holds_thousands_and_no_thousandths(load, declared):
    load.source.execute(f"CREATE TABLE units (id int, v {declared})", "INSERT INTO units VALUES (0, 1250.1)")

    assert "'1500' (pass --decimal ,)" in load.refusal(export("1.500"))
    load(export("1250.5", "0.125"))
    load(export("1.500"))
    assert load.column("v") == [1.5]


@pytest.mark.parametrize(
    ("unsure", "clear", "flag"), [("1.500", "2,5", "--decimal"), ("03/04/2026", "25/12/2026", "--date-format")]
)
def test_one_file_does_not_settle_the_spelling_of_another_unnoticed(sqlite_load, unsure, clear, flag):
    (sqlite_load.folder / "a.csv").write_text(export(unsure))
    (sqlite_load.folder / "b.csv").write_text(export(clear))

    assert re.search(f"a.csv, line 2.*{flag}.*as the other files", sqlite_load.warnings(None, "*.csv"))
    (sqlite_load.folder / "a.csv").write_text(export(unsure, clear))
    assert sqlite_load.warnings(None, "*.csv") == ""


@pytest.mark.parametrize("codes", [["1.10", "1.9"], ["1.000", "2.000"], ["123 456 789", "987 654 321"]])
def test_a_key_that_looks_like_a_number_keeps_its_spelling(sqlite_load, codes):
    sqlite_load(export(*codes), pk="v")

    assert sqlite_load.column("v") == codes


@pytest.mark.parametrize("other", ["1.1", "1.9"])
def test_numbers_that_may_be_versions_are_named(sqlite_load, other):
    assert "'1.10' and '1.1' are read as the same" in sqlite_load.warnings(export(other, "1.10"))


@pytest.mark.parametrize("codes", [["612 345 678", "699 000 111"], ["192.168.100.200", "192.168.100.201"]])
def test_numbers_that_may_be_phone_numbers_or_addresses_are_named(sqlite_load, codes):
    assert f"'{codes[0]}' is read as one number" in sqlite_load.warnings(export(*codes).replace("\t", ";"))


AMOUNTS = {
    "4,50 €": 4.5,
    "$89.99": 89.99,
    "301,50-": -301.5,
    "(12.00)": -12,
    "($1,234.50)": -1234.5,
    "-$5": -5,
    "$-5": -5,
    "1.250,-": 1250,
    "EUR 1.250,5-": -1250.5,
    "Fr.5": 5,
    "CHF 1'250.50": 1250.5,
    "12.50+": 12.5,
}


@pytest.mark.parametrize("cell", AMOUNTS)
def test_an_amount_is_a_number_only_if_its_type_says_so(sqlite_load, cell):
    assert "--type v=decimal" in sqlite_load.warnings(export(cell), table="unsure")
    assert sqlite_load.rows("v", "unsure") == [(cell,)]

    assert sqlite_load.warnings(export(cell), types={"v": "decimal"}) == ""
    assert sqlite_load.column("v") == [AMOUNTS[cell]]
    assert "--type v=decimal" in sqlite_load.refusal()


def test_amounts_are_named_wherever_they_stand_and_phone_numbers_are_not(sqlite_load):
    assert "--type v=decimal" in sqlite_load.warnings(export("-", "$5", "$6"), table="dashed")
    assert "--type v=decimal" in sqlite_load.warnings('{"v": "$5"}', "u.jsonl", table="records")
    assert sqlite_load.warnings(export("+49 30 1234", "+49 40 98765")) == ""


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        (["5 €", "6", "7 EUR", "$8"], "line 5, column 'v': '$8' is in another currency"),
        (["1.500 €"], "--decimal"),
        (["R$ 1.500"], "--decimal"),
        (["(-5)"], "not a number"),
        (["12%"], "not a number"),
        (["5 CR"], "not a number"),
    ],
)
def test_an_amount_that_is_in_doubt_is_refused(sqlite_load, cells, named):
    assert named in sqlite_load.refusal(export(*cells), types={"v": "decimal"})


def test_sqlite_is_not_left_to_turn_a_code_into_a_number(sqlite_load):
    sqlite_load.source.execute("CREATE TABLE units (id int, v STRING)")

    assert "'00601' would lose a digit" in sqlite_load.refusal(export("601", "00601"))


@pytest.mark.parametrize(
    ("declared", "fits", "rounded"),
    [("real", "0.1", "0.123456789"), ("timestamp(0)", "2026-03-04 10:00:01", "2026-03-04 10:00:00.6")],
)
def test_postgres_is_not_left_to_round(postgres_load, declared, fits, rounded):
    postgres_load.source.execute(f"CREATE TABLE units (id int, v {declared})")

    assert "line 3, column 'v'" in postgres_load.refusal(export(fits, rounded))


# Dates


def test_a_date_of_digits_that_has_lost_its_zero_is_refused(sqlite_load):
    options = {"date_format": "%d%m%Y", "types": {"v": "date"}}

    assert "line 3" in sqlite_load.refusal(export("01122026", "1122026"), **options)
    sqlite_load(export("01122026"), **options)
    assert sqlite_load.column("v") == ["2026-12-01"]


def test_a_format_that_iso_8601_would_overrule_is_refused(sqlite_load):
    assert "ISO 8601" in sqlite_load.refusal(export("2026-03-04", "2026-25-12"), date_format="%Y-%d-%m")


def test_the_end_of_an_appointment_is_not_an_offset(sqlite_load):
    sqlite_load("id,slot,zoned\n1,2026-03-04 10:00-11:00,2026-03-04 10:00-05:00\n")

    assert sqlite_load.rows() == [(1, "2026-03-04 10:00-11:00", "2026-03-04T15:00:00Z")]


# Rows


@pytest.mark.parametrize("delimiter", "\t,;")
def test_two_stray_quotes_do_not_swallow_the_rows_between_them(sqlite_load, delimiter):
    titles = ['"Big', "b", 'Single 12"', "d"]
    content = export(*titles).replace("\t", delimiter)

    assert re.search("line 2: .* line 4.*--quote none", sqlite_load.refusal(content))
    assert sqlite_load(content, table="quoted", quote='"').rows == 2
    sqlite_load(content, quote="none")
    assert sqlite_load.column("v") == titles


def test_an_address_of_several_lines_is_one_cell(sqlite_load):
    assert sqlite_load.warnings('id,v\n1,"5 Main St\nSpringfield"\n') == ""
    assert "--quote" in sqlite_load.warnings('id,v\n1,"5 Main St\nSpringfield, IL"\n')
    assert sqlite_load.column("v") == ["5 Main St\nSpringfield, IL"]


@pytest.mark.parametrize(
    "value", ["2026-03-04", "12.50", "$5", "4.50 EUR", "ada@example.com", "true", "4 Mar 2026", "Mar 4 2026", "1990"]
)
def test_a_first_row_of_values_is_not_taken_for_the_header(sqlite_load, value):
    content = f"Ada,{value}\nBob,{value}\n"

    assert "--header" in sqlite_load.refusal(content)
    assert sqlite_load(content, header=["name", "v"]).rows == 2
    assert "is a header" in sqlite_load.refusal(f"name,v\n{content}", header=["name", "v"])


@pytest.mark.parametrize("first", ["Ada,A-17", "# Exported by Ada, today"])
def test_a_first_row_that_may_be_no_header_is_named(sqlite_load, first):
    assert "--skip 0" in sqlite_load.warnings(f"{first}\nBob,B-22\n")


def test_two_delimiters_that_fit_alike_are_named(sqlite_load):
    content = "Name, first;Sum, EUR\nRoy, Ada;1,5\n"

    assert "--delimiter" in sqlite_load.warnings(content, table="unsure")
    assert sqlite_load.warnings(content, delimiter=";") == ""
    assert sqlite_load.rows() == [("Roy, Ada", 1.5)]


def test_years_may_head_columns_and_are_confirmed_by_the_table(sqlite_load):
    content = "region,2025,2026\nNorth,15,17.5\n"

    assert "--skip 0" in sqlite_load.warnings(content)
    assert sqlite_load.warnings(content) == ""


@pytest.mark.parametrize("delimiter", ";|\t")
def test_one_column_is_not_split_at_what_its_values_hold(sqlite_load, delimiter):
    values = [f"blue{delimiter}green", f"red{delimiter}pink", f"tan{delimiter}grey"]
    content = "\n".join(["tags", *values])

    assert "--delimiter none" in sqlite_load.refusal(content)
    sqlite_load(content, delimiter="none")
    assert sqlite_load(content).added == 0
    assert sqlite_load.rows() == [(value,) for value in values]


FOOTERS = {
    "label": ("Total,,30\n", 1),
    "german": ("Summe:,x,30\n", 1),
    "label with more words": ("Total of 2 units,x,30\n", 1),
    "label in another column": (",Grand total,31\n", 1),
    "no label": (",,30\n", 1),
    "a word that we do not know": ("Yhteensä,,30\n", 1),
    "totals and a note": ("Total,,30\n,,\nSource: the ledger,,\n", 2),
    "a note": ("\nSource: the ledger,,\n", 1),
}


@pytest.mark.parametrize("case", FOOTERS)
def test_totals_and_notes_are_refused_until_a_flag_says_what_they_are(sqlite_load, case):
    footer, rows = FOOTERS[case]
    content = f"id,name,v\n1,a,10\n2,b,20\n{footer}"

    assert f"pass --skip-footer {rows}." in sqlite_load.refusal(content)
    assert sqlite_load.warnings(content, skip_footer=rows) == ""
    assert sqlite_load.rows() == [(1, "a", 10), (2, "b", 20)]
    assert sqlite_load(content, table="kept", skip_footer=0).rows == 2 + rows


def test_a_workbooks_totals_and_a_short_last_line_can_be_left_out(sqlite_load):
    book = workbook(["id", "v"], [1, 1.5], [2, 2.25], [None, 3.75])
    for name, content in (("u.xlsx", book), ("u.txt", "id|v\n1|1.5\n2|2.25\n(2 rows)\n\n")):
        assert "--skip-footer" in sqlite_load.refusal(content, name)
        sqlite_load(content, name, skip_footer=1)
        assert sqlite_load.rows() == [(1, 1.5), (2, 2.25)]


@pytest.mark.parametrize("last", ["Total Wine,7", ",7", "Total,30\nc,5"])
def test_a_row_that_only_may_be_totals_is_loaded_and_named(sqlite_load, last):
    assert "line 4 looks like a row of totals" in sqlite_load.warnings(f"name,v\na,10\nb,20\n{last}\n")


def test_a_second_header_is_left_out(sqlite_load):
    assert "line 3 repeats the header" in sqlite_load.warnings("name,v\na,10\nname,v\nb,20\n")
    assert sqlite_load.rows() == [("a", 10), ("b", 20)]


def test_a_repeated_name_gets_a_number_that_is_free(sqlite_load):
    assert "is called 'City_3'" in sqlite_load.warnings("id,city,City,city_2\n1,a,b,c\n")
    assert sqlite_load.rows("city, city_3, city_2") == [("a", "b", "c")]


def test_names_that_postgres_would_not_take_are_cut_and_match_again_in_any_order(postgres_load):
    first, second = "é" * 40 + "1", "é" * 40 + "2"

    assert "is called" in postgres_load.warnings(f"id,{first},{second},xmin\n1,a,b,c\n", pk="id")
    assert postgres_load.source.columns("units") == ["id", "é" * 31, "é" * 30 + "_2", "xmin_2"]
    again = postgres_load(f"xmin,{second},{first},id\nc,b,a,1\n", types={first: "text"})
    assert (again.changed, len(again.warnings)) == (0, 1)  # that the table is not served


def test_there_is_one_warning_of_each_kind_and_it_names_its_columns(sqlite_load):
    names = [f"c{n}" for n in range(235)]
    sqlite_load.configure("[tables.units]")

    empty, nulls = sqlite_load(f"a,b,{','.join(names)}\n1,NULL{',' * 235}\nNA,2{',' * 235}\n").warnings

    assert re.findall("'(c[0-9]+)'", empty) == names and "'NA' or 'NULL' is read as null in 'a', 'b'" in nulls


# Formats


def test_a_workbooks_durations_read_as_they_are_shown(sqlite_load):
    lengths = [dt.timedelta(hours=37.5), dt.timedelta(minutes=-90), dt.timedelta(seconds=1.5)]

    sqlite_load(workbook(["id", "v"], *enumerate(lengths)), "u.xlsx")

    assert sqlite_load.column("v") == ["37:30:00", "-1:30:00", "0:00:01.5"]


FORMULA = workbook(["id", "v"], [1, "=1+1"])
POSTAL_CODE = workbook(["id", "v"], [1, 601], change=lambda cells: setattr(cells["B2"], "number_format", "00000"))
DOUBTFUL = {
    "a number that is padded": (POSTAL_CODE, "zeros in front"),
    "a formula with no value": (FORMULA, "never calculated"),
    "a formula with a placeholder": (with_xml_replaced(FORMULA, rb"<v ?/>|<v></v>", b"<v>0</v>"), "never calculated"),
    "a long id": (workbook(["id", "v"], [1, 1234567890123456789]), "over 15 digits"),
    "an old date": (workbook(["id", "v"], [1, dt.date(1850, 1, 1)]), "before 1900"),
    "merged cells": (workbook(["id", "v"], [1, "a"], [2], change=lambda cells: cells.merge_cells("B2:B3")), "merged"),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_cell_that_may_not_be_what_its_author_saw_is_named(sqlite_load, case):
    content, reason = DOUBTFUL[case]

    assert re.search(f"cell B2 [^.]*{reason}.* the column 'v'", sqlite_load.warnings(content, "u.xlsx"))


def test_a_workbook_is_read_though_its_zip_headers_differ(sqlite_load):
    content = bytearray(workbook(["id", "v"], [1, "a"]))
    for part in zipfile.ZipFile(io.BytesIO(content)).infolist():
        content[part.header_offset + 10] ^= 1  # its time of day

    sqlite_load(bytes(content), "u.xlsx")

    assert sqlite_load.rows() == [(1, "a")]


def test_a_nan_is_one_whatever_its_sign(load):
    query = "SELECT * FROM (VALUES (1, -('nan'::double)), (2, 'nan'::double), (3, 1.5)) AS t (id, v)"
    duckdb.sql(query).write_parquet(str(load.folder / "u.parquet"))

    load(name="u.parquet")

    assert list(map(str, load.column("v"))) == [*["nan" if load.source.engine == "postgres" else "None"] * 2, "1.5"]


@pytest.mark.parametrize("printed", ["89.98999999999999", "89.989999999999995", "0.30000000000000004"])
def test_a_float_that_is_printed_in_full_stays_a_number(sqlite_load, printed):
    assert sqlite_load.warnings(export(printed, "7.05")) == ""
    assert sqlite_load.column("v") == [float(printed), 7.05]


def test_a_calculated_formula_gives_its_value(sqlite_load):
    assert sqlite_load.warnings(with_xml_replaced(FORMULA, rb"<v ?/>|<v></v>", b"<v>2</v>"), "u.xlsx") == ""
    assert sqlite_load.column("v") == [2]


def test_a_parquet_decimal_that_would_be_rounded_is_refused(sqlite_load):
    path = sqlite_load.folder / "u.parquet"
    with duckdb.connect() as db:
        db.sql("SELECT 1 AS id, 1.5::DECIMAL(38, 1) AS v").write_parquet(str(path))
    # DuckDB writes no wider decimal, so change the precision in the schema, where it stands twice.
    path.write_bytes(path.read_bytes().replace(b"\x15\x02\x15\x4c", b"\x15\x02\x15\x4e"))

    assert "over 38 digits in the column 'v'" in sqlite_load.refusal(None, "u.parquet")
    sqlite_load(None, "u.parquet", types={"v": "float"})
    assert sqlite_load.column("v") == [1.5]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("u.json", '[{"v": NaN}]', "no NaN"),
        ("u.json", '[{"v": 1,}]', "no comma after"),
        ("u.json", '[\n{"v": 1},\n]', "line 3, is not valid JSON: JSON allows no comma"),
        ("u.json", '// export\n[{"v": "http://a"}]', "no comments"),
        ("u.json", "[{'v': 1}]", "double quotes"),
        ("u.json", "[{v: 1}]", "around a field's name"),
        ("u.json", '[{"v": "it\'s", "w": None}]', "lower case"),
        ("u.json", '[{"v": 007}]', "start with a zero"),
        ("u.json", '[{"v": "C:\\data"}]', "lone backslash"),
        ("u.json", '[{"v": "a\nb"}]', "does not end on its line"),
        ("u.jsonl", '{"v": -Infinity}', "no NaN or Infinity"),
        ("u.jsonl", '[{"v": 1}]', "the ending .json"),
        ("u.jsonl", '[\n{"v": 1}\n]', "the ending .json"),
        ("u.jsonl", '{\n"v": 1\n}', "the ending .json"),
        ("u.jsonl", '{"v": 1},\n{"v": 2}', "no comma after a line"),
        ("u.jsonl", '{"v": "\\ud83d"}', "half of a character"),
    ],
)
def test_an_everyday_mistake_in_json_is_named(sqlite_load, name, content, cause):
    assert cause in sqlite_load.refusal(content, name)


def test_a_json_object_of_columns_is_not_taken_for_a_row_unnoticed(sqlite_load):
    assert "loaded as one row" in sqlite_load.warnings('{"id": {"0": 1, "1": 2}, "v": {"0": "a", "1": "b"}}', "u.json")


def test_a_json_name_that_is_given_twice_is_named(sqlite_load):
    assert "line 2: an object has one name twice" in sqlite_load.warnings('{"v":"a:b"}\n{"v":"a","v":"b"}', "u.jsonl")


# What a writer wrote is what gets loaded, unless a message says otherwise.

WORDS = st.text("ab1.,;|\t\n\"'$-", min_size=1, max_size=6).map(lambda text: f"x{text}x")
COLUMNS = st.one_of(
    st.lists(st.none() | values, min_size=3, max_size=3)
    for values in (
        st.integers(-(10**14), 10**14),
        st.integers(-(10**7), 10**7).map(lambda thousandths: thousandths / 1000),
        st.booleans(),
        st.dates(dt.date(1901, 1, 1)),
        st.datetimes(dt.datetime(1901, 1, 1), dt.datetime(2100, 1, 1)).map(lambda at: at.replace(microsecond=0)),
        WORDS,
        st.integers(0, 999).map("0{}".format),
    )
)


def write_csv(path, rows, delimiter):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "a", "b"), *rows])


def write_with_duckdb(path, rows, _):
    with duckdb.connect(config={"threads": 1}) as db:
        query = "SELECT unnest($1) AS id, unnest($2) AS a, unnest($3) AS b"
        db.execute(f"COPY ({query}) TO '{path}'", [list(column) for column in zip(*rows, strict=True)])


WRITERS = {
    "csv.csv": write_csv,
    "openpyxl.xlsx": lambda path, rows, _: path.write_bytes(workbook(("id", "a", "b"), *rows)),
    **{f"duckdb.{ending}": write_with_duckdb for ending in ("csv", "jsonl", "parquet")},
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_a_writer_wrote_is_loaded_or_a_message_names_the_flag(sqlite_load, name):
    tables, exact = (f"t{n}" for n in itertools.count()), []

    def plain(value):
        return value.isoformat().removesuffix("T00:00:00") if isinstance(value, dt.date) else value

    @given(COLUMNS, COLUMNS, st.sampled_from(",;\t|"))
    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    def check(a, b, delimiter):
        rows, table = list(zip(range(3), a, b, strict=True)), next(tables)
        WRITERS[name](sqlite_load.folder / name, rows, delimiter)
        try:
            message = sqlite_load.warnings(None, name, table=table)
        except gapless.GaplessError as error:
            assert "--quote" in str(error)
            return
        loaded = [
            [cell.removesuffix("T00:00:00") if isinstance(cell, str) else cell for cell in row]
            for row in sqlite_load.rows(table=table)
        ]
        exact.append(loaded == [list(map(plain, row)) for row in rows])
        assert exact[-1] or "--decimal" in message

    check()
    assert sum(exact) >= 20
