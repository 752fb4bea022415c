"""Faults that came to light with the torture test, each in its shortest form."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from email.utils import parsedate_to_datetime

import pytest

from gapless.store import open_store
from support.site import eventually
from torture.clock import DAY, Clock


@pytest.fixture
def clock(sqlite_site):
    sqlite_site.source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", "INSERT INTO birds VALUES (1)")
    sqlite_site.configure("[tables.birds.watermark]\n[tables.birds.position]")
    made = Clock(sqlite_site.folder)
    sqlite_site.env = made.environment()
    return made


def test_a_lists_date_can_be_followed_from_while_the_clock_is_behind_the_horizon(sqlite_site, clock):
    site, key = sqlite_site.start(), sqlite_site.key("--type", "raw")
    clock.set(400 * DAY)
    site.get("/v1/me/birds/items", key)
    clock.set(0)

    date = parsedate_to_datetime(site.get("/v1/me/birds/items", key).headers["Date"])
    site.source.execute("DELETE FROM birds")
    response = site.get("/v1/me/birds/changes", key, since=date.isoformat())

    assert response.status_code == 200, response.text
    assert response.json()["data"]["deleted"] == [1]


def _ids(site, key):
    return [row["id"] for row in site.get("/birds", key).json()["data"]]


@contextmanager
def _another_workers_pass(site):
    with closing(open_store(str(site.folder / site.store))) as store, store.write("birds", wait=10):
        yield


def test_a_table_that_was_slow_to_be_found_missing_is_fresh_as_soon_as_it_is_back(sqlite_site, clock):
    site, key = sqlite_site.start(), sqlite_site.key("--type", "raw")
    with ThreadPoolExecutor() as threads, _another_workers_pass(site):
        site.source.execute("ALTER TABLE birds RENAME TO away")
        threads.submit(_ids, site, key)
        time.sleep(1)
    site.source.execute("INSERT INTO away VALUES (2)", "ALTER TABLE away RENAME TO birds")

    assert _ids(site, key) == [1, 2]


def test_a_worker_is_fresh_again_once_another_workers_long_pass_has_ended(sqlite_site, clock):
    site, key = sqlite_site.start(), sqlite_site.key("--type", "raw")
    with _another_workers_pass(site):
        site.source.execute("INSERT INTO birds VALUES (2)")
        assert _ids(site, key) == [1]
        time.sleep(0.3)
    time.sleep(1)
    site.source.execute("INSERT INTO birds VALUES (3)")

    assert _ids(site, key) == [1, 2, 3]


def test_the_watermark_of_a_quiet_table_goes_on_after_the_clock_jumps_back(sqlite_site, clock):
    site, key = sqlite_site.start(), sqlite_site.key("--type", "raw")
    clock.set(3600)
    ahead = site.get("/birds", key, updated_after=0).json()["watermark"]
    clock.set(0)

    def moved():
        assert site.get("/birds", key, updated_after=0).json()["watermark"] > ahead + 1

    eventually(moved, seconds=10)
