"""The top-level `poll`: every table at one instant, with nothing put in the source."""

import time
from datetime import datetime

import pytest

from gapless.sequencer.passes.table import Passes
from support.database import Database
from support.hosted import Api
from support.site import eventually
from support.sync_client import SyncClient

STALE = "Gapless-Stale-Since"
SHOP = """
[[members]]
table = "staff"
owner_column = "shop"
member_column = "login"

[tables.orders]
owner_column = "shop"
fields.parts = { children = "parts.order_id", value = "id" }
watermark.writable = ["note"]

[tables.parts]
owner_column = "order_id.shop"
watermark = {}
"""
HOURLY = f'poll = "1h"\n{SHOP}'
OURS = {
    "sqlite": "SELECT name FROM sqlite_schema WHERE name LIKE '%gapless%'",
    "postgres": "SELECT tgname FROM pg_trigger WHERE NOT tgisinternal UNION SELECT nspname FROM pg_namespace"
    " WHERE nspname = 'gapless'",
    "mysql": "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE()"
    " AND table_name LIKE '%gapless%' UNION SELECT trigger_name FROM information_schema.triggers"
    " WHERE trigger_schema = DATABASE()",
}


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def api(request, make_api):
    return make_api(request.param)


def open_shop(source):
    source.execute(
        "CREATE TABLE orders (id integer PRIMARY KEY, shop integer, note text)",
        "CREATE TABLE parts (id integer PRIMARY KEY, order_id integer, FOREIGN KEY (order_id) REFERENCES orders (id))",
        "CREATE TABLE staff (id integer PRIMARY KEY, shop integer, login integer)",
        "INSERT INTO orders VALUES (1, 1, ''), (2, 1, ''), (3, 2, '')",
        "INSERT INTO parts VALUES (10, 1), (11, 1), (12, 3)",
        "INSERT INTO staff VALUES (1, 1, 7)",
    )


def client_of(api, **settings):
    client = SyncClient(api, api.key(**settings), orders={}, parts={})
    client.sync()
    return client


def clerk(api):
    return client_of(api, owners={"login": "7"}, scopes=["orders:read", "orders:write", "parts:read"])


def parts_of(client):
    """By order. The answer must be fresh, and its tables of one instant."""
    first, *_ = client.sync()
    held = {id_: row["parts"] for id_, row in client.rows["orders"].items()}
    if sorted(part for parts in held.values() for part in parts) != client.ids("parts") or first["reset"]:
        pytest.fail(f"{client.rows} is of two instants, or {first['reset']} started again")
    assert first["stale"] == []
    return held


def comes_to(client, held):
    def is_there():
        assert parts_of(client) == held

    eventually(is_there)


def test_tables_and_members_move_together_at_each_poll_and_not_between(api):
    open_shop(api.source)
    client = clerk(api.serve(HOURLY))
    api.source.execute("UPDATE parts SET order_id = 2 WHERE id = 10", "DELETE FROM parts WHERE id = 11")
    api.source.execute("INSERT INTO staff VALUES (2, 2, 7)")
    api.travel(seconds=5)
    answer = api.get("/orders", client.key, updated_after=0)  # which needs a round, to move the horizon
    assert STALE not in answer.headers
    assert answer.json()["watermark"] >= api.now() // 10**6 - 3
    assert parts_of(client) == {1: [10, 11], 2: []}

    api.travel(seconds=3600)
    comes_to(client, {1: [], 2: [10], 3: [12]})
    api.source.execute("DELETE FROM staff WHERE shop = 1")
    api.travel(seconds=3600)
    comes_to(client, {3: [12]})
    assert not api.source.query(OURS[api.source.engine])


def test_a_patch_is_read_back_at_once_with_all_else_of_its_instant(api):
    open_shop(api.source)
    client = clerk(api.serve(HOURLY))
    api.source.execute("UPDATE parts SET order_id = 2 WHERE id = 10")
    assert api.http.patch("/orders/1", json={"note": "rush"}, headers={"X-API-Key": client.key}).status_code == 200
    assert parts_of(client) == {1: [11], 2: [10]}
    assert client.rows["orders"][1]["note"] == "rush"


def test_a_pass_alone_brings_the_next_poll_forward_and_tears_nothing(sqlite_api):
    open_shop((api := sqlite_api).source)
    client = clerk(api.serve(HOURLY))
    api.source.execute("UPDATE parts SET order_id = 2 WHERE id = 10")
    api.sequencer.rescan("parts")
    comes_to(client, {1: [11], 2: [10]})


def test_a_table_at_fault_is_stale_since_the_last_poll_and_causes_no_others(sqlite_api):
    open_shop((api := sqlite_api).source)
    api.source.execute("CREATE TABLE notes (id integer PRIMARY KEY)")
    key = api.serve(f"{HOURLY}[tables.notes.watermark]").key(raw=True)
    polled = api.ago()
    api.travel(seconds=600)
    api.get("/notes", key, updated_after=0)
    api.source.execute("ALTER TABLE notes RENAME TO away")
    api.travel(seconds=3000)

    assert eventually(lambda: stale_since(api, key, "/notes")) <= datetime.fromisoformat(polled)
    eventually(lambda: is_fresh(api, key, "/orders"))
    api.source.execute("DELETE FROM parts WHERE id = 12")
    time.sleep(1.5)  # in which the other is tried again
    assert api.get("/parts/12", key).status_code == 200

    api.source.execute("ALTER TABLE away RENAME TO notes")
    eventually(lambda: is_fresh(api, key, "/notes"))
    assert api.get("/parts/12", key).status_code == 404


def stale_since(api, key, path):
    headers = api.get(path, key, updated_after=0).headers
    assert STALE in headers
    return datetime.fromisoformat(headers[STALE])


def is_fresh(api, key, path):
    assert STALE not in api.get(path, key, updated_after=0).headers


def test_a_slow_table_rests_as_long_as_it_took_and_delays_no_other(sqlite_api, monkeypatch):
    def timed(passes, *args):
        began = time.monotonic()
        time.sleep(1 if passes.table == "slow" else 0)
        passed = real(passes, *args)
        spans[passes.table].append((began, time.monotonic()))
        return passed

    def has_two():
        assert len(spans["slow"]) >= 2

    spans, real = {"slow": [], "quick": []}, Passes.run_in_round
    monkeypatch.setattr(Passes, "run_in_round", timed)
    sqlite_api.source.execute(*(f"CREATE VIEW {name} AS SELECT 1 AS id, datetime('now') AS time" for name in spans))
    sqlite_api.serve('poll = "0.1s"\n[tables.slow]\n[tables.quick]')
    eventually(has_two)
    (first, _), (second, _) = spans["slow"][:2]
    assert second - first >= 2
    assert any(first + 0.1 < quick < second - 0.1 for quick, _ in spans["quick"])


def test_moving_between_triggers_and_polls_sends_nothing_again(api):
    open_shop(api.source)
    client = clerk(api.serve(SHOP))
    for n, settings in enumerate((HOURLY, SHOP)):
        api.close()
        api.source.execute(f"UPDATE orders SET note = '{n}' WHERE id = 1")
        api.serve(settings)
        [page] = client.sync()
        assert (page["reset"], page["stale"], list(page["changes"])) == ([], [], ["orders"])
        assert [row["note"] for row in page["changes"]["orders"]["rows"]] == [str(n)]
        assert bool(api.source.query(OURS[api.source.engine])) == (settings == SHOP)


def test_a_reader_serves_from_a_standby_and_is_stale_once_that_is_cut_off(pair, tmp_path, impatient, request):
    primary = Database(pair.primary.url(pair.name))
    open_shop(primary)
    pair.primary.admin("CREATE ROLE reader LOGIN; GRANT SELECT ON orders, parts, staff TO reader", pair.name)
    pair.catch_up()
    api = Api(tmp_path, Database(pair.standby.url(pair.name, "reader")), "store")
    request.addfinalizer(api.close)
    client = client_of(api.serve('poll = "0.1s"\n' + SHOP.replace('.writable = ["note"]', " = {}")), raw=True)
    primary.execute("UPDATE parts SET order_id = 2 WHERE id = 10")
    comes_to(client, {1: [11], 2: [10], 3: [12]})
    time.sleep(2.5)  # the primary is idle, which is no lag
    comes_to(client, {1: [11], 2: [10], 3: [12]})

    pair.fall_behind()
    primary.execute("DELETE FROM parts")
    lost = api.ago()

    assert eventually(lambda: stale_since(api, client.key, "/parts")) <= datetime.fromisoformat(lost)
    assert client.sync()[0]["stale"] == ["orders", "parts"]
