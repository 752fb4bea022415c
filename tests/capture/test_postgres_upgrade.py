"""The triggers and queues of 0.1.0 are replaced while the application writes, and no change is lost or sent twice."""

import threading
from contextlib import closing

import pytest

from gapless.errors import TryAgainError
from support.rig import ids, only
from support.site import GAPLESS, eventually

pytestmark = only("postgres")

SETTINGS = "[tables.birds.watermark]\n[tables.cages.watermark]"
OLD_QUEUES = "SELECT FROM pg_tables WHERE schemaname = 'gapless' AND tablename ~ '^queue_(birds|cages|tokens)'"


@pytest.fixture
def old_server(source, site, release):
    source.execute(
        "CREATE TABLE birds (id int PRIMARY KEY, name text); INSERT INTO birds SELECT generate_series(1, 5)",
        "CREATE TABLE cages (id int PRIMARY KEY); INSERT INTO cages VALUES (1)",
    )
    site.command = release
    site.configure(SETTINGS).start()
    assert len(source.query(OLD_QUEUES)) == 3
    return site


def test_waiting_entries_and_writes_during_the_first_start_arrive(source, rig, old_server, threads):
    def write():
        with closing(source.connect()) as db:
            while not done.wait(0.005):
                written.append(100 + len(written))
                db.execute(f"INSERT INTO birds VALUES ({written[-1]})")

    old_server.kill()
    source.execute("UPDATE birds SET name = 'wren' WHERE id = 1", "DELETE FROM birds WHERE id = 2")
    written, done = [], threading.Event()
    writer = threads.submit(write)
    with closing(source.connect()) as slow:
        try:
            slow.execute("BEGIN; INSERT INTO cages VALUES (2)")  # this table cannot be upgraded yet
            rig.start(SETTINGS)
        finally:
            done.set()
        assert (ids(rig.fetch().put), ids(rig.fetch("cages").put)) == ([1, 2, 3, 4, 5], [1])
        with pytest.raises(TryAgainError, match="lock"):
            rig.sync("cages")
        slow.execute("INSERT INTO cages VALUES (3); COMMIT")
    writer.result()

    birds, cages = rig.sync(), rig.sync("cages")
    assert (ids(birds.put), ids(birds.deleted), birds.expired) == ([1, *written], [2], False)
    assert (ids(cages.put), cages.expired) == ([2, 3], False)
    assert not source.query(OLD_QUEUES)


@pytest.mark.parametrize("how", ["command", "script"])
def test_an_old_server_that_still_runs_says_why_it_stops_and_leaves_the_new_triggers(source, rig, old_server, how):
    triggers = "SELECT oid FROM pg_trigger ORDER BY oid"
    key = old_server.key("--type", "raw")
    old_server.command = GAPLESS
    if how == "script":
        source.execute(old_server.run("install", "--sql").stdout)
    else:
        old_server.run("install")
    assert not source.query(OLD_QUEUES)
    installed = source.query(triggers)
    source.execute("DELETE FROM birds WHERE id = 2")

    def stopped():
        old_server.get("/birds", key)
        assert "format 2, which is newer than ours" in old_server.log.read_text()

    eventually(stopped)
    old_server.kill()
    assert source.query(triggers) == installed
    rig.start(SETTINGS).fetch()
    changes = rig.sync()
    assert (changes.put, ids(changes.deleted), changes.expired) == ([], [2], False)
