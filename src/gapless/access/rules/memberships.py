"""A caller's owners over time, as the ledger has them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from gapless.access.rules.cache import Cache
from gapless.store.ledger import Delay, Entry, Span
from gapless.store.model import Lag
from gapless.store.owners import FOR_EVER

ALWAYS = Span(joined=0)  # for an owner that the key itself names
_FEW_OWNERS = 16  # whose spans are cheaper to work out again than to remember for each table
_REMEMBERED = 200_000  # owners in one worker, as they have taken effect in single tables


class Event(NamedTuple):
    """Joining or leaving an owner. In a feed, it stands for all of that owner's rows."""

    stamp: int
    joining: bool
    owner: bytes


class Memberships:
    """What it says never changes, so many requests can share it. None of them has to go through all the owners."""

    def __init__(
        self, spans: Mapping[bytes, list[Span]], times: Mapping[int, int] | None = None, delays: Iterable[Delay] = ()
    ) -> None:
        """Each owner's spans are in order, and do not overlap. `times` are as in an `Entry`."""
        self.spans = spans
        self._times = times or {}
        self.awaits_joining = FOR_EVER in self._times  # which has been left out, since it has not taken effect yet
        self._delays: defaultdict[str, dict[tuple[int, bool], Delay]] = defaultdict(dict)
        for delay in delays:
            self._delays[delay.table][delay.stamp, delay.joining] = delay
        self._name = object()  # in the cache, which must not keep it alive
        self._earliest = min((s.joined for spans in self.spans.values() for s in spans if s.joined), default=FOR_EVER)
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

    def in_table(self, table: str, lag: Lag | None, opened: int) -> "Memberships":
        """As they have taken effect in one table. See `sequencer.ledger_writer`."""
        if lag and self.changed <= min(lag.joinings, lag.leavings):
            lag = None
        if not (lag or table in self._delays or self._earliest < opened):
            return self
        if not (known := _in_tables.get(name := (self._name, table, lag, opened))):
            known = self._delayed(self._delays.get(table, {}), lag, opened)
            if len(self.spans) > _FEW_OWNERS:
                _in_tables.put(name, known, len(known.spans))
        return known

    def _delayed(self, delays: Mapping[tuple[int, bool], Delay], lag: Lag | None, opened: int) -> "Memberships":
        spans: defaultdict[bytes, list[Span]] = defaultdict(list)
        times: dict[int, int] = {}
        for owner, its_spans in self.spans.items():
            for span in its_spans:
                delayed = _delayed(span, delays, lag, opened)
                if delayed.joined >= delayed.left and not span.is_open:
                    continue  # it ended before it took effect
                if delayed.joined < FOR_EVER:
                    spans[owner].append(delayed)
                for stamp, at in ((span.joined, delayed.joined), (span.left, delayed.left)):
                    if 0 < stamp < FOR_EVER:
                        times[at] = min(times.get(at, stamp), self._times.get(stamp, stamp))
        return Memberships(dict(spans), times)

    def complete_until(self, horizon: int) -> int | None:
        """If a read at this horizon lacks a joining or a leaving, a time before any of those was committed."""
        if self.changed <= horizon and not self.awaits_joining:
            return None
        return min((time for stamp, time in self._times.items() if stamp > horizon), default=horizon)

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


_in_tables = Cache[Memberships](_REMEMBERED)


@lru_cache(maxsize=256)
def fixed(owners: Sequence[bytes]) -> Memberships:
    return Memberships({owner: [ALWAYS] for owner in owners})


def gathered(spans: Iterable[tuple[bytes, list[Span]]], entries: Sequence[Entry]) -> Memberships:
    """From the spans of a caller's owners, and the entries that those were made of."""
    by_owner: dict[bytes, list[Span]] = {}
    for owner, some in spans:
        by_owner[owner] = united([*by_owner[owner], *some]) if owner in by_owner else some
    # The entries also tell of times at which their links were not the caller's. Nothing may come of those.
    stamps = {stamp for some in by_owner.values() for span in some for stamp in (span.joined, span.left)}
    return Memberships(
        by_owner,
        {stamp: time for entry in entries for stamp, time in entry.times.items() if stamp in stamps},
        (delay for entry in entries for delay in entry.delays if delay.stamp in stamps),
    )


def _delayed(span: Span, delays: Mapping[tuple[int, bool], Delay], lag: Lag | None, opened: int) -> Span:
    if joining := delays.get((span.joined, True)):
        span = span._replace(joined=joining.at)
    elif lag and span.joined > lag.joinings:
        span = span._replace(joined=FOR_EVER)
    elif 0 < span.joined < opened:
        span = span._replace(joined=opened)
    if leaving := delays.get((span.left, False)):
        return span._replace(until=leaving.until, left=leaving.at)
    if lag and span.left > lag.leavings and not span.is_open:  # its rows are withheld now, and its deletions come later
        return span._replace(until=lag.horizon, left=max(span.left, lag.horizon + 1))
    return span


def united(spans: list[Span]) -> list[Span]:
    """A caller may reach one owner by several routes. It has the owner for as long as any of them lasts."""
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and span.joined <= joined[-1].left:
            last = joined.pop()
            span = Span(last.joined, max(last.until, span.until), max(last.left, span.left))
        joined.append(span)
    return joined
