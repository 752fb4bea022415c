"""A caller's owners over time, as the ledger has them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from gapless.store.ledger import Span

ALWAYS = Span(joined=0)  # for an owner that the key itself names


class Event(NamedTuple):
    """Joining or leaving an owner. In a feed, it stands for all of that owner's rows."""

    stamp: int
    joining: bool
    owner: bytes


class Memberships:
    """It never changes, so many requests can share it. None of them has to go through all the owners."""

    def __init__(self, spans: Iterable[tuple[bytes, Span]]) -> None:
        given: defaultdict[bytes, list[Span]] = defaultdict(list)
        for owner, span in spans:
            given[owner].append(span)
        self.spans = {owner: _united(its_spans) for owner, its_spans in given.items()}
        # The owners that the caller has now, each with the stamp at which it joined.
        self.present = {owner: spans[-1].joined for owner, spans in self.spans.items() if spans[-1].is_open}
        self.first_joined = min(self.present.values(), default=0)
        # Once the caller has left, no page shows that owner's rows, so its joining is no event any more.
        joins = [Event(joined, True, owner) for owner, joined in self.present.items() if joined]
        leaves = [Event(s.left, False, owner) for owner, spans in self.spans.items() for s in spans if not s.is_open]
        self._events = sorted(joins + leaves)
        self.changed = self._events[-1].stamp if self._events else 0
        self.last_left = max((event.stamp for event in leaves), default=0)
        self._ended = sorted((s.until, s.left) for spans in self.spans.values() for s in spans if not s.is_open)

    def last_left_before(self, stamp: int) -> int:
        """The last leaving of an owner whose rows the caller had stopped being shown before this stamp."""
        earlier = bisect_left(self._ended, (stamp, 0))
        return self._ended[earlier - 1][1] if earlier else 0

    def owners_at(self, stamp: int) -> Mapping[bytes, int]:
        """Those of the present owners that the caller had joined by then."""
        if stamp >= self.changed:
            return self.present
        return {owner: joined for owner, joined in self.present.items() if joined <= stamp}

    def events(self, start: Event, upto: int) -> Iterator[Event]:
        """From `start` on. Of several leavings of one owner, the last stands for them all."""
        for position in range(bisect_left(self._events, start), len(self._events)):
            event = self._events[position]
            if event.stamp > upto:
                return
            if event.joining or not any(event.stamp < span.left <= upto for span in self.spans[event.owner]):
                yield event


@lru_cache(maxsize=256)
def fixed(owners: Sequence[bytes]) -> Memberships:
    return Memberships((owner, ALWAYS) for owner in owners)


def _united(spans: list[Span]) -> list[Span]:
    """A key may reach one owner in several ways. It has the owner for as long as any of them lasts."""
    united: list[Span] = []
    for span in sorted(spans):
        if united and span.joined <= united[-1].left:
            last = united.pop()
            span = Span(last.joined, max(last.until, span.until), max(last.left, span.left))
        united.append(span)
    return united
