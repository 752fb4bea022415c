"""When the store is full, locked or damaged, what can be answered is, and the operator is told."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from gapless.store.sqlite import metadata
from gapless.store.sqlite.table_files import MOST_IDLE
from support.database import Database
from support.disk import kept_full, small_disk
from support.hosted import SameLibrary
from support.site import eventually

BIRDS = "[tables.birds.watermark]\n[tables.birds.position]\n[tables.trees.watermark]\n"


@pytest.fixture
def site(sqlite_site):
    sqlite_site.source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, name text)",
        "INSERT INTO birds WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2000)"
        " SELECT i, 'wren' FROM n",
        "CREATE TABLE trees (id integer PRIMARY KEY)",
    )
    return sqlite_site.configure(BIRDS)


@pytest.fixture
def filler(site):
    with small_disk(site, megabytes=24) as path:
        yield path


def name_of_first_bird(site, key):
    response = site.get("/birds/1", key)
    assert response.status_code == 200, response.text
    return response.json()["name"]


def await_name(site, key, name):
    def check():
        assert name_of_first_bird(site, key) == name

    eventually(check)


def await_saved_count(site, key):
    """Until `status`, in a process of its own, has the same count of requests as the server."""

    def check():
        headers = site.get("/birds/1", key).headers
        used = int(headers["X-RateLimit-Limit"]) - int(headers["X-RateLimit-Remaining"])
        assert json.loads(site.run("status", "--json").stdout)["keys"][0]["rate_used"] == used
        return used

    return eventually(check)


def test_on_a_full_disk_reads_go_on_from_the_last_state_and_status_says_so(site, filler):
    others = [f"t{n}" for n in range(MOST_IDLE + 2)]  # so that some files are closed, and must be opened with no room
    site.source.execute(*(f"CREATE TABLE {name} AS SELECT 1 AS id" for name in others))
    site.configure(BIRDS + "".join(f"[tables.{name}]\n" for name in others)).start()
    key = site.key("--type", "raw", limit="1000")

    with kept_full(filler):
        site.source.execute("UPDATE birds SET name = 'rook' || hex(randomblob(100))")
        assert name_of_first_bird(site, key) == "wren"
        for name in others:
            assert (response := site.get(f"/v1/raw/{name}", key)).json()["data"] == [{"id": 1}]
        assert int(response.headers["X-RateLimit-Remaining"]) == 1000 - 1 - len(others)
        assert "gapless_ok 0" in site.get("/_gapless/metrics", key).text
        assert "is full. Free some space" in site.run("status", code=1).stdout

    site.source.execute("UPDATE birds SET name = 'kite'")
    await_name(site, key, "kite")
    assert await_saved_count(site, key) > len(others) + 1
    assert "Traceback" not in site.log.read_text()


def test_a_postgres_store_that_turns_read_only_is_still_read_and_status_says_so(site, make_database, cluster):
    site.store = make_database("postgres").url
    name = site.store.rpartition("/")[2]
    key = site.configure(BIRDS).start().key("--type", "raw")

    cluster.admin(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    cluster.admin(f"SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = '{name}'")
    site.source.execute("UPDATE birds SET name = 'rook'")
    await_name(site, key, "wren")
    assert "read-only" in site.run("status", code=1).stdout

    cluster.admin(f"ALTER DATABASE {name} RESET default_transaction_read_only")
    await_name(site, key, "rook")


def test_a_request_that_waits_for_the_rate_counts_holds_up_no_other(sqlite_shop, monkeypatch):
    monkeypatch.setattr(metadata, "COUNT_WAIT", 60)
    shop, counts = sqlite_shop, SameLibrary(f"{sqlite_shop.config.store}/counts.db")

    with ThreadPoolExecutor() as threads, contextlib.closing(counts.connect()) as db:
        db.execute("BEGIN EXCLUSIVE")
        waiting = threads.submit(shop.get, "/orders/1", shop.acme)
        for _ in range(50):
            shop.read("/_gapless/health", None)
        assert not waiting.done()

    assert waiting.result().headers["X-RateLimit-Remaining"] == "99"


def test_rate_counts_that_stay_locked_are_made_up_for(site):
    key = site.start().key("--type", "raw", limit="100")

    def remaining():
        return int(site.get("/birds/1", key).headers["X-RateLimit-Remaining"])

    assert remaining() == 99

    with contextlib.closing(Database(site.folder / "gapless-store/counts.db").connect()) as db:
        db.execute("BEGIN EXCLUSIVE")
        assert [remaining(), remaining()] == [98, 97]

    assert await_saved_count(site, key) >= 4


@pytest.mark.parametrize("name", ["counts.db", "cuts.db"])
def test_damaged_rate_counts_and_cuts_start_again(site, name):
    key = site.start().key("--type", "raw")
    site.kill()
    for path in (site.folder / "gapless-store").glob(f"{name}*"):
        path.write_bytes(b"\xa5" * 20_000)

    site.source.execute("UPDATE birds SET name = 'rook'")

    def is_fresh():
        assert name_of_first_bird(site, key) == "rook"

    site.start()
    eventually(is_fresh)
    eventually(lambda: site.run("status"))


@pytest.mark.parametrize("when", ["stopped", "serving"])
def test_a_table_whose_file_is_cut_short_is_rebuilt_and_its_clients_start_again(site, when):
    site.run("rescan")  # with no server, so that all the rows are in the file and none in its log
    key = site.start().key("--type", "raw")
    birds, trees = (site.get(path, key, updated_after=0, limit=10_000).json() for path in ("/birds", "/trees"))
    since = datetime.now(UTC).isoformat()
    if when == "stopped":
        site.kill()
    [file] = (site.folder / "gapless-store").glob("table-birds-*.db")
    os.truncate(file, 30_000)
    if when == "stopped":
        site.start()

    def rebuilt():
        assert len(site.get("/birds", key, limit=10_000).json().get("data", ())) == 2000

    eventually(rebuilt)
    assert "sync_window_expired" in site.get("/birds", key, updated_after=birds["watermark"]).text
    assert "sync_window_expired" in site.get("/v1/me/birds/changes", key, since=since).text
    assert site.get("/trees", key, updated_after=trees["watermark"]).status_code == 200
    assert "damaged" in site.log.read_text()
    site.run("status")
