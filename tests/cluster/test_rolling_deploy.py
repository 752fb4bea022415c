"""Servers with different configurations share a store for a while."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2

from support.database import Database
from support.fleet import Copy
from support.site import eventually

PATHS = ["/birds", "/birds?updated_after=0", "/birds/1", "/v1/property/birds", "/v1/raw/birds", "/v1/me/birds/items"]


def state(fleet):
    [(stored,)] = Database(fleet.store).query("SELECT state FROM gapless_store.tables")
    return json.loads(stored)


def shows_nests(fleet, site):
    return ["hidden in oak" in json.dumps(fleet.get(site, path)) for path in PATHS]


def test_old_server_follows_the_new_settings_until_it_is_told_to_take_over(make_fleet):
    fleet = make_fleet()
    old, new = fleet.add().start(), fleet.add('hidden = ["nest"]')
    copy = Copy(fleet, old, new)
    copy.catch_up(old)
    fleet.source.execute("DELETE FROM birds WHERE id = 5")  # its tombstone has the column too
    run = fleet.get(old, "/v1/property/birds", limit=1)
    assert all(shows_nests(fleet, old))

    new.start()

    assert not any(shows_nests(fleet, new) + shows_nests(fleet, old))
    rest = fleet.get(old, "/v1/property/birds", cursor=run["next_cursor"])["data"]
    assert rest == [{"id": id_, "name": "wren"} for id_ in (2, 3, 4)]
    copy.catch_up()
    rescanned = state(fleet)["rescanned"]

    old.kill()
    old.start()  # as its supervisor would, in the middle of the deploy
    for turn, site in enumerate([old, new] * 3):
        fleet.source.execute(f"UPDATE birds SET name = 'rook {turn}' WHERE id = 1")
        assert [sorted(row) for row in copy.sync(site)] == [["deleted", "id", "name", "updated_at"]]
    assert state(fleet)["rescanned"] == rescanned
    assert "--take-over" in old.log.read_text()

    old.run("rescan")
    assert not any(shows_nests(fleet, old))

    old.kill()
    old.start("--take-over")

    assert all(shows_nests(fleet, old))
    assert [new.get(path, fleet.key).status_code for path in PATHS] == [503] * len(PATHS)
    eventually(lambda: copy.catch_up(old))
    assert "hidden" not in state(fleet)["spec"]


def test_old_server_s_filters_keep_their_meaning_or_wait(make_fleet):
    fleet = make_fleet()
    old = fleet.add('filters = ["name", "id"]').start()
    new = fleet.add('filters = ["nest", "name"]').start()

    for site in (old, new):
        assert len(fleet.get(site, "/birds", name="wren")["data"]) == 5
    assert len(fleet.get(new, "/birds", nest="hidden in oak 2")["data"]) == 1
    assert old.get("/birds", fleet.key, id=2).status_code == 503


def test_worker_that_is_started_again_does_not_take_over_again(make_fleet):
    fleet = make_fleet()
    old = fleet.add().start("--take-over")
    fleet.add('hidden = ["nest"]').start()

    [worker] = subprocess.check_output(["pgrep", "-P", str(old.server.pid)]).split()
    os.kill(int(worker), signal.SIGKILL)

    def answers():
        try:
            return shows_nests(fleet, old)
        except httpx2.TransportError as error:
            raise AssertionError from error

    assert not any(eventually(answers))


def test_source_is_not_locked_while_the_store_makes_room_for_new_settings(make_fleet):
    fleet = make_fleet()
    site = fleet.add().start()
    site.kill()
    new = fleet.add('filters = ["name"]')

    with ThreadPoolExecutor(1) as threads:
        with fleet.holding_up_passes() as wait_for_one:  # as indexing a large table would
            starting = threads.submit(new.start)
            wait_for_one()
            fleet.source.execute("SET lock_timeout = '5s'", "ALTER TABLE birds ADD COLUMN song text")
        starting.result()

    def read_in():
        assert [row["song"] for row in fleet.get(new, "/birds", name="wren")["data"]] == [None] * 5

    eventually(read_in)
