"""Identity, keys, rate counts, sync times and notes, on each engine."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from gapless.access.keys import api_keys
from gapless.clock import HOUR, SECOND, system_clock
from gapless.config import read_config
from gapless.store.model import ApiKey, Usage

NOON = 1_800_000_000 * SECOND


class SetClock:
    time = NOON

    def __call__(self):
        return self.time


@pytest.fixture
def clock():
    return SetClock()


@pytest.fixture
def store(location, opened, clock):
    return opened(location, clock)


def test_processes_that_start_at_once_make_one_store(location, opened):
    start = threading.Barrier(6)

    def open_(_):
        start.wait()
        return opened(location)

    with ThreadPoolExecutor(6) as threads:
        [(id_, secret)] = {(store.id, store.secret) for store in threads.map(open_, range(6))}

    assert re.fullmatch("[0-9a-f]{16}", id_)
    assert len(secret) == 32


def test_store_has_a_clock_unless_it_is_given_one(store, location, opened):
    assert store.now() == NOON
    assert abs(opened(location).now() - system_clock()) < 5 * SECOND


def test_keys_are_added_found_changed_and_removed(store):
    ann = ApiKey(id="1", name="ann's 100%", scopes=["mail:read"], owners={"user_id": "7"}, expires=NOON, rate_limit=5)
    bob = ApiKey(id="2", name="Bob", raw=True)

    assert store.keys.add(ann, b"\x00a")
    assert store.keys.add(bob, b"\x00b")
    assert not store.keys.add(ApiKey(id="3", name="Bob"), b"\x00c")
    assert store.keys.all() == [bob, ann]
    assert (store.keys.find(b"\x00a"), store.keys.find(b"\x00c")) == (ann, None)

    assert store.keys.replace(ann, replace(ann, disabled=True))
    assert not store.keys.replace(ann, replace(ann, rate_limit=6))
    store.keys.remove(bob)
    assert not store.keys.replace(bob, bob)
    assert store.keys.all() == [store.keys.find(b"\x00a")] == [replace(ann, disabled=True)]


def test_simultaneous_updates_of_a_key_all_hold(store, location, opened, tmp_path):
    (tmp_path / "gapless.toml").write_text('source = "app.db"')
    config = read_config(tmp_path / "gapless.toml")
    changes = {"disabled": True, "rate_limit": 7, "expires": NOON, "scopes": ["mail:read"]}
    made = [api_keys.create(store, f"key {n:02}")[0] for n in range(20)]
    start = threading.Barrier(len(changes), timeout=30)

    def update(setting):
        own = opened(location)
        for key in made:
            start.wait()
            api_keys.update(own, config, key, **{setting: changes[setting]})

    with ThreadPoolExecutor(len(changes)) as threads:
        list(threads.map(update, changes))

    assert store.keys.all() == [replace(key, **changes) for key in made]


def test_hour_starts_with_the_first_request_counted(store, clock):
    assert store.keys.count("ann") == Usage(1, NOON + HOUR, NOON)
    clock.time = NOON + HOUR - 1
    assert store.keys.count("ann") == Usage(2, NOON + HOUR, clock.time)
    clock.time = NOON + HOUR
    assert store.keys.count("ann") == Usage(1, NOON + 2 * HOUR, clock.time)


def test_clock_that_jumps_back_locks_no_key_out(store, clock):
    store.keys.count("ann")
    clock.time = NOON - SECOND
    assert store.keys.count("ann").used == 2
    clock.time = NOON - 9 * HOUR
    assert store.keys.count("ann") == Usage(1, NOON - 8 * HOUR, clock.time)


def test_count_is_exact_across_processes(location, opened):
    stores = [opened(location) for _ in range(3)]

    with ThreadPoolExecutor(6) as threads:
        counts = threads.map(lambda request: stores[request % 3].keys.count("ann").used, range(150))

    assert sorted(counts) == list(range(1, 151))


def test_any_text_is_a_subject(store):
    subjects = ["", "a", "a\x00b", "'%s", "".join(map(str, range(5000)))]

    assert [store.keys.count(subject).used for subject in subjects] == [1] * len(subjects)
    assert set(store.keys.usage([*subjects, "unseen"])) == set(subjects)
    assert store.keys.usage([]) == {}


def test_only_quiet_subjects_that_are_not_keys_are_forgotten(store, clock):
    store.keys.add(ApiKey(id="key", name="ann"), b"a")
    store.keys.count("key")
    store.keys.count("quiet")
    clock.time += 1
    store.keys.count("recent")

    store.keys.forget(clock.time)

    assert store.keys.usage(["key", "quiet", "recent"]) == {
        "key": Usage(1, NOON + HOUR, NOON),
        "recent": Usage(1, NOON + HOUR + 1, NOON + 1),
    }


def test_sync_times_rise_whatever_the_clock_does(store, clock):
    assert store.syncs.latest() == 0
    store.syncs.record("birds", [b"ann", b"bob", b"ann"])
    store.syncs.record("fish", [b"ann"])
    clock.time -= HOUR
    store.syncs.record("birds", [b"bob"])

    assert store.syncs.latest() == NOON + 2
    assert store.syncs.times([("birds", b"ann"), ("fish", b"bob"), ("cats", b"ann")]) == {"birds": NOON}
    assert store.syncs.times([("birds", b"bob"), ("birds", b"ann"), ("fish", b"ann")]) == {
        "birds": NOON + 2,
        "fish": NOON + 1,
    }
    assert store.syncs.times([]) == {}
    assert store.syncs.after(NOON, 9) == {("birds", b"bob"): NOON + 2, ("fish", b"ann"): NOON + 1}
    assert len(store.syncs.after(0, 2)) == 2

    store.syncs.record("birds", [b"bob"], not_before=NOON + 9)
    assert store.syncs.latest() == NOON + 9


def test_each_horizon_is_recorded_once(store):
    assert store.syncs.recorded("birds") == 0

    assert store.syncs.record("birds", [b"ann"], (0, 10))
    for audience, overlapping in [(b"bob", (0, 10)), (b"cy", (0, 9)), (b"ann", (0, 12))]:
        assert not store.syncs.record("birds", [audience], overlapping)
    assert store.syncs.after(0, 9) == {("birds", b"ann"): NOON}
    assert (store.syncs.recorded("birds"), store.syncs.latest()) == (10, NOON)

    store.syncs.record("birds", [], (10, 11))
    assert store.syncs.recorded("birds") == 11


def test_sync_time_never_appears_behind_one_already_seen(location, opened):
    store, tables = opened(location), ["a", "b", "c"]

    def record(table):
        own = opened(location)
        for _ in range(40):
            own.syncs.record(table, [b""])

    with ThreadPoolExecutor(3) as threads:
        writers, seen = [threads.submit(record, table) for table in tables], {}
        while not all(writer.done() for writer in writers):
            times = store.syncs.times([(table, b"") for table in tables])
            assert all(time > max(seen.values(), default=0) for _, time in times.items() - seen.items())
            seen = times
    assert [writer.exception() for writer in writers] == [None] * 3


def test_notes_are_kept_by_kind_and_name(store):
    store.notes.put("lag", {"ann": b"1", "b'ob": b"\x00\xff"})
    store.notes.put("lag", {"ann": b"2"})
    store.notes.put("worker", {"ann": b""})
    store.notes.put("worker", {})
    assert store.notes.get("lag") == {"ann": b"2", "b'ob": b"\x00\xff"}

    store.notes.remove("lag", ["ann", "unseen"])
    store.notes.remove("lag", [])
    assert store.notes.get("lag") == {"b'ob": b"\x00\xff"}
    assert store.notes.get("worker") == {"ann": b""}


def test_requests_counted_together_each_count(store):
    assert [store.keys.count("ann", requests).used for requests in (3, 1, 5)] == [3, 4, 9]
