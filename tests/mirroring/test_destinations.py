"""One suite for every destination."""

import json
import time
from collections import Counter
from contextlib import closing, nullcontext
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gapless
from gapless import ConfigError, GaplessError, TryAgainError
from gapless.mirroring import incoming
from support.vendor import Answer, exactly

EXPIRED = Answer({"error": {"code": "sync_window_expired"}}, 400)


def birds(*names, start=1):
    return [{"id": number, "name": name} for number, name in enumerate(names, start)]


def held(copy):
    return copy.query("SELECT id, name FROM items ORDER BY id")


@pytest.mark.parametrize("style", ["watermark", "position", "tables"])
def test_a_copy_follows_inserts_updates_and_deletions(vendor, copy, sync, style):
    vendor.page_size = 2
    vendor.put(*birds("wren", "rook", "swift"))
    assert sync(copy, style) == (3, 0, 0)

    vendor.put({"id": 2, "name": "crow"}, {"id": 3, "name": "swift"}, {"id": 4, "name": None})
    vendor.delete(1, 99, "never held")

    assert sync(copy, style) == ((2, 0, 2) if style == "tables" else (1, 1, 1))  # that style has no keys
    assert held(copy) == [(2, "crow"), (3, "swift"), (4, None)]
    assert copy.columns("items") == ["id", "name"]


@pytest.mark.parametrize("earlier", [[], birds("held", start=9)], ids=["first run", "later run"])
def test_the_last_news_of_a_key_wins_within_and_across_pages(vendor, copy, sync, earlier):
    if earlier:
        vendor.put(*earlier)
        sync(copy)
    first = [*birds("old", "doomed", "doomed"), {"id": 3, "deleted": True}, {"id": 4, "deleted": True}]
    second = [*birds("stale"), *birds("new"), {"id": 2, "deleted": True}, *birds("revived", start=4)]
    vendor.script += [
        {"data": first, "has_more": True, "next_cursor": "c", "watermark": 5},
        {"data": second, "has_more": False, "watermark": 5},
    ]

    assert sync(copy) == (2, 0, 0)
    assert held(copy) == [(1, "new"), (4, "revived")] + [(9, "held")] * len(earlier)


def test_a_live_key_outlasts_the_tombstone_of_its_other_spelling(vendor, copy, sync, monkeypatch):
    monkeypatch.setattr(incoming, "_BATCH_ROWS", 1)  # as if they were far apart in a large page
    rows = [{"id": exactly("1.00")}, {"id": exactly("1.0"), "deleted": True}]
    vendor.script += [
        {"data": [{"id": exactly("0.50")}], "has_more": True, "next_cursor": "c", "watermark": 5},
        {"data": rows, "has_more": False, "watermark": 5},
    ]

    assert sync(copy) == (2, 0, 0)
    assert copy.query("SELECT count(*) FROM items WHERE id = 1") == [(1,)]


def test_a_rebuild_removes_what_it_did_not_see_and_keeps_views_and_indexes(vendor, copy, sync):
    vendor.put(*birds("wren", "rook", "swift"))
    sync(copy)
    copy.execute("CREATE VIEW report AS SELECT name FROM items", "CREATE INDEX by_name ON items (name)")
    del vendor.changes[1]
    vendor.put({"id": 2, "name": "crow", "seen": 4})
    vendor.script.append(EXPIRED)

    assert sync(copy) == (0, 1, 1)
    assert copy.query("SELECT * FROM report ORDER BY 1") == [("crow",), ("swift",)]
    copy.execute("DROP INDEX by_name")


def test_a_run_that_fails_midway_leaves_the_copy_and_its_checkpoint(vendor, copy, sync):
    vendor.put(*birds("wren", "rook"))
    sync(copy)
    vendor.page_size = 1
    vendor.put({"id": 1, "name": "owl", "late": 1}, {"id": 2, "name": "kite"})
    vendor.script += [None, *[Answer(b"", 502)] * 4]

    with pytest.raises(TryAgainError, match="502"):
        sync(copy)

    assert copy.query("SELECT * FROM items ORDER BY id") == [(1, "wren"), (2, "rook")]
    assert sync(copy) == (0, 2, 0)


def as_sent(copy, value):
    """A value from a column of mixed kinds."""
    return json.loads(value) if copy.engine == "duckdb" and value is not None else value


@pytest.mark.parametrize("one_run", [True, False])
def test_a_field_that_changes_type_keeps_every_value(vendor, copy, sync, one_run):
    vendor.page_size = 1
    values = [None, 1, None, 1.5, "x", "007", 2**53 + 1]
    for number, value in enumerate(values):
        vendor.put({"id": number, "v": value})
        if not one_run:
            sync(copy)
    sync(copy)

    assert [as_sent(copy, value) for (value,) in copy.query("SELECT v FROM items ORDER BY id")] == values


def test_views_and_indexes_outlast_a_change_of_type(vendor, copy, sync):
    vendor.put({"id": 1, "price": 1})
    sync(copy)
    copy.execute("CREATE VIEW report AS SELECT price FROM items", "CREATE INDEX by_price ON items (price)")
    vendor.put({"id": 2, "price": 1.5})

    assert sync(copy) == (1, 0, 0)

    assert copy.query("SELECT price FROM report ORDER BY 1") == [(1,), (1.5,)]
    vendor.put({"id": 2, "price": 2.5})
    assert sync(copy) == (0, 1, 0)
    copy.execute("DROP INDEX by_price")


def test_postgresql_views_come_back_with_all_that_they_had_or_nothing_changes(vendor, make_database, sync):
    copy = make_database("postgres")
    vendor.put({"id": 1, "price": 1.5})
    sync(copy)
    copy.execute(
        'CREATE SCHEMA "Marts"',
        'CREATE VIEW "Marts"."a%" (id, cost) WITH (security_barrier) AS SELECT id, price FROM items WITH CHECK OPTION',
        'CREATE MATERIALIZED VIEW totals AS SELECT sum(cost) AS total FROM "Marts"."a%"',
        "CREATE VIEW dearest AS SELECT max(price) / max(total) AS share FROM items, totals",
        "CREATE UNIQUE INDEX by_total ON totals (total)",
        "GRANT SELECT ON dearest TO pg_monitor WITH GRANT OPTION",
        'GRANT SELECT (id) ON "Marts"."a%" TO PUBLIC',
        "COMMENT ON COLUMN totals.total IS 'It''s all'",
        "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC",
    )
    described = """
        SELECT relname, relispopulated, reloptions,
            array(SELECT a::text FROM aclexplode(relacl) a WHERE grantee <> relowner),
            array(SELECT concat(attname, attacl, col_description(c.oid, attnum))
                  FROM pg_attribute WHERE attrelid = c.oid)
        FROM pg_class AS c WHERE relname IN ('a%', 'totals', 'dearest', 'by_total') ORDER BY 1
    """
    before = copy.query(described)
    vendor.put({"id": 2, "price": exactly("1.00000000000000000001")})

    sync(copy)

    assert copy.query(described) == before
    assert copy.query("SELECT total FROM totals") == [(Decimal("2.50000000000000000001"),)]
    vendor.put({"id": 3, "price": "free"})
    with pytest.raises(GaplessError, match="Field 'price' now needs the type jsonb, but the view totals"):
        sync(copy)
    assert copy.query(described) == before


def test_large_ids_and_long_decimals_are_exact(vendor, copy, sync):
    amounts = {2**53 + 1: "0.25", 2**64: "12345678901234567890.12345678901234567891", 2**64 + 1: "1e-30"}
    for id_, amount in amounts.items():
        vendor.put({"id": id_, "amount": exactly(amount)})
        sync(copy)
    vendor.put({"id": 2**64 + 2, "amount": 1})
    sync(copy)
    vendor.delete(2**64 + 2)
    sync(copy)

    found = {int(id_): Decimal(str(amount)) for id_, amount in copy.query("SELECT id, amount FROM items")}
    assert found == {id_: Decimal(amount) for id_, amount in amounts.items()}


def test_a_float_stays_a_float_however_it_is_printed(vendor, copy, sync):
    spellings = ["0.5", "9.999999999999999e+22", "1e23", "-1.9999999999999998E23", "4.9e-324"]
    for number, spelling in enumerate(spellings):
        vendor.put({"id": number, "ratio": exactly(spelling)})
        sync(copy)

    assert repr(copy.query("SELECT ratio FROM items ORDER BY id")) == repr([(float(text),) for text in spellings])


def test_awkward_names_each_get_a_column(vendor, copy, sync):
    fields = ["name", "Name", 'say "hi"', "50% $1 ?", "select", "xmin", "_gapless_step", "", "é" * 40, "é" * 41]
    table = 'odd "table"; --'
    vendor.put({"id": 1, **{field: number for number, field in enumerate(fields)}})
    sync(copy, tables=table)
    vendor.put({"id": 2, "NAME": "late"})
    sync(copy, tables=table)

    quoted = '"odd ""table""; --"'
    assert copy.query(f"SELECT * FROM {quoted} ORDER BY id") == [(1, *range(10), None), (2, *[None] * 10, "late")]
    assert copy.columns(quoted)[:4] == ["id", "name", "Name_2", 'say "hi"']


@pytest.mark.parametrize("value", ["a\0b", {"inner": "a\0b"}])
def test_a_nul_is_kept_or_its_row_and_column_are_named(vendor, copy, sync, value):
    vendor.put({"id": 6, "note": None}, {"id": 7, "note": value})
    if copy.engine == "postgres":
        with pytest.raises(GaplessError, match=r"'note' of the row with id=7 holds U\+0000"):
            sync(copy)
    else:
        sync(copy)
        [(stored,)] = copy.query("SELECT note FROM items WHERE id = 7")
        assert (stored if isinstance(value, str) else json.loads(stored)) == value


def test_a_table_that_we_did_not_create_is_never_touched(vendor, copy, sync):
    vendor.put(*birds("wren"))
    sync(copy)
    copy.execute(
        "DROP TABLE items", "CREATE TABLE items (id integer, name text)", "INSERT INTO items VALUES (5, 'mine')"
    )

    with pytest.raises(ConfigError, match="'items' that is not this mirror's"):
        sync(copy)

    assert held(copy) == [(5, "mine")]


@pytest.mark.parametrize("damage", ["DROP TABLE items", "ALTER TABLE items DROP COLUMN name"])
def test_a_dropped_table_or_column_is_filled_again(vendor, copy, sync, damage):
    vendor.put(*birds("wren"))
    sync(copy)
    copy.execute(damage)

    sync(copy)

    assert held(copy) == [(1, "wren")]


def test_another_key_rebuilds_the_table_around_it(vendor, copy, sync):
    vendor.put({"id": 1, "shop": "a", "line": 1})
    sync(copy)
    rows = [{"shop": "a", "line": 1}, {"shop": "a", "line": 2}]
    vendor.script += [
        {"data": rows, "has_more": False, "watermark": 1},
        {"data": [rows[0] | {"deleted": True}], "has_more": False, "watermark": 2},
    ]

    assert sync(copy, pk=["shop", "line"]) == (2, 0, 1)
    assert sync(copy, pk=["shop", "line"]) == (0, 0, 1)
    assert copy.query("SELECT id, shop, line FROM items") == [(None, "a", 2)]


def test_a_second_mirror_is_refused_and_the_next_is_not(vendor, copy, sync):
    vendor.put(*birds("wren"))
    refusals = []

    def meanwhile(asked):
        with pytest.raises(TryAgainError) as refusal:
            sync(copy)
        refusals.append(refusal.value.message)

    vendor.script.append(meanwhile)
    sync(copy)

    assert len(refusals) == 1 and refusals[0].startswith("Another mirror is writing to")
    assert sync(copy) == (0, 0, 0)


def test_a_reader_sees_the_last_run_whole_while_the_next_is_written(vendor, copy, sync):
    vendor.put(*birds("old", "old", "old", "old"))
    sync(copy)
    vendor.page_size = 1
    vendor.put(*birds("new", "new", "new", "new"))
    seen = []
    vendor.script += [None, None, None, lambda asked: seen.extend(copy.query("SELECT DISTINCT name FROM items"))]

    sync(copy)

    assert seen == [("old",)]


def test_a_databases_own_time_limits_do_not_end_a_run(vendor, make_database, sync):
    copy = make_database("postgres")
    vendor.put(*birds("wren"))
    sync(copy)
    limits = copy.query(
        "SELECT name FROM pg_settings WHERE name ~ '^(statement|transaction|idle_in_transaction_session)_timeout$'"
    )
    copy.execute(
        "CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.7); RETURN NULL; END'",
        "CREATE TRIGGER dawdle AFTER INSERT ON items EXECUTE FUNCTION dawdle()",
        *(f"ALTER DATABASE {copy.url.rpartition('/')[2]} SET {name} = '500ms'" for (name,) in limits),
    )
    vendor.page_size = 1
    vendor.put(*birds("rook", "swift", start=2))
    vendor.script += [None, lambda asked: time.sleep(0.7)]

    assert sync(copy) == (2, 0, 0)


def test_nested_values_stay_json_and_verify_agrees(vendor, copy, sync):
    lines = '[{"id": 9007199254740993, "cents": 12.50, "tags": [], "vendor": null}]'
    vendor.put({"id": 1, "lines": exactly(lines), "vendor": {"name": "é"}}, {"id": 2, "lines": [], "vendor": None})
    sync(copy)
    vendor.put({"id": 1, "lines": exactly(lines.replace("12.50", "12.500")), "vendor": {"name": "é"}})

    assert sync(copy) == (0, 1, 0)
    assert copy.query("SELECT vendor ->> 'name', lines -> 0 ->> 'id' FROM items WHERE id = 1") in (
        [("é", "9007199254740993")],
        [("é", 9007199254740993)],
    )
    assert "12.500" in copy.query("SELECT CAST(lines AS text) FROM items WHERE id = 1")[0][0]
    assert gapless.verify(f"{vendor.url}/items", copy.url, api_key="first-secret").ok
    copy.execute("UPDATE items SET lines = '[1]' WHERE id = 2")
    assert gapless.verify(f"{vendor.url}/items", copy.url, api_key="first-secret").tables["items"].count == 1


def test_a_tombstone_that_has_only_its_key_removes_the_row_whatever_the_filter(vendor, copy, sync):
    vendor.put(*birds("wren", "wren", "rook"))
    sync(copy, filters={"name": "wren"})
    vendor.delete(1, 3)

    assert sync(copy, filters={"name": "wren"}) == (0, 0, 1)
    assert held(copy) == [(2, "wren")]


@pytest.mark.parametrize("fields", [["n"], ["rowid", "_rowid_", "oid"]], ids=["plain", "hiding the row id"])
def test_a_keyless_table_keeps_each_of_its_equal_rows(vendor, copy, sync, fields):
    for numbers in ([1, 1, 2], [1, 2, 2, 2], [None, 2, None]):
        vendor.delete(*range(4))
        vendor.changes |= {place: (0, dict.fromkeys(fields, number)) for place, number in enumerate(numbers)}

        sync(copy, "tables")

        assert Counter(number for number, *_ in copy.query("SELECT * FROM items")) == Counter(numbers)
        assert gapless.verify(vendor.url, copy.url, api_key="first-secret").tables["items"].status == "exact"


def test_a_new_duckdb_file_has_a_format_that_older_versions_read(vendor, make_database, sync):
    copy = make_database("duckdb")
    for name in ("wren", "rook"):
        vendor.put(*birds(name))
        sync(copy)

    assert copy.query("SELECT tags['storage_version'] FROM duckdb_databases() WHERE NOT internal") == [("v1.4.0+",)]


def test_a_notebooks_own_duckdb_connection_keeps_its_settings(vendor, make_database, sync):
    copy = make_database("duckdb")
    vendor.put(*birds("wren"))
    with closing(copy.connect()) as db:
        db.execute("SET memory_limit = '2GiB'; SET threads = 3")

        sync(copy)

        asked = "SELECT name, current_setting('memory_limit'), current_setting('threads') FROM items"
        assert db.execute(asked).fetchall() == [("wren", "2.0 GiB", 3)]


TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=4)
VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**65), 2**65),
    st.floats(allow_nan=False, allow_infinity=False),
    st.decimals(allow_nan=False, allow_infinity=False, places=22).map(lambda number: exactly(str(number))),
    st.sampled_from(["NaN", "-Infinity", "1", "1.0", "null"]),
    TEXTS,
    st.lists(TEXTS, max_size=2),
)


@pytest.fixture
def open_copy(copy):
    """While one connection is open, DuckDB need not write out its file after every run and read it again."""
    with closing(copy.connect()) if copy.engine == "duckdb" else nullcontext():
        yield copy


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(runs=st.lists(st.dictionaries(st.integers(1, 4), st.tuples(VALUES, VALUES), min_size=1), min_size=2, max_size=4))
def test_whatever_values_arrive_over_time_the_copy_equals_a_fresh_read(vendor, open_copy, sync, runs):
    open_copy.execute("DROP TABLE IF EXISTS items")
    vendor.changes.clear()
    vendor.page_size = 2
    for rows in runs:
        vendor.put(*({"id": id_, "a": a, "b": b} for id_, (a, b) in rows.items()))
        sync(open_copy)

    check = gapless.verify(f"{vendor.url}/items", open_copy.url, api_key="first-secret").tables["items"]

    assert (check.status, check.differences) == ("exact", ())
    assert open_copy.query("SELECT count(*) FROM items") == [(len(vendor.rows),)]


@pytest.mark.parametrize(("rows", "fields", "length"), [(3, 900, 1), (60, 1, 100_000)], ids=["wide", "long"])
def test_wide_tables_and_long_values_fit(vendor, copy, sync, rows, fields, length):
    if copy.engine == "duckdb" and length > 1:
        rows *= 10  # as much as its first limit on memory
    for letter, counts in (("a", (rows, 0, 0)), ("b", (0, rows, 0))):
        vendor.put(*({"id": id_} | {f"c{n}": f"{id_}{letter * length}" for n in range(fields)} for id_ in range(rows)))

        assert sync(copy) == counts


AWKWARD_TEXTS = [
    *(None, "", "null", '"', '""', "\\", '\\"', "\\\\n", "\\u0000", "\\x00", "\\N", ",", " ", "]\n[", "a\n\\.\nb"),
    *("\r", "\r\n", "\xff\u2028\U0001f426", "".join(map(chr, range(1, 128)))),
]


def test_awkward_text_is_exact(vendor, copy, sync):
    rows = [{"id": id_, "text": text, "nested": [text]} for id_, text in enumerate(AWKWARD_TEXTS)]
    vendor.put(*rows)
    sync(copy)

    stored = copy.query("SELECT text, CAST(nested AS text) FROM items ORDER BY id")
    assert [(text, json.loads(nested)) for text, nested in stored] == [(row["text"], row["nested"]) for row in rows]


@pytest.mark.parametrize("deleted", [[], [7]], ids=["all live", "one deleted"])
def test_a_large_page_may_repeat_a_key_widen_a_column_and_add_one_late(vendor, copy, deleted):
    rows = [{"id": id_, "n": id_} for id_ in range(4100)]
    late = [{"id": 5, "n": 2**70}, {"id": 6, "n": 0, "note": "late"}]
    pages = [gapless.Page(rows[:1]), gapless.Page(rows[1:] + late), gapless.Page([], deleted, checkpoint=1)]

    result = gapless.mirror(vendor.url, copy.url, feeds={"items": gapless.Feed(lambda *_: pages)})

    assert result.added == 4100 - len(deleted)
    found = copy.query("SELECT CAST(n AS text), note FROM items WHERE id IN (5, 6, 4099) ORDER BY id")
    assert found == [(str(2**70), None), ("0", "late"), ("4099", None)]
