"""A member gets nothing from before it joined, and loses nothing, whichever tables are behind."""

import pytest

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
    with api.sequencer.site.store.write("mail", wait=30):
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
