"""A member gets nothing from before it joined, and loses nothing, whichever tables are behind."""

import threading

import pytest

from gapless.sequencer.passes.table import Passes
from gapless.sequencer.scheduling import decide
from gapless.store.ledger import entries_of, member_id
from support.post_office import ALL_STYLES, MAIL, MEMBERS, join, leave, post_office
from support.site import eventually
from support.sync_client import SyncClient

STALE = "Gapless-Stale-Since"
WHOLE_TOMBSTONES = MAIL.replace("filters", 'tombstones = "row"\nfilters')
PINGS = '[tables.pings]\nowner_column = "box"\nretention = "1h"\n[tables.pings.watermark]\n'
BEFORE_SHE_JOINS = "DELETE FROM mail WHERE id = 21", "UPDATE mail SET body = 'new' WHERE id = 20"


def office(api, mail=WHOLE_TOMBSTONES):
    api.source.execute("CREATE TABLE pings (id integer PRIMARY KEY, box integer)")
    key = post_office(api, MEMBERS + PINGS + mail)
    clients = [style(api, key) for style in ALL_STYLES]
    for client in clients:
        client.sync()
    return key, clients


def record_memberships(api, key):
    def is_fresh():
        assert STALE not in api.get("/pings", key, updated_after=0).headers

    eventually(is_fresh)


def all_end_with(clients, rows):
    def is_exact(client):
        client.sync()
        assert client.rows == rows

    for client in clients:
        eventually(lambda client=client: is_exact(client))
        assert 21 not in dict(client.heard) and (20, "b") not in client.heard


def test_a_joining_waits_for_a_table_at_fault(api):
    key, clients = office(api, WHOLE_TOMBSTONES.replace("filters", 'columns = ["id", "folder", "body"]\nfilters'))
    api.source.execute("ALTER TABLE mail RENAME COLUMN folder TO place", *BEFORE_SHE_JOINS)
    joined = api.ago()
    api.source.execute(join(2))
    record_memberships(api, key)
    assert api.get("/mail/20", key).status_code == 404
    assert api.get("/mail", key).headers[STALE] <= joined
    for client in clients:
        client.sync()

    api.source.execute("ALTER TABLE mail RENAME COLUMN place TO folder")
    all_end_with(clients, {10: "a", 20: "new", 22: "d"})


def test_a_joining_and_a_leaving_wait_for_a_table_that_is_busy(sqlite_api, impatient):
    api = sqlite_api
    key, clients = office(api)
    with api.site.store.write("mail", wait=30):
        for statement in (*BEFORE_SHE_JOINS, join(2), leave(1), join(3), leave(3)):
            api.source.execute(statement)
            record_memberships(api, key)
        assert api.read("/mail", key)["data"] == []

    all_end_with(clients, {20: "new", 22: "d"})
    assert all(30 not in dict(client.heard) for client in clients)


@pytest.mark.parametrize("leaves_again", [False, True])
def test_a_new_members_request_has_a_polled_table_read_again(api, leaves_again):
    _, clients = office(api, WHOLE_TOMBSTONES.replace("filters", 'poll = "1d"\nfilters'))
    api.source.execute(*BEFORE_SHE_JOINS, join(2))
    for client in clients:
        client.sync()
        assert client.rows == {10: "a", 20: "new", 22: "d"}
    if leaves_again:  # which needs no poll
        api.source.execute(leave(2), "DELETE FROM mail WHERE id = 10")
    all_end_with(clients, {10: "a"} if leaves_again else {10: "a", 20: "new", 22: "d"})


def test_a_joining_waits_for_a_table_that_has_left_the_settings(sqlite_api):
    api = sqlite_api
    key, clients = office(api)
    api.serve(MEMBERS + PINGS)
    api.source.execute(*BEFORE_SHE_JOINS, join(2))
    record_memberships(api, key)
    api.serve(MEMBERS + PINGS + WHOLE_TOMBSTONES)
    all_end_with(clients, {10: "a", 20: "new", 22: "d"})


def test_a_leaving_that_was_forgotten_while_a_table_was_away_expires_its_checkpoints(sqlite_api):
    api = sqlite_api
    key, _ = office(api)
    (client := SyncClient(api, key, mail={})).sync()
    api.serve(MEMBERS + PINGS)
    for statement in (leave(1), join(4)):
        api.source.execute(statement)
        record_memberships(api, key)
        api.travel(days=1)
    api.serve(MEMBERS + PINGS + WHOLE_TOMBSTONES)
    assert (client.sync()[0]["reset"], client.ids("mail")) == (["mail"], [])


def test_the_tables_style_serves_the_other_owners_while_a_leaving_waits(sqlite_api, impatient):
    api = sqlite_api
    key, _ = office(api)
    api.source.execute(join(2), join(3))
    eventually(lambda: _assert_total(api, key, 5))
    with api.site.store.write("mail", wait=30):
        api.source.execute(*BEFORE_SHE_JOINS, leave(1))
        record_memberships(api, key)
        first = api.get("/v1/post/mail", key, limit=2)
        assert (first.status_code, STALE in first.headers, first.json().get("total")) == (200, True, 4)
        cursor = first.json()["next_cursor"]
        rows = first.json()["data"] + api.read("/v1/post/mail", key, cursor=cursor)["data"]
        assert [row["id"] for row in rows] == [20, 21, 22, 30]

        api.source.execute(leave(3))
        record_memberships(api, key)
        assert api.get("/v1/post/mail", key, cursor=cursor).status_code == 409


def _assert_total(api, key, total):
    assert api.read("/v1/post/mail", key)["total"] == total


@pytest.mark.parametrize("setting", ["", 'poll = "1d"\n'], ids=["triggers", "polled"])
def test_a_new_table_adds_nothing_to_the_ledger_for_each_member(sqlite_api, setting):
    """Or the first start would cost the memberships times the tables."""

    def entries():
        with api.site.store.read(api.config.tables["pings"].ledger) as ledger:
            return list(entries_of(ledger, [member_id("user_id", b"6")]))

    api = sqlite_api
    api.source.execute("CREATE TABLE pings (id integer PRIMARY KEY, box integer)")
    key = post_office(api, MEMBERS + PINGS)
    record_memberships(api, key)
    before = entries()
    api.serve(MEMBERS + PINGS + MAIL.replace("filters", f"{setting}filters"))
    all_end_with([style(api, key) for style in ALL_STYLES], {10: "a"})
    assert entries() == before


def test_a_joining_waits_for_a_first_read_that_is_older(sqlite_api, monkeypatch):
    api = sqlite_api
    api.source.execute("CREATE TABLE pings (id integer PRIMARY KEY, box integer)")
    key = post_office(api, MEMBERS + PINGS)

    def run_and_fall_behind(passes, **options):
        state = run(passes, **options)
        if passes.table == "mail":
            api.source.execute(*BEFORE_SHE_JOINS, join(2), join(3), leave(3))
            recorded = api.site.state(ledger).changes
            eventually(lambda: _assert_more_changes(api, ledger, recorded))
        return state

    run, ledger = Passes.run, api.config.tables["pings"].ledger
    monkeypatch.setattr(Passes, "run", run_and_fall_behind)
    api.serve(MEMBERS + PINGS + WHOLE_TOMBSTONES)
    all_end_with([style(api, key) for style in ALL_STYLES], {10: "a", 20: "new", 22: "d"})


def _assert_more_changes(api, table, than):
    assert api.site.state(table).changes > than


def test_slow_tables_do_not_hold_up_a_members_quick_one(sqlite_api, impatient, monkeypatch):
    def run_when_let(passes, *arguments):
        if passes.table in gates:
            assert gates[passes.table].wait(30)
        return run_in_round(passes, *arguments)

    def assert_late(*tables):
        assert api.site.store.cuts.after(0)[-1].waiting.keys() >= set(tables)

    api, run_in_round = sqlite_api, Passes.run_in_round
    api.source.execute("CREATE TABLE slow (id integer PRIMARY KEY)", "INSERT INTO slow VALUES (1), (2), (3)")
    api.source.execute("INSERT INTO slow SELECT a.id * 10 + b.id FROM slow a, slow b")  # the larger table goes last
    key, _ = office(api, MAIL + "[tables.slow]\n")
    gates = {"mail": threading.Event(), "slow": threading.Event()}
    monkeypatch.setattr(Passes, "run_in_round", run_when_let)
    try:
        api.source.execute("BEGIN", *BEFORE_SHE_JOINS, "DELETE FROM slow WHERE id = 1", "COMMIT")
        eventually(lambda: assert_late("mail", "slow"))
        monkeypatch.setattr(decide, "QUICK", 10)  # so whatever waits for the late round goes on waiting
        published = api.site.state("mail").changes
        gates["mail"].set()
        eventually(lambda: _assert_more_changes(api, "mail", published))
        for ping in (1, 2, 3):
            api.source.execute(f"INSERT INTO pings VALUES ({ping}, 1)")
            answer = api.get("/pings", key, updated_after=0)
            assert (len(answer.json()["data"]), answer.headers.get(STALE)) == (ping, None)
    finally:
        gates["slow"].set()


def test_a_server_has_recorded_the_memberships_by_the_time_it_is_healthy(sqlite_api):
    post_office(sqlite_api)
    assert sqlite_api.site.state(sqlite_api.config.tables["mail"].ledger).changes == 2
