"""`--tenant`, `--history`, `--synced-at`, `_gapless_status`, and changes of schema."""

import json
import time
from contextlib import closing, nullcontext
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import Raw

import gapless
from gapless import ConfigError, Feed, GaplessError, Page, TryAgainError
from gapless.mirroring import transfer
from support.vendor import Answer, Vendor, exactly

EXPIRED = Answer({"error": {"code": "sync_window_expired"}}, 400)
ODD = "o'b\\r $1"


@pytest.fixture
def other():
    """The same API as a second customer sees it."""
    with closing(Vendor()) as server:
        yield server


def history(copy, columns="id, n"):
    return copy.query(f"SELECT {columns}, _valid_to IS NULL FROM items_history ORDER BY {columns}, _valid_from")


def status(copy):
    columns = "table_name, tenant, status, CAST(synced_at AS text), CAST(exact_at AS text)"
    return copy.query(f"SELECT {columns} FROM _gapless_status ORDER BY 1, 2")


@pytest.mark.parametrize("style", ["watermark", "tables"])
def test_a_run_a_rebuild_and_a_repair_touch_only_their_tenant(vendor, other, copy, sync, style):
    vendor.put({"id": 1, "n": 1}, {"id": 2, "n": 2}, {"id": 3, "n": 3})
    other.put({"id": 1, "n": 1}, {"id": 2, "n": 8, "custom": "x"})
    assert sync(copy, style, tenant=ODD) == (3, 0, 0)
    assert sync(copy, tenant="globex", api_key="second", **other.arguments(style)) == (2, 0, 0)
    vendor.delete(1)
    assert sync(copy, style, tenant=ODD) == (0, 0, 1)
    del vendor.changes[2]
    assert sync(copy, style, tenant=ODD, api_key="third") == (0, 0, 1)
    copy.execute("UPDATE items SET n = 0 WHERE id > 1")

    checked = gapless.verify(vendor.arguments(style)["url"], copy.url, api_key="third", tenant=ODD, repair=True)

    assert checked.ok
    assert copy.query("SELECT * FROM items ORDER BY 1, 2") == [
        ("globex", 1, 1, None),
        ("globex", 2, 0, "x"),
        (ODD, 3, 3, None),
    ]


def test_a_table_is_either_shared_or_not_and_a_tenant_keeps_its_source(vendor, other, sqlite_copy, sync):
    vendor.put({"id": 1})
    sync(sqlite_copy, tenant="acme")
    sync(sqlite_copy, tables="plain")

    for options, complaint in [
        ({}, "Tenants share this table"),
        ({"tenant": "acme", "tables": "plain"}, "without --tenant"),
        ({"tenant": "globex", "pk": "n"}, "key is not that"),
        ({"tenant": ""}, "not empty"),
        ({"tenant": "acme", **other.arguments("watermark")}, "--replace"),
    ]:
        with pytest.raises(GaplessError, match=complaint):
            sync(sqlite_copy, **options)
    with pytest.raises(ConfigError, match="no tenant 'acne'"):
        gapless.verify(f"{vendor.url}/items", sqlite_copy.url, tenant="acne")

    assert [row[:2] for row in status(sqlite_copy)] == [("items", "acme"), ("plain", None)]


def test_every_tenant_starts_afresh_after_the_table_is_dropped(vendor, copy, sync):
    vendor.put({"id": 1})
    for tenant in "ab":
        sync(copy, tenant=tenant)
    copy.execute("DROP TABLE items")

    assert sync(copy, tenant="a") == (1, 0, 0)
    assert [row[1] for row in status(copy)] == ["a"]
    assert sync(copy, tenant="b") == (1, 0, 0)


def test_a_tenants_first_copy_goes_on_though_another_ran_meanwhile(vendor, copy, sync, monkeypatch):
    monkeypatch.setattr(transfer, "_WORK_PER_SAVE", 0)
    vendor.put(*({"id": number} for number in range(4)))
    sync(copy, tenant="a")
    vendor.page_size = 1
    vendor.script += [None, None, None, Answer({}, 429, {"Retry-After": 999})]
    with pytest.raises(TryAgainError):
        sync(copy, tenant="b")
    sync(copy, tenant="c")
    vendor.asked.clear()

    assert sync(copy, tenant="b") == (4, 0, 0)
    assert vendor.asked[0].params["starting_after"] == "3"


@pytest.mark.parametrize(
    ("old", "new"),
    [(1.5, exactly("12345678901234567890.5")), (1.5, "x"), ('a"b', [1]), (True, 3), (exactly("1e-30"), {}), (7, "x")],
    ids=lambda value: bytes(value).decode() if isinstance(value, Raw) else str(value),
)
def test_a_change_of_type_loses_no_value_of_another_tenant_or_of_the_past(vendor, other, copy, sync, old, new):
    def values(table):
        found = copy.query(f"SELECT CAST(v AS text) FROM {table} WHERE _tenant = 'a' ORDER BY id")
        return [text if text in (None, old) else json.loads(text) for (text,) in found]

    vendor.put({"id": 1, "v": old}, {"id": 2, "v": None})
    other.put({"id": 1, "v": new})
    sync(copy, tenant="a", history=True)

    sync(copy, tenant="b", **other.arguments("watermark"))

    assert values("items") == values("items_history") == [old if isinstance(old, int | float | str) else 1e-30, None]
    assert gapless.verify(f"{vendor.url}/items", copy.url, api_key="first-secret", tenant="a").ok


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_a_history_outlasts_a_migration_of_the_servers_types(site, make_database):
    site.source.execute(
        "CREATE TABLE items (id integer PRIMARY KEY, day date, b bytea)",
        "INSERT INTO items VALUES (1, '2026-02-03', 'a')",
    )
    key = site.configure("[tables.items.watermark]").start().key("--type", "raw")
    copies = [make_database(engine, "copy") for engine in ("sqlite", "duckdb", "postgres")]

    for change in (
        "SELECT",
        "ALTER TABLE items ALTER id TYPE text, ALTER day TYPE int USING 5, ALTER b TYPE text USING 'z'",
    ):
        site.source.execute(change)
        site.run("rescan")
        for copy in copies:
            gapless.mirror(site.url, copy.url, api_key=key, history=True)

    for copy in copies:
        states = copy.query("SELECT id, trim(CAST(day AS text), '\"'), b FROM items_history ORDER BY _valid_from")
        assert states == [("1", "2026-02-03", "YQ=="), ("1", "5", "z")]


def test_a_history_has_each_state_and_the_destination_remembers_the_flags(vendor, copy, sync):
    vendor.put({"id": 1, "n": 1}, {"id": 2, "n": 1}, {"id": 3, "n": 1})
    sync(copy)
    sync(copy, history=True, synced_at=True)
    vendor.put({"id": 1, "n": 2}, {"id": 3, "n": 1})
    vendor.delete(2)
    sync(copy)
    vendor.put({"id": 2, "n": 1})
    vendor.script.append(EXPIRED)
    sync(copy)

    assert history(copy) == [(1, 1, False), (1, 2, True), (2, 1, False), (2, 1, True), (3, 1, True)]
    assert copy.query("SELECT id FROM items ORDER BY _synced_at") == [(3,), (1,), (2,)]
    same_times = "SELECT count(*) FROM items JOIN items_history USING (id) WHERE _synced_at IN (_valid_from, _valid_to)"
    assert copy.query(same_times) == [(4,)]
    sync(copy, tables="later")
    assert copy.columns("later") == ["id", "n", "_synced_at"]
    assert copy.columns("later_history") == ["id", "n", "_valid_from", "_valid_to"]


def test_repairs_leave_no_trace_in_a_history_and_dropping_ends_a_flag(vendor, copy, sync):
    vendor.put({"id": 1, "n": 1})
    sync(copy, history=True, synced_at=True)
    for damage in ("UPDATE items SET n = 9", "ALTER TABLE items DROP COLUMN n", "DROP TABLE items"):
        copy.execute(damage)
        gapless.verify(f"{vendor.url}/items", copy.url, api_key="first-secret", repair=True)
        assert (copy.query("SELECT id, n FROM items"), history(copy)) == ([(1, 1)], [(1, 1, True)])

    copy.execute("DROP TABLE items_history", "ALTER TABLE items DROP COLUMN _synced_at")

    assert sync(copy) == (0, 0, 0)
    assert copy.columns("items") == ["id", "n"]
    copy.execute("CREATE TABLE items_history (mine integer)")
    with pytest.raises(ConfigError, match="'items_history' that is not this mirror's"):
        sync(copy, history=True)


def test_a_history_of_a_keyless_table_and_across_a_new_key(vendor, copy, sync):
    vendor.put({"id": 1, "n": 1}, {"id": 2, "n": 2})
    sync(copy, "tables", history=True)
    vendor.put({"id": 2, "n": 3})
    sync(copy, "tables")
    assert history(copy) == [(1, 1, True), (2, 2, False), (2, 3, True)]

    sync(copy, "watermark")

    assert history(copy) == [(1, 1, False), (1, 1, True), (2, 2, False), (2, 3, False), (2, 3, True)]


def test_the_servers_own_names_get_a_number(vendor, sqlite_copy):
    feed = Feed(lambda http, checkpoint: [Page([{"id": 1, "_tenant": "theirs", "_Valid_To": 5}])])

    gapless.mirror(vendor.url, sqlite_copy.url, feeds={"a": feed, "a_history": feed}, tenant="ours", history=True)

    assert sqlite_copy.query("SELECT _tenant, _tenant_2, _valid_to, _Valid_To_2 FROM a_history_2") == [
        ("ours", "theirs", None, 5)
    ]


def test_times_rise_even_if_the_clock_is_set_back(vendor, copy, sync, monkeypatch):
    for number in range(3):
        vendor.put({"id": number})
        sync(copy, synced_at=True)
        monkeypatch.setattr(time, "time_ns", lambda: 10**18)

    assert copy.query("SELECT id FROM items ORDER BY _synced_at, id DESC") == [(0,), (1,), (2,)]


ROWS = st.dictionaries(st.integers(1, 3), st.sampled_from([None, 1, 2, 2.5, "x"]))


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(runs=st.lists(st.tuples(st.sampled_from("ab"), ROWS), min_size=3, max_size=6))
def test_the_history_gives_back_each_tenants_rows_as_of_each_run(vendor, copy, runs):
    copy.execute("DROP TABLE IF EXISTS items", "DROP TABLE IF EXISTS items_history")
    times = []
    for tenant, rows in runs:
        feed = Feed(lambda http, checkpoint, rows=rows: [Page({"id": id_, "v": v} for id_, v in rows.items())])
        gapless.mirror(vendor.url, copy.url, feeds={"items": feed}, tenant=tenant, history=True)
        times.append(next(row[3] for row in status(copy) if row[1] == tenant))

    for (tenant, rows), at in zip(runs, times, strict=True) if any(rows for _, rows in runs) else ():
        then = f"_tenant = '{tenant}' AND _valid_from <= '{at}' AND (_valid_to IS NULL OR _valid_to > '{at}')"
        found = copy.query(f"SELECT id, trim(CAST(v AS text), '\"') FROM items_history WHERE {then} ORDER BY 1")
        assert [(id_, v if v in (None, "x") else Decimal(v)) for id_, v in found] == sorted(rows.items())


def test_the_status_claims_only_what_a_run_has_established(vendor, copy, sync, monkeypatch):
    monkeypatch.setattr("gapless.mirroring.job.STALE_PAUSES", ())
    vendor.put({"id": 1})
    seen = []
    for headers, script in [({}, []), ({}, []), ({"Gapless-Stale-Since": "x"}, []), ({}, [Answer({}, 401)])]:
        vendor.headers = headers
        vendor.script += script
        with pytest.raises(GaplessError) if headers or script else nullcontext():
            sync(copy, "tables")
        seen += status(copy)

    _, _, statuses, synced, exact = zip(*seen, strict=True)
    assert statuses == ("created", "current", "stale", "failed")
    assert synced[0] < synced[1] < synced[2] == synced[3]
    assert exact[0] < exact[1] == exact[2] == exact[3] < synced[1]


def test_a_feed_may_say_itself_when_the_copy_was_exact(vendor, sqlite_copy):
    for exact_at in (86400.5, None):
        feed = Feed(lambda http, checkpoint, at=exact_at: [Page([{"id": 1}], checkpoint=1, exact_at=at)])
        feed.ends_exact = False
        gapless.mirror(vendor.url, sqlite_copy.url, feeds={"items": feed})

        assert status(sqlite_copy)[0][4] == "1970-01-02T00:00:00.500000Z"


def test_a_run_names_the_columns_that_came_went_or_changed_type(vendor, sqlite_site):
    command = ("mirror", f"{vendor.url}/items", "copy.db", "--style", "watermark")
    vendor.put({"id": 1, "a": 1, "b": 1}, {"id": 2, "rare": 1})
    sqlite_site.run(*command)
    vendor.put({"id": 1, "a": [1], "c": "x"})
    assert sqlite_site.run(*command).stdout.splitlines()[1:] == [
        "items: column a changed from INTEGER to JSON TEXT",
        "items: column b is no longer sent, and stays as nulls",
        "items: column c added (TEXT)",
    ]
    vendor.put({"id": 1, "a": [1], "b": 2, "c": "x"})

    runs = [json.loads(sqlite_site.run(*command, "--json").stdout)["tables"][0]["columns"] for _ in range(2)]

    assert runs == [[{"name": "b", "change": "added", "type": "INTEGER", "old_type": None}], []]


@pytest.mark.parametrize("source", ["sqlite"], indirect=True)
def test_a_column_that_a_gapless_server_drops_is_named_once(api, sqlite_copy):
    api.source.execute("CREATE TABLE t (id integer PRIMARY KEY, a text)", "INSERT INTO t VALUES (1, 'x')")
    key = api.serve("[tables.t]").key(raw=True)
    gapless.mirror(api.url, sqlite_copy.url, api_key=key)
    api.source.execute("ALTER TABLE t DROP COLUMN a")

    runs = [gapless.mirror(api.url, sqlite_copy.url, api_key=key).tables["t"].columns for _ in range(2)]

    assert [[(column.name, column.change) for column in columns] for columns in runs] == [[("a", "removed")], []]
