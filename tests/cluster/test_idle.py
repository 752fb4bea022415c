"""`idle_after`: a server that nobody needs leaves its databases alone."""

import time
from contextlib import closing

import pytest

import gapless
from gapless import processes
from gapless.sequencer.scheduling import freshness
from support.fleet import Copy
from support.hosted import Api
from support.receiver import Receiver
from support.site import eventually

IDLE = 'idle_after = "0.5s"\n'
STALE = "Gapless-Stale-Since"


def sessions(database):
    """Besides the one that asks."""
    if database.engine == "postgres":
        kinds = "backend_type IN ('client backend', 'walsender')"
        ours = f"datname = current_database() AND pid <> pg_backend_pid() AND {kinds}"
        return database.query(f"SELECT query FROM pg_stat_activity WHERE {ours}")
    return database.query(
        "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id <> CONNECTION_ID()"
    )


def status(server):
    answer = server.get("/_gapless/health", None)
    assert answer.status_code == 200
    return answer.json()["status"]


def wait_until_asleep(server, *databases):
    def sleeps():
        assert status(server) == "asleep" and not any(map(sessions, databases))

    eventually(sleeps)


@pytest.fixture
def idler(source, make_database, tmp_path):
    store = make_database("postgres")
    with closing(Api(tmp_path, source, store.url)) as api:
        api.store = store
        source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", "CREATE TABLE owls (id integer PRIMARY KEY)")
        yield api


@pytest.mark.parametrize(
    ("source", "capture"), [("postgres", "triggers"), ("postgres", "log"), ("mariadb", "triggers")], indirect=["source"]
)
def test_it_sleeps_through_probes_and_scrapes_and_wakes_fresh(idler, source, capture):
    idler.serve(
        IDLE + f'capture = "{capture}"\n' + '[tables.birds.watermark]\n[tables.owls]\npoll = "0.2s"\nwatermark = {}'
    )
    key = idler.key(raw=True)
    page = idler.read("/birds", key, updated_after=0)
    assert "gapless_asleep 0.0" in idler.get("/_gapless/metrics", key).text

    wait_until_asleep(idler, source, idler.store)
    source.execute("INSERT INTO birds VALUES (1)", "INSERT INTO owls VALUES (2)")
    for _ in range(12):  # for longer than any thread's pause
        metrics = idler.get("/_gapless/metrics", key).text
        assert [line for line in metrics.splitlines() if not line.startswith("#")] == ["gapless_asleep 1.0"]
        assert status(idler) == "asleep" and not sessions(source) and not sessions(idler.store)
        time.sleep(0.2)

    answers = [
        idler.get("/owls", key),
        idler.get("/birds", key, updated_after=page["watermark"], checkpoint=page["checkpoint"]),
    ]
    assert [[row["id"] for row in answer.json()["data"]] for answer in answers] == [[2], [1]]
    assert not any(STALE in answer.headers for answer in answers)
    wait_until_asleep(idler, source, idler.store)


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_the_request_that_wakes_it_waits_for_a_long_backlog(idler, source, monkeypatch):
    source.execute("CREATE VIEW slow AS SELECT id FROM birds WHERE pg_sleep(1) IS NOT NULL")
    idler.serve(IDLE + '[tables.slow]\npk = ["id"]\npoll = "0.2s"\nwatermark = {}')
    key = idler.key(raw=True)
    wait_until_asleep(idler, source)
    source.execute("INSERT INTO birds VALUES (1)")
    time.sleep(0.2)  # until the poll is due
    monkeypatch.setattr(freshness, "PATIENCE", 0.2)

    assert idler.read("/slow/1", key)["id"] == 1


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_a_long_poll_and_a_webhook_each_keep_it_awake(idler, source):
    idler.serve(IDLE + "[webhooks]\nallow_private = true\n[tables.birds.watermark]")
    key = idler.key(raw=True)
    page, awake = idler.read("/birds", key, updated_after=0), idler.pipeline
    idler.read("/birds", key, updated_after=page["watermark"], checkpoint=page["checkpoint"], wait=2)
    assert idler.pipeline is awake

    with closing(Receiver()) as receiver:
        idler.key("caller", raw=True)
        gapless.Keys(idler.file).set_webhook("caller", f"{receiver.url}/hook")
        idler.read("/birds", key)
        time.sleep(2)
        source.execute("INSERT INTO birds VALUES (1)")
        assert receiver.wait_for("/hook")[0].tables == ["birds"]
    gapless.Keys(idler.file).delete("caller")
    wait_until_asleep(idler, source)


def test_a_newer_server_that_sleeps_still_counts_until_it_ends(make_fleet):
    fleet = make_fleet()
    old = fleet.add(top=IDLE).start()
    new = fleet.add('hidden = ["nest"]', top=IDLE).start()
    copy = Copy(fleet, old)
    copy.catch_up()
    for site in (old, new):
        wait_until_asleep(site)
    wait_until_asleep(old, fleet.source)

    assert "nest" not in fleet.get(old, "/birds/1")
    old.kill()
    assert "nest" not in fleet.get(old.start(), "/birds/1")
    assert status(new) == "asleep"

    wait_until_asleep(old)
    new.kill()
    assert "nest" in fleet.get(old, "/birds/1")
    copy.catch_up()


@pytest.mark.parametrize("is_elsewhere", [True, False])
def test_a_sleeper_counts_for_an_hour_or_for_as_long_as_it_is_seen_to_live(
    make_database, tmp_path, monkeypatch, is_elsewhere
):
    source = make_database("sqlite")
    if is_elsewhere:
        monkeypatch.setattr(processes, "this_server", lambda: processes.Process("another machine", 1, ""))
    with closing(Api(tmp_path, source, "store")) as old, closing(Api(tmp_path, source, "store")) as new:
        old.source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", "CREATE TABLE owls (id integer PRIMARY KEY)")
        key = old.serve("[tables.birds.watermark]").key(raw=True)
        old.close()
        wait_until_asleep(new.serve(IDLE + "[tables.owls.watermark]"))

        for minutes, expected in ((59, 404), (2, 200 if is_elsewhere else 404)):
            old.travel(seconds=60 * minutes)
            assert old.serve("[tables.birds.watermark]").get("/birds", key).status_code == expected
