import random
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from gapless.api.request import sending
from gapless.api.styles import sync_run
from gapless.sequencer.scheduling import freshness
from support.site import eventually
from support.sync_client import SyncClient

SETTINGS = """
[tables.orders]
owner_column = "shop"
filters = ["status", "rush"]
[tables.orders.watermark]

[tables.lines]
owner_column = "order_id.shop"
[tables.lines.position]

[tables.goods]
category = "stock"
shared = true

[tables.visits]
category = "stock"
shared = true
"""
GRANTS = {"owners": {"shop": "7"}, "scopes": ["orders:read", "lines:read"], "categories": ["stock"]}


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def api(request, make_api):
    return make_api(request.param)


def shop(api):
    api.source.execute(
        "CREATE TABLE orders (id integer PRIMARY KEY, shop integer, status text, rush boolean)",
        "CREATE TABLE lines (id integer PRIMARY KEY, order_id integer REFERENCES orders (id))",
        "CREATE TABLE goods (id integer PRIMARY KEY, name text)",
        "CREATE TABLE visits (page text)",
        "INSERT INTO orders VALUES (1, 7, 'open', true), (2, 7, 'paid', false), (3, 8, 'open', false)",
        "INSERT INTO lines VALUES (1, 1), (2, 2), (3, 3)",
        "INSERT INTO goods VALUES (1, 'tea'), (2, 'jam')",
    )
    return api.serve(SETTINGS).key("seven", **GRANTS)


def everything(api, key, limit=1000):
    return SyncClient(api, key, limit, orders={}, lines={}, goods={})


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def test_tables_of_every_style_come_whole_and_then_as_changes(api):
    client = everything(api, shop(api), limit=4)
    pages = client.sync()
    assert (len(pages), pages[0]["reset"], pages[0]["total"]) == (2, ["goods", "lines", "orders"], 6)
    assert client.rows["orders"][1] == {"id": 1, "shop": 7, "status": "open", "rush": True}

    api.source.execute("DELETE FROM goods WHERE id = 2", "UPDATE orders SET shop = 15 - shop WHERE id > 1")
    first, _ = client.sync()
    assert (first["reset"], first["changes"]["goods"]) == ([], {"rows": [], "deleted": [2]})
    assert [client.ids(table) for table in ("goods", "orders", "lines")] == [[1], [1, 3], [1, 3]]
    assert [page["changes"] for page in client.sync()] == [{}]


def test_later_pages_show_the_instant_of_the_first(api):
    client = everything(api, shop(api), limit=1)
    first = client.page()
    api.source.execute("DELETE FROM lines WHERE id = 2", "DELETE FROM orders WHERE id = 2")
    everything(api, api.key(raw=True)).sync()
    client.sync(first)
    assert client.ids("orders") == client.ids("lines") == [1, 2]
    client.sync()
    assert client.ids("orders") == client.ids("lines") == [1]


def test_a_run_whose_instant_was_pruned_catches_up_before_it_ends(api):
    client = everything(api, shop(api), limit=3)
    first = client.page()
    assert [row["id"] for row in first["changes"]["lines"]["rows"]] == [1]
    api.source.execute("DELETE FROM lines WHERE id = 1", "DELETE FROM orders WHERE id = 1")
    api.source.execute("UPDATE orders SET status = 'sent'", "INSERT INTO goods VALUES (3, 'oil')")
    everything(api, api.key(raw=True)).sync()
    api.travel(seconds=7200)
    api.prune("orders")
    client.sync(first)
    assert [client.ids(table) for table in ("goods", "orders", "lines")] == [[1, 2, 3], [2], [2]]
    assert client.rows["orders"][2]["status"] == "sent"


@pytest.mark.parametrize("raw", [False, True])
def test_a_filtered_copy_equals_its_query_whatever_is_written(api, raw):
    key, chance = shop(api), random.Random(3)
    client = SyncClient(api, api.key(raw=True) if raw else key, 2, orders={"status": "open", "rush": True})
    for _ in range(12):
        for _ in range(chance.randrange(6)):
            row, owner = chance.randrange(10, 16), chance.choice([7, 7, 8])
            status, rush = chance.choice(["'open'", "'open'", "'paid'", "NULL"]), chance.random() < 0.8
            again = [f"INSERT INTO orders VALUES ({row}, {owner}, {status}, {rush})"] * (chance.random() < 0.8)
            api.source.execute(f"DELETE FROM orders WHERE id = {row}", *again)
        client.sync()
        matching = f"SELECT id FROM orders WHERE status = 'open' AND rush AND (shop = 7 OR {raw}) ORDER BY id"
        assert client.ids("orders") == [row for (row,) in api.source.query(matching)]


def test_a_full_page_is_the_last_unless_the_caller_has_more_to_get(sqlite_api):
    client = everything(sqlite_api, shop(sqlite_api), limit=1)
    client.sync()
    sqlite_api.source.execute("DELETE FROM goods WHERE id = 1", "UPDATE orders SET status = 'paid' WHERE shop = 8")
    assert len(client.sync()) == 1


def test_a_checkpoint_of_no_use_resets_its_table_alone(sqlite_api):
    api = sqlite_api
    client, other = everything(api, shop(api)), everything(api, api.key(**{**GRANTS, "owners": {"shop": "8"}}))
    filtered = SyncClient(api, client.key, orders={"status": "open"})
    for each in (client, other, filtered):
        each.sync()
    for checkpoint in (other.checkpoints["orders"], filtered.checkpoints["orders"], client.checkpoints["lines"], "é:"):
        client.checkpoints["orders"] = checkpoint
        assert client.sync()[0]["reset"] == ["orders"]


def test_an_expiry_ends_a_run_and_resets_the_next(api):
    client = everything(api, shop(api), limit=1)
    client.sync()
    api.source.execute("UPDATE orders SET status = 'sent'")
    cursor = client.page()["next_cursor"]
    api.expire("orders")
    assert refusal(client.post(cursor=cursor)) == (404, "resource_missing")
    assert client.sync()[0]["reset"] == ["orders"]


def test_an_expiry_just_as_a_run_begins_is_a_reset_and_no_error(sqlite_api, monkeypatch):
    async def plan_and_expire(*arguments):
        monkeypatch.setattr(sync_run, "plan", plan)
        run = await plan(*arguments)
        api.expire("orders")
        return run

    api, plan = sqlite_api, sync_run.plan
    (client := everything(api, shop(api))).sync()
    api.source.execute("UPDATE orders SET status = 'sent'")
    monkeypatch.setattr(sync_run, "plan", plan_and_expire)
    assert client.sync()[0]["reset"] == ["orders"]


def test_a_table_with_no_row_feed_remembers_deletions_for_45_days(sqlite_api):
    api = sqlite_api
    key = shop(api)
    prompt, late = SyncClient(api, key, goods={}), SyncClient(api, key, goods={})
    prompt.sync()
    late.sync()
    api.source.execute("DELETE FROM goods WHERE id = 1")
    for days, client, reset in [(44, prompt, []), (2, late, ["goods"])]:
        api.travel(days=days)
        api.source.execute(f"UPDATE goods SET name = '{days}'")
        api.read("/v1/stock/goods", key)
        api.prune("goods")
        assert (client.sync()[0]["reset"], client.ids("goods")) == (reset, [2])


def test_a_copy_made_in_another_style_goes_on_with_no_row_sent_again(sqlite_api):
    api = sqlite_api
    client = everything(api, key := shop(api))
    times = {
        table["table_name"]: table["last_sync_at"] for table in api.read("/v1/changes", key, since=api.ago(days=1))
    }
    held = client.checkpoints = {
        "orders": api.read("/orders", key, updated_after=0)["checkpoint"],
        "lines": api.read("/v1/me/lines/items", key)["next_since"],
        "goods": times["goods"],
    }
    api.source.execute("DELETE FROM lines WHERE id = 1")
    [page] = client.sync()
    assert (page["reset"], page["changes"]) == ([], {"lines": {"rows": [], "deleted": [1]}})

    api.source.execute("DELETE FROM goods WHERE id = 1")
    client.checkpoints = held
    assert client.sync()[0]["reset"] == ["goods"]


def test_a_cursor_is_good_only_for_its_own_body_and_owner(sqlite_api):
    api = sqlite_api
    client = everything(api, shop(api), limit=1)
    cursor = client.page()["next_cursor"]
    others = [
        everything(api, api.key(raw=True)),
        SyncClient(api, client.key, orders={}, lines={}),
        SyncClient(api, client.key, orders={"status": "open"}, lines={}, goods={}),
    ]
    assert {refusal(other.post(cursor=cursor)) for other in others} == {(404, "resource_missing")}
    assert refusal(client.post(cursor=cursor[:-1])) == (404, "resource_missing")
    assert SyncClient(api, client.key, 5, goods={}, lines={}, orders={}).page(cursor=cursor)["has_more"] is False


def test_an_unknown_table_is_refused_just_as_a_closed_one(sqlite_api):
    api, key = sqlite_api, shop(sqlite_api)
    narrow = api.key(owners={"shop": "7"}, scopes=["lines:read"])
    closed, unknown = (SyncClient(api, narrow, lines={}, **{name: {}}).post() for name in ("orders", "others"))
    assert refusal(closed) == (403, "not_permitted") and closed.text.replace("orders", "others") == unknown.text
    keyless = SyncClient(api, key, visits={}).post()
    assert keyless.status_code == 403 and "'visits' has no key" in keyless.text


def test_tables_that_share_a_name_go_by_their_table_names(sqlite_api):
    api = sqlite_api
    api.source.execute(*(f"CREATE TABLE {name} (id integer PRIMARY KEY)" for name in ("pets", "pets_v2")))
    api.source.execute("INSERT INTO pets VALUES (1)", "INSERT INTO pets_v2 VALUES (2)")
    api.serve('[tables.pets]\napi_name = "old"\n[tables.pets_v2]\napi_name = "pets"\n[tables.pets_v2.watermark]')
    both = SyncClient(api, api.key(raw=True), pets={}, pets_v2={})
    one = SyncClient(api, api.key(scopes=["pets:read"]), pets={})
    both.sync()
    one.sync()
    assert (both.ids("pets"), both.ids("pets_v2"), one.ids("pets")) == ([1], [2], [2])


BAD_BODIES = {
    b"": "must be JSON",
    b"\xff": "must be JSON",
    b'{"tables": ["orders"]}': "$.tables",
    b'{"tables": {"orders": {"filter": {}}}}': "unknown field `filter`",
    b'{"tables": {}, "limit": 10001}': "$.limit",
    b'{"tables": {}, "wait": 61}': "$.wait",
    b'{"tables": {"orders": {"filters": {"staus": "open"}}}}': "status",
    b'{"tables": {"orders": {"filters": {"status": null}}}}': "must be a string",
    b'{"tables": {"orders": {"filters": {"status": %s}}}}' % (b"[" * 10**5): "must be JSON",
}


def test_a_bad_body_is_refused_with_its_cause(sqlite_api):
    headers = {"X-API-Key": shop(sqlite_api)}
    for body, cause in BAD_BODIES.items():
        response = sqlite_api.http.post("/_gapless/sync", content=body, headers=headers)
        assert refusal(response) == (400, "invalid_request") and cause in response.json()["error"]["message"]
    assert sqlite_api.http.post("/_gapless/sync", content=b" " * (2**22 + 1), headers=headers).status_code == 413
    assert sqlite_api.http.get("/_gapless/sync", headers=headers).headers["Allow"] == "POST"


def waiting(api, threads, client):
    def held():
        assert api.pipeline.long_polls._per_key.total() == 1

    client.sync()
    pages = threads.submit(client.sync, wait=50)
    eventually(held)
    return pages


def test_a_wait_ends_with_the_callers_own_change(api):
    with ThreadPoolExecutor(1) as threads:
        pages = waiting(api, threads, everything(api, shop(api)))
        api.source.execute("INSERT INTO lines VALUES (4, 3)")
        everything(api, api.key(raw=True)).sync()
        api.source.execute("INSERT INTO lines VALUES (5, 1)")
        assert pages.result(30)[0]["changes"] == {"lines": {"rows": [{"id": 5, "order_id": 1}], "deleted": []}}


def test_a_wait_ends_when_one_of_its_tables_is_closed_to_the_key(sqlite_api):
    with ThreadPoolExecutor(1) as threads:
        pages = waiting(sqlite_api, threads, everything(sqlite_api, shop(sqlite_api)))
        sqlite_api.update_key("seven", scopes=["orders:read"])
        assert "called 'lines'" in str(pages.exception(30))


def test_a_wait_ends_when_one_of_its_tables_falls_behind_in_a_long_pass(sqlite_api, impatient, monkeypatch):
    monkeypatch.setattr(freshness, "PATIENCE", 0.5)
    with ThreadPoolExecutor(1) as threads:
        pages = waiting(sqlite_api, threads, everything(sqlite_api, shop(sqlite_api)))
        with sqlite_api.site.store.write("goods", wait=30):  # as another worker's rescan does
            sqlite_api.source.execute("DELETE FROM goods", "DELETE FROM lines")
            assert pages.result(30)[0]["stale"] == ["goods"]


def test_a_table_at_fault_holds_back_only_those_who_ask_for_it(api):
    key = shop(api)
    both, alone = SyncClient(api, key, orders={}, lines={}), SyncClient(api, key, lines={})
    both.sync()
    api.source.execute("ALTER TABLE orders RENAME COLUMN status TO state", "DELETE FROM lines WHERE id = 2")
    alone.sync()
    assert "Gapless-Stale-Since" in both.post().headers
    assert (both.sync()[0]["stale"], both.ids("lines"), alone.ids("lines")) == (["orders"], [1, 2], [1])

    both.checkpoints |= alone.checkpoints
    assert both.sync()[0]["changes"] == {}  # it is not taken back to the older instant


def test_tables_that_were_behind_by_turns_come_at_their_last_instant_or_not_at_all(sqlite_api):
    api = sqlite_api
    key = shop(api)
    api.source.execute("CREATE TABLE crates (id integer PRIMARY KEY)", "INSERT INTO crates VALUES (1)")
    api.serve(SETTINGS + '[tables.crates]\ncategory = "stock"\nshared = true')
    old, new, late = (SyncClient(api, key, goods={}, crates={}) for _ in range(3))
    old.sync()
    for change in ("goods RENAME TO away", "crates RENAME TO gone", "away RENAME TO goods"):
        api.source.execute(f"ALTER TABLE {change}")
        SyncClient(api, key, orders={}).sync()  # so that a round sees each state
    api.source.execute("DELETE FROM goods WHERE id = 2")
    eventually(lambda: _is_fresh(SyncClient(api, key, goods={})))

    assert "Gapless-Stale-Since" in old.post().headers
    assert (old.sync()[0]["stale"], old.ids("goods")) == (["crates"], [1, 2])  # it stays at its own instant
    assert (new.sync()[0]["stale"], new.ids("goods"), new.ids("crates")) == (["crates"], [1, 2], [1])

    api.travel(days=1)
    api.prune("goods")
    assert (old.sync()[0]["stale"], old.ids("goods")) == (["crates"], [1, 2])
    assert refusal(late.post()) == (503, "unavailable")

    api.source.execute("ALTER TABLE gone RENAME TO crates")
    for client in (old, new, late):
        eventually(lambda client=client: _is_fresh(client))
        assert (client.ids("goods"), client.ids("crates")) == ([1], [1])


def _is_fresh(client):
    assert client.sync()[0]["stale"] == []


def test_only_the_tables_that_changed_are_opened(sqlite_api, monkeypatch):
    api = sqlite_api
    client = everything(api, shop(api))
    client.sync()
    opened, read = [], type(api.site.store).read

    def spy(store, table):
        if any(frame.name in ("plan", "_fill_page") for frame in traceback.extract_stack()):
            opened.append(table)
        return read(store, table)

    monkeypatch.setattr(type(api.site.store), "read", spy)
    api.travel(seconds=5)
    api.source.execute("UPDATE goods SET name = 'oil'")
    client.sync()
    assert set(opened) == {"goods"}


def test_a_page_of_many_tables_ends_early_at_the_size_limit(sqlite_api, monkeypatch):
    monkeypatch.setattr(sending, "BUDGET", 0)
    monkeypatch.setattr(sending, "SMALL_PAGE", 60)
    client = everything(sqlite_api, shop(sqlite_api))
    assert len(client.sync()) > 1 and client.ids("orders") == client.ids("lines") == client.ids("goods") == [1, 2]
