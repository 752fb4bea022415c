"""The order of a feed for a caller with several owners: its owners' changes, and its joinings and leavings.

Only indexes are read here, lazily, so a page costs about as much as it holds. `merged_feed` fetches the rows.
At one stamp, the leavings come first, each in the order of keys; then the rows of all the owners that were joined.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from operator import attrgetter, itemgetter
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from gapless.access.rules.memberships import Event, Memberships
from gapless.store.ledger import Span
from gapless.store.model import FeedPosition
from gapless.store.owners import KeyRange, OwnersView, StampRange, Stay

T = TypeVar("T", int, tuple[bytes, int], tuple[bytes, int, int])
Owner = TypeVar("Owner")

_Keyed = tuple[bytes, int, int]  # a version's key, when it reached the caller, and its stamp

_FEW_OWNERS = 8  # whose ranges are cheaper to read than to rule out
_FIRST_LOOK = 4  # versions for each of a caller's owners, that are looked at to see how many are its own
_WORTH_A_RANGE = 32  # versions of other owners, that take as long to pass over as one owner's range takes to begin


class Stretch(NamedTuple):
    """Entries that follow each other in the feed, and are there for one reason. Python then handles them in bulk."""

    kind: Literal["changed", "joined", "left"]
    entries: list[Any]  # the stamps of versions or, for a leaving, the keys of rows
    stamp: int = 0  # of the joining or leaving, which is then each entry's stamp in the feed
    owner: bytes = b""  # that was left

    def position_of(self, entry: Any) -> FeedPosition:
        """How far the feed has been read, once it has given this entry."""
        if self.kind == "changed":
            return FeedPosition(entry)
        return FeedPosition(self.stamp, msgspec.msgpack.encode(_Within(self.kind == "joined", self.owner, entry)))


class _Within(NamedTuple):
    """How far a feed has got among the rows of one stamp's events."""

    joining: bool
    owner: bytes
    last: Any


class _Joining(NamedTuple):
    stamp: int
    owners: list[bytes]
    after: int  # the stamp of the last of their rows that has been read


class Timeline:
    """`batch` is about how many entries the reader will want."""

    def __init__(self, view: OwnersView, memberships: Memberships, batch: int, stays_since: int) -> None:
        self._view = view
        self._memberships = memberships
        self._batch = batch
        self._stays_since = stays_since

    def stretches(self, after: FeedPosition, at: int, *, changes: bool, joins: bool, leaves: bool) -> Iterator[Stretch]:
        """Without `changes`, it has only the owners' deletions. Some entries are versions that have been replaced."""
        within = msgspec.msgpack.decode(after.within, type=_Within) if after.within else None
        start = Event(after.stamp, within.joining, within.owner) if within else Event(after.stamp + 1, False, b"")
        events = (event for event in self._memberships.events(start, at) if (joins if event.joining else leaves))
        changed = self._lists(self._changes(start.stamp - 1, at, only_deleted=not changes))

        waiting: list[int] = []
        for stretch in self._of_events(events, {start: within.last} if within else {}):
            while (waiting := waiting or next(changed, [])) and (earlier := bisect_left(waiting, stretch.stamp)):
                yield Stretch("changed", waiting[:earlier])
                del waiting[:earlier]
            yield stretch
        yield from (Stretch("changed", stamps) for stamps in chain([waiting], changed) if stamps)

    def _lists(self, entries: Iterator[Any]) -> Iterator[list[Any]]:
        while some := list(islice(entries, self._batch)):
            yield some

    def _changes(self, after: int, at: int, *, only_deleted: bool) -> Iterator[int]:
        """What came before a joining is part of that."""
        owners = self._memberships.owners_at(at)
        if len(owners) > _FEW_OWNERS:
            recent = self._view.recent(max(after, self._memberships.first_joined), _FIRST_LOOK * len(owners))
            owners = owners if recent is None else {owner: owners[owner] for owner in recent if owner in owners}
        starts = {owner: max(after, joined) for owner, joined in owners.items() if max(after, joined) < at}
        return self._stamps(starts, at, only_deleted=only_deleted)

    def _stamps(self, starts: dict[bytes, int], upto: int, *, only_deleted: bool = False) -> Iterator[int]:
        """Of these owners' versions, in order. Each owner's begin after its start."""
        return chain.from_iterable(self._stamps_in_lists(starts, upto, only_deleted))

    def _stamps_in_lists(self, starts: dict[bytes, int], upto: int, only_deleted: bool) -> Iterator[list[int]]:
        """There are two ways to find them. Sifting everyone's versions is quicker while most of those are wanted."""

        def read(wanted: list[tuple[bytes, int, int]]) -> list[list[int]]:
            ranges = [StampRange(owner, last, upto, limit) for owner, last, limit in wanted]
            return self._view.stamps(ranges, only_deleted=only_deleted)

        if len(starts) > _FEW_OWNERS and (after := min(starts.values())) == max(starts.values()):
            most, found = _FIRST_LOOK * len(starts), 0
            while True:
                stamps, after = self._view.sift(starts, after, upto, most, only_deleted=only_deleted)
                yield stamps
                if after == upto:
                    return
                share, found = len(stamps) / most, found + len(stamps)
                if self._batch * (1 - share) >= share * _WORTH_A_RANGE * len(starts):
                    break
                most = int((self._batch - found % self._batch) / share) + len(starts)  # enough to fill the batch
            starts = dict.fromkeys(starts, after)
        yield from _merged_lists(read, starts, self._batch)

    def live(self, after: bytes, owners: Mapping[bytes, int]) -> Iterator[_Keyed]:
        """These owners' live versions, in the order of their keys. `owners` says when the caller joined each."""

        def read(wanted: list[tuple[bytes, _Keyed, int]]) -> list[list[_Keyed]]:
            found = self._view.keys([KeyRange(owner, key, limit) for owner, (key, _, _), limit in wanted])
            return [
                [(key, max(stamp, owners[owner]), stamp) for key, stamp in rows]
                for (owner, _, _), rows in zip(wanted, found, strict=True)
            ]

        return merged(read, dict.fromkeys(owners, (after, 0, 0)), self._batch)

    def by_key(self, after: bytes, owners: Mapping[bytes, int]) -> Iterator[int]:
        """The stamps of the same, without repeats."""
        return (next(alike)[2] for _, alike in groupby(self.live(after, owners), itemgetter(0)))

    def _of_events(self, events: Iterator[Event], resumed: Mapping[Event, Any]) -> Iterator[Stretch]:
        for joining, alike in groupby(events, lambda event: event.joining):
            if joining:
                yield from self._joined(
                    _Joining(stamp, [event.owner for event in together], resumed.get(Event(stamp, True, b""), 0))
                    for stamp, together in groupby(alike, lambda event: event.stamp)
                )
                continue
            for event in alike:
                last = resumed.get(event, b"")
                for keys in self._lists(key for key in self.held(event, last) if key != last):
                    yield Stretch("left", keys, event.stamp, event.owner)

    def _joined(self, joinings: Iterator[_Joining]) -> Iterator[Stretch]:
        """Owners that were joined one by one may have few rows each, so one statement starts on ever more of them."""
        together = 1
        while group := list(islice(joinings, together)):
            limit = self._batch // len(group) + 1
            lone = [StampRange(one.owners[0], one.after, one.stamp, limit) for one in group if len(one.owners) == 1]
            beginnings = iter(self._view.stamps(lone))
            for stamp, owners, after in group:
                if len(owners) == 1:
                    if stamps := next(beginnings):
                        yield Stretch("joined", stamps, stamp)
                    if len(stamps) < limit:
                        continue
                    after = stamps[-1]
                for stamps in self._lists(self._stamps(dict.fromkeys(owners, after), stamp)):
                    yield Stretch("joined", stamps, stamp)
            together = min(2 * together, self._batch // 8 + 1)

    def held(self, leaving: Event, start: bytes) -> Iterator[bytes]:
        """A leaving's entries from `start` on: the keys of the rows that the owner had while it was the caller's."""
        spans = self._spans_until(leaving)
        after, previous, more = (start, -1), None, bool(spans)
        while more:
            stays = self._view.stays(leaving.owner, after, self._batch)
            for stay in stays:
                if stay.key != previous and _last_during(stay, spans):
                    yield (previous := stay.key)
                after = stay.key, stay.came
            more = len(stays) == self._batch

    def last_leaving(self, owner: bytes, at: int) -> Event | None:
        """If the caller has left this owner by the horizon `at`."""
        left = [span.left for span in self._memberships.spans.get(owner, ()) if span.left <= at and not span.is_open]
        return Event(max(left), False, owner) if left else None

    def deleted_by(self, leaving: Event, keys: Sequence[bytes]) -> Iterator[tuple[bytes, int]]:
        """Those of these keys that are among the entries of a leaving, each with a stamp until which it was shown."""
        spans = self._spans_until(leaving)
        for stay in self._view.stays_of(leaving.owner, keys):
            if span := _last_during(stay, spans):
                yield stay.key, min(stay.went, span.until)

    def _spans_until(self, leaving: Event) -> list[Span]:
        """The latest first. Not those from before there were stays, which would include rows made after they ended."""
        spans = sorted(self._memberships.spans[leaving.owner], key=attrgetter("until"), reverse=True)
        return [span for span in spans if span.left <= leaving.stamp and span.until >= self._stays_since]


def _last_during(stay: Stay, latest_first: Iterable[Span]) -> Span | None:
    for span in latest_first:
        if stay.came <= span.until and stay.went > span.joined:
            return span
    return None


def merged(
    read: Callable[[list[tuple[Owner, T, int]]], list[list[T]]], starts: dict[Owner, T], batch: int
) -> Iterator[T]:
    """Merge the owners' sorted ranges. `read` takes owners, each with its last entry so far and how many to add.

    To read a whole page of each would cost a thousand pages for a thousand owners. So each starts with its share of
    one, and an owner gets a larger helping whenever it is among those that hold the merge up.
    """
    return chain.from_iterable(_merged_lists(read, starts, batch))


def _merged_lists(
    read: Callable[[list[tuple[Owner, T, int]]], list[list[T]]], starts: dict[Owner, T], batch: int
) -> Iterator[list[T]]:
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
        yield waiting[:ready]
        del waiting[:ready]

        due, room = [], batch
        for owner in sorted(last, key=last.__getitem__):
            if room <= 0:
                break
            due.append(owner)
            room -= helpings[owner]
