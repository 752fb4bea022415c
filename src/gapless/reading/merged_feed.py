"""Makes the stretches of a `Timeline` into what a caller with several owners is sent."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from gapless.access.rules.memberships import Event
from gapless.reading.repeats import overlapping, repeats
from gapless.reading.timeline import Stretch, Timeline
from gapless.store.framing import ending, endings_of
from gapless.store.interface import View
from gapless.store.model import Departure, FeedPosition, Frame, Page, Selection, State, page_bytes
from gapless.store.owners import FOR_EVER
from gapless.store.row_keys import key_parts


class _Part(NamedTuple):
    """The entries of one stretch that are to be sent, in the columns that a page is made from."""

    stretch: Stretch
    places: list[int]
    deleted: Container[int]  # has the stamps of the tombstones among them
    sizes: Iterable[int]  # only a page that may be too large looks at them


class MergedFeed:
    """One read at the horizon `at`. `owners` has the stamp at which the caller joined each."""

    def __init__(
        self,
        view: View,
        timeline: Timeline,
        owners: Mapping[bytes, int],
        selection: Selection,
        at: int,
        limit: int,
        batches: Iterator[int],
    ) -> None:
        """`batches` says how many entries to look up with each statement."""
        self._state = view.state
        self._view = view.owners
        self._timeline = timeline
        self._owners = owners
        self._selection = selection
        self._at = at
        self._limit = limit
        self._batches = batches

    @cached_property
    def _may_repeat(self) -> bool:
        return bool(overlapping(self._state, self._owners))

    def page(self, stretches: Iterator[Stretch], frame: Frame, *, tombstones: bool) -> Page:
        entries, places, endings = list[Any](), list[int](), list[int]()
        room, last, more = page_bytes.get(), FeedPosition(0), False
        batches = _regrouped(stretches, self._batches)
        for part in chain.from_iterable(self._parts(batch, tombstones=tombstones) for batch in batches):
            count = min(len(part.places), self._limit - len(entries))
            if self._state.may_overfill(self._limit):
                sizes = [0, *accumulate(part.sizes)]
                fitting = max(bisect_right(sizes, room) - 1, not entries)  # a row too large for any page goes alone
                count = min(count, fitting)
                room -= sizes[count]
            if count:
                entries += part.stretch.entries[:count]
                places += part.places[:count]
                endings += _endings(part)[:count] if frame.closing else ()
                last = part.stretch.position_of(entries[-1])
            if more := count < len(part.places):
                break
        parts = self._view.framed(frame, places, self._loose_bodies(entries, places), endings)
        return Page(parts=parts, count=len(entries), more=more, last_stamp=last.stamp, within=last.within)

    def _parts(self, batch: list[Stretch], *, tombstones: bool) -> Iterator[_Part]:
        listing = self._view.listing(_stamps_in(batch), self._selection, self._at)
        may_repeat = listing.stamps and self._may_repeat
        repeated = repeats(self._view, self._owners, listing.stamps, self._at) if may_repeat else set()
        if len(batch) == 1 and batch[0].kind != "left" and not (listing.deleted or repeated):  # as most batches are
            yield _Part(batch[0]._replace(entries=listing.stamps), listing.places, (), listing.sizes)
            return
        places = {s: place for s, place in zip(listing.stamps, listing.places, strict=True) if s not in repeated}
        sizes = dict(zip(listing.stamps, listing.sizes, strict=True))
        deleted = set(listing.deleted)
        keys = self._keys_of(listing.deleted if tombstones else [])
        last_word = self._last_word([*keys.values(), *_keys_in(batch)])
        superseded = {s for s in deleted if not (tombstones and last_word.allows(keys[s], _change(s)))}

        for stretch in batch:
            if stretch.kind == "left":
                sent: list[Any] = last_word.allowed_in(stretch)
                its_places, its_sizes = [0] * len(sent), (len(key_only(self._state, key)) for key in sent)
            else:
                unsent = deleted if stretch.kind == "joined" else superseded  # a joining mentions no deletion
                sent = [stamp for stamp in stretch.entries if stamp in places and stamp not in unsent]
                its_places, its_sizes = [places[stamp] for stamp in sent], (sizes[stamp] for stamp in sent)
            yield _Part(stretch._replace(entries=sent), its_places, deleted, its_sizes)

    def _keys_of(self, stamps: list[int]) -> dict[int, bytes]:
        found = self._view.fetch(stamps, Selection(), self._at, bodies=False) if stamps else []
        return {stamp: key for stamp, key, *_ in found}

    def _loose_bodies(self, entries: list[Any], places: list[int]) -> Iterator[bytes]:
        """The store is read only if one is asked for."""
        loose = [entry for entry, place in zip(entries, places, strict=True) if not place]
        found = self._view.fetch([entry for entry in loose if isinstance(entry, int)], Selection(), self._at)
        bodies = {stamp: body for stamp, *_, body in found}
        yield from (bodies[entry] if isinstance(entry, int) else key_only(self._state, entry) for entry in loose)

    def departures(self, stretches: Iterator[Stretch]) -> Iterator[Departure]:
        """The rows that were deleted, or no longer match the filters."""
        for batch in _regrouped(stretches, self._batches):
            found = self._view.fetch(_stamps_in(batch), self._selection, self._at, bodies=False)
            gone = {stamp: key for stamp, key, _, deleted, matches, _ in found if deleted or not matches}
            last_word = self._last_word([*gone.values(), *_keys_in(batch)])
            gone = {stamp: key for stamp, key in gone.items() if last_word.allows(key, _change(stamp))}
            for stretch in batch:
                if stretch.kind == "left":
                    sent = last_word.allowed_in(stretch)
                    yield from (Departure(stretch.stamp, key, stretch.position_of(key).within) for key in sent)
                else:
                    yield from (Departure(stamp, gone[stamp]) for stamp in stretch.entries if stamp in gone)

    def _last_word(self, keys: list[bytes]) -> "_LastWord":
        """Of several deletions of one row, only one is sent, and none if the caller still has the row.

        It may have it through another owner, or because it has left and joined again.
        """
        last_word, view, at = _LastWord(), self._view, self._at
        if not keys:
            return last_word
        stamps = [stamp for stamp in view.stamps_of(list(set(keys)), at) if stamp <= at]
        by_owner: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for stamp, key, owner, deleted, matches, _ in view.fetch(stamps, self._selection, at, bodies=False):
            if owner is None:
                continue
            by_owner[owner].append(key)
            if owner in self._owners and matches and not deleted:
                last_word.note(key, _change(FOR_EVER), FOR_EVER)
            elif stamp > self._owners.get(owner, FOR_EVER):  # it is an entry of the feed itself
                last_word.note(key, _change(stamp), stamp)
        for owner, its_keys in by_owner.items():
            if leaving := self._timeline.last_leaving(owner, at):
                for key, shown_until in self._timeline.deleted_by(leaving, its_keys):
                    last_word.note(key, leaving, shown_until)
        return last_word


class _LastWord:
    """For each of some keys, which entry of the feed stands for all its deletions.

    It is that of the owner through which the row was shown last, and not the last in the feed. A later leaving may
    name the row for a stay so old that it is pruned before the client comes to that page.
    """

    def __init__(self) -> None:
        self._shown_until: defaultdict[bytes, dict[Event, int]] = defaultdict(dict)

    def note(self, key: bytes, entry: Event, shown_until: int) -> None:
        entries = self._shown_until[key]
        entries[entry] = max(entries.get(entry, 0), shown_until)

    def allows(self, key: bytes, deletion: Event) -> bool:
        entries = self._shown_until[key]
        if len(entries) == 1 and deletion in entries:  # as for most of a leaving's rows
            return True
        last = max(entries, key=lambda entry: (entries[entry], entry), default=deletion)
        return last == deletion or (deletion not in entries and last < deletion)

    def allowed_in(self, leaving: Stretch) -> list[bytes]:
        deletion = Event(leaving.stamp, False, leaving.owner)
        return [key for key in leaving.entries if self.allows(key, deletion)]


def _change(stamp: int) -> Event:
    """Where a version is among the leavings: after those of its own stamp."""
    return Event(stamp, True, b"")


def key_only(state: State, key: bytes) -> bytes:
    """The body of a tombstone that leaving brings."""
    assert state.layout
    fields = (column.field for column in state.layout.key)
    return msgspec.json.encode(dict(zip(fields, map(Raw, key_parts(key)), strict=True)))


def _endings(part: _Part) -> list[int]:
    stretch = part.stretch
    if stretch.kind == "changed":
        return endings_of(stretch.entries, part.deleted)
    return [ending(stretch.stamp, stretch.kind == "left")] * len(stretch.entries)


def _stamps_in(batch: list[Stretch]) -> list[int]:
    return list(chain.from_iterable(stretch.entries for stretch in batch if stretch.kind != "left"))


def _keys_in(batch: list[Stretch]) -> Iterator[bytes]:
    return chain.from_iterable(stretch.entries for stretch in batch if stretch.kind == "left")


def _regrouped(stretches: Iterator[Stretch], sizes: Iterator[int]) -> Iterator[list[Stretch]]:
    """Batches with these numbers of entries. A stretch is split where a batch ends."""
    batch, room = list[Stretch](), next(sizes)
    for stretch in stretches:
        entries = stretch.entries
        while entries:
            batch.append(stretch._replace(entries=entries[:room]))
            entries, room = entries[room:], room - len(batch[-1].entries)
            if not room:
                yield batch
                batch, room = [], next(sizes)
    if batch:
        yield batch
