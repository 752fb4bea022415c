"""What a pass can do, on each engine."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gapless.errors import GaplessError
from gapless.store.interface import PassRunningError
from gapless.store.model import Selection, State, Tally, Version
from support.versions import END, fill, stored, version


def test_rows_and_state_appear_together_and_outlive_the_process(store, location, opened):
    state = State(horizon=1, fault="a \x00 and an é")
    with store.write("birds", 0) as writer:
        writer.append([version(1)])
        writer.save(state)
        with store.read("birds") as view:
            assert view.state == State()
        assert stored(store) == []
    store.close()

    again = opened(location)
    with again.read("birds") as view:
        assert view.state == state
    assert stored(again) == [1]
    assert (again.id, again.secret) == (store.id, store.secret)


def test_an_attempt_that_fails_is_undone_and_the_rest_commits(store):
    def failing():
        writer.forget([1])
        writer.save(State(horizon=9))
        writer.append([version(3), version(2)])

    with store.write("birds", 0) as writer:
        writer.append([version(1), version(2)])
        writer.save(State(horizon=2))
        assert writer.attempt(failing)
        assert writer.attempt(lambda: writer.append([version(4)])) is None

    assert stored(store) == [1, 2, 4]
    with store.read("birds") as view:
        assert view.state == writer.state == State(horizon=2)


@pytest.mark.parametrize("first_pass", [True, False])
def test_pass_that_raises_leaves_nothing_and_frees_its_lock(store, first_pass):
    if not first_pass:
        fill(store, [version(1)])
    before = stored(store)

    with pytest.raises(ZeroDivisionError), store.write("birds", 0) as writer:
        writer.set_facets(1)
        writer.append([version(2, None, b"brown")])
        writer.save(State(horizon=2))
        raise ZeroDivisionError

    assert stored(store) == before
    with store.write("birds", 0) as writer:
        assert writer.state.horizon == 0


def test_refusal_by_the_database_is_our_error(store):
    with pytest.raises(GaplessError, match="Cannot use the store"):
        fill(store, [version(1), version(1)])

    assert stored(store) == []


def test_table_has_one_writer_who_blocks_nobody_else(store, location, opened):
    other = opened(location)
    fill(store, [version(1, None, b"brown", b"small")])

    with store.write("birds", 0) as writer:
        writer.set_facets(1)
        writer.set_facets(3)
        writer.clear()
        store.syncs.record("birds", [b"all"])

        for wait in (0, 0.05):
            with pytest.raises(PassRunningError, match="'birds'"), other.write("birds", wait):
                pass
        fill(other, [version(5)], table="fish")
        assert stored(other, equal={1: b"small"}) == [1]
        assert other.keys.count("k").used == 1


def test_writers_that_wait_take_turns_and_each_sees_the_last(location, opened):
    stores = [opened(location) for _ in range(4)]
    start = threading.Barrier(4)

    def add_ten(store):
        start.wait()
        for _ in range(10):
            with store.write("birds", 30) as writer:
                writer.state.changes += 1
                time.sleep(0.001)
                writer.append([version(writer.state.changes)])
                writer.save(writer.state)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_ten, stores))

    assert stored(stores[0]) == list(range(1, 41))


def test_any_text_names_a_table_of_its_own(store):
    names = ["birds", "Birds", "a'b\"c; --", "100%s %(table)s $1 \\", "../é", "x" * 300 + "1", "x" * 300 + "2"]
    for stamp, name in enumerate(names, 1):
        fill(store, [version(stamp)], table=name)

    assert [stored(store, name) for name in names] == [[stamp] for stamp in range(1, len(names) + 1)]


def test_writer_finds_versions_by_key_and_by_stamp(store):
    with store.write("birds", 0) as writer:
        writer.append([version(1, b"a"), version(2, b"a", owner=b"ann", deleted=True), version(3, b"a")])
        writer.append([version(4, b"b"), version(5, b"c")])
        writer.outdate([2], 3)
        writer.replace([1], 3)

        assert sorted(found.stamp for found in writer.current([b"a", b"b", b"z"])) == [2, 3, 4]
        assert writer.stamps(0, END, 9) == [1, 2, 3, 4, 5]
        assert writer.stamps(1, 4, 2) == [2, 3]
        assert writer.live_stamps(0, 4, 9) == [3, 4]
        assert writer.live_stamps(5, END, 9) == []

        writer.replace([2], 9)
        assert sorted(writer.fetch([1, 2, 99])) == [
            Version(1, b"a", None, False, 3, b'{"n":1}'),
            Version(2, b"a", b"ann", True, 3, b'{"n":2}'),  # it was outdated before it was replaced
        ]


def test_writer_finds_the_stamps_of_live_keys(store):
    fill(store, [version(1, b"wren"), version(2, b"rook", deleted=True), version(3, b"kite"), version(4, b"owl")])

    with store.write("birds", 0) as writer:
        writer.replace([3], 5)
        assert writer.live_stamps_of([b"wren", b"rook", b"kite", b"owl", b"emu"], upto=3) == [1]
        assert writer.live_stamps_of([], upto=3) == []


def test_empty_batches_change_nothing(store):
    fill(store, [version(1)])

    with store.write("birds", 0) as writer:
        assert writer.current([]) == writer.fetch([]) == []
        writer.append([])
        writer.rewrite([])
        writer.replace([], 2)
        writer.outdate([], 2)
        writer.add_tallies({}, 2)

    assert stored(store) == [1]


def test_rewrite_changes_body_and_facets_and_nothing_else(store):
    fill(store, [version(1, b"a", b"brown", owner=b"ann", deleted=True), version(2, b"b", b"brown")])

    with store.write("birds", 0) as writer:
        writer.set_facets(2)
        writer.rewrite([(1, b'{"n":10}', None, b"small"), (99, b'{"n":99}', None, None)])
        assert writer.fetch([1]) == [Version(1, b"a", b"ann", True, None, b'{"n":10}')]

    assert stored(store) == [10, 2]
    assert stored(store, equal={0: b"brown"}) == [2]
    assert stored(store, equal={1: b"small"}) == [10]


def test_what_a_dropped_facet_held_does_not_come_back(store):
    fill(store, [version(1, None, b"brown", b"secret")])

    for count in (1, 2):
        with store.write("birds", 0) as writer:
            writer.set_facets(count)
    assert stored(store, equal={0: b"brown"}) == [1]
    assert stored(store, equal={1: b"secret"}) == []

    with store.write("birds", 0) as writer:
        writer.set_facets(0)
        writer.rewrite([(1, b'{"n":10}')])
        writer.set_facets(1)
    assert stored(store, equal={0: b"brown"}) == []
    assert stored(store) == [10]


def test_tallies_add_up_until_the_table_is_cleared(store):
    with store.write("birds", 0) as writer:
        writer.add_tallies({b"ann": 3, b"bob": 1}, 10)
        writer.add_tallies({b"ann": -1, b"cy": 0}, 20)
        writer.save(State(rows=3, changed=20))

    with store.read("birds") as view:
        assert [view.tally(owner) for owner in (None, b"ann", b"bob", b"di")] == [(3, 20), (2, 20), (1, 10), (0, 0)]
        assert view.count(Selection(owner=b"ann")) == 2
        assert sorted(view.owners_changed(10)) == [b"ann", b"cy"]

    with store.write("birds", 0) as writer:
        writer.clear()
    with store.read("birds") as view:
        assert view.tally(b"ann") == Tally(0, 0)


def test_prune_forgets_the_oldest_up_to_and_at_its_bounds(store):
    fill(store, [version(stamp, deleted=stamp > 4) for stamp in range(1, 8)])

    with store.write("birds", 0) as writer:
        for stamp, at in {1: 30, 2: 10, 3: 20}.items():
            writer.replace([stamp], at)

        assert writer.prune(9, 4, 9) == (0, 0)
        assert writer.prune(20, 6, 1) == (2, 10)
        assert writer.stamps(0, END, 9) == [1, 3, 4, 6, 7]
        assert writer.prune(20, 6, 9) == (2, 20)
        assert writer.stamps(0, END, 9) == [1, 4, 7]


def test_lineage_is_the_same_for_every_process(store, location, opened):
    with store.write("birds", 0) as first:
        pass
    with opened(location).write("birds", 0) as second:
        assert second.lineage == first.lineage


def test_size_grows_with_the_rows(store):
    empty = store.size()

    fill(store, [version(stamp, body=b'{"n":"%s"}' % (b"x" * 1000)) for stamp in range(1, 1001)])

    assert 0 < empty < store.size() - 100_000
