import msgspec
import pytest

from gapless.status import history
from gapless.status.collecting import collect
from support.site import eventually

DAY = 86400


def report(shop):
    shop.read("/_gapless/status", shop.raw)  # which writes the server's notes to the store
    return msgspec.to_builtins(collect(shop.site))


def acme(shop):
    return next(key for key in report(shop)["keys"] if key["name"] == "acme")


def key_warnings(shop):
    return [warning for warning in report(shop)["warnings"] if warning.startswith("Key")]


def write(shop, statement):
    shop.source.execute(statement)
    shop.read("/orders/1", shop.raw)  # which waits for a pass


def sync(shop, style):
    """Read all that acme may see, as a new client would."""
    path, params = {
        "watermark": ("/orders", {"updated_after": 0}),
        "position": ("/v1/me/orders/items", {}),
        "tables": ("/v1/operations/orders", {}),
    }[style]
    return shop.read(path, shop.acme, **params)


def test_lag_is_zero_until_a_row_changes_that_the_key_may_see(shop):
    assert acme(shop)["lag_seconds"] is None
    for style in ("watermark", "position", "tables"):
        sync(shop, style)
        shop.travel(seconds=5)
        write(shop, "UPDATE orders SET note = note || '!' WHERE customer = 'globex'")
        assert [(c["style"], c["lag_seconds"]) for c in acme(shop)["checkpoints"]] == [(style, 0)]

        write(shop, "UPDATE orders SET note = note || '!' WHERE customer = 'acme'")
        shop.travel(seconds=600)
        assert 600 <= acme(shop)["lag_seconds"] < 660


def test_lag_counts_from_the_first_change_missed_however_often_the_row_changes_again(sqlite_shop):
    shop = sqlite_shop
    sync(shop, "tables")
    report(shop)
    shop.travel(days=7)
    history.sample_if_due(shop.site.store, shop.config)

    for note in "xyz":
        write(shop, f"UPDATE orders SET note = '{note}' WHERE id = 1")
        shop.travel(seconds=1000)
        history.sample_if_due(shop.site.store, shop.config)

    assert 3000 <= acme(shop)["lag_seconds"] < 3060
    samples = shop.read("/_gapless/status", shop.raw)["history"]
    assert (samples[-1]["changes"], round(samples[-1]["lag_seconds"], -2)) == (6, 3000)


def test_lag_grows_while_a_table_is_at_fault(shop):
    def sample():
        history.sample_if_due(shop.site.store, shop.config)
        return history.read(shop.site.store)[-1].lag_seconds

    def is_at_fault():
        assert shop.site.state("orders").fault

    sync(shop, "watermark")
    assert acme(shop)["lag_seconds"] == 0
    shop.source.execute("ALTER TABLE orders RENAME COLUMN customer TO client")
    shop.get("/orders/1", shop.raw)
    eventually(is_at_fault)

    for waited in (600, 1200):
        shop.travel(seconds=600)
        sync(shop, "watermark")
        assert_near(acme(shop)["lag_seconds"], waited)
        eventually(lambda waited=waited: assert_near(sample(), waited))


def assert_near(lag, waited):
    assert waited - 2 < lag < waited + 60  # a horizon may be a second ahead of the clock


def test_client_that_has_read_only_some_pages_is_behind(sqlite_shop):
    shop = sqlite_shop
    page = shop.read("/v1/me/orders/changes", shop.acme, since=shop.ago(days=1), limit=1)["data"]
    shop.travel(seconds=60)
    assert acme(shop)["lag_seconds"] > 50

    shop.read("/v1/me/orders/changes", shop.acme, since=page["next_since"])
    assert acme(shop)["lag_seconds"] == 0


def test_operator_is_warned_before_a_checkpoint_expires_and_told_when_it_has(shop):
    watermark = sync(shop, "watermark")["watermark"]
    assert float(acme(shop)["expires_in_seconds"]) == pytest.approx(40 * DAY, abs=60)
    assert key_warnings(shop) == []

    shop.travel(days=36.5)
    [warning] = key_warnings(shop)
    assert "Key 'acme': its checkpoint in table 'orders' expires in 3d" in warning

    shop.travel(days=4)
    assert shop.get("/orders", shop.acme, updated_after=watermark).json()["error"]["code"] == "sync_window_expired"
    assert acme(shop)["checkpoints"][0]["state"] == "expired"

    sync(shop, "watermark")
    assert key_warnings(shop) == []


def test_a_key_gets_one_warning_for_all_its_checkpoints(sqlite_shop):
    shop = sqlite_shop
    shop.source.execute("CREATE TABLE a (id int PRIMARY KEY)", "CREATE TABLE b (id int PRIMARY KEY)")
    shop.serve('[tables.a]\nretention = "9d"\nwatermark = {}\n[tables.b]\nretention = "8d"\nwatermark = {}')
    for path in ("/a", "/b"):
        shop.read(path, shop.raw, updated_after=0)

    shop.travel(days=8.5)

    [warning] = key_warnings(shop)
    assert "in table 'b' has expired" in warning and "Of its other checkpoints, 1 expired or will soon." in warning


def test_expiring_a_table_shows_in_its_keys(sqlite_shop):
    sync(sqlite_shop, "position")

    sqlite_shop.expire("orders")

    assert acme(sqlite_shop)["expires_in_seconds"] == 0


def test_client_that_never_stores_its_checkpoint_is_seen_to_fall_behind(sqlite_shop):
    shop = sqlite_shop
    watermark = sync(shop, "watermark")["watermark"]
    write(shop, "DELETE FROM orders WHERE id = 2")

    for _ in range(3):
        shop.travel(days=11)
        page = shop.read("/orders", shop.acme, updated_after=watermark)
        seen = acme(shop)
    assert seen["checkpoints"][0]["state"] == "expiring"
    assert seen["lag_seconds"] > 32 * DAY

    shop.read("/orders", shop.acme, updated_after=page["watermark"])
    assert (acme(shop)["lag_seconds"], key_warnings(shop)) == (0, [])


def test_rate_used_starts_again_each_hour(sqlite_shop):
    sync(sqlite_shop, "tables")
    sync(sqlite_shop, "tables")
    assert (acme(sqlite_shop)["rate_used"], acme(sqlite_shop)["rate_limit"]) == (2, 100)

    sqlite_shop.travel(seconds=3601)
    assert acme(sqlite_shop)["rate_used"] == 0
