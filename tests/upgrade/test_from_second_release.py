"""What 0.2.0 stored goes on under today's code: members, fields, rotated keys, webhooks, queues and copies."""

import json
from contextlib import ExitStack, closing

import pytest
from standardwebhooks import Webhook

from support.receiver import Receiver
from support.site import Site
from support.sync_client import SyncClient
from support.upgrading import get, upgrade

SETTINGS = """
[webhooks]
allow_private = true

[[members]]
table = "seats"
owner_column = "team"
member_column = "person"

[tables.tasks]
category = "work"
owner_column = "team"
columns = ["id", "title"]
fields.notes = { children = "notes.task", value = "body" }
watermark = {}
position = {}
"""
GRANTS = "--owner", "person=5", "--scope", "tasks:read", "--category", "work"


@pytest.fixture
def old_site(second_release, make_database, tmp_path):
    """Person 5 is in teams 1 and 2."""

    def start(source, store):
        database = make_database(source)
        database.execute(
            "CREATE TABLE seats (team integer, person integer, PRIMARY KEY (team, person))",
            "INSERT INTO seats VALUES (1, 5), (2, 5)",
            "CREATE TABLE tasks (id integer PRIMARY KEY, team integer, title text)",
            "INSERT INTO tasks VALUES (10, 1, 'plan'), (11, 1, 'drop'), (12, 1, 'keep'), (20, 2, 'x'), (30, 3, 'y')",
            "CREATE TABLE notes (id int PRIMARY KEY, task int, body text, FOREIGN KEY (task) REFERENCES tasks (id))",
            "INSERT INTO notes VALUES (1, 12, 'old')",
        )
        location = make_database("postgres").url if store == "postgres" else "gapless-store"
        site = stack.enter_context(closing(Site(tmp_path, database, location)))
        site.command = second_release
        return site.configure(SETTINGS).start()

    with ExitStack() as stack:
        yield start


def upgrade_with_writes_in_the_queues(site):
    upgrade(
        site,
        "UPDATE seats SET team = 3 WHERE team = 2",
        "INSERT INTO notes VALUES (2, 10, 'new')",
        "DELETE FROM tasks WHERE id = 11",
    )


def ids(rows):
    return sorted(-row["id"] if row.get("deleted") else row["id"] for row in rows)


@pytest.mark.parametrize(
    ("source", "store"), [("sqlite", "sqlite"), ("postgres", "postgres"), ("mariadb", "sqlite"), ("mysql", "postgres")]
)
def test_a_members_keys_checkpoints_and_webhook_go_on(old_site, source, store):
    site = old_site(source, store)
    former = site.key(*GRANTS, name="ann")
    key = site.run("key", "rotate", "ann", "--grace", "1h").stdout.strip()
    with closing(Receiver()) as receiver:
        signing = site.run("key", "webhook", "ann", f"{receiver.url}/ann").stdout.strip()
        client = SyncClient(site, key, tasks={})
        client.sync()
        mark = get(site, "/tasks", key, updated_after=0)
        first = get(site, "/v1/me/tasks/items", key, limit=2)

        upgrade_with_writes_in_the_queues(site)

        call = receiver.wait_for("/ann")[0]
    assert Webhook(signing).verify(call.body, call.headers)["data"]["tables"] == ["tasks"]
    [page] = client.sync()
    changes = page["changes"]["tasks"]
    assert (page["reset"], ids(changes["rows"]), sorted(changes["deleted"])) == ([], [10, 30], [11, 20])
    assert {id_: row["notes"] for id_, row in client.rows["tasks"].items()} == {10: ["new"], 12: ["old"], 30: []}
    news = get(site, "/tasks", former, updated_after=mark["watermark"], checkpoint=mark["checkpoint"])
    assert ids(news["data"]) == [-20, -11, 10, 30]
    assert ids(get(site, "/v1/me/tasks/items", key, cursor=first["next_cursor"])["data"]) == [12, 30]
    position = get(site, "/v1/me/tasks/changes", key, since=first["next_since"])["data"]
    assert (ids(position["updated"]), sorted(position["deleted"])) == ([10, 30], [11, 20])

    site.source.execute("DELETE FROM notes WHERE id = 1")  # today's triggers fire too
    assert [ids(page["changes"]["tasks"]["rows"]) for page in client.sync()] == [[12]]
    site.run("status")


def test_a_copy_in_each_destination_goes_on_with_no_rebuild(old_site, make_database):
    site = old_site("sqlite", "sqlite")
    key = site.key(*GRANTS)
    copies = [make_database(engine, "copy") for engine in ("sqlite", "duckdb", "postgres")]
    for copy in copies:
        site.run("mirror", site.url, copy.url, key=key)

    upgrade_with_writes_in_the_queues(site)

    for copy in copies:
        [table] = json.loads(site.run("mirror", site.url, copy.url, "--json", key=key).stdout)["tables"]
        assert (table["status"], table["added"], table["changed"], table["removed"]) == ("current", 1, 1, 2)
        assert copy.query("SELECT id FROM tasks ORDER BY id") == [(10,), (12,), (30,)]
        site.run("verify", site.url, copy.url, key=key)
