"""From a commit in the source to a call at the receiver."""

from contextlib import closing, nullcontext
from functools import partial
from itertools import pairwise

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

import gapless
from gapless.access.keys.manager import KeyManager
from gapless.clock import HOUR, SECOND
from gapless.status import terminal
from gapless.status.collecting import collect
from gapless.webhooks import courier, lease, sender
from gapless.webhooks.outbox import Delivery
from gapless.webhooks.sender import Sender
from support.hosted import Api
from support.site import eventually

SETTINGS = """
[webhooks]
allow_private = true
[tables.bills]
api_name = "invoices"
owner_column = "org"
[tables.bills.watermark]
[tables.rates]
shared = true
[tables.rates.position]
"""
on_sqlite = pytest.mark.parametrize("api", ["sqlite"], indirect=True)


@pytest.fixture(params=["sqlite", "postgres"])
def api(request, make_database, tmp_path):
    store = "store" if request.param == "sqlite" else make_database("postgres").url
    with closing(Api(tmp_path, make_database(request.param), store)) as made:
        made.source.execute(
            "CREATE TABLE bills (id integer PRIMARY KEY, org integer)", "CREATE TABLE rates (id integer PRIMARY KEY)"
        )
        made.serve(SETTINGS)
        made.keys, made.raw = gapless.Keys(made.file), made.key("operator", raw=True)
        yield made


def subscribe(api, receiver, name, org, scopes=("*:read",)):
    """Returns the key's secret, and its signing secret."""
    secret = api.keys.create(name, owners={"org": org}, scopes=scopes, rate_limit=None)
    return secret, api.keys.set_webhook(name, f"{receiver.url}/{name}")


def bill(api, id_, org):
    api.source.execute(f"INSERT INTO bills VALUES ({id_}, {org})")
    api.read(f"/invoices/{id_}", api.raw)  # which waits for a pass


def test_a_key_is_called_once_for_what_it_may_see_and_for_nothing_else(api, receiver, monkeypatch):
    monkeypatch.setattr(lease, "_TERM", HOUR)  # or a stall would hand it to the other server
    secret, signing = subscribe(api, receiver, "acme", 7, ["invoices:read"])
    subscribe(api, receiver, "globex", 8)
    with closing(Sender(api.site.store, api.config)):  # as of a second server
        bill(api, 1, 7)
        [call] = receiver.wait_for("/acme")
        message = Webhook(signing).verify(call.body, call.headers)
        assert (message["type"], message["data"]) == ("tables.changed", {"key": "acme", "tables": ["invoices"]})
        assert [row["id"] for row in api.read("/invoices", secret, updated_after=0)["data"]] == [1]

        api.source.execute("INSERT INTO rates VALUES (1)")
        receiver.wait_for("/globex")
        bill(api, 2, 8)
        assert [call.tables for call in receiver.wait_for("/globex", 2)] == [["rates"], ["invoices"]]
    assert len(receiver.calls("/acme")) == 1


def test_a_change_that_comes_while_the_sender_reads_the_keys_is_told_once(api, receiver, monkeypatch):
    def read_keys_during_a_change(turn):
        read_keys(turn)
        if unbilled and receiver.calls("/globex") and api.site.store.syncs.latest() != turn._outbox.heard:
            subscribe(api, receiver, "late", 7, ["invoices:read"])
            bill(api, unbilled.pop(), 7)

    read_keys, unbilled = sender._Turn._read_keys, [100]
    monkeypatch.setattr(sender._Turn, "_read_keys", read_keys_during_a_change)
    subscribe(api, receiver, "acme", 7, ["invoices:read"])
    subscribe(api, receiver, "globex", 8, ["invoices:read"])
    for id_ in range(1, 5):  # a second apart, which leaves time for a needless call
        bill(api, id_, 8)
        receiver.wait_for("/globex", id_)

    assert len(receiver.wait_for("/acme")) == len(receiver.wait_for("/late")) == 1


@on_sqlite
def test_a_member_is_called_when_it_joins_or_leaves_and_for_changes_in_between(api, receiver):
    api.source.execute("CREATE TABLE staff (org integer, user_id integer)")
    api.serve(SETTINGS + '[[members]]\ntable = "staff"\nowner_column = "org"\nmember_column = "user_id"')
    for name, user in (("ann", 5), ("bob", 6)):
        key = api.keys.create(name, owners={"user_id": user}, scopes=["invoices:read"])
        eventually(partial(api.read, "/invoices", key))  # that the memberships have first been read is news for all
        api.keys.set_webhook(name, f"{receiver.url}/{name}")
    subscribe(api, receiver, "acme", 7, ["invoices:read"])
    changes = ("INSERT INTO staff VALUES (7, 5)", "INSERT INTO bills VALUES (1, 7)", "DELETE FROM staff")
    for calls, statement in enumerate(changes, 1):
        api.source.execute(statement)
        assert receiver.wait_for("/ann", calls)[-1].tables == ["invoices"]

    for id_ in (2, 3):
        bill(api, id_, 7)
        receiver.wait_for("/acme", id_)
    assert (len(receiver.calls("/ann")), receiver.calls("/bob")) == (3, [])


@on_sqlite
def test_a_stream_of_changes_is_joined_into_calls_a_second_apart(api, receiver):
    subscribe(api, receiver, "acme", 7)
    ids = iter(range(10_000))

    def called_thrice():
        bill(api, next(ids), 7)
        assert len(receiver.calls("/acme")) >= 3

    eventually(called_thrice)
    assert all(later.time - earlier.time >= 1 for earlier, later in pairwise(receiver.calls("/acme")))


def test_a_failed_call_is_tried_again_after_a_restart_with_what_changed_meanwhile(api, receiver):
    subscribe(api, receiver, "acme", 7)
    receiver.answers["/acme"] = 500
    bill(api, 1, 7)
    first, retry, *_ = receiver.wait_for("/acme", 2)
    assert (retry.headers["webhook-id"], retry.body) == (first.headers["webhook-id"], first.body)

    api.close()
    api.source.execute("INSERT INTO rates VALUES (1)")
    api.travel(seconds=3600)
    api.serve(SETTINGS)

    def called_about_both():  # a call may go out before the first pass, and then it fails like the others
        last = receiver.calls("/acme")[-1]
        assert last.tables == ["invoices", "rates"]
        return last

    assert eventually(called_about_both).headers["webhook-id"] != first.headers["webhook-id"]


def test_a_failing_webhook_shows_in_status_and_the_metrics_until_it_recovers(api, receiver):
    def shows(state):
        report = collect(api.site)
        assert terminal.key_rows(report)[0][-1] == state
        return report

    def failures():
        series = 'gapless_key_webhook_failures{key="acme"} '
        return float(api.get("/_gapless/metrics", api.raw).text.partition(series)[2].split()[0])

    receiver.answers["/acme"] = 500
    subscribe(api, receiver, "acme", 7)
    shows("untried")
    bill(api, 1, 7)

    report = eventually(lambda: shows("failing"))
    [warning] = report.warnings
    assert "its webhook at 127.0.0.1 has been failing" in warning and "It answered 500." in warning
    assert report.ok and "/acme" not in str(report) and failures() >= 1

    del receiver.answers["/acme"]
    assert (eventually(lambda: shows("ok")).warnings, failures()) == ([], 0)


def test_pauses_grow_to_an_hour_and_no_further():
    pauses = [Delivery("", failures=failures).pause for failures in (0, 1, 2, 3, 12, 10_000)]
    assert pauses == [SECOND, 2 * SECOND, 4 * SECOND, 8 * SECOND, HOUR, HOUR]


@on_sqlite
def test_calls_follow_the_key_as_it_is_disabled_granted_more_moved_and_removed(api, receiver):
    subscribe(api, receiver, "acme", 7, ["invoices:read"])
    subscribe(api, receiver, "witness", 7)
    api.keys.disable("acme")
    bill(api, 1, 7)
    receiver.wait_for("/witness")
    assert receiver.calls("/acme") == []

    api.keys.enable("acme")
    receiver.wait_for("/acme")
    receiver.answers["/acme"] = 500
    api.keys.update("acme", scopes=["*:read"])
    assert receiver.wait_for("/acme", 2)[1].tables == ["rates"]

    api.keys.set_webhook("acme", f"{receiver.url}/new")
    assert receiver.wait_for("/new")[0].tables == ["rates"]

    api.keys.set_webhook("acme", None)
    for id_ in (2, 3):
        bill(api, id_, 7)
        receiver.wait_for("/witness", id_)
    assert len(receiver.calls("/new")) == 1


@on_sqlite
def test_a_thousand_receivers_that_hang_or_flood_delay_no_feed_and_no_other_receiver(api, receiver, monkeypatch):
    monkeypatch.setattr(courier, "TIMEOUT", 600)  # so that they all hang until the end
    keys = KeyManager(api.config, lambda: nullcontext(api.site.store), "a test")
    for n in range(1000):
        keys.create(f"key {n}", owners={"org": n}, scopes=["rates:read"])
        keys.set_webhook(f"key {n}", f"{receiver.url}/{'hang' if n % 10 else 'flood'}")
    receiver.answers |= {"/hang": "hang", "/flood": b"HTTP/1.1 200 OK\r\nX: " + b"x" * 1000}
    subscribe(api, receiver, "acme", 7, ["invoices:read"])

    api.source.execute("INSERT INTO rates VALUES (1)")
    receiver.wait_for("/hang", 900)
    bill(api, 1, 7)
    receiver.wait_for("/acme")

    assert len(receiver.calls("/hang")) == receiver.most_hanging == 900


def test_receivers_that_hang_leave_a_server_with_few_open_files_enough_for_its_feeds(sqlite_site, receiver):
    site = sqlite_site
    site.source.execute("CREATE TABLE rates (id integer PRIMARY KEY)")
    site.configure("[webhooks]\nallow_private = true\n[tables.rates.watermark]")
    keys = gapless.Keys(site.config)
    for n in range(200):
        secret = keys.create(f"key {n}", scopes=["rates:read"])
        keys.set_webhook(f"key {n}", f"{receiver.url}/hang")
    receiver.answers["/hang"] = "hang"
    site.command = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "sh", *site.command]
    site.start()

    site.source.execute("INSERT INTO rates VALUES (1)")
    receiver.wait_for("/hang", 100)
    for id_ in range(2, 12):
        site.source.execute(f"INSERT INTO rates VALUES ({id_})")
        assert site.http.get(f"/rates/{id_}", headers={"X-API-Key": secret, "Connection": "close"}).status_code == 200
    assert receiver.most_hanging <= 100


@on_sqlite
def test_a_call_names_a_table_as_sync_does_where_two_share_a_name(api, receiver):
    api.source.execute("CREATE TABLE invoices (id integer PRIMARY KEY)")
    api.serve(f'{SETTINGS}[tables.invoices]\napi_name = "old_invoices"')
    api.keys.set_webhook("operator", f"{receiver.url}/operator")
    api.source.execute("INSERT INTO bills VALUES (1, 7)")

    receiver.wait_for("/operator")
    body = {"tables": {name: {} for name in receiver.calls("/operator")[0].tables}}
    page = api.http.post("/_gapless/sync", json=body, headers={"X-API-Key": api.raw}).json()
    assert page["changes"] == {"bills": {"rows": [{"id": 1, "org": 7}], "deleted": []}}


@on_sqlite
def test_a_410_ends_the_calls_and_retry_after_delays_them(api, receiver):
    for name in ("gone", "busy", "fine"):
        subscribe(api, receiver, name, 7)
    receiver.answers |= {"/gone": 410, "/busy": (429, 600)}
    bill(api, 1, 7)

    def noted():
        states = {key.name: key.webhook.state for key in collect(api.site).keys if key.webhook}
        assert states == {"gone": "paused", "busy": "failing", "fine": "ok"}

    def calls_after(seconds, id_):
        api.travel(seconds=seconds)
        for n in (id_, id_ + 1):  # the second call to "fine" shows that the others have had their turn
            count = len(receiver.calls("/fine"))
            bill(api, n, 7)
            receiver.wait_for("/fine", count + 1)
        return len(receiver.calls("/gone")), len(receiver.calls("/busy"))

    eventually(noted)
    receiver.answers.clear()
    assert calls_after(400, 2) == (1, 1)
    api.travel(seconds=201)
    receiver.wait_for("/busy", 2)
    assert calls_after(7200, 4)[0] == 1
    assert api.keys.resume_webhooks("gone", "fine") == 1
    receiver.wait_for("/gone", 2)


@on_sqlite
def test_both_secrets_sign_for_a_day_after_a_new_one_is_made(api, receiver):
    _, old = subscribe(api, receiver, "acme", 7)
    new = api.keys.set_webhook("acme", f"{receiver.url}/acme")
    bill(api, 1, 7)
    [during] = receiver.wait_for("/acme")
    api.travel(days=1, seconds=60)
    bill(api, 2, 7)
    after = receiver.wait_for("/acme", 2)[1]

    for secret, call in ((old, during), (new, during), (new, after)):
        assert Webhook(secret).verify(call.body, call.headers)["type"] == "tables.changed"
    with pytest.raises(WebhookVerificationError):
        Webhook(old).verify(after.body, after.headers)


@on_sqlite
def test_under_rules_a_key_is_called_for_public_rows_and_not_for_other_readers(api, receiver):
    api.source.execute("ALTER TABLE bills ADD payer integer", "INSERT INTO bills VALUES (1, 7, NULL)")
    rules = '[{ owner_column = "org" }, { owner_column = "payer", owner = "org" }, { everyone = true, when = "id=2" }]'
    api.serve(SETTINGS.replace('owner_column = "org"', f'visible_to = {rules}\nhidden = ["payer"]'))
    subscribe(api, receiver, "acme", 7)
    subscribe(api, receiver, "globex", 8)
    api.source.execute("UPDATE bills SET payer = 8")
    receiver.wait_for("/globex")
    assert not receiver.calls("/acme")
    api.source.execute("INSERT INTO bills VALUES (2, 9, NULL)")
    receiver.wait_for("/acme")
