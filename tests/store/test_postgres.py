"""What only the PostgreSQL store has to get right: plans, connections, clocks and failover."""

import random
import secrets
import threading
from contextlib import ExitStack, suppress

import pytest

from gapless.clock import HOUR, SECOND
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.store.chunks import SLOTS
from gapless.store.model import Selection
from gapless.store.postgres.clock import DatabaseClock, ticks
from support.database import Database
from support.site import eventually
from support.versions import END, by_key, by_stamp, fill, stored, version


@pytest.fixture
def location(make_database):
    return make_database("postgres").url


def lineage(store):
    with store.write("birds", 5) as writer:
        return writer.lineage


def entries_read(query):
    """How many index entries and rows of sequential scans this session has counted."""
    counted = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname LIKE 'versions%'"
    return query(counted)[0][0]


@pytest.mark.parametrize("statistics", ["none", "of the empty table", "fresh"])
def test_small_requests_read_little_of_a_large_table(store, location, statistics):
    rows, rare = 20_000, (1, 9_000, 19_990)
    fill(store, [version(1, None, b"", b"")])
    with store.write("birds", 0) as writer:
        writer.clear()
    Database(location).execute("ALTER TABLE gapless_store.versions_1 SET (autovacuum_enabled = off)")
    if statistics == "of the empty table":
        Database(location).execute("VACUUM (ANALYZE, TRUNCATE false) gapless_store.versions_1")
    fill(
        store,
        [
            version(n, None, b"pink" if n in rare else b"brown", b"%05d" % n, owner=b"small" if n in rare else b"big")
            for n in range(1, rows + 1)
        ],
    )
    if statistics == "fresh":
        Database(location).execute("ANALYZE gapless_store.versions_1")
    late, key = rows - 5, version(rows - 5)[1]
    pink, days = {0: b"pink"}, (1, b"15000", b"15009")

    def check(query, most, *requests):
        for request in requests:
            before = entries_read(query)
            request()
            assert entries_read(query) - before <= most, f"line {request.__code__.co_firstlineno}"

    with store.read("birds") as view:
        check(
            view._query,
            30,
            lambda: by_stamp(view, limit=10),
            lambda: by_stamp(view, after=late),
            lambda: by_stamp(view, after=95, at=100),
            lambda: by_stamp(view, owner=b"small"),
            lambda: by_stamp(view, owner=b"big", after=late),
            lambda: by_stamp(view, equal=pink),
            lambda: by_stamp(view, owner=b"big", equal={0: b"brown"}, after=late),
            lambda: by_key(view, limit=10),
            lambda: by_key(view, owner=b"small"),
            lambda: by_key(view, owner=b"big", after=key),
            lambda: view.count(Selection(equal=pink)),
            lambda: view.find(key, b"big"),
            lambda: view.departed(Selection(), after=0, at=2**62, limit=100),
            lambda: view.departed(Selection(owner=b"big"), after=0, at=2**62, limit=100),
        )
        check(  # these first try an index that turns out to be wide
            view._query,
            2100,
            lambda: by_stamp(view, owner=b"big", equal=pink),
            lambda: by_stamp(view, between=days),
            lambda: by_key(view, equal=pink),
            lambda: by_key(view, owner=b"big", between=days),
            lambda: view.count(Selection(owner=b"big", equal=pink)),
        )
        with pytest.raises(AssertionError):  # the count does see a large read
            check(view._query, 2100, lambda: by_stamp(view, limit=3000))
    with store.write("birds", 0) as writer:
        check(
            writer._query,
            30,
            lambda: writer.current([key, b"none"]),
            lambda: writer.live_stamps_of([key, b"none"], END),
            lambda: writer.live_stamps(100, END, 10),
            lambda: writer.fetch([5, late]),
            lambda: writer.rewrite([(5, b"{}", None, None), (late, b"{}", None, None)]),
            lambda: writer.replace([5, late], END),
            lambda: writer.prune(END, END, 1000),
        )


def test_pruning_scattered_rows_reuses_the_room_of_the_chunks_that_it_rewrites(store, location):
    database, chunks = Database(location), 300
    database.execute("ALTER TABLE gapless_store.chunks SET (autovacuum_enabled = off)")
    bodies = (b'{"n":"%s"}' % secrets.token_hex(20).encode() for _ in range(chunks * SLOTS))
    fill(store, [version(stamp, body=body) for stamp, body in enumerate(bodies, 1)])

    def size():
        return database.query("SELECT pg_relation_size('gapless_store.chunks')")[0][0]

    def is_vacuumed():
        assert "gapless vacuum" not in [thread.name for thread in threading.enumerate()]

    before = size()
    for first in range(1, 9):
        with store.write("birds", 0) as writer:
            writer.forget([*range(first, chunks * SLOTS, SLOTS)])
        eventually(is_vacuumed)

    assert size() < 3 * before


def test_idle_pass_takes_no_transaction_id(store):
    fill(store, [version(1)])

    with store.write("birds", 0) as writer:
        writer.set_facets(0)
        writer.prune(END, END, 1000)
        writer.save(writer.state)
        assert writer._query("SELECT pg_current_xact_id_if_assigned()::text") == [(None,)]


def test_passes_that_take_every_connection_of_theirs_starve_nothing_else(store, location):
    with ExitStack() as passes:
        for table in "abcdefghijklm":
            passes.enter_context(store.write(table, 0))

        assert stored(store) == []
        assert store.keys.count("ann").used == 1
        with pytest.raises(TryAgainError, match="Every database connection is in use"), store.write("n", 0):
            pass


def test_defaults_of_the_database_change_nothing(location, opened):
    settings = ["default_transaction_isolation = serializable", "synchronous_commit = off", "bytea_output = escape"]
    settings += ["search_path = ''", "lock_timeout = '10s'"]
    Database(location).execute(*(f"ALTER DATABASE {location.rpartition('/')[2]} SET {each}" for each in settings))
    store = opened(location)

    def count():
        for _ in range(25):
            store.keys.count("ann")

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    store.notes.put("a\\'b", {"c\\": b"\\\xff"})

    assert store.keys.count("ann").used == 101
    assert store.notes.get("a\\'b") == {"c\\": b"\\\xff"}
    with store.write("a\\'b", 0) as writer:
        assert writer._query("SELECT current_setting('synchronous_commit')") == [("on",)]


def test_time_limits_of_the_database_end_nothing(location, opened):
    limits = Database(location).query("SELECT name FROM pg_settings WHERE name ~ '(statement|transaction.*)_timeout'")
    Database(location).execute(*(f"ALTER DATABASE {location.rpartition('/')[2]} SET {n} = 300" for (n,) in limits))
    store, slow = opened(location), "SELECT true FROM pg_sleep(0.4)"

    with store.write("birds", 0) as writer:
        assert writer._query(slow) == store._catalog.run(slow) == [(True,)]  # the writer is idle during the second
    with store.read("birds") as view:
        assert view._query(slow) == [(True,)]


def test_database_with_old_style_escapes_is_refused(location, opened):
    Database(location).execute(f"ALTER DATABASE {location.rpartition('/')[2]} SET standard_conforming_strings = off")

    with pytest.raises(ConfigError, match="standard_conforming_strings"):
        opened(location)


def test_longest_key_and_owner_fit_and_longer_ones_are_refused_by_name(store):
    noise = random.Random(1).randbytes  # it does not compress
    fill(store, [version(1, noise(2048), noise(80), owner=noise(512))])

    with pytest.raises(GaplessError, match="'birds' has 2,049 bytes in its key, and a PostgreSQL store takes up to"):
        fill(store, [version(2, noise(2049))])
    with pytest.raises(GaplessError, match="513 bytes in its owner"):
        fill(store, [version(2, owner=noise(513))])
    assert stored(store) == [1]
    assert stored(store, owner=noise(9000)) == []


def test_pass_that_swallows_an_error_cannot_seem_to_commit(store):
    with pytest.raises(TryAgainError, match="undone"), store.write("birds", 0) as writer, suppress(GaplessError):
        writer.append([version(1), version(1)])


def test_clock_follows_a_jump_and_ignores_a_slow_answer():
    clock = DatabaseClock(ticks() + HOUR)

    asked = ticks()
    clock.observe(asked - 30 * SECOND + HOUR, asked - 60 * SECOND, asked + SECOND)
    assert abs(clock.now() - ticks() - HOUR) < SECOND

    for jump in (5 * HOUR, -HOUR):
        clock.observe(asked + jump, asked - 1, asked + 1)
        assert abs(clock.now() - ticks() - jump) < SECOND


def test_lineage_outlives_a_crash_but_not_a_failover(pair, opened):
    store = opened(pair.url)
    fill(store, [version(1)])
    first = lineage(store)
    pair.fall_behind()

    with pytest.raises(TryAgainError, match="read-only"):
        stored(opened(pair.standby.url(pair.name)))

    pair.primary.stop("immediate")
    with pytest.raises(TryAgainError):
        stored(store)
    pair.primary.start()
    assert lineage(store) == first

    fill(store, [version(2)])
    ahead = opened(pair.url, lambda: store.now() + HOUR)
    ahead.syncs.record("birds", [b"*"])
    lost = store.syncs.latest()
    pair.fail_over()

    assert stored(store) == [1]
    assert lineage(store) != first
    assert store.syncs.latest() == 0
    store.syncs.record("birds", [b"*"])
    assert store.syncs.latest() > lost


def test_lineage_changes_when_a_dump_is_restored(store, location, cluster):
    fill(store, [version(1)])
    first = lineage(store)

    cluster.run("pg_dump", "-Fc", "-n", "gapless_store", "-f", f"{store.id}.dump", location)
    cluster.run("pg_restore", "--clean", "-d", location, f"{store.id}.dump")

    assert stored(store) == [1]
    assert lineage(store) != first


def test_closing_leaves_no_connection(store, location):
    fill(store, [version(1)])
    store.keys.all()
    stored(store)

    store.close()

    def none_left():
        ours = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'gapless'"
        assert Database(location).query(ours) == []

    eventually(none_left)
