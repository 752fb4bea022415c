"""What a reader gets, on each engine."""

import itertools
import json
import random

import pytest

from gapless.access.rules.memberships import Memberships
from gapless.clock import SECOND
from gapless.reading.merged_rows import MergedRows
from gapless.store.ledger import Span
from gapless.store.model import PAGE_BYTES, Departure, FeedPosition, Frame, Page, Selection, State, Tally, Version
from support.versions import END, by_key, by_stamp, fill, numbers, stored, version

unpooled = pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)  # for the heavy tests


def deleted_keys(view, owner, after):
    return [departure.key for departure in view.departed(Selection(owner=owner), after=after, at=2**62, limit=10**6)]


def test_table_that_was_never_written_is_empty(store):
    with store.read("birds") as view:
        assert view.state == State()
        assert by_stamp(view) == by_key(view) == by_stamp(view, owner=b"ann") == Page()
        assert view.tally(None) == view.tally(b"ann") == Tally(0, 0)
        assert view.count(Selection()) == 0
        assert view.find(b"k", None) is None
        assert deleted_keys(view, None, 0) == view.owners_changed(0) == []


def test_page_says_whether_more_follows_even_when_it_is_exactly_full(store):
    fill(store, [version(stamp) for stamp in (1, 2, 3, 4)])

    with store.read("birds") as view:
        assert by_stamp(view, limit=2) == Page(parts=[b'{"n":1},{"n":2}'], count=2, more=True, last_stamp=2)
        assert by_stamp(view, limit=2, after=2) == Page(parts=[b'{"n":3},{"n":4}'], count=2, more=False, last_stamp=4)
        assert not by_stamp(view, limit=2, at=2).more
        assert by_key(view, limit=3).more
        assert not by_key(view, limit=4).more


def test_keys_are_ordered_and_compared_as_bytes(store):
    keys = [b"\x00", b"\x00\x00", b"'", b"B", b"\\", b"a", b"a\x00b", b"\xc3\xa9", b"\xff"]
    fill(store, [version(100 - place, key, key, owner=key) for place, key in enumerate(keys)])

    with store.read("birds") as view:
        assert numbers(by_key(view)) == [100 - place for place in range(len(keys))]
        for place, key in enumerate(keys):
            assert by_key(view, after=keys[place - 1] if place else b"", limit=1).last_key == key
            assert numbers(by_stamp(view, owner=key)) == numbers(by_key(view, equal={0: key})) == [100 - place]


def test_empty_owner_or_facet_is_a_value_and_null_is_none(store):
    fill(store, [version(1, None, b"", owner=b""), version(2, None, None, owner=None)])

    assert stored(store, owner=b"") == stored(store, equal={0: b""}) == [1]
    assert stored(store, between=(0, b"", b"\xff")) == [1]


@pytest.mark.parametrize(
    ("frame", "live", "dead"),
    [
        (Frame(), {}, {}),
        (Frame(opening='{"object":"é\\\\",'.encode()), {"object": "é\\"}, {"object": "é\\"}),
        (Frame(closing=(b',"x":0,"at":', b',"x":1,"at":')), {"x": 0, "at": 7}, {"x": 1, "at": 8}),
        (Frame(b'{"o":1,', (b',"a":', b',"b":')), {"o": 1, "a": 7}, {"o": 1, "b": 8}),
    ],
)
def test_frame_is_added_to_each_body(store, frame, live, dead):
    row = {"name": 'žluva 🐦 \\ " } \x00'}
    body = json.dumps(row, ensure_ascii=False).encode()
    fill(store, [version(8 * SECOND - 1, body=body), version(8 * SECOND, body=body, deleted=True)])

    with store.read("birds") as view:
        changes = view.by_stamp(Selection(), frame, after=0, at=END, limit=9, tombstones=True)
        listed = view.by_key(Selection(), frame, after=b"", limit=9)

    assert json.loads(b"[%s]" % changes.rows) == [row | live, row | dead]
    assert json.loads(listed.rows) == row | live


@unpooled
def test_page_ends_early_at_its_size_and_a_larger_row_goes_alone(store):
    sizes = {1: PAGE_BYTES + 1, 2: 10, 3: 10}
    fill(store, [version(n, body=b'{"n":%d,"pad":"%s"}' % (n, b"x" * size)) for n, size in sizes.items()])

    with store.read("birds") as view:
        first = by_stamp(view)
        assert (first.count, first.more) == (1, True)
        assert numbers(by_key(view, after=version(1)[1])) == [2, 3]


def test_row_that_moves_is_a_deletion_for_its_old_owner_and_one_change_for_all(store):
    fill(store, [version(1, b"wren", owner=b"ann")])
    with store.write("birds", 0) as writer:
        writer.replace([1], 2)
        writer.append([(2, b"wren", b"ann", True, 3, b'{"n":2}'), version(3, b"wren", owner=b"bob")])

    assert stored(store, owner=b"ann") == [2]
    assert stored(store, owner=b"bob") == stored(store) == [3]
    assert stored(store, at=1) == stored(store, at=1, owner=b"ann") == [1]
    with store.read("birds") as view:
        assert view.find(b"wren", b"ann") == Version(2, b"wren", b"ann", True, 3, b'{"n":2}')
        assert view.find(b"wren", None).stamp == 3
        assert view.find(b"wren", b"cy") is None
        assert deleted_keys(view, b"ann", 1) == [b"wren"]
        assert deleted_keys(view, b"ann", 2) == deleted_keys(view, None, 0) == []


def test_view_keeps_its_snapshot_while_a_pass_commits(store):
    fill(store, [version(1)])

    with store.read("birds") as view:
        with store.write("birds", 0) as writer:
            writer.clear()
            writer.append([version(2)])
        assert numbers(by_stamp(view)) == [1]

    assert stored(store) == [2]


@unpooled
def test_every_selection_gives_what_a_plain_scan_would(store):
    """Owners and facets are common or rare, on both sides of where an engine changes its plan."""
    dice = random.Random(7)
    owners, colours = [b"big"] * 50 + [b"small", None], [b"brown"] * 50 + [b"pink", None]
    rows = [
        version(
            stamp,
            dice.randbytes(6),
            dice.choice(colours),
            b"%02d" % dice.randrange(40),
            owner=dice.choice(owners),
            deleted=dice.random() < 0.4,
        )
        for stamp in range(1, 7001)
    ]
    replaced = set(dice.sample(range(1, 5000), 500))
    fill(store, rows)
    with store.write("birds", 0) as writer:
        writer.replace(sorted(replaced), 6000)

    def matches(row, selection):
        facet, least, greatest = selection.between or (1, b"", b"\xff")
        return (
            selection.owner in (None, row[2])
            and all(row[6 + place] == value for place, value in selection.equal.items())
            and least <= row[6 + facet] <= greatest
        )

    with store.read("birds") as view:
        for _ in range(120):
            selection = Selection(
                owner=dice.choice([None, b"big", b"small"]),
                equal=dice.choice([{}, {0: b"brown"}, {0: b"pink"}, {1: b"07"}, {0: b"brown", 1: b"07"}]),
                between=dice.choice([None, None, (1, b"05", b"06"), (1, b"03", b"39"), (1, b"07", b"07")]),
            )
            after, at, limit = (
                dice.choice([0, 3000, 6900]),
                dice.choice([5999, 6000, END]),
                dice.choice([3, 500, 610, 9000]),
            )
            tombstones, after_key = dice.random() < 0.5, dice.choice([b"", b"\xf0"])
            chosen = [row for row in rows if matches(row, selection)]

            then = [row for row in chosen if after < row[0] <= at and (row[0] not in replaced or at < 6000)]
            expected = [row[0] for row in then if tombstones or not row[3]]
            page = view.by_stamp(selection, Frame(), after=after, at=at, limit=limit, tombstones=tombstones)
            assert (numbers(page), page.more) == (expected[:limit], len(expected) > limit), selection

            live = [row for row in chosen if row[0] not in replaced and not row[3]]
            expected = [row[0] for row in sorted(live, key=lambda row: row[1]) if row[1] > after_key]
            page = view.by_key(selection, Frame(), after=after_key, limit=limit)
            assert (numbers(page), page.more) == (expected[:limit], len(expected) > limit), selection

            if selection.equal or selection.between:
                assert view.count(selection) == len(live), selection
            else:
                dead = [row[1] for row in chosen if row[3] and row[0] > after and row[0] not in replaced]
                assert deleted_keys(view, selection.owner, after) == dead


@unpooled
@pytest.mark.parametrize("frame", [Frame(), Frame(closing=(b',"x":0,"at":', b',"x":1,"at":'))])
@pytest.mark.parametrize("tombstones", [True, False])
def test_large_pages_hold_what_small_ones_do(store, frame, tombstones):
    stamps = [*range(SECOND - 2500, SECOND + 6000), *range(5 * SECOND, 5 * SECOND + 3000)]
    fill(store, [version(stamp, deleted=stamp in (SECOND + 4100, SECOND + 4101)) for stamp in stamps])
    with store.write("birds", 5) as writer:
        writer.replace([*stamps[::700], stamps[-1]], 5 * SECOND)

    def run(at, limit):
        pages = [Page(more=True)]
        with store.read("birds") as view:
            while pages[-1].more:
                after = pages[-1].last_stamp
                pages.append(view.by_stamp(Selection(), frame, after=after, at=at, limit=limit, tombstones=tombstones))
        assert {page.count for page in pages[1:-1]} == {limit}
        return b",".join(page.rows for page in pages[1:]), sum(page.count for page in pages), pages[-1].last_stamp

    for at in (SECOND + 5000, END):
        assert run(at, 2001) == run(at, 2500) == run(at, 4000) == run(at, 500)


@unpooled
def test_a_member_gets_its_owners_rows_whatever_share_of_the_table_they_are(store):
    """The share changes along the table, so that a run both sifts all versions and merges its owners'."""
    dice, owners = random.Random(3), [b"x" * n for n in range(30)]
    mine, shares = owners[:20], [owners[:21]] * 500 + [owners[19:]] * 500 + [[*owners, None]] * 500
    rows = [
        version(stamp, owner=dice.choice(among), deleted=dice.random() < 0.2) for stamp, among in enumerate(shares, 10)
    ]
    fill(store, rows)

    with store.read("birds") as view:
        for joined, at, limit in itertools.product([1, 700], [1200, 2000], [90, 5000]):
            member = MergedRows(view, Memberships({owner: [Span(joined)] for owner in mine}))
            pages = [Page(more=True)]
            while pages[-1].more:
                after = FeedPosition(pages[-1].last_stamp, pages[-1].within)
                pages.append(member.by_stamp(Selection(), Frame(), after=after, at=at, limit=limit, tombstones=False))
            departed = member.departed(Selection(), after=FeedPosition(0), at=at, limit=limit)

            own = [row for row in rows if row[2] in mine and row[0] <= at]
            assert [n for page in pages for n in numbers(page)] == [row[0] for row in own if not row[3]]
            assert [one.stamp for one in departed] == [row[0] for row in own if row[3] and row[0] > joined][:limit]


@pytest.mark.parametrize(
    ("selection", "stamps"),
    [
        (Selection(), [2, 6]),
        (Selection(owner=b"ann"), [2]),
        (Selection(equal={0: b"red"}), [2, 3, 4, 6]),
        (Selection(owner=b"bob", equal={0: b"red"}), [4, 6]),
    ],
)
def test_departures_are_the_tombstones_and_the_rows_that_fail_the_filters(store, selection, stamps):
    facts = [(b"red", b"ann"), (b"red", b"ann"), (b"blue", b"ann"), (None, b"bob"), (b"red", b"bob"), (None, b"bob")]
    fill(store, [version(n, None, f, owner=o, deleted=n in (2, 6)) for n, (f, o) in enumerate(facts, start=1)])

    with store.read("birds") as view:
        assert view.departed(selection, after=0, at=END, limit=9) == [Departure(n, b"k%09d" % n) for n in stamps]
        assert [gone.stamp for gone in view.departed(selection, after=2, at=5, limit=1)] == [
            n for n in stamps if 2 < n <= 5
        ][:1]
