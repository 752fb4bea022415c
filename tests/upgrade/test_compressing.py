"""The first release's store is compressed while it is served, whatever gets in the way."""

import re

import pytest

from support.disk import kept_full, small_disk
from support.site import GAPLESS, eventually
from support.versions import chunk_texts

ROWS = 24_000
DONE = "Compressing table 'sightings' in the store: 100%"


@pytest.fixture
def site(sqlite_site, release):
    sqlite_site.source.execute(
        "CREATE TABLE sightings (id integer PRIMARY KEY, name_of_the_species text, number_of_birds_that_were_seen,"
        " distance_from_the_observer_in_metres, minutes_for_which_they_stayed)",
        f"INSERT INTO sightings WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {ROWS})"
        " SELECT i, 'wren', i % 7, i % 300, i % 60 FROM n",
    )
    sqlite_site.command = release
    return sqlite_site


def serve_with_the_release(site):
    """Returns a key and the whole feed. The site is left stopped."""
    key = site.configure("[tables.sightings.watermark]").start().key("--type", "raw")
    feed = whole_feed(site, key)
    site.kill()
    return key, feed


def whole_feed(site, key):
    rows, cursor = [], {}
    while True:
        response = site.get("/sightings", key, updated_after=0, limit=10_000, **cursor)
        assert response.status_code == 200, response.text
        rows += (page := response.json())["data"]
        if not page["next_cursor"]:
            return rows
        cursor = {"starting_after": page["next_cursor"]}


def await_log(site, text):
    def is_logged():
        assert text in site.log.read_text()

    eventually(is_logged)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("table-*"))


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_it_shows_its_progress_goes_on_after_a_kill_and_changes_no_answer(site, make_database, store):
    folder = site.folder / site.store
    site.store = make_database("postgres").url if store == "postgres" else str(folder)
    key, feed = serve_with_the_release(site)
    before = size_of(folder)

    site.command = GAPLESS
    site.start()
    await_log(site, "Compressing table")
    site.kill()
    site.start()

    assert whole_feed(site, key) == feed
    await_log(site, DONE)
    percents = [int(percent) for percent in re.findall(r"in the store: (\d+)%", site.log.read_text())]
    assert len(percents) > 5 and percents == sorted(percents)
    assert sum(text.count(b"wren") for text in chunk_texts(site.store)) == ROWS
    if store == "sqlite":
        await_log(site, "Shrank")

        def is_small():
            assert size_of(folder) < before / 3

        eventually(is_small)
    assert whole_feed(site, key) == feed


def test_a_full_disk_only_holds_it_up(site):
    with small_disk(site, megabytes=40) as filler:
        key, feed = serve_with_the_release(site)
        site.command = [*site.command[: site.command.index("env")], *GAPLESS]
        with kept_full(filler):
            assert "is full" in site.run("rescan", code=None).stderr

        site.start()
        await_log(site, "Compressing table")
        with kept_full(filler):
            assert whole_feed(site, key) == feed
        site.kill()

        site.start()
        await_log(site, DONE)
        assert whole_feed(site, key) == feed
    assert "Traceback" not in site.log.read_text()
