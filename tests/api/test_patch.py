import decimal
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gapless import ConfigError

SETTINGS = """
[tables.orders]
owner_column = "shop"
hidden = ["margin"]
rename = { note = "memo" }
deleted_when = "note = 'void'"
[tables.orders.watermark]
writable = ["note", "items", "paid", "code"]
"""
WRITER = {"owners": {"shop": "a"}, "scopes": ["orders:read", "orders:write"]}


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def api(request, make_api):
    return make_api(request.param)


def shop(api, unique="UNIQUE", settings=SETTINGS):
    api.source.execute(
        "CREATE TABLE orders (id integer PRIMARY KEY, shop text, note text NOT NULL, items integer, paid boolean,"
        f" code text {unique}, margin text, CHECK (items < 100))",
        "INSERT INTO orders VALUES (1, 'a', '', 1, false, 'x', 'PRIVATE'), (2, 'b', '', 1, false, 'y', 'PRIVATE')",
    )
    return api.serve(settings).key(**WRITER)


def patch(api, key, body, row=1):
    content = body if isinstance(body, str | bytes) else json.dumps(body)
    return api.http.patch(f"/orders/{row}", content=content, headers={"X-API-Key": key})


def test_a_patch_writes_the_source_and_reaches_the_feed(api):
    key = shop(api)
    row = patch(api, key, {"memo": "it's 100%", "paid": True, "items": None}).json()
    assert (row["memo"], row["paid"], row["items"], row["deleted"]) == ("it's 100%", True, None, False)
    assert api.source.query("SELECT note FROM orders ORDER BY id") == [("it's 100%",), ("",)]
    assert api.read("/orders", key, updated_after=0)["data"] == [row]
    assert patch(api, key, {}).json() == row


def test_a_refused_patch_changes_nothing_and_quotes_nothing(api):
    key = shop(api)
    before = api.source.query("SELECT * FROM orders ORDER BY id")
    for body in [
        {"memo": "fine", "items": 100},
        {"memo": None},
        {"code": "y"},
        {"items": 1.5},
        {"items": True},
        {"items": -(2**70)},
        {"paid": 1},
        {"note": "its source name"},
        {"id": 5},
        {"margin": "x"},
        "{",
        b"\xff",
        '{"memo": "\\ud800"}',
        '{"memo":' + "[" * 65 + "]" * 65 + "}",
        '{"memo":' + "[" * 100_000,
    ]:
        response = patch(api, key, body)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request"), body
        assert "PRIVATE" not in response.text
    assert patch(api, key, {"memo": "x" * 2**20}).status_code == 413
    assert patch(api, key, {"memo": "x"}, row=2).status_code == 404
    assert patch(api, api.key(raw=True), {"memo": "x"}).json()["error"]["code"] == "insufficient_scope"
    assert api.source.query("SELECT * FROM orders ORDER BY id") == before


def test_a_patch_that_soft_deletes_its_row_says_so(api):
    key = shop(api)
    assert patch(api, key, {"memo": "void"}).json()["deleted"] is True
    assert patch(api, key, {"memo": "back"}).status_code == 404


def test_the_source_has_the_last_word_on_whose_row_it_is(api):
    key = shop(api, settings=SETTINGS.replace("hidden", 'poll = "1h"\nhidden'))
    assert patch(api, key, {"memo": "mine"}).json()["memo"] == "mine"
    assert api.read("/orders/1", key)["memo"] == "mine"

    api.source.execute("UPDATE orders SET shop = 'b'")
    assert patch(api, key, {"memo": "no longer"}).status_code == 404
    assert api.source.query("SELECT note FROM orders WHERE id = 1") == [("mine",)]


def test_a_patch_cannot_evict_another_owners_row(sqlite_api):
    key = shop(sqlite_api, "UNIQUE ON CONFLICT REPLACE")
    assert patch(sqlite_api, key, {"code": "y"}).status_code == 400
    assert sqlite_api.source.query("SELECT count(*) FROM orders") == [(2,)]


@pytest.mark.parametrize("api", ["postgres"], indirect=True)
def test_what_was_read_from_postgres_can_be_written_back(api):
    api.source.execute(
        "CREATE TABLE orders (id bytea PRIMARY KEY, n numeric, f float8, b bytea, j jsonb, a int[], t timestamptz)",
        "INSERT INTO orders (id) VALUES ('\\x00ff')",
    )
    api.serve('[tables.orders.watermark]\nwritable = ["n", "f", "b", "j", "a", "t"]')
    key = api.key(raw=True, scopes=["orders:write"])
    body = (
        '{"n": 0.12345678901234567890123, "f": "-Infinity", "b": "AQI=", "j": {"k": [1.10]}, "a": [[1], [null]],'
        ' "t": "2026-01-02T03:04:05Z"}'
    )
    row, sent = (json.loads(text, parse_float=decimal.Decimal) for text in (patch(api, key, body, "AP8=").text, body))
    assert {field: row[field] for field in sent} == sent
    assert patch(api, key, {"t": "soon"}, "AP8=").status_code == 400


def test_a_number_that_sqlite_would_store_as_something_else_is_refused(sqlite_api):
    api = sqlite_api
    api.source.execute("CREATE TABLE orders (id integer PRIMARY KEY, total real)", "INSERT INTO orders VALUES (1, 2.5)")
    key = api.serve('[tables.orders.watermark]\nwritable = ["total"]').key(scopes=["orders:write"])
    assert [patch(api, key, f'{{"total": {value}}}').status_code for value in ('"NaN"', "1e999")] == [400, 400]
    assert api.source.query("SELECT total FROM orders") == [(2.5,)]
    assert patch(api, key, {"total": "-Infinity"}).json()["total"] == "-Infinity"


def test_patches_that_wait_for_a_lock_hold_up_no_reader(api):
    key = shop(api)
    with closing(api.source.connect()) as application, ThreadPoolExecutor(30) as clients:
        application.execute("BEGIN")
        application.execute("UPDATE orders SET items = 2 WHERE id = 1")
        waiting = [clients.submit(patch, api, key, {"memo": "later"}) for _ in range(30)]
        time.sleep(0.3)
        assert api.read("/orders/1", key)["items"] == 1
        application.execute("ROLLBACK")
        statuses = [request.result().status_code for request in waiting]

    # In a stall, the few whose turn it is give up. Had the reader queued behind them, most would have.
    assert set(statuses) <= {200, 503} and statuses.count(200) > 20


def test_a_key_that_may_only_write_reads_back_only_what_it_wrote(sqlite_api):
    shop(sqlite_api)
    key = sqlite_api.key(owners={"shop": "a"}, scopes=["orders:write"])
    assert patch(sqlite_api, key, {}).json() == {"id": 1}
    assert patch(sqlite_api, key, {"memo": "new"}).json() == {"id": 1, "memo": "new"}


def test_a_foreign_key_to_another_owners_row_is_refused_like_one_to_no_row(api):
    api.source.execute(
        "CREATE TABLE vendors (id integer PRIMARY KEY, firm text)",
        "CREATE TABLE contacts (id integer PRIMARY KEY, vendor_id integer REFERENCES vendors)",
        "CREATE TABLE labels (id integer PRIMARY KEY, shop text)",
        "CREATE TABLE users (id integer PRIMARY KEY)",
        "CREATE TABLE countries (id integer PRIMARY KEY, shop text)",
        "CREATE TABLE orders (id integer PRIMARY KEY, shop text, vendor integer REFERENCES vendors,"
        " contact integer REFERENCES contacts, label integer REFERENCES labels, clerk integer REFERENCES users,"
        " country integer REFERENCES countries, follows integer REFERENCES orders)",
        *(f"INSERT INTO {table} VALUES (1, 'a'), (2, 'b'), (3, NULL)" for table in ("vendors", "labels", "countries")),
        "INSERT INTO contacts VALUES (1, 1), (2, 2)",
        "INSERT INTO users VALUES (1), (2)",
        "INSERT INTO orders (id, shop) VALUES (1, 'a'), (2, 'b')",
    )
    api.serve("""
        [tables.vendors]
        owner_column = "firm"
        owner = "shop"
        [tables.contacts]
        owner_column = "vendor_id.firm"
        owner = "shop"
        [tables.users]
        owner_column = "id"
        owner = "user"
        [tables.countries]
        shared = true
        [tables.orders]
        owner_column = "shop"
        [tables.orders.watermark]
        writable = ["vendor", "contact", "label", "clerk", "country", "follows"]
    """)
    key = api.key(owners={"shop": "a", "user": "1"}, scopes=WRITER["scopes"])
    for field in ("vendor", "contact", "label", "clerk", "follows"):
        theirs, missing, none, own = (patch(api, key, {field: value}) for value in (2, 99, None, 1))
        assert (theirs.status_code, theirs.text) == (400, missing.text), field
        assert (none.status_code, own.status_code) == (200, 200), field
    assert [patch(api, key, {field: 3}).status_code for field in ("vendor", "label")] == [400, 200]
    assert patch(api, key, {"country": 2}).status_code == 200

    # A raw key may, and the owner may then send back what it read.
    assert patch(api, api.key(raw=True, scopes=["orders:write"]), {"vendor": 2}).status_code == 200
    assert patch(api, key, {"vendor": 2}).status_code == 200


@pytest.mark.parametrize(("table", "column"), [("joined", "name"), ("orders", "twice")])
def test_a_column_that_the_database_cannot_write_is_refused_at_start(api, table, column):
    api.source.execute(
        "CREATE TABLE shops (id integer PRIMARY KEY, name text)",
        "CREATE TABLE orders (id integer PRIMARY KEY, n integer, twice integer GENERATED ALWAYS AS (n * 2) STORED)",
        "CREATE VIEW joined AS SELECT DISTINCT orders.id, name FROM orders JOIN shops ON shops.id = n",
    )
    with pytest.raises(ConfigError, match=f"`writable` columns of table '{table}'"):
        api.serve(f'[tables.{table}]\npk = ["id"]\npoll = "1h"\n[tables.{table}.watermark]\nwritable = ["{column}"]')


def test_a_view_that_the_database_can_write_takes_a_patch(api):
    api.source.execute(
        "CREATE TABLE stock (id integer PRIMARY KEY, n integer)",
        "INSERT INTO stock VALUES (1, 1)",
        "CREATE VIEW orders AS SELECT * FROM stock",
    )
    if api.source.engine == "sqlite":
        api.source.execute("CREATE TRIGGER w INSTEAD OF UPDATE ON orders BEGIN UPDATE stock SET n = new.n; END")
    api.serve('[tables.orders]\npk = ["id"]\npoll = "1h"\n[tables.orders.watermark]\nwritable = ["n"]')
    assert patch(api, api.key(raw=True, scopes=["orders:write"]), {"n": 2}).json()["n"] == 2


@pytest.mark.parametrize("api", ["postgres"], indirect=True)
def test_however_postgres_reports_a_bad_value_it_is_the_callers_fault(api):
    api.source.execute(
        "CREATE TABLE orders (id integer PRIMARY KEY, q tsquery, p jsonpath, r regclass, x xml, n integer)",
        "INSERT INTO orders (id) VALUES (1)",
        "CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql"
        " AS $$ BEGIN ASSERT new.n <> 1; RAISE insufficient_privilege; END $$",
        "CREATE TRIGGER guard BEFORE UPDATE OF n ON orders FOR EACH ROW EXECUTE FUNCTION guard()",
    )
    api.serve('[tables.orders.watermark]\nwritable = ["q", "p", "r", "x", "n"]')
    key = api.key(raw=True, scopes=["orders:write"])
    for body in ({"q": "a & & b"}, {"p": "$.["}, {"r": "nothing"}, {"r": "a.b.c"}, {"x": "<a"}, {"n": 1}, {"n": 2}):
        assert patch(api, key, body).status_code == 400, body
    assert patch(api, key, {"q": "a & b"}).json()["q"] == "'a' & 'b'"


def test_a_value_that_a_sqlite_function_chokes_on_is_the_callers_fault(sqlite_api):
    api = sqlite_api
    api.source.execute(
        "CREATE TABLE orders (id integer PRIMARY KEY, doc text)",
        "CREATE INDEX by_kind ON orders (json_extract(doc, '$.kind'))",
        "INSERT INTO orders VALUES (1, '{}')",
    )
    key = api.serve('[tables.orders.watermark]\nwritable = ["doc"]').key(scopes=["orders:write"])
    assert patch(api, key, {"doc": "{"}).status_code == 400
