"""Two servers act as one, though their clocks are two days apart and both reach PostgreSQL through PgBouncer."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.fleet import Copy, Fleet
from support.pgbouncer import PgBouncer, find_pgbouncer
from support.site import eventually

DAY = 86400


@pytest.fixture(scope="module")
def fleet(require, cluster, tmp_path_factory):
    require(find_pgbouncer(), "PgBouncer is not installed (on Debian, apt-get install pgbouncer)")
    with closing(PgBouncer(cluster)) as pooler:
        url = pooler.url(cluster.create_database())
        with closing(Fleet(tmp_path_factory.mktemp("fleet"), url, url)) as made:
            made.add(clock_error=DAY).start("--workers", 2)
            made.add(clock_error=-DAY).start()
            yield made


def rename(fleet, id_):
    name = f"rook {time.monotonic_ns()}"
    fleet.source.execute(f"UPDATE birds SET name = '{name}' WHERE id = {id_}")
    return name


def test_watermark_runs_go_on_at_either_server_and_keep_the_database_s_time(fleet):
    copy = Copy(fleet, *fleet.sites)
    copy.catch_up()

    for id_ in (1, 2, 3):
        name = rename(fleet, id_)
        [row] = copy.sync()
        assert (row["id"], row["name"]) == (id_, name)
        assert abs(row["updated_at"] - time.time()) < 60
        assert abs(copy.position["updated_after"] - time.time()) < 60


def test_tables_run_shows_one_instant_at_both_servers(fleet):
    turns = itertools.cycle(fleet.sites)
    before = fleet.source.query("SELECT id, name FROM birds ORDER BY id")

    page = fleet.get(next(turns), "/v1/property/birds", limit=1)
    rows = page["data"]
    while page["next_cursor"]:
        site, name = next(turns), rename(fleet, before[-1][0])
        assert fleet.get(site, f"/birds/{before[-1][0]}")["name"] == name
        page = fleet.get(site, "/v1/property/birds", limit=1, cursor=page["next_cursor"])
        rows += page["data"]

    assert sorted((row["id"], row["name"]) for row in rows) == before


def test_handle_and_etag_of_one_server_are_good_at_the_other(fleet):
    ahead, behind = fleet.sites
    since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - DAY))
    fleet.source.execute("INSERT INTO birds VALUES (90, 'owl')")
    handle = fleet.get(ahead, "/v1/me/birds/items")["next_since"]
    etag = {"If-None-Match": ahead.get("/v1/changes", fleet.key, since=since).headers["ETag"]}
    assert behind.get("/v1/changes", fleet.key, etag, since=since).status_code == 304

    fleet.source.execute("DELETE FROM birds WHERE id = 90")

    changes = fleet.get(behind, "/v1/me/birds/changes", since=handle)["data"]
    assert (changes["updated"], changes["deleted"]) == ([], [90])
    assert ahead.get("/v1/changes", fleet.key, etag, since=since).status_code == 200


def test_rate_limit_is_one_exact_count_and_a_key_is_disabled_everywhere(fleet):
    key = fleet.sites[0].key("--type", "raw", name="counted", limit="25")

    with ThreadPoolExecutor(6) as threads:
        responses = list(threads.map(lambda n: fleet.sites[n % 2].get("/v1/catalog", key), range(40)))

    allowed = [response for response in responses if response.status_code == 200]
    assert sorted(int(response.headers["X-RateLimit-Remaining"]) for response in allowed) == list(range(25))
    assert {response.status_code for response in responses} == {200, 429}
    [resets] = {response.headers["X-RateLimit-Reset"] for response in responses}
    assert abs(int(resets) - time.time() - 3600) < 60

    fleet.sites[1].run("key", "disable", "counted")
    time.sleep(1)  # until no worker trusts what it read before
    assert [site.get("/v1/catalog", key).status_code for site in fleet.sites] == [403, 403]


def test_key_expires_by_the_database_s_clock(fleet):
    ahead, behind = fleet.sites
    key = behind.key("--type", "raw", "--expires", "1h", name="brief")

    assert [site.get("/v1/catalog", key).status_code for site in (ahead, behind)] == [200, 200]


def test_one_write_wakes_long_polls_at_both_servers(fleet):
    copy = Copy(fleet, *fleet.sites)
    copy.catch_up()

    with ThreadPoolExecutor(2) as threads:
        polls = [threads.submit(fleet.get, site, "/birds", wait=60, **copy.position) for site in fleet.sites]
        time.sleep(1)
        assert not any(poll.done() for poll in polls)
        name = rename(fleet, 1)

        assert [[row["name"] for row in poll.result(timeout=20)["data"]] for poll in polls] == [[name], [name]]


def test_expiry_holds_at_both_servers(fleet):
    copy = Copy(fleet, *fleet.sites)
    copy.catch_up()

    fleet.sites[1].run("expire")

    for site in fleet.sites:
        assert site.get("/birds", fleet.key, **copy.position).json()["error"]["code"] == "sync_window_expired"
    eventually(Copy(fleet, *fleet.sites).catch_up)
