"""Servers with different configurations share a store for a while."""

import json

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
