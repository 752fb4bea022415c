"""What a load does to the table, on each engine."""

import itertools
from collections import Counter
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gapless


def export(ids, changed=()):
    return "id,rent\n" + "".join(f"{n},{n * 10 + (n in changed)}\n" for n in ids)


def counts(result):
    return result.added, result.changed, result.removed


def audit(source):
    """Log each write to `units`, as Gapless's own triggers would see it."""
    source.execute("CREATE TABLE audit (op text, id int)")
    for op, row in (("insert", "NEW"), ("update", "NEW"), ("delete", "OLD")):
        log = f"INSERT INTO audit VALUES ('{op}', {row}.id);"
        body = f"BEGIN {log} END"
        if source.engine == "postgres":
            source.execute(
                f"CREATE FUNCTION on_{op}() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {log} RETURN NULL; END$$"
            )
            body = f"EXECUTE FUNCTION on_{op}()"
        source.execute(f"CREATE TRIGGER on_{op} AFTER {op} ON units FOR EACH ROW {body}")


@pytest.mark.parametrize(
    ("pk", "expected", "writes"),
    [
        ("id", (1, 1, 1), [("delete", 1), ("insert", 11), ("update", 5)]),
        ((), (2, 0, 2), [("delete", 1), ("delete", 5), ("insert", 5), ("insert", 11)]),
    ],
    ids=["keyed", "keyless"],
)
def test_only_the_rows_that_differ_are_written(load, pk, expected, writes):
    assert counts(load(export(range(1, 11)), pk=pk)) == (10, 0, 0)
    audit(load.source)

    assert counts(load(export(range(11, 1, -1), changed={5}))) == expected
    assert counts(load()) == (0, 0, 0)
    assert sorted(load.source.query("SELECT * FROM audit")) == writes


@pytest.mark.parametrize("pk", [["a", "b"], []], ids=["keyed", "keyless"])
def test_after_any_two_loads_the_table_is_the_second_file(load, pk):
    tables = (f"t{n}" for n in itertools.count())
    row = st.tuples(st.integers(0, 2), st.sampled_from("xX"), st.sampled_from([None, "p", "P"]))
    rows = st.lists(row, max_size=8, unique_by=(lambda row: row[:2]) if pk else None)

    @given(rows, rows)
    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    def check(before, after):
        table = next(tables)
        for each in (before, after):
            content = "a,b,c\n" + "".join(f"{a},{b},{c or ''}\n" for a, b, c in each)
            result = load(content, table=table, pk=pk, allow_shrink=True, types={"a": "integer"})
        assert Counter(load.rows(table=table)) == Counter(after)
        assert result.added + result.changed == (Counter(after) - Counter(before)).total()
        assert result.removed + result.changed == (Counter(before) - Counter(after)).total()

    check()


def test_columns_match_by_name_and_new_ones_are_added(load):
    load("id,Monthly Rent\n1,10\n2,20\n", pk="id")

    assert counts(load("floor, monthly rent ,ID\n3,10,1\n,20,2\n")) == (0, 1, 0)
    assert load.source.columns("units") == ["id", "Monthly Rent", "floor"]
    assert load.rows() == [(1, 10, 3), (2, 20, None)]


@pytest.mark.parametrize(
    ("content", "options", "named"),
    [
        ("id,rnet\n1,10\n2,20\n3,30\n", {}, "'rent'. It has these that the table does not: 'rnet'"),
        ("id,rent,new\n1,10,a\n", {}, "--allow-shrink"),
        ("id,rent\n", {}, "--allow-shrink"),
        (export([1, 2, 3, 2]), {}, "line 5: the key id = '2' is also on line 3"),
        ("id,rent\n1,10\n,20\n", {}, "line 3, column 'id'"),
        (export([1, 2, 3]), {"pk": "rent"}, "does not change it"),
        (export([1, 2, 3]), {"pk": "idd"}, "Did you mean 'id'"),
    ],
    ids=["missing column", "cut short", "header only", "repeated key", "no key", "another key", "unknown key"],
)
def test_a_refused_load_changes_neither_rows_nor_columns(load, content, options, named):
    load(export([1, 2, 3]), pk="id")

    assert named in load.refusal(content, **options)
    assert load.rows() == [(1, 10), (2, 20), (3, 30)]


def test_half_the_rows_may_go_and_with_allow_shrink_all_of_them(load):
    load(export(range(4)), pk="id")

    assert load(export(range(2))).removed == 2
    assert load(export([]), allow_shrink=True).removed == 2


def test_the_applications_own_table_keeps_its_rules(load):
    load.source.execute(
        """CREATE TABLE units (
            id int PRIMARY KEY, email varchar(20) NOT NULL UNIQUE, twice int GENERATED ALWAYS AS (id * 2) STORED
        )"""
    )
    load("id,email\n1,a\n2,b\n")
    load("id,email,twice\n2,a,0\n3,b,0\n")

    assert "break a rule" in load.refusal("id,email\n3,c\n4,c\n")
    assert "NOT NULL" in load.refusal("id,email\n2,a\n3,\n")
    assert load.rows() == [(2, "a", 4), (3, "b", 6)]


def test_the_key_can_come_from_the_configuration(load):
    load.source.execute("CREATE TABLE units (id int, rent int)", "INSERT INTO units VALUES (1, 0), (NULL, 0)")
    load.configure('[tables.units]\npk = ["id"]')

    assert counts(load(export([1, 2]))) == (1, 1, 1)


def test_a_table_that_repeats_the_key_is_not_left_different_from_the_file(load):
    load(export([1, 1]))

    assert "repeats a key" in load.refusal(export([1, 2]), pk="id")


def test_names_are_only_ever_names(load):
    table, header = 'a "b"; --', '"x""); DROP",select,100%,$1,line,c0,rowid\n'
    load(header + "a,b,c,d,e,f,g\n", table=table)

    assert counts(load(header + "a,b,c,d,e,f,g\nh,b,c,d,e,f,g\n", table=table)) == (1, 0, 0)
    assert counts(load(header + "a,b,c,d,e,f,G\n", table=table, pk='x"); DROP')) == (0, 1, 1)


def test_a_view_is_not_loaded(load):
    load.source.execute("CREATE VIEW units AS SELECT 1 AS id, 2 AS rent")

    assert "not a plain table" in load.refusal(export([1]))


def test_a_writer_that_holds_the_table_means_try_again(load):
    load(export([1]), pk="id")
    # Within one process, only connections of the same SQLite library see each other's locks.
    writer = apsw.Connection(load.source.url) if load.source.engine == "sqlite" else load.source.connect()
    with closing(writer):
        writer.execute("BEGIN")
        writer.execute("UPDATE units SET rent = 0")
        with pytest.raises(gapless.TryAgainError):
            load(export([1, 2]))

    assert load().added == 1


def test_a_new_sqlite_file_appears_only_on_success_and_in_wal_mode(sqlite_load):
    sqlite_load.refusal(export([1, 1]), pk="id")
    assert not Path(sqlite_load.source.url).exists()

    sqlite_load(export([1]), pk="id")
    assert sqlite_load.source.query("PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize("pk", ["id", ()])
def test_a_reload_leaves_sqlites_schema_alone(sqlite_load, pk):
    sqlite_load(export([1, 2]), pk=pk)
    version = sqlite_load.source.query("PRAGMA schema_version")

    sqlite_load(export([2, 3]))

    assert sqlite_load.source.query("PRAGMA schema_version") == version


def test_sqlite_sees_a_change_of_case_under_nocase_and_can_widen_a_strict_table(sqlite_load):
    sqlite_load.source.execute(
        "CREATE TABLE units (id TEXT COLLATE NOCASE PRIMARY KEY, v TEXT COLLATE NOCASE, w ANY) STRICT"
    )
    sqlite_load("id,v,w\nann,x,007\nbob,x,007\n")

    sqlite_load("id,v,w,day\nann,X,007,\nBOB,x,007,2024-01-01\n")

    assert sqlite_load.rows() == [("ann", "X", "007", None), ("BOB", "x", "007", "2024-01-01")]


def test_postgres_schemas_identities_and_types_with_no_equality(postgres_load):
    postgres_load.source.execute(
        "CREATE SCHEMA billing",
        "CREATE TABLE billing.bills (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, doc json, at point, n numeric)",
    )
    postgres_load("id;doc;at;n\n1;[1];(1,2);1.50\n2;[2];(1,2);2\n", table="billing.bills")

    assert counts(postgres_load("id;doc;at;n\n1;[1];(1,2);1.5\n2;[2];(1,3);2\n", table="billing.bills")) == (0, 1, 0)
    assert "63 bytes" in postgres_load.refusal("id\n1\n", table="n" * 64)


def test_postgres_rows_in_other_partitions_are_not_mistaken_for_each_other(postgres_load):
    postgres_load.source.execute(
        "CREATE TABLE units (id int, rent int) PARTITION BY LIST (id)",
        "CREATE TABLE one PARTITION OF units FOR VALUES IN (1)",
        "CREATE TABLE rest PARTITION OF units DEFAULT",
    )
    postgres_load(export([1, 2]))

    assert counts(postgres_load(export([2]))) == (0, 0, 1)


@pytest.mark.parametrize("action", ["RESTRICT", "NO ACTION"])
def test_a_parent_that_a_foreign_key_needs_is_not_deleted(load, action):
    load(export([1, 2]), pk="id")
    load.source.execute(
        f"CREATE TABLE leases (unit bigint REFERENCES units ON DELETE {action})", "INSERT INTO leases VALUES (2)"
    )

    message = load.refusal(export([1, 3]))

    assert "'leases'" in message and "foreign key" in message
    assert load.column("rent") == [10, 20]


def test_a_row_that_moves_to_another_parent_survives_the_cascade_from_its_old_one(load):
    load.source.execute(
        "CREATE TABLE units (id int PRIMARY KEY, part_of int REFERENCES units ON DELETE CASCADE)",
        "CREATE TABLE leases (unit int REFERENCES units ON DELETE CASCADE)",
    )
    load("id,part_of\n2,1\n1,\n")
    load.source.execute("INSERT INTO leases VALUES (2)")

    assert counts(load("id,part_of\n2,3\n3,\n")) == (1, 1, 1)
    assert load.rows(table="leases") == [(2,)]
