"""From a nightly export to a client, through a real server."""

import datetime as dt

import pytest

CONFIG = """
[tables.units]
category = "property"
{extra}
[tables.units.position]
path = "/units"
"""


def load(site, ids, changed=(), code=0):
    rows = "".join(f"{n},0{1000 + n},{n * 10 + (n in changed)},true\n" for n in ids)
    (site.folder / "units.csv").write_text(f"id,zip,rent,let\n{rows}")
    return site.run("load", "units.csv", "units", "--pk", "id", code=code)


def changes(site, key, since):
    reply = site.get("/units/changes", key, since=since)
    assert reply.status_code == 200, reply.text
    return reply.json()["data"]


def position(site, key):
    reply = site.get("/units/items", key)
    assert reply.status_code == 200, reply.text
    return reply.json()["next_since"]


@pytest.mark.parametrize("extra", ["", 'poll = "1h"'], ids=["triggers", "poll"])
def test_a_client_receives_just_the_rows_that_differ(site, extra):
    load(site.configure(CONFIG.format(extra=extra)), range(1, 51))
    key = site.start().key("--type", "raw")
    since = position(site, key)

    load(site, range(2, 52), changed={7})

    page = changes(site, key, since)
    assert sorted((row["id"], row["zip"], row["rent"]) for row in page["updated"]) == [
        (7, "01007", 71),
        (51, "01051", 510),
    ]
    assert all(row["let"] is True for row in page["updated"])
    assert page["deleted"] == [1]


def test_success_moves_last_sync_at_with_the_server_up_or_down_and_failure_does_not(sqlite_site):
    site = sqlite_site.configure(CONFIG.format(extra=""))
    load(site, range(10))
    key = site.start().key("--type", "raw")
    yesterday = (dt.datetime.now(dt.UTC) - dt.timedelta(days=1)).isoformat()

    def synced_at():
        [table] = site.get("/v1/changes", key, since=yesterday).json()
        return table["last_sync_at"]

    first = synced_at()
    load(site, range(2), code=3)
    assert synced_at() == first

    load(site, range(10))
    second = synced_at()
    site.kill()
    load(site, range(10))
    site.start()
    assert first < second < synced_at()


def test_a_store_out_of_reach_is_a_warning_because_the_rows_are_loaded(sqlite_site):
    (sqlite_site.folder / "gapless-store").write_text("not a folder")

    done = load(sqlite_site.configure(CONFIG.format(extra="")), range(3))

    assert "The rows are loaded" in done.stderr
    assert sqlite_site.source.query("SELECT count(*) FROM units") == [(3,)]
