"""CSV as people and programs really save it."""

import csv
import gzip
import io
import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

CLEAN = "id,city,rent\n1,Köln,1234.5\n2,Ulm,\n"
ROWS = [(1, "Köln", 1234.5), (2, "Ulm", None)]
SAVED = {
    "bom before a quote": '\ufeff"id","city","rent"\n"1","Köln","1234.5"\n"2","Ulm",""',
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons and decimal commas": "id;city;rent\n1;Köln;1.234,50\n2;Ulm;\n",
    "excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Rent roll\n\n" + CLEAN,
    "title with a comma": "Rent roll, July\n" + CLEAN,
    "title as wide as the table": "Rent roll, July 5, 2026\n\n" + CLEAN,
    "details of the export": "Exported by,Ann\nOn,2026-07-05\n\n" + CLEAN,
    "title padded with commas": "Rent roll,,\n,,\n" + CLEAN,
    "blank rows": "\n\nid,city,rent\n\n1,Köln,1234.5\n  \n,,\n2,Ulm,\n\n",
    "blanks in quotes": '" "," "," "," "\n' + CLEAN.replace("\n", ',"  "\n'),
    "spaces": ' id , city , rent\n1, "Köln", 1234.5 \n2 , Ulm , \n',
    "a delimiter ends each line": CLEAN.replace("\n", ",\n"),
    "a delimiter ends only the rows": "id,city,rent\n1,Köln,1234.5,\n2,Ulm,,\n",
    "thousands": 'id,city,rent\n1,Köln,"1,234.50"\n2,Ulm,\n',
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_gives_the_same_table_as_a_clean_one(sqlite_load, content):
    sqlite_load(content, pk="id")

    assert (sqlite_load.source.columns("units"), sqlite_load.rows()) == (["id", "city", "rent"], ROWS)
    assert sqlite_load(CLEAN).changed == 0


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.replace(",", "~"), {"delimiter": "~"}),
        (CLEAN.replace(",", "\t"), {"delimiter": "tab"}),
        ("exported,by,me\n\n" + CLEAN, {"skip": 2}),
        (gzip.compress(CLEAN.encode()), {"name": "units [copy].CSV.gz"}),
    ],
    ids=["cp1252", "utf-16", "tildes", "tabs", "skip", "gzip"],
)
def test_options_say_what_cannot_be_judged(sqlite_load, content, options):
    assert sqlite_load.warnings(content, **options) == ""
    assert sqlite_load.rows() == ROWS


def test_lines_above_the_header_are_not_left_out_silently(sqlite_load):
    assert "line 3 is taken as the header" in sqlite_load.warnings("Rent roll, July\n\nid,a,b,c\n1,2,3,4\n")


@pytest.mark.parametrize("rows", ["\nAnn,none\nBob,some\n", "\nAnn,n/a\nBob,5\n", "Ann,5\n\nBob,none\nCy,6\n"])
def test_a_row_of_words_after_a_blank_line_is_not_taken_for_the_header(sqlite_load, rows):
    assert sqlite_load(f"name,rent\n{rows}").rows == len(rows.split())


def test_commas_in_a_semicolon_file_do_not_split_it(sqlite_load):
    sqlite_load("id;who\n1;Doe, Jane, Dr\n2;Roe, Rick, Mr\n")

    assert sqlite_load.column("who") == ["Doe, Jane, Dr", "Roe, Rick, Mr"]


def test_the_unnamed_index_of_a_data_frame_is_kept(sqlite_load):
    assert "column_1" in sqlite_load.warnings(",city,rent\n0,Ulm,5\n1,Bonn,6\n")
    assert sqlite_load.rows("column_1, city") == [(0, "Ulm"), (1, "Bonn")]


REFUSED = {
    "no bytes": (b"", ["is empty"]),
    "long row": (CLEAN + "3,Bonn,5,surplus\n", ["line 4", "after column 'rent'"]),
    "shifted row": (CLEAN + "3,Bonn, Beuel,\n", ["line 4"]),
    "short row": (CLEAN + "3,Bo", ["line 4", "before column 'rent'"]),
    "after a quoted line break": ('id,city,rent\n1,"a\nb",1\n\n2,Ulm,lots\n', ["line 5", "'rent'", "'lots'"]),
    "open quote": (CLEAN + '3,"Bonn,5\n4,Kiel,6\n', ["line 4", "never closes"]),
    "stray quote": (CLEAN + '3,"Bo"nn,5\n', ["line 4", "closing quote"]),
    "cp1252": (b"id,city,rent\n" + b"1,Ulm,1\n" * 5000 + b"2,K\xf6ln,1\n", ["line 5002", "--encoding"]),
    "utf-16": (CLEAN.encode("utf-16"), ["--encoding"]),
    "utf-16 with no mark": ("id,city,rent\n".encode("utf-16-le"), ["--encoding"]),
    "no header": ("1,Köln,1234.5\n2,Ulm,\n", ["line 1", "names of the columns"]),
    "unnamed column": ("id,,city,rent\n1,x,Ulm,2\n", ["line 2, column 2", "no name"]),
    "escaped quote": (CLEAN + '3,"The \\"Best\\" Reel",5\n', ["line 4", "--escape backslash"]),
    "too wide": (",".join(f"c{n}" for n in range(1001)), ["1,000 columns"]),
    "endless line": ("id,city,rent\n1,a," + "9" * 16_000_000, ["line 2", "16,000,000"]),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_broken_file_is_refused_by_line_and_changes_nothing(sqlite_load, case):
    content, named = REFUSED[case]
    sqlite_load(CLEAN, pk="id")

    message = sqlite_load.refusal(content)

    assert [part for part in named if part not in message] == [], message
    assert sqlite_load.rows() == ROWS


def test_a_gzip_file_that_is_cut_short_is_refused(sqlite_load):
    assert "cut short" in sqlite_load.refusal(gzip.compress(CLEAN.encode())[:-6], "units.csv.gz")


def test_any_text_survives_any_dialect(sqlite_load):
    tables = (f"t{n}" for n in itertools.count())
    cell = st.text("ab,;|\t\"'\r\n é\\", min_size=1, max_size=6)

    @given(st.lists(st.tuples(cell, cell), max_size=5), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]))
    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    def check(pairs, delimiter, ending):
        rows, file, table = [(n, *pair) for n, pair in enumerate(pairs)], io.StringIO(), next(tables)
        writer = csv.writer(file, delimiter=delimiter, lineterminator=ending, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([("id", "a", "b"), *rows])
        sqlite_load(file.getvalue(), table=table)
        assert sqlite_load.rows(table=table) == rows

    check()


def test_spaces_inside_quotes_stay_in_text_and_mean_nothing_in_other_types(load):
    load('id," name ",note,day\n" 1 "," a ", b ," 2026-12-25"\n2,  "x "" y "," ","  "\n', pk="id")

    assert load.rows("id, name, note, day") == [(1, " a ", "b", "2026-12-25"), (2, 'x " y ', " ", None)]
    assert "line 2, column 'v': 'lots'" in load.warnings('id,v\n1," lots "\n2,5\n3,6\n', table="other")


ESCAPED = {
    "postgres": ('id\tv\n1\t\\N\n2\t"a"\\n\\tb \n3\t\\\\N\n', [None, '"a"\n\tb ', "\\N"]),
    "mysql": ("id\tv\n1\t\\N\n2\ta\\\n\\\tb\n3\tc\\\\\n", [None, "a\n\tb", "c\\"]),
    "csv": ('id,v\n1,"The \\"Best\\" Reel"\n2,a\\,b\n3," C:\\Users\\\\"\n', ['The "Best" Reel', "a,b", " C:\\Users\\"]),
    "quoted tabs": ('id\tv\n1\t"5\\" nail"\n', ['5" nail']),
}


@pytest.mark.parametrize("case", ESCAPED)
def test_backslashes_are_read_as_escapes_when_the_flag_says_so(sqlite_load, case):
    content, values = ESCAPED[case]

    assert sqlite_load.warnings(content, escape="backslash") == ""
    assert sqlite_load.column("v") == values
    assert f"line {content.count(chr(10)) + 1}" in sqlite_load.refusal(content + "short\n", escape="backslash")


@pytest.mark.parametrize("cell", ["\\N", "two\\nlines"])
def test_what_looks_escaped_stays_as_it_is_and_the_flag_is_named(sqlite_load, cell):
    content = f"id\tv\n1\t{cell}\n2\tplain\n"

    assert "line 2: " in (warnings := sqlite_load.warnings(content)) and "--escape backslash" in warnings
    assert sqlite_load.warnings(content, escape="none") == sqlite_load.warnings(content.replace(cell, "C:\\dir")) == ""
