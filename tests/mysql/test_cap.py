"""A queue that nothing reads stops growing, and then stands for the whole table."""

from contextlib import closing

import pytest

from gapless.source.mysql import cap
from support.rig import ids

CAP = 3000


@pytest.fixture
def flock(source, rig, monkeypatch):
    monkeypatch.setattr(cap, "ENTRIES", CAP)
    rows = ", ".join(f"({n}, 0)" for n in range(1003))
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY, n integer)", f"INSERT INTO birds VALUES {rows}")
    return rig.follow()


def backlog(rig):
    return rig.sequencer.site.source.backlog(rig.state().spec, "")


def fill(source, session="DO 0"):
    """Ten times as many writes as a queue takes, to all but the last three rows."""
    with closing(source.connect()) as db:
        db.execute(session)
        for _ in range(CAP // 100):
            cursor = db.execute("UPDATE birds SET n = n + 1 WHERE id < 1000")
            assert (cursor.rowcount, cursor.warning_count) == (1000, 0)


@pytest.mark.parametrize("session", ["DO 0", "LOCK TABLES birds WRITE"])
def test_a_full_queue_stops_growing_and_leads_to_a_rescan(source, flock, session):
    fill(source, session)
    source.execute("UPDATE birds SET n = -1 WHERE id = 1000")

    assert CAP / 2 < backlog(flock) < 3 * CAP
    changes = flock.sync()
    assert (ids(changes.put), changes.rescanned) == ([*range(1001)], True)
    assert backlog(flock) == 0

    source.execute("UPDATE birds SET n = -1 WHERE id = 1001")
    changes = flock.sync()
    assert (ids(changes.put), changes.rescanned) == ([1001], False)


def test_at_a_full_queue_nobody_waits_and_a_write_during_the_rescan_is_kept(source, flock):
    fill(source)
    site, state = flock.sequencer.site, flock.state()
    with closing(source.connect()) as slow, closing(source.connect()) as quick:
        for db, id_ in ((slow, 1000), (quick, 1001)):
            db.execute("SET innodb_lock_wait_timeout = 1 /*M! , innodb_snapshot_isolation = 1 */")
            db.execute(f"UPDATE birds SET n = -1 WHERE id = {id_}")
        with (
            closing(site.source.snapshot(site.store.id)) as snapshot,
            closing(snapshot.table(state.spec, state.bookmark)) as table,
        ):
            slow.execute("BEGIN; UPDATE birds SET n = -2 WHERE id = 1000")
            quick.execute("UPDATE birds SET n = -2 WHERE id = 1001")
        table.acknowledge(state.horizon)
        slow.execute("COMMIT")

    assert backlog(flock) == 2
    flock.sync()
    assert sorted(flock.rows()) == source.query("SELECT * FROM birds ORDER BY id")


def test_measuring_the_queue_does_not_fix_the_writers_snapshot(source, flock):
    with closing(source.connect()) as db:
        db.execute("BEGIN; UPDATE birds SET n = 1 WHERE id = 1")
        source.execute("UPDATE birds SET n = 2 WHERE id = 2")

        assert db.execute("SELECT n FROM birds WHERE id = 2").fetchall() == ((2,),)
