"""Faults that came to light with the torture test, each in its shortest form."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import parsedate_to_datetime

import pytest

from support.hosted import Api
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


@pytest.fixture
def api(make_database, tmp_path, impatient):
    with closing(Api(tmp_path, make_database("sqlite"), "store")) as made:
        made.source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", "INSERT INTO birds VALUES (1)")
        yield made.serve("[tables.birds.watermark]")


def _ids(api, key):
    return [row["id"] for row in api.read("/birds", key)["data"]]


def _another_workers_pass(api):
    return api.sequencer.site.store.write("birds", wait=30)


def test_a_table_that_was_slow_to_be_found_missing_is_fresh_as_soon_as_it_is_back(api):
    key = api.key(raw=True)
    with ThreadPoolExecutor() as threads, _another_workers_pass(api):
        api.source.execute("ALTER TABLE birds RENAME TO away")
        threads.submit(_ids, api, key)
        time.sleep(1)
    api.source.execute("INSERT INTO away VALUES (2)", "ALTER TABLE away RENAME TO birds")

    assert _ids(api, key) == [1, 2]


def test_a_worker_is_fresh_again_once_another_workers_long_pass_has_ended(api):
    key = api.key(raw=True)
    with _another_workers_pass(api):
        api.source.execute("INSERT INTO birds VALUES (2)")
        assert _ids(api, key) == [1]
        time.sleep(0.3)
    time.sleep(1)
    api.source.execute("INSERT INTO birds VALUES (3)")

    assert _ids(api, key) == [1, 2, 3]


def test_the_watermark_of_a_quiet_table_goes_on_after_the_clock_jumps_back(sqlite_site, clock):
    site, key = sqlite_site.start(), sqlite_site.key("--type", "raw")
    clock.set(3600)
    ahead = site.get("/birds", key, updated_after=0).json()["watermark"]
    clock.set(0)

    def moved():
        assert site.get("/birds", key, updated_after=0).json()["watermark"] > ahead + 1

    eventually(moved)
