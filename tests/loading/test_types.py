"""How a column's type and spelling are judged, and how the table's types hold afterwards."""

from decimal import Decimal

import pytest


def export(*cells, delimiter=","):
    return f"id{delimiter}v\n" + "".join(f'{n}{delimiter}"{cell}"\n' for n, cell in enumerate(cells))


def typed(values):
    return [(type(value), value) for value in values]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-20", "", "9223372036854775807"], [1, -20, None, 2**63 - 1]),
        (["1", "2.50", "1.5e-3", ".5", "\N{MINUS SIGN}4"], [1.0, 2.5, 0.0015, 0.5, -4.0]),
        (["12.500", "1.250"], [12.5, 1.25]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1 234.5", "1'000"], [1234.5, 1000.0]),
        (["2024-03-04", ""], ["2024-03-04", None]),
        (["04/03/2024", "25/12/2024"], ["2024-03-04", "2024-12-25"]),
        (["3/4/2024", "12/25/2024"], ["2024-03-04", "2024-12-25"]),
        (["04.03.2024", "2024-12-25"], ["2024-03-04", "2024-12-25"]),
        (["4 MAY 2024", "25 December 2024"], ["2024-05-04", "2024-12-25"]),
        (["12/25/2024 1:05 PM", "12/26/2024 12:00 am"], ["2024-12-25T13:05:00", "2024-12-26T00:00:00"]),
        (["2024-03-04", "2024-03-04 10:00:00.25"], ["2024-03-04T00:00:00", "2024-03-04T10:00:00.250000"]),
        (["2024-03-04T10:00:00+02:00", "2024-03-04 10:00Z"], ["2024-03-04T08:00:00Z", "2024-03-04T10:00:00Z"]),
    ],
    ids=lambda cells: cells[0],
)
def test_values_are_read_in_their_common_spellings(load, cells, expected):
    assert load.warnings(export(*cells)) == ""
    assert typed(load.column("v")) == typed(expected)


@pytest.mark.parametrize(
    "cells",
    [["10115", "00601"], ["1", "18446744073709551616"], ["+4930123456"], ["12E3", "44E1"], ["NA", "DE"], ["yes", "no"]],
    ids=lambda cells: cells[-1],
)
def test_codes_and_long_ids_stay_text(sqlite_load, cells):
    assert sqlite_load.warnings(export(*cells)) == ""
    assert sqlite_load.column("v") == cells


def test_a_leading_zero_on_the_last_line_keeps_the_column_text(sqlite_load):
    sqlite_load(export(*range(10000, 40000), "00601"))

    assert sqlite_load.column("v")[-2:] == ["39999", "00601"]


@pytest.mark.parametrize(
    ("content", "flag", "options", "settled"),
    [
        (export("12.500", delimiter=";"), "--decimal", {"decimal": ","}, 12500),
        (export("12.500", delimiter=";"), "--decimal", {"decimal": "."}, 12.5),
        ("id\tv\tw\n1\t12.500\t1,5\n", "--decimal", {"decimal": ","}, 12500),
        (export("1,234"), "--decimal", {"decimal": "."}, 1234),
        (export("1.355,90"), "--decimal", {"decimal": ","}, 1355.9),
        (export("03/04/2026"), "--date-format", {"date_format": "%d/%m/%Y"}, "2026-04-03"),
        (export("03/04/2026 10:30"), "--date-format", {"date_format": "%m/%d/%Y"}, "2026-03-04T10:30:00"),
        (export("03/04/2026 10:30"), "--date-format", {"date_format": "%m/%d/%Y %H:%M"}, "2026-03-04T10:30:00"),
        (export("25/12/26"), "--date-format", {"date_format": "%d/%m/%y"}, "2026-12-25"),
    ],
)
def test_what_is_ambiguous_stays_text_until_a_flag_settles_it(sqlite_load, content, flag, options, settled):
    warning = sqlite_load.warnings(content, table="unsure")
    [(kept,)] = sqlite_load.rows("v", "unsure")
    assert flag in warning and "line 2, column 'v'" in warning and repr(kept) in warning and kept in content

    assert sqlite_load.warnings(content, **options) == ""
    assert typed(sqlite_load.column("v")) == typed([settled])


def test_a_typed_column_refuses_what_is_ambiguous(sqlite_load):
    sqlite_load("id;n;day\n1;5;2026-01-01\n")

    assert "--decimal" in sqlite_load.refusal("id;n;day\n1;12.500;2026-01-01\n")
    assert "--date-format" in sqlite_load.refusal("id;n;day\n1;5;03/04/2026\n")


def test_one_stray_cell_is_named_when_it_makes_a_column_text(sqlite_load):
    assert "line 4, column 'v': 'about 3'" in sqlite_load.warnings(export("1", "2", "about 3"))
    assert sqlite_load.column("v") == ["1", "2", "about 3"]


def test_na_among_numbers_is_null_and_is_reported(sqlite_load):
    assert "'NA' is read as null in 'v'" in sqlite_load.warnings(export("1", "NA"))
    assert sqlite_load.column("v") == [1, None]


def test_true_and_false_make_a_boolean_column(load):
    load(export("TRUE", "false"), pk="id")

    assert load(export("yes", "0")).changed == 0
    assert load.column("v") == [True, False]


def test_a_key_that_passed_through_a_data_frame_is_still_an_integer(sqlite_load):
    sqlite_load("id,price\n1.0,12.00\n", pk="id")

    assert typed(sqlite_load.rows()[0]) == typed([1, 12.0])


def test_no_digit_of_a_long_decimal_is_lost(load):
    digits = "12345678901234567890.123"
    load(export(digits))

    assert Decimal(load.source.query("SELECT v FROM units")[0][0]) == Decimal(digits)


@pytest.mark.parametrize(
    ("first", "misfit", "reason"),
    [
        ("1", "lots", "not a whole number"),
        ("1", "1.5", "not a whole number"),
        ("1", "00601", "would lose a zero"),
        ("1", "9223372036854775808", "too large"),
        ("1", "inf", "not a whole number"),
        ("true", "maybe", "not true or false"),
        ("2024-01-01", "2024-02-30", "not a date"),
        ("2024-01-01", "2024-01-01 10:00", "time of day"),
        ("2024-01-01 10:00", "2024-01-01 10:00+02:00", "offset"),
        ("2024-01-01 10:00", "2024-01-01 10:00:00.123456789", "microsecond"),
    ],
)
def test_the_tables_types_hold_and_a_misfit_is_named(sqlite_load, first, misfit, reason):
    sqlite_load(export(first))
    before = sqlite_load.rows()

    message = sqlite_load.refusal(export(first, misfit))

    assert f"line 3, column 'v': '{misfit}'" in message and reason in message
    assert sqlite_load.rows() == before


def test_a_text_column_stays_text_when_a_file_has_only_digits(load):
    load(export("00601"))
    load(export("10115"))

    assert load.column("v") == ["10115"]


def test_type_decides_a_new_column_but_does_not_change_one(load):
    load(
        "id,zip,month,day\n1,10115,07,20260304\n",
        types={"ZIP": "text", "month": "Integer", "day": "date"},
        date_format="%Y%m%d",
    )

    assert load.rows() == [(1, "10115", 7, "2026-03-04")]
    assert "does not change" in load.refusal(types={"zip": "integer"})


@pytest.mark.parametrize(
    ("cell", "declared", "reason"),
    [
        ("0.005", "numeric(8, 2)", "rounded to 2"),
        ("0.12345678901234567890", "double precision", "more digits"),
        ("70000", "smallint", "out of range"),
        ("long", "varchar(3)", "too long"),
        ("nope", "uuid", "invalid input"),
        ("a\0b", "text", "NUL"),
    ],
)
def test_postgres_neither_rounds_nor_refuses_without_naming_the_cell(postgres_load, cell, declared, reason):
    postgres_load.source.execute(f"CREATE TABLE units (id int PRIMARY KEY, v {declared})")

    message = postgres_load.refusal(f"id,v\n1,\n\n2,{cell}\n3,\n")

    assert "line 4, column 'v'" in message and reason in message
