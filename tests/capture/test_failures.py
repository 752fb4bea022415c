"""When the source, the store or one table fails, nothing is lost and the rest goes on."""

import resource
import threading
from contextlib import closing, contextmanager

import pytest

from gapless.errors import GaplessError, TryAgainError
from gapless.store.interface import PassRunningError
from support.gate import Gate
from support.rig import Rig, ids, only
from support.site import eventually

MANY = """
    WITH RECURSIVE n (i) AS (SELECT 10 UNION ALL SELECT i + 1 FROM n WHERE i < 20009)
    INSERT INTO birds SELECT i, 'a' FROM n
"""


def await_rows(rig, count, table="birds"):
    def check():
        assert (rig.state(table).rows, rig.state(table).fault) == (count, None)

    eventually(check, seconds=180)  # the pause after a failed pass is four times as long as the pass


def await_log(caplog, text):
    def check():
        assert text in caplog.text

    eventually(check)


@contextmanager
def no_room():
    """The kernel refuses this process any write past a file's first 500 kB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_store_with_no_room_says_so_keeps_the_queue_and_recovers_by_itself(source, birds, caplog):
    source.execute(MANY)
    with no_room():
        birds.sequencer.start()
        await_log(caplog, "disk space")
        assert "the store's file" in caplog.text
        assert not birds.fetch()
        assert birds.sequencer.site.source.backlog(birds.state().spec, birds.state().bookmark) == 20_000

    await_rows(birds, 20_003)
    assert len(birds.fetch().put) == 20_000
    assert "Traceback" not in caplog.text


def test_a_store_that_cannot_be_read_says_so_and_recovers_by_itself(source, birds, tmp_path, caplog):
    store = tmp_path / "gapless-store"
    store.rename(tmp_path / "unmounted")
    source.execute("DELETE FROM birds WHERE id = 1")
    birds.sequencer.start()
    await_log(caplog, "Cannot use the store's file")

    (tmp_path / "unmounted").rename(store)
    await_rows(birds, 2)
    changes = birds.fetch()
    assert (ids(changes.deleted), changes.expired) == ([1], False)


@only("postgres")
def test_through_an_outage_of_the_source_the_last_state_is_served_and_no_checkpoint_moves(source, birds, cluster):
    name = source.url.rpartition("/")[2]
    source.execute("DELETE FROM birds WHERE id = 1")
    cluster.admin(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    cluster.admin(f"SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = '{name}'")
    horizon = birds.state().horizon
    birds.jump(60)

    with pytest.raises(TryAgainError, match="Cannot connect"):
        birds.start().sync()
    assert (birds.state().horizon, len(birds.rows())) == (horizon, 3)

    birds.sequencer.start()
    cluster.admin(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    await_rows(birds, 2)


@only("sqlite")
def test_a_round_that_begins_as_the_server_stops_lets_its_snapshot_go(source, birds, monkeypatch):
    scheduler, site, closed = birds.sequencer.scheduler, birds.sequencer.site, threading.Event()
    take = site.source.snapshot

    def take_while_stopping(store_id):
        snapshot = take(store_id)
        scheduler.is_stopped = True
        scheduler._shop.pools.close()
        snapshot._release.callback(closed.set)
        return snapshot

    source.execute("DELETE FROM birds WHERE id = 1")
    monkeypatch.setattr(site.source, "snapshot", take_while_stopping)
    birds.sequencer.start()
    assert closed.wait(10)


def test_a_broken_table_delays_no_other(source, birds):
    settings = '[tables.birds.watermark]\n[tables.cages]\ncolumns = ["id", "size"]'
    source.execute("CREATE TABLE cages (id integer PRIMARY KEY, size int)")
    birds.follow(settings)
    source.execute("ALTER TABLE cages DROP COLUMN size", "DELETE FROM birds WHERE id = 1")
    birds.start(settings).sequencer.start()

    await_rows(birds, 2)

    def reported():
        assert "no column 'size'" in (birds.state("cages").fault or "")

    eventually(reported)
    source.execute("ALTER TABLE cages ADD COLUMN size int", "INSERT INTO cages VALUES (1, 1)")
    await_rows(birds, 1, "cages")


@only("postgres")
def test_slow_rescans_of_other_tables_do_not_hold_up_a_small_one(source, birds, threads):
    views = ["a", "b", "c"]
    source.execute(*(f"CREATE VIEW {view} AS SELECT pg_sleep(60)::text" for view in views))
    birds.start("[tables.birds.watermark]\n" + "".join(f'[tables.{view}]\npoll = "1h"\n' for view in views))
    for view in views:
        threads.submit(birds.sync, view)
    sleepers = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"

    def all_asleep():
        assert source.query(f"SELECT count(*) {sleepers}") == [(3,)]

    eventually(all_asleep)
    source.execute("TRUNCATE birds")

    assert ids(birds.sync().deleted) == [1, 2, 3]
    all_asleep()
    source.execute(f"SELECT pg_cancel_backend(pid) {sleepers}")


def test_two_workers_take_turns_and_neither_publishes_a_change_twice(source, site, birds):
    other = Rig(site).start()
    with closing(other.sequencer):
        source.execute("DELETE FROM birds WHERE id = 1")
        with birds.sequencer.site.store.write("birds", wait=1), pytest.raises(PassRunningError):
            other.sequencer.passes["birds"].run(wait=0.01)
        other.sync()
        source.execute("DELETE FROM birds WHERE id = 2")
        changes = birds.sync()

    assert (ids(changes.deleted), changes.rescanned, birds.state().changes) == ([1, 2], False, 5)


@only("postgres")
def test_a_worker_that_loses_its_lock_in_a_shared_store_publishes_nothing(source, rig, make_database, threads):
    store = make_database("postgres")
    rig.site.store = store.url
    gate = Gate(source)
    source.execute("CREATE TABLE names AS SELECT 1 AS id")
    source.execute("CREATE VIEW birds AS SELECT id FROM names WHERE CASE id WHEN 2 THEN gate() ELSE true END")
    rig.follow('[tables.birds]\npk = ["id"]\npoll = "1h"')
    source.execute("UPDATE names SET id = 2")
    slow = threads.submit(rig.sequencer.passes["birds"].run, wait=1, forced="a test asked for it")

    try:
        gate.wait_for_a_statement()
        store.execute(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity"
            " WHERE datname = current_database() AND application_name = 'gapless'"
        )
        source.execute("UPDATE names SET id = 3")
        rig.sequencer.rescan("birds")
    finally:
        gate.open()

    assert isinstance(slow.exception(), GaplessError)
    assert rig.rows() == [(3,)]


@only("postgres")
def test_a_crash_between_the_stores_commit_and_the_queues_deletion_repeats_nothing(source, birds):
    source.execute("DELETE FROM birds WHERE id = 1")
    with closing(source.connect()) as db:
        db.execute("BEGIN; LOCK gapless.queue_receipts IN SHARE MODE")  # so the pass gets just that far
        with pytest.raises(TryAgainError):
            birds.sync()
    assert ids(birds.fetch().deleted) == [1]

    assert not birds.start().sync()
    assert birds.sequencer.site.source.backlog(birds.state().spec, "") == 0
