"""The mirror against a Gapless server, by discovery."""

import datetime as dt
import json
import subprocess
import threading
from contextlib import closing
from decimal import Decimal

import pytest

import gapless
from support.site import kill

TABLES = ("notes", "orders", "mail")
FEEDS = """
[tables.notes]
category = "operations"
[tables.orders.watermark]
[tables.mail.position]
"""


@pytest.fixture
def shop(sqlite_site):
    """A running site with a table of each style."""
    numbers = "WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < 150) SELECT i, 'text', i FROM s"
    for table in TABLES:
        create = f"CREATE TABLE {table} (id integer PRIMARY KEY, body text, n bigint)"
        sqlite_site.source.execute(create, f"INSERT INTO {table} {numbers}")
    return sqlite_site.configure(FEEDS).start()


def contents(database):
    return [database.query(f"SELECT * FROM {table} ORDER BY id") for table in TABLES]


def test_each_style_gives_the_published_columns_through_changes_and_expiry(shop, make_database):
    key = shop.key("--type", "raw")
    copies = [make_database(engine, "copy") for engine in ("sqlite", "duckdb", "postgres")]

    def mirrored():
        results = [gapless.mirror(shop.url, copy.url, api_key=key) for copy in copies]
        assert [contents(copy) for copy in copies] == [contents(shop.source)] * 3
        return {(t.status, t.added, t.changed, t.removed) for result in results for t in result.tables.values()}

    assert mirrored() == {("created", 150, 0, 0)}
    assert mirrored() == {("current", 0, 0, 0)}
    for table in TABLES:
        shop.source.execute(f"DELETE FROM {table} WHERE id > 140", f"UPDATE {table} SET n = 1 << 60 WHERE id < 4")
    assert mirrored() == {("current", 0, 3, 10)}
    for table in TABLES:
        shop.source.execute(f"DELETE FROM {table} WHERE id > 100", f"ALTER TABLE {table} ADD extra text DEFAULT 'new'")
    shop.run("expire")
    assert {counts[1:] for counts in mirrored()} == {(0, 100, 40)}


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_tables_that_differ_only_in_case_keep_the_names_that_they_first_got(api, copy):
    for number, name in enumerate(["users", "Users", "users_2"]):
        api.source.execute(
            f'CREATE TABLE "{name}" AS SELECT {number} AS id', f'ALTER TABLE "{name}" ADD PRIMARY KEY (id)'
        )
    key = api.serve("[tables.Users]\n[tables.users]\n[tables.users_2]").key(raw=True)

    for tables in (["users"], [], ["Users"], ["users_2"]):
        gapless.mirror(api.url, copy.url, api_key=key, tables=tables)

    checks = gapless.verify(api.url, copy.url, api_key=key).tables
    assert {name: copy.query(f'SELECT id FROM "{name}"') for name in checks if checks[name].status == "exact"} == {
        "users": [(0,)],
        "Users_3": [(1,)],
        "users_2": [(2,)],
    }


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_a_deeply_nested_value_is_copied(api, sqlite_copy):
    deep = "[" * 1000 + "]" * 1000
    api.source.execute("CREATE TABLE t (id integer PRIMARY KEY, doc jsonb)", f"INSERT INTO t VALUES (1, '{deep}')")
    key = api.serve("[tables.t]").key(raw=True)

    gapless.mirror(api.url, sqlite_copy.url, api_key=key)

    assert sqlite_copy.query("SELECT doc FROM t") == [(deep,)]


@pytest.mark.parametrize("source", ["sqlite"], indirect=True)
def test_a_boolean_column_that_holds_a_2_becomes_one_of_numbers(api, copy):
    api.source.execute("CREATE TABLE t (id integer PRIMARY KEY, status boolean)", "INSERT INTO t VALUES (0, 0), (1, 1)")
    key = api.serve("[tables.t]").key(raw=True)

    for change in ("SELECT 1", "INSERT INTO t VALUES (2, 2)", "INSERT INTO t VALUES (3, 1)"):
        api.source.execute(change)
        gapless.mirror(api.url, copy.url, api_key=key)

    assert copy.query("SELECT id FROM t WHERE status = 1 ORDER BY id") == [(1,), (3,)]
    assert gapless.verify(api.url, copy.url, api_key=key).ok


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_postgresql_types_arrive_typed_and_exact(site, make_database):
    site.source.execute(
        """CREATE TABLE things (shop text, id bigint, price numeric, ratio float8, ok boolean, data bytea, day date,
           noon time, seen timestamp, sent timestamptz, doc jsonb, PRIMARY KEY (shop, id))""",
        r"""INSERT INTO things VALUES
           ('a', 1, 12345678901234567890.12, 0.30000000000000004, true, '\x00ff', '2026-02-03', '12:00:00.5',
            '2026-02-03 04:05:06.000007', '2026-02-03 04:05:06+02', '{"a": [1, null]}'),
           ('a', 2, 0.10, '-Infinity', null, '', 'infinity', null, '-infinity', 'infinity', '"text"'),
           ('a', 3, null, 'NaN', false, null, null, null, null, null, null),
           ('b', 3, null, null, null, null, null, null, null, null, null)""",
    )
    key = site.configure("[tables.things.position]").start().key("--type", "raw")
    sqlite, duck, postgres = copies = [make_database(engine, "copy") for engine in ("sqlite", "duckdb", "postgres")]
    for change in ("SELECT", "DELETE FROM things WHERE shop = 'b'"):
        site.source.execute(change)
        for copy in copies:
            gapless.mirror(site.url, copy.url, api_key=key)

    assert all(gapless.verify(site.url, copy.url, api_key=key).ok for copy in copies)
    as_text = "SELECT things::text FROM things ORDER BY shop, id"
    assert postgres.query(as_text) == site.source.query(as_text)
    first = "SELECT price, ratio, ok, data, day, seen FROM things WHERE id = 1"
    typed = dt.date(2026, 2, 3), dt.datetime(2026, 2, 3, 4, 5, 6, 7)
    assert duck.query(first) == [(Decimal("12345678901234567890.12"), 0.1 + 0.2, True, b"\0\xff", *typed)]
    assert sqlite.query(first) == [
        ("12345678901234567890.12", 0.1 + 0.2, 1, b"\0\xff", *(t.isoformat() for t in typed))
    ]
    for copy in (sqlite, duck):
        assert [str(ratio).lower() for (ratio,) in copy.query("SELECT ratio FROM things WHERE id > 1 ORDER BY id")] == [
            "-inf",
            "nan",
        ]


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_a_column_whose_type_is_migrated_takes_the_new_type(site, make_database):
    site.source.execute(
        "CREATE TABLE things (id integer PRIMARY KEY, day date)", "INSERT INTO things VALUES (1, '2026-02-03')"
    )
    key = site.configure("[tables.things.watermark]").start().key("--type", "raw")
    copies = [make_database(engine, "copy") for engine in ("sqlite", "duckdb", "postgres")]

    for change in ("SELECT", "ALTER TABLE things ALTER id TYPE text, ALTER day TYPE integer USING 20260203"):
        site.source.execute(change)
        site.run("rescan")
        for copy in copies:
            gapless.mirror(site.url, copy.url, api_key=key)

    assert [copy.query("SELECT * FROM things") for copy in copies] == [[("1", 20260203)]] * 3


def test_values_that_ignore_their_sqlite_type_are_kept(sqlite_site, sqlite_copy):
    sqlite_site.source.execute(
        "CREATE TABLE odd (id integer PRIMARY KEY, n integer, price numeric, day date, loose)",
        "INSERT INTO odd VALUES (1, 1, 2, '2026-02-03', 1), (2, 'many', 2.5, 1798000000, '1')",
        "INSERT INTO odd VALUES (3, 0.5, 'free', '', 1e300)",
    )
    key = sqlite_site.configure("[tables.odd.watermark]").start().key("--type", "raw")

    gapless.mirror(sqlite_site.url, sqlite_copy.url, api_key=key)

    assert repr(sqlite_copy.query("SELECT * FROM odd")) == repr(sqlite_site.source.query("SELECT * FROM odd"))


def test_verify_raises_no_alarm_while_the_source_is_being_written(shop, sqlite_copy):
    key, done = shop.key("--type", "raw"), threading.Event()
    gapless.mirror(shop.url, sqlite_copy.url, api_key=key)

    def write():
        with closing(shop.source.connect()) as db:
            while not done.wait(0.005):
                for table in TABLES:
                    db.execute(f"REPLACE INTO {table} VALUES (abs(random() % 200), 'busy', random())")
                    db.execute(f"DELETE FROM {table} WHERE id = (SELECT abs(random() % 200))")

    writer = threading.Thread(target=write)
    writer.start()
    try:
        results = [gapless.verify(shop.url, sqlite_copy.url, api_key=key) for _ in range(4)]
    finally:
        done.set()
        writer.join()

    assert {check.status for result in results for check in result.tables.values()} == {"exact"}


def test_follow_is_woken_by_a_change_in_any_style_and_keeps_other_mirrors_out(shop, sqlite_copy, request):
    key = shop.key("--type", "raw")
    process = shop.spawn("mirror", shop.url, "copy.db", "--follow", "--json", key=key, stdout=subprocess.PIPE)
    request.addfinalizer(lambda: kill(process))
    assert json.loads(process.stdout.readline())["added"] == 450

    for table in TABLES:
        shop.source.execute(f"DELETE FROM {table} WHERE id = 7")
        [news] = json.loads(process.stdout.readline())["tables"]
        assert (news["name"], news["removed"]) == (table, 1)

    assert contents(sqlite_copy) == contents(shop.source)
    with pytest.raises(gapless.TryAgainError, match="Another mirror"):
        gapless.mirror(shop.url, sqlite_copy.url, api_key=key)


def test_objects_keep_their_nested_values_as_json_and_verify_agrees(api, make_database):
    api.source.execute(
        "CREATE TABLE vendors (id integer PRIMARY KEY, name text)",
        "CREATE TABLE orders (id integer PRIMARY KEY, vendor_id integer REFERENCES vendors)",
        "CREATE TABLE lines (id bigint PRIMARY KEY, order_id integer REFERENCES orders, weight double precision)",
        "INSERT INTO vendors VALUES (1, 'Zoë \"Z\"')",
        "INSERT INTO orders VALUES (1, 1), (2, NULL), (3, NULL)",
        "INSERT INTO lines VALUES (9007199254740993, 1, 0.1), (2, 1, 1e23)",
    )
    key = api.serve("""
        [tables.orders]
        columns = ["id"]
        prefixes = { id = "ord_" }
        [tables.orders.fields]
        vendor = { parent = "vendor_id", columns = ["name"] }
        lines = { children = "lines.order_id", columns = ["id", "weight"] }
    """).key(raw=True)
    copies = [make_database(engine, "copy") for engine in ("sqlite", "duckdb", "postgres")]
    for copy in copies:
        gapless.mirror(api.url, copy.url, api_key=key)
    api.source.execute("UPDATE lines SET order_id = 2 WHERE id = 2", "DELETE FROM orders WHERE id = 3")

    for copy in copies:
        result = gapless.mirror(api.url, copy.url, api_key=key)

        assert (result.added, result.changed, result.removed) == (0, 2, 1)
        assert copy.query("SELECT id, vendor ->> 'name', CAST(lines -> 0 ->> 'id' AS text) FROM orders ORDER BY 1") == [
            ("ord_1", 'Zoë "Z"', "9007199254740993"),
            ("ord_2", None, "2"),
        ]
        assert gapless.verify(api.url, copy.url, api_key=key).tables["orders"].status == "exact"
        copy.execute("UPDATE orders SET lines = '[]' WHERE id = 'ord_2'")
        assert gapless.verify(api.url, copy.url, api_key=key).tables["orders"].count == 1
