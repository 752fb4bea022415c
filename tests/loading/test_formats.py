"""JSON, JSON Lines, Parquet and workbooks."""

import datetime as dt
import gzip
import json
from decimal import Decimal

import duckdb
import openpyxl
import pytest

CSV = "id,zip,rent,since,let\n1,00601,1234.5,2024-03-04,true\n2,10115,,2024-12-25,false\n"
RECORDS = [
    {"id": 1, "zip": "00601", "rent": 1234.5, "since": "2024-03-04", "let": True},
    {"id": 2, "zip": "10115", "since": "2024-12-25", "let": False},
]
GRID = [
    ["id", "zip", "rent", "since", "let"],
    [1, "00601", 1234.5, dt.date(2024, 3, 4), True],
    [2, "10115", None, dt.date(2024, 12, 25), False],
]


def save_workbook(path, **worksheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in worksheets.items():
        worksheet = book.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    book.save(path)


def save_parquet(path, query):
    with duckdb.connect() as db:
        db.sql(query).write_parquet(str(path))


def test_every_format_gives_the_same_table(load):
    lines = "".join(f"{json.dumps(record)}\r\n\r\n" for record in RECORDS)
    files = {
        "a.json": "\ufeff" + json.dumps(RECORDS, indent=2),
        "wrapped.json": json.dumps({"count": 2, "errors": [], "data": RECORDS}),
        "lines.json": lines,
        "a.jsonl.gz": gzip.compress(lines.encode()),
        "a[1]*.parquet": None,
        "a.xlsx": None,
    }
    save_workbook(load.folder / "a.xlsx", Units=[[], [None, "Rent roll"], *([None, *row] for row in GRID)])
    save_parquet(
        load.folder / "a[1]*.parquet",
        "FROM (VALUES (1, '00601', 1234.5, DATE '2024-03-04', true), (2, '10115', NULL, '2024-12-25', false))"
        " AS t (id, zip, rent, since, let)",
    )
    load(CSV, pk="id")

    for number, (name, content) in enumerate(files.items()):
        load(content, name, table=f"t{number}")
        assert repr(load.rows(table=f"t{number}")) == repr(load.rows()), name
        again = load(None, name)
        assert (again.added, again.changed, again.removed) == (0, 0, 0), name


def test_json_keeps_its_strings_its_nesting_and_fields_that_appear_late(load):
    records = [{"id": n, "code": str(n)} for n in range(30)] + [{"ID": 30, "code": " ", "tags": {"a": [1, None]}}]

    load(json.dumps(records), "units.json")

    assert load.rows()[-2:] == [(29, "29", None), (30, " ", '{"a":[1,null]}')]


def test_json_numbers_keep_every_digit(load):
    load('[{"big": 18446744073709551617, "fine": 0.12345678901234567890123}]', "units.json")

    [row] = load.source.query("SELECT big, fine FROM units")
    assert list(map(Decimal, row)) == [2**64 + 1, Decimal("0.12345678901234567890123")]


def test_a_json_field_of_numbers_and_strings_is_text_with_a_warning(sqlite_load):
    assert "mixes strings" in sqlite_load.warnings('{"id":1,"v":1.50}\n{"id":2,"v":"x"}', "units.jsonl")
    assert sqlite_load.column("v") == ["1.50", "x"]


def test_an_empty_json_array_can_empty_the_table(sqlite_load):
    sqlite_load(CSV)

    assert "--allow-shrink" in sqlite_load.refusal("[]", "units.json")
    assert sqlite_load("[]", "units.json", allow_shrink=True).removed == 2


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("u.json", '[{"id": 1},', "not a whole JSON"),
        ("u.json", '[{"id": 1}, {"id" 2}]', "near record 2"),
        ("u.json", '[{"id": 1}][{"id": 2}]', "Cannot read u.json"),
        ("u.json", '[{"id": 1}, 2]', "record 2: a row must be an object"),
        ("u.json", '{"a": [{"id": 1}], "b": [{"id": 1}]}', "several lists"),
        ("u.json", '[{"id": ' + "[" * 50_000 + "]" * 50_000 + "}]", "100 levels"),
        ("u.jsonl", '{"id": ' + "[" * 100 + "]" * 100 + "}", "100 levels"),
        ("u.jsonl", '{"id": 1}\n\n{"id": ', "line 3"),
        ("u.jsonl", '{"id": 1, "ID": 2}', "differs only in case"),
        ("u.jsonl", '{"id": "\\ud800"}', "line 1"),
        ("u.parquet", "id\n1\n", "Cannot read u.parquet as Parquet"),
        ("u.xlsx", "id\n1\n", "Cannot read u.xlsx as a workbook"),
        ("u.xls", "id\n1\n", "Save or unpack it as"),
    ],
    ids=lambda part: part[:20],
)
def test_a_file_that_is_not_what_it_claims_is_refused(sqlite_load, name, content, named):
    assert named in sqlite_load.refusal(content, name)


def test_parquet_types_carry_over(load):
    save_parquet(
        load.folder / "units.parquet",
        """SELECT 1 AS id, '12' AS code, '\\x00\\xff'::BLOB AS raw, 0.1::DOUBLE AS ratio, {'a': [1]} AS nested,
                  TIMESTAMPTZ '2024-03-04 10:00:00+02' AS seen, TIMESTAMP '2024-03-04 10:00:00' AS due, '' AS blank""",
    )

    load(None, "units.parquet")

    assert load.rows() == [(1, "12", b"\0\xff", 0.1, '{"a":[1]}', "2024-03-04T08:00:00Z", "2024-03-04T10:00:00", "")]


def test_a_workbook_with_two_tables_needs_sheet(sqlite_load):
    save_workbook(sqlite_load.folder / "u.xlsx", Notes=[["Read me"]], July=GRID[:2], August=GRID)

    assert "--sheet" in sqlite_load.refusal(None, "u.xlsx")
    assert "'August'" in sqlite_load.refusal(None, "u.xlsx", sheet="Augst")
    assert sqlite_load(None, "u.xlsx", sheet="august").rows == 2


def test_a_page_of_notes_is_not_taken_for_the_table(sqlite_load):
    save_workbook(sqlite_load.folder / "u.xlsx", Notes=[["Read me"], ["first"]], Units=GRID)

    assert "only the worksheet 'Units'" in sqlite_load.warnings(None, "u.xlsx")


def test_a_workbook_mixes_real_numbers_with_typed_ones(sqlite_load):
    save_workbook(sqlite_load.folder / "u.xlsx", Units=[["id", "v"], [1, 12.345], [2, "1.234,5"], [3, "#DIV/0!"]])

    assert "cell B4" in sqlite_load.warnings(None, "u.xlsx", decimal=",")
    assert sqlite_load.column("v") == [12.345, 1234.5, None]


def test_a_misfit_in_a_workbook_is_named_by_its_row(sqlite_load):
    sqlite_load("id,v\n1,5\n")
    save_workbook(sqlite_load.folder / "u.xlsx", Units=[[], [], ["id", "v"], [1, 5], [2, "lots"]])

    assert "row 5, column 'v'" in sqlite_load.refusal(None, "u.xlsx")


def test_a_worksheet_with_a_far_stray_cell_is_refused_before_it_is_read(sqlite_load):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD90000"] = "id", "stray"
    book.save(sqlite_load.folder / "u.xlsx")

    assert "XFD90000" in sqlite_load.refusal(None, "u.xlsx")
