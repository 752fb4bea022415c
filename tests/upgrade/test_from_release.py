"""What the first release stored goes on under today's code: nothing expires, is sent again or is rebuilt."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from support.site import GAPLESS, Site, eventually
from support.upgrading import get, upgrade

GRANTS = "--owner", "company_id=7", "--scope", "accounts:read", "--scope", "entries:read"


def change(site):
    site.source.execute(
        "UPDATE accounts SET label = 'new' WHERE id IN (2, 30)",
        "DELETE FROM accounts WHERE id = 40",
        "DELETE FROM entries WHERE id = 3",
    )


def accounts_since(site, key, last):
    return get(site, "/accounts", key, updated_after=last["watermark"], checkpoint=last["checkpoint"])


def mirror(site, copy, key):
    tables = json.loads(site.run("mirror", site.url, copy.url, "--json", key=key).stdout)["tables"]
    return {table["name"]: (table["status"], table["added"], table["changed"], table["removed"]) for table in tables}


@pytest.mark.parametrize(("source", "store"), [("sqlite", "sqlite"), ("postgres", "postgres")])
def test_keys_checkpoints_tombstones_and_queued_writes_survive(old_site, source, store):
    site = old_site(source, store)
    key, raw = site.key(*GRANTS, limit="1000"), site.key("--type", "raw")
    yesterday = (datetime.now(UTC) - timedelta(days=1)).isoformat()
    whole = get(site, "/accounts", key, updated_after=0)
    half_snapshot = get(site, "/v1/raw/accounts", raw, limit=5)
    position = get(site, "/v1/me/entries/items", key)["next_since"]
    synced = {table["table_name"]: table["last_sync_at"] for table in get(site, "/v1/changes", raw, since=yesterday)}
    site.source.execute("DELETE FROM accounts WHERE id = 38")
    last = site.get("/accounts/38", key)
    assert last.status_code == 404
    site.kill()
    change(site)  # these wait in the release's queues

    upgrade(site)

    remaining = int(site.get("/accounts/4", key).headers["X-RateLimit-Remaining"])
    assert remaining == int(last.headers["X-RateLimit-Remaining"]) - 1
    news = accounts_since(site, key, whole)
    assert sorted((row["id"], row.get("label"), row["deleted"]) for row in news["data"]) == [
        (2, "new", False),
        (30, "new", False),
        (38, None, True),
        (40, None, True),
    ]
    entries = get(site, "/v1/me/entries/changes", key, since=position)["data"]
    assert (entries["updated"], entries["deleted"]) == ([], [3])
    now = {table["table_name"]: table["last_sync_at"] for table in get(site, "/v1/changes", raw, since=yesterday)}
    assert now["rates"] == synced["rates"] and now["accounts"] > synced["accounts"]
    assert [row["id"] for row in get(site, "/accounts", key, label="new")["data"]] == [2, 30]

    assert site.get("/v1/raw/accounts", raw, cursor=half_snapshot["next_cursor"]).status_code == 400

    site.source.execute("UPDATE accounts SET label = 'newer' WHERE id = 4")
    assert [row["id"] for row in accounts_since(site, key, news)["data"]] == [4]
    site.run("status")


def test_copies_go_on_once_the_server_is_upgraded(old_site, release, make_database):
    site = old_site("sqlite", "sqlite")
    key = site.key(*GRANTS)
    copies = [make_database(engine, "copy") for engine in ("sqlite", "duckdb", "postgres")]
    late = make_database("sqlite", "late")
    for copy in (*copies, late):
        mirror(site, copy, key)
    change(site)
    expected = {"accounts": ("current", 0, 2, 1), "entries": ("current", 0, 0, 1)}

    site.command = GAPLESS
    assert "runs Gapless 0.1" in site.run("mirror", site.url, late.url, key=key, code=2).stderr

    upgrade(site)
    for copy in copies:
        assert mirror(site, copy, key) == expected
        assert copy.query("SELECT id FROM accounts WHERE label = 'new' ORDER BY id") == [(2,), (30,)]
    site.run("verify", site.url, copies[0].url, key=key)

    site.command = release
    assert mirror(site, late, key) == expected


@pytest.mark.parametrize(("source", "store"), [("sqlite", "sqlite"), ("postgres", "postgres")])
def test_an_older_server_on_the_same_store_stops_writing_and_says_why(old_site, source, store):
    old = old_site(source, store)
    key = old.key(*GRANTS)
    whole = get(old, "/accounts", key, updated_after=0)

    with closing(Site(old.folder, old.source, old.store)) as new:
        new.log = old.folder / "new.log"
        new.start().kill()
        change(old)

        def refuses():
            assert old.get("/accounts/2", key).status_code == 503
            assert "Upgrade Gapless" in old.log.read_text()

        eventually(refuses)
        assert "Upgrade Gapless" in old.run("rescan", code=2).stderr
        old.kill()

        restarted = datetime.now(UTC).timestamp()
        news = accounts_since(new.start(), key, whole)["data"]
    assert sorted(row["id"] for row in news) == [2, 30, 40]
    assert min(row["updated_at"] for row in news) >= int(restarted)
