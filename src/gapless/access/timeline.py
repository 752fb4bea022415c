"""The order of a feed for a caller with several owners: its owners' changes, and its joinings and leavings.

Only indexes are read here, lazily, so a page costs about as much as it holds. `merged_rows` fetches the rows.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple, TypeVar

import msgspec

from gapless.access.members import Event, Memberships
from gapless.store.ledger import Span
from gapless.store.model import Place
from gapless.store.owners import KeyRange, OwnersView, StampRange

T = TypeVar("T", int, tuple[bytes, int])
Owner = TypeVar("Owner")

JOINED, LEFT, CHANGED = "joined", "left", "changed"

# An entry of the feed, as a tuple that sorts in the feed's order:
#   (its stamp, 0, the owner, the row's own stamp, JOINED)
#   (its stamp, 0, the owner, the row's key, LEFT)
#   (its stamp, 1, b"", the same stamp, CHANGED)
Entry = tuple[int, int, bytes, Any, str]

_FEW_OWNERS = 8  # whose ranges are cheaper to read than to rule out


class _Within(NamedTuple):
    """How far a feed has got among the rows of one event."""

    owner: bytes
    last: int | bytes


def place_of(entry: Entry) -> Place:
    stamp, _, owner, last, kind = entry
    return Place(stamp, b"" if kind == CHANGED else msgspec.msgpack.encode(_Within(owner, last)))


class Timeline:
    """`batch` is about how many entries the reader will want."""

    def __init__(self, view: OwnersView, memberships: Memberships, batch: int) -> None:
        self._view = view
        self._memberships = memberships
        self._batch = batch

    def entries(self, after: Place, at: int, *, live: bool, deleted: bool) -> Iterator[Entry]:
        """Those that may be live rows, or deletions, or both. Some are of versions that have been replaced."""
        within = msgspec.msgpack.decode(after.within, type=_Within) if after.within else None
        start = (after.stamp, within.owner) if within else (after.stamp + 1, b"")
        events = (event for event in self._memberships.events(start, at) if (deleted if event.leaving else live))
        resumed = {start: within.last} if within else {}
        changes = self._changes(after.stamp - 1 if within else after.stamp, at, only_deleted=not live)
        return heapq.merge(self._of_events(events, resumed), ((stamp, 1, b"", stamp, CHANGED) for stamp in changes))

    def _changes(self, after: int, at: int, *, only_deleted: bool) -> Iterator[int]:
        """What came before a joining is part of that."""
        owners = self._memberships.owners_at(at)
        if len(owners) > _FEW_OWNERS:
            recent = self._view.recent(max(after, self._memberships.first_joined), 4 * len(owners))
            owners = owners if recent is None else {owner: owners[owner] for owner in recent if owner in owners}

        def read(wanted: list[tuple[bytes, int, int]]) -> list[list[int]]:
            ranges = [StampRange(owner, last, at, limit) for owner, last, limit in wanted]
            return self._view.stamps(ranges, only_deleted=only_deleted)

        starts = {owner: max(after, joined) for owner, joined in owners.items() if max(after, joined) < at}
        return merged(read, starts, self._batch)

    def by_key(self, after: bytes, owners: Iterable[bytes]) -> Iterator[tuple[bytes, int]]:
        """The keys and stamps of these owners' live rows."""

        def read(wanted: list[tuple[bytes, tuple[bytes, int], int]]) -> list[list[tuple[bytes, int]]]:
            return self._view.keys([KeyRange(owner, key, limit) for owner, (key, _), limit in wanted])

        return merged(read, dict.fromkeys(owners, (after, 0)), self._batch)

    def _of_events(self, events: Iterator[Event], resumed: Mapping[tuple[int, bytes], Any]) -> Iterator[Entry]:
        for leaving, alike in groupby(events, lambda event: event.leaving):
            if not leaving:
                yield from self._joined(alike, resumed)
                continue
            for stamp, owner, _ in alike:
                spans = [span for span in self._memberships.spans[owner] if span.left <= stamp]
                last = resumed.get((stamp, owner), b"")
                yield from ((stamp, 0, owner, key, LEFT) for key in self.held(owner, spans, last) if key != last)

    def _joined(self, joins: Iterator[Event], resumed: Mapping[tuple[int, bytes], Any]) -> Iterator[Entry]:
        """One statement reads ever more owners, in case each has few rows."""
        together = 1
        while group := list(islice(joins, together)):
            limit = self._batch // len(group) + 1
            ranges = [StampRange(owner, resumed.get((stamp, owner), 0), stamp, limit) for stamp, owner, _ in group]
            for wanted, stamps in zip(ranges, self._view.stamps(ranges), strict=True):
                while True:
                    yield from [(wanted.upto, 0, wanted.owner, stamp, JOINED) for stamp in stamps]
                    if len(stamps) < wanted.limit:
                        break
                    wanted = wanted._replace(after=stamps[-1], limit=self._batch)
                    [stamps] = self._view.stamps([wanted])
            together = min(2 * together, self._batch // 8 + 1)

    def held(self, owner: bytes, spans: Sequence[Span], start: bytes) -> Iterator[bytes]:
        """From `start` on, the keys of the rows that an owner had at some time in these spans."""
        after, previous, more = (start, -1), None, True
        while more:
            stays = self._view.stays(owner, after, self._batch)
            for key, came, went in stays:
                if key != previous and any(came <= span.until and went > span.joined for span in spans):
                    yield (previous := key)
                after = key, came
            more = len(stays) == self._batch


def merged(
    read: Callable[[list[tuple[Owner, T, int]]], list[list[T]]], starts: dict[Owner, T], batch: int
) -> Iterator[T]:
    """Merge the owners' sorted ranges. `read` takes owners, each with its last entry so far and how many to add.

    To read a whole page of each would cost a thousand pages for a thousand owners. So each starts with its share of
    one, and an owner gets a larger helping whenever it is among those that hold the merge up.
    """
    last, helpings = dict(starts), dict.fromkeys(starts, batch // (len(starts) or 1) + 1)
    waiting: list[T] = []
    due = list(starts)
    while due:
        for owner, entries in zip(due, read([(owner, last[owner], helpings[owner]) for owner in due]), strict=True):
            waiting += entries
            if len(entries) < helpings[owner]:
                del last[owner]
            else:
                last[owner], helpings[owner] = entries[-1], min(4 * helpings[owner], batch)
        waiting.sort()
        # What an owner has yet to give comes after its last entry, so all up to the least of those is in order.
        ready = bisect_right(waiting, min(last.values())) if last else len(waiting)
        yield from waiting[:ready]
        del waiting[:ready]

        due, room = [], batch
        for owner in sorted(last, key=last.__getitem__):
            if room <= 0:
                break
            due.append(owner)
            room -= helpings[owner]
