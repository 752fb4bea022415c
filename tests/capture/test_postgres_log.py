"""Capture from PostgreSQL's log: what it tells, and the scans that make up for what it cannot."""

import os
import signal
import socket
import tempfile
import tracemalloc
from contextlib import closing

import psycopg
import pytest
from msgspec.structs import replace

from gapless.source.postgres import by_log
from gapless.source.postgres.by_scans import Mark
from gapless.source.postgres.log import decoding, instant, journal, relay, stream
from support.log import BIRDS, LOG, SLOTS, Logged
from support.rig import Rig, ids, only
from support.site import Site, eventually

pytestmark = only("postgres")


@pytest.fixture
def logged(rig, source, cluster, monkeypatch):
    monkeypatch.setattr(by_log, "PATIENCE", 20)
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, name text)",
        "INSERT INTO birds VALUES (1, 'wren'), (2, 'rook'), (3, 'kite')",
    )
    return Logged(rig, source, cluster)


def until(check):
    def holds():
        assert check()

    eventually(holds)


def test_writes_arrive_with_no_scan_and_wake_the_scheduler(source, logged):
    source.execute("CREATE TABLE other (n integer)")
    logged.follow()
    assert logged.rig.with_work() == set()
    assert logged.listen()
    logged.woken.clear()

    source.execute(
        "INSERT INTO birds VALUES (4, 'tern'); UPDATE birds SET id = 5 WHERE id = 2; DELETE FROM birds WHERE id = 3",
        "BEGIN; SAVEPOINT s; UPDATE birds SET name = 'jay' WHERE id = 1; RELEASE s; COMMIT",
    )
    assert logged.woken.wait(30)
    assert logged.rig.with_work() == {"birds"}
    changes = logged.sync()
    assert (ids(changes.put), ids(changes.deleted)) == ([1, 4, 5], [2, 3])

    source.execute("INSERT INTO other VALUES (1)", "BEGIN; DELETE FROM birds; ROLLBACK")
    assert logged.rig.with_work() == set()
    assert not source.query("SELECT FROM pg_trigger WHERE NOT tgisinternal")
    assert not source.query("SELECT FROM pg_namespace WHERE nspname = 'gapless'")


def test_many_changed_rows_are_read_in_the_order_of_their_keys(source, logged):
    source.execute("INSERT INTO birds SELECT generate_series(4, 3000), 'gull'")
    logged.follow()
    source.execute("UPDATE birds SET name = 'skua' WHERE id % 10 = 0")
    assert [row["id"] for row in logged.sync().put] == list(range(10, 3001, 10))


def test_a_late_commit_arrives_and_no_other_waits_for_it(source, logged):
    logged.follow()
    with closing(source.connect()) as late:
        late.execute("BEGIN; UPDATE birds SET name = 'late' WHERE id = 1")
        for name in ("a", "b"):
            source.execute(f"UPDATE birds SET name = '{name}' WHERE id = 2")
            assert logged.rig.with_work() == {"birds"}
            assert ids(logged.sync().put) == [2]
            assert logged.rig.with_work() == set()  # which also drops what has been read
        late.execute("COMMIT")
    assert ids(logged.sync().put) == [1]


def test_an_asynchronous_commit_is_in_the_next_pass(source, logged):
    logged.follow()
    with logged.setting("wal_writer_delay", "10s"), closing(source.connect()) as db:
        db.execute("SET synchronous_commit = off")
        for n in range(10):
            db.execute(f"UPDATE birds SET name = '{n}' WHERE id = 1")
            assert logged.sync().put == [{"id": 1, "name": str(n)}]


def test_a_commit_that_is_streamed_before_it_is_seen_waits_for_a_snapshot_that_sees_it(source, logged, threads):
    logged.follow()
    waiting = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    with logged.setting("synchronous_standby_names", "absent"):
        logged.woken.clear()
        commit = threads.submit(source.execute, "UPDATE birds SET name = 'jay' WHERE id = 1")
        assert logged.woken.wait(30)
        logged.rig.with_work()
        assert not logged.listen(), "nothing will say when it can be seen"
        source.execute("SET synchronous_commit = local", "UPDATE birds SET name = 'owl' WHERE id = 2")
        assert ids(logged.sync().put) == [2]
        assert logged.rig.with_work() == set()
        until(lambda: source.query(waiting))
        commit.result()
    assert ids(logged.sync().put) == [1]


def test_a_lost_slot_costs_scans_until_the_writers_that_were_open_have_ended(source, logged):
    logged.follow()
    with closing(source.connect()) as late:
        late.execute("BEGIN; UPDATE birds SET name = 'late' WHERE id = 1")
        [lost] = logged.slots()
        logged.lose_slot()
        until(lambda: set(logged.slots()) - {lost})  # PostgreSQL is waiting to make it
        source.execute("DELETE FROM birds WHERE id = 2")
        assert ids(logged.sync(scan=True).deleted) == [2]
        assert "transactions that were open" in logged.method().why
        assert not logged.listen()
        late.execute("COMMIT")
    until(lambda: logged.method().unread_bytes is not None)

    assert ids(logged.sync(scan=True).put) == [1], "it committed before the new slot began"
    logged.settle()
    source.execute("DELETE FROM birds WHERE id = 3")
    assert ids(logged.sync().deleted) == [3]


def test_a_stopped_server_holds_no_slot_and_starts_again_with_a_scan(source, logged):
    logged.follow().rig.stop()
    until(lambda: not logged.slots())
    source.execute("UPDATE birds SET name = 'jay' WHERE id = 1; DELETE FROM birds WHERE id = 2")
    logged.rig.start(LOG + BIRDS)
    logged.listen()

    changes = logged.sync(scan=True)
    assert (ids(changes.put), ids(changes.deleted)) == ([1], [2])
    assert logged.method().name == "log"


def test_a_write_from_while_its_table_was_out_of_the_publication_arrives(source, logged):
    logged.follow()
    with closing(source.connect()) as late:
        source.execute("ALTER PUBLICATION gapless DROP TABLE birds", "DELETE FROM birds WHERE id = 2")
        late.execute("BEGIN; UPDATE birds SET name = 'late' WHERE id = 1")
        source.execute("ALTER PUBLICATION gapless ADD TABLE birds")
        assert ids(logged.sync(scan=True).deleted) == [2]
        late.execute("COMMIT")
    assert ids(logged.sync(scan=True).put) == [1]
    logged.settle()


@pytest.mark.parametrize(
    "damage",
    [
        "DROP PUBLICATION gapless",
        "ALTER PUBLICATION gapless SET (publish = 'insert')",
        "ALTER PUBLICATION gapless SET TABLE birds WHERE (id > 1)",
        "ALTER PUBLICATION gapless SET TABLE birds (id)",
    ],
)
def test_a_damaged_publication_is_mended(source, logged, damage):
    logged.follow()
    source.execute(damage)
    assert logged.rig.with_work() == {"birds"}
    source.execute("DELETE FROM birds WHERE id = 1")
    assert ids(logged.sync(scan=True).deleted) == [1]

    logged.settle()
    source.execute("UPDATE birds SET name = 'jay' WHERE id = 2")
    assert ids(logged.sync().put) == [2]
    assert source.query("SELECT prqual, prattrs FROM pg_publication_rel") == [(None, None)]


def test_changes_for_which_nothing_is_sent_arrive(source, logged):
    part = "PARTITION OF nests FOR VALUES FROM ({}) TO ({})"
    source.execute(
        "CREATE TABLE nests (n integer, id integer PRIMARY KEY) PARTITION BY RANGE (id)",
        f"CREATE TABLE low {part.format(0, 10)}; CREATE TABLE high (id integer PRIMARY KEY, n integer)",
        "INSERT INTO nests VALUES (1, 1); INSERT INTO high VALUES (11, 11)",
    )
    logged.follow("[tables.nests.watermark]")

    def follows(*statements, then="log"):
        for statement in statements:
            source.execute(statement)
            assert logged.rig.with_work() == {"nests"}
            logged.rig.sync("nests")
            assert logged.rig.rows("nests") == source.query("SELECT * FROM nests ORDER BY id")
        if then == "log":
            logged.settle("nests")
        assert logged.method("nests").name == then

    follows("ALTER TABLE nests ATTACH PARTITION high FOR VALUES FROM (10) TO (20)")
    source.execute("UPDATE nests SET id = 12 WHERE id = 1")  # into a partition whose columns are in another order
    changes = logged.sync("nests")
    assert (ids(changes.put), ids(changes.deleted)) == ([12], [1])
    follows("INSERT INTO nests VALUES (2, 2)", "TRUNCATE low")
    follows("ALTER TABLE nests ALTER n TYPE integer USING n + 1")
    follows("ALTER TABLE nests DETACH PARTITION high")
    follows(f"CREATE UNLOGGED TABLE far {part.format(20, 30)}", "INSERT INTO nests VALUES (0, 21)", then="scan")
    follows("DROP TABLE nests; CREATE TABLE nests (n integer, id integer PRIMARY KEY); INSERT INTO nests VALUES (3, 3)")
    follows("ALTER TABLE nests ALTER id TYPE bigint", "UPDATE nests SET n = 4")
    follows("CREATE TABLE heir () INHERITS (nests)", "INSERT INTO heir VALUES (5, 5)", "DELETE FROM heir", then="scan")


def test_a_table_that_a_publication_could_harm_is_scanned(source, logged):
    shapes = {
        "keyless": "(id serial, n integer)",
        "deferred": "(id serial PRIMARY KEY DEFERRABLE, n integer)",
        "computed": "(m integer DEFAULT 1, n integer, id integer GENERATED ALWAYS AS (m) STORED PRIMARY KEY)",
        "anonymous": "(id serial PRIMARY KEY, n integer); ALTER TABLE anonymous REPLICA IDENTITY NOTHING",
        "whole": "(id serial PRIMARY KEY, n integer, m integer GENERATED ALWAYS AS (n) STORED);"
        " ALTER TABLE whole REPLICA IDENTITY FULL",
    }
    for name, shape in shapes.items():
        source.execute(f"CREATE TABLE {name} {shape}; INSERT INTO {name} DEFAULT VALUES")
    logged.follow(BIRDS + "".join(f"[tables.{name}]\n" for name in shapes), from_the_log=["birds"])
    assert logged.published() == ["birds"]
    logged.rig.with_work()
    assert not logged.listen(), "their commits wake nobody"

    for name in shapes:
        for statement in (f"UPDATE {name} SET n = 7", f"DELETE FROM {name}"):
            source.execute(statement)
            assert name in logged.rig.with_work()
            logged.rig.sync(name)
            assert logged.rig.rows(name) == source.query(f"SELECT * FROM {name}")
        assert logged.method(name).name == "scan" and name in logged.method(name).why


def test_a_table_that_loses_its_key_is_taken_out_of_the_publication(source, logged):
    logged.follow('[tables.birds]\npk = ["id"]\n' + BIRDS)
    source.execute("ALTER TABLE birds DROP CONSTRAINT birds_pkey")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):  # the limit that the manual states
        source.execute("DELETE FROM birds WHERE id = 1")
    assert "ALTER PUBLICATION gapless DROP TABLE" in logged.method().why

    assert logged.rig.with_work() == {"birds"}
    logged.rig.sync()
    source.execute("DELETE FROM birds WHERE id = 1")
    assert ids(logged.sync(scan=True).deleted) == [1]


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_keys_of_any_kind_arrive_even_if_they_are_stored_apart(source, logged, identity):
    source.execute(
        'CREATE TABLE "odd ""one" (n integer, word text, at timestamptz, bits bytea, size float8,'
        " PRIMARY KEY (size, bits, word, at))",
        f'ALTER TABLE "odd ""one" ALTER word SET STORAGE EXTERNAL, REPLICA IDENTITY {identity}',
    )
    for setting in ("DateStyle = 'German'", "TimeZone = 'Asia/Kolkata'", "extra_float_digits = -3"):
        logged.admin(f"ALTER DATABASE {logged.database} SET {setting}")
    logged.follow("""[tables.'odd "one'.watermark]\npath = "/odd"\n""")

    words = r"""repeat('é', 1100), '', 'NULL', $$a,"b" {\} 'c'$$"""
    for statement, put, deleted in [
        (
            f"INSERT INTO {{}} SELECT 0, unnest(ARRAY[{words}]), '2024-02-03 04:05+00', '\\x00ff', 0.1::float8 + 0.2",
            4,
            0,
        ),
        ("UPDATE {} SET n = 1", 4, 0),
        ("UPDATE {} SET bits = ''", 4, 4),
        ("DELETE FROM {}", 0, 4),
    ]:
        source.execute(statement.replace("{}", '"odd ""one"'))
        changes = logged.sync('odd "one')
        assert (len(changes.put), len(changes.deleted)) == (put, deleted)


def test_a_child_that_moves_changes_both_parents_though_the_log_has_only_its_key(source, logged):
    source.execute(
        "CREATE TABLE eggs (id integer PRIMARY KEY, bird_id integer REFERENCES birds ON DELETE CASCADE)",
        "INSERT INTO eggs VALUES (10, 1), (11, 1)",
    )
    logged.follow('[tables.birds]\nfields.eggs = { children = "eggs.bird_id", value = "id" }\n' + BIRDS)

    source.execute("UPDATE eggs SET bird_id = 2 WHERE id = 10")
    assert {row["id"]: row["eggs"] for row in logged.sync().put} == {1: [11], 2: [10]}
    source.execute("DELETE FROM eggs WHERE id = 11")
    assert {row["id"]: row["eggs"] for row in logged.sync().put} == {1: []}


def test_a_transaction_of_any_size_takes_bounded_memory_and_costs_no_other_table_a_scan(source, logged, monkeypatch):
    monkeypatch.setattr(decoding, "MOST_BYTES", 50_000)
    source.execute("CREATE TABLE seeds (id text PRIMARY KEY)")
    logged.follow(BIRDS + "[tables.seeds.watermark]")
    tracemalloc.start()
    try:
        source.execute(
            "DELETE FROM birds WHERE id = 1;"
            "INSERT INTO seeds SELECT lpad(n::text, 500) FROM generate_series(1, 6000) n;"
            "DELETE FROM seeds WHERE id::int > 2; DELETE FROM birds WHERE id = 2"
        )
        assert logged.rig.with_work() == {"birds", "seeds"}
        _, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert most < 1_000_000, "its keys come to six megabytes"
    assert ids(logged.sync().deleted) == [1, 2]
    assert len(logged.sync("seeds", scan=True).put) == 2
    assert logged.rig.with_work() == set()


def test_keys_that_nobody_reads_are_forgotten_and_those_that_were_read_take_no_room(source, logged, monkeypatch):
    monkeypatch.setattr(journal, "MOST_BYTES", 1000)
    logged.follow()
    for n in range(10):
        source.execute(f"UPDATE birds SET name = '{n}' WHERE id = 1")
        logged.rig.with_work()
        assert ids(logged.sync().put) == [1]

    source.execute(*(f"INSERT INTO birds VALUES ({n})" for n in range(10, 20)))
    assert ids(logged.sync(scan=True).put) == list(range(10, 20))
    logged.settle()


def test_a_backlog_of_many_transactions_is_scanned_for_and_not_unpacked(source, logged, monkeypatch):
    monkeypatch.setattr(instant, "MOST_KEYS", 5)
    logged.follow()
    source.execute(*(f"INSERT INTO birds VALUES ({n}), ({n + 1})" for n in (10, 12, 14)))
    assert logged.rig.with_work() == {"birds"}
    assert ids(logged.sync(scan=True).put) == list(range(10, 16))
    source.execute("DELETE FROM birds WHERE id > 10")
    assert ids(logged.sync().deleted) == list(range(11, 16))


def test_a_transaction_that_stays_open_does_not_make_the_slot_fill_the_disk(source, logged, monkeypatch):
    logged.follow()
    with closing(source.connect()) as forgotten:
        forgotten.execute("BEGIN; UPDATE birds SET name = 'late' WHERE id = 1")
        monkeypatch.setattr(stream, "MOST_HELD", 100_000)
        monkeypatch.setattr(stream, "_INSPECT_EVERY", 0)
        for _ in ("while it streams", "while PostgreSQL waits to make the next slot"):
            until(logged.slots)
            [(written,)] = source.query("SELECT pg_logical_emit_message(true, 'noise', repeat('x', 200000))")
            until(lambda written=written: not source.query(f"SELECT {SLOTS} AND restart_lsn < '{written}'"))
        source.execute("DELETE FROM birds WHERE id = 2")
        assert ids(logged.sync(scan=True).deleted) == [2]
        forgotten.execute("COMMIT")
    assert ids(logged.sync(scan=True).put) == [1]
    logged.settle()


def test_the_log_takes_over_again_after_the_statistics_are_reset(source, logged, monkeypatch):
    monkeypatch.setattr(stream, "_INSPECT_EVERY", 0)
    logged.follow()
    logged.admin("SELECT pg_stat_reset_shared('bgwriter')")  # which looks like a crash, but ends no connection
    logged.settle()


def test_a_bookmark_from_a_cluster_with_higher_ids_does_not_keep_the_log_from_taking_over(source, logged):
    logged.follow()
    with logged.rig.sequencer.site.store.write("birds", wait=1) as writer:
        mark = replace(Mark.parse(writer.state.bookmark), server="another", snapshot=f"{10**9}:{10**9}:")
        writer.save(replace(writer.state, bookmark=mark.bookmark(0)))
    source.execute("DELETE FROM birds WHERE id = 1")
    assert logged.rig.with_work() == {"birds"}
    assert ids(logged.rig.sync().deleted) == [1]
    source.execute("DELETE FROM birds WHERE id = 2")
    assert ids(logged.sync().deleted) == [2]


def test_a_stream_that_is_held_up_leaves_answers_fresh_and_is_dropped_if_far_behind(source, logged, monkeypatch):
    logged.follow()
    monkeypatch.setattr(by_log, "PATIENCE", 0.01)
    [(slot, sender)] = source.query(f"SELECT slot_name, active_pid {SLOTS}")
    os.kill(sender, signal.SIGSTOP)
    try:
        source.execute("DELETE FROM birds WHERE id = 1")
        assert logged.rig.with_work() == {"birds"}
        assert ids(logged.sync(scan=True).deleted) == [1]
        assert logged.method().unread_bytes > 0
        monkeypatch.setattr(stream, "MOST_LAG", 0)
    finally:
        os.kill(sender, signal.SIGCONT)
    until(lambda: slot not in logged.slots())


def test_the_slot_keeps_up_with_other_databases_writes(source, logged, make_database):
    logged.follow()
    make_database("postgres").execute("CREATE TABLE noise AS SELECT generate_series(1, 1000)")
    [(written,)] = source.query("SELECT pg_current_wal_flush_lsn()")
    until(lambda: source.query(f"SELECT {SLOTS} AND confirmed_flush_lsn >= '{written}'"))


def test_a_reader_that_hangs_loses_its_slot(source, logged, monkeypatch):
    monkeypatch.setitem(stream.SETTINGS, "wal_sender_timeout", "300ms")
    monkeypatch.setitem(stream.SETTINGS, "idle_session_timeout", "300ms")
    logged.rig.start(LOG + BIRDS)
    connections = by_log.Connections(source.url, logged.rig.sequencer.site.shares)
    with closing(connections):
        for streams in (False, True):
            with closing(stream.Stream(source.url, connections.others)) as hung:
                while streams and not hung.read(0.1).server:
                    pass
                until(logged.slots)
                until(lambda: not logged.slots())


def test_it_lets_go_before_it_could_pass_for_a_synchronous_standby(source, logged, threads):
    logged.follow()
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    with logged.setting("synchronous_standby_names", "*"):
        commit = threads.submit(source.execute, "DELETE FROM birds WHERE id = 1")
        until(lambda: not logged.slots())
        assert source.query(waiting) and not commit.done()
        assert "synchronous_standby_names" in logged.method().why
    commit.result()
    assert ids(logged.sync(scan=True).deleted) == [1]
    logged.settle()


@pytest.fixture
def second(source, logged, tmp_path, cluster):
    """Another process on the same machine, as far as the stream can tell."""
    (tmp_path / "second").mkdir()
    with closing(Site(tmp_path / "second", source)) as site:
        rig = Rig(site)
        yield Logged(rig, source, cluster)
        rig.stop()


def test_the_processes_of_a_machine_share_one_slot_and_any_can_take_it_over(source, logged, second):
    logged.follow()
    second.follow()
    [shared] = logged.slots()
    source.execute("DELETE FROM birds WHERE id = 1")
    assert ids(second.sync().deleted) == ids(logged.sync().deleted) == [1]

    logged.rig.stop()
    until(lambda: second.slots() not in ([], [shared]))
    source.execute("DELETE FROM birds WHERE id = 2")
    assert ids(second.rig.sync().deleted) == [2]
    second.settle()


def test_a_process_does_without_a_holder_that_is_frozen_or_a_folder_that_others_can_enter(
    source, logged, second, monkeypatch
):
    monkeypatch.setattr(relay, "SILENCE", 0.2)
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as frozen:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        address = relay.address(source.url)
        frozen.bind(str(address))
        frozen.listen()
        logged.follow()

        address.parent.chmod(0o755)
        second.follow()
        assert len(logged.slots()) == 2
