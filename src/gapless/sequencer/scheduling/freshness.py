"""The one rule of freshness. Any thread may ask.

A request is given the number of a round whose snapshot has every write committed before it came. An answer is fresh
if a cut of that round, or of a later one, has all its tables. Otherwise it is stale since the newest cut that has them.
Under the top-level `poll`, a round has only the writes that the last poll saw, so that must also be recent.
"""

import sys
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gapless.clock import micros
from gapless.errors import GaplessError
from gapless.sequencer.cuts import CutHistory
from gapless.sequencer.scheduling.state import Moment, ScheduledTables
from gapless.site import Site
from gapless.store.model import Cut, State

PATIENCE = 2.0  # seconds that a request waits for its tables, before it is answered from their last good state
NO_ROUND = sys.maxsize  # for a request that the scheduler has not reached

InstantWanted = tuple[Collection[str], int | None, Collection[str]]  # the arguments of `Freshness.instant`


class Instant(NamedTuple):
    # Where to read each table, so that all show one instant of the source. None if no cut has them all.
    horizons: dict[str, int] | None
    states: dict[str, State]  # each is at least as new as its table's horizon
    stale: list[str]  # the tables that are behind, and so hold the instant back
    stale_since: int | None  # if there are any, the time up to which the instant is complete
    cut: Cut | None = None


class _Look(NamedTuple):
    """At this moment, the source had nothing that was not in the snapshot of this round."""

    ticks: float
    round: int


class Freshness:
    def __init__(self, site: Site, tables: ScheduledTables, history: CutHistory) -> None:
        self._site = site
        self._tables = tables
        self._history = history
        self._last_look = 0.0
        # Both are replaced, never changed.
        self._looks: list[_Look] = []  # the first for each recent round, oldest first
        self._true_until: dict[int, int] = {}  # the time of the last look, for the round of each cut

    def note_look(self, began: Moment, number: int) -> None:
        looks, self._last_look = self._looks, began.ticks
        if not looks or (number != looks[-1].round and began.ticks - looks[-1].ticks > PATIENCE / 20):
            oldest = self.round_at(began.ticks - 2 * PATIENCE)
            self._looks = [*(look for look in looks if look.round >= oldest), _Look(began.ticks, number)]
        true_until = {cut.round: self._true_until.get(cut.round, 0) for cut in self._history.cuts}
        self._true_until = true_until | {number: began.time}

    @property
    def last_cut(self) -> Cut:
        return self._history.last

    def round_at(self, ticks: float) -> int:
        """About what a request that came at this time was given. It is 0 for a time before our first round."""
        return next((look.round for look in reversed(self._looks) if look.ticks <= ticks), 0)

    def _or_a_while_ago(self, needed: int | None) -> int:
        """Whoever was given no round goes by that of a request which would have given up by now."""
        if needed is not None:
            return needed
        then = time.monotonic() - 2 * PATIENCE
        if not self._looks or self._last_look < then:
            return NO_ROUND
        return self.round_at(then) or self._looks[0].round

    def is_recorded(self, names: Collection[str], needed: int) -> bool:
        """The rule. Polled tables are in no cut."""
        watched = set(names) - self._tables.polled
        cut = self._history.newest_with(watched)
        return not watched or bool(cut and cut.round >= needed)

    def stale(self, names: Collection[str], needed: int | None, *, beside: Collection[str] = ()) -> dict[str, int]:
        """Those that are stale, each read by itself, with the time up to which it is complete: 0 if it never was.

        `beside` is what a member's memberships are read from. With no `needed`, it finds what has been behind a while.
        """
        needed, everything = self._or_a_while_ago(needed), [*names, *beside]
        if self.is_recorded(everything, needed) and not self._in_trouble(everything):
            return {}
        found = {name: self._stale_since([name, *beside], needed) for name in names}
        return {name: since for name, since in found.items() if since is not None}

    def _stale_since(self, names: Collection[str], needed: int) -> int | None:
        """The time up to which these tables are complete together, unless they are fresh."""
        polled, trouble = self._tables.polled, self._in_trouble(names)
        times = [_last_read_whole(self._tables.all[name].state) for name in polled.intersection(trouble)]
        if not (self.is_recorded(names, needed) and polled.issuperset(trouble)):
            watched = set(names) - polled
            if cut := self._history.newest_with(watched):
                times.append(max(cut.time, self._true_until.get(cut.round, 0)))
            else:
                states = (table.state for table in self._tables.among(watched))
                times.append(min((_last_read_whole(state, beside=watched) for state in states), default=0))
        return min(times, default=None)

    def _in_trouble(self, names: Collection[str]) -> list[str]:
        """Those whose last pass failed, or whose poll is overdue."""
        now, polled = self._site.store.now(), self._tables.polled
        polls = self._tables.among(polled.intersection(names))
        overdue = {one.name for one in polls if now > one.state.rescanned + micros((one.passes.poll or 0) + PATIENCE)}
        if (interval := self._site.config.poll) and (cut := self._history.newest_with(together := set(names) - polled)):
            overdue |= together if now > cut.time + micros(interval + PATIENCE) else set()
        return [table.name for table in self._tables.among(names) if table.failure or table.name in overdue]

    def is_any_behind(self, names: Collection[str] | None = None) -> bool:
        """Whether these tables, or all, have not been fresh together for a while. It then holds for any more, too."""
        names = self._history.tables if names is None else names
        return not self.is_recorded(names, self._or_a_while_ago(None)) or bool(self._in_trouble(names))

    def holding_back(self, names: Collection[str], needed: int | None, beside: Collection[str] = ()) -> list[str]:
        """If these tables are not fresh together, those that are to blame."""
        needed = self._or_a_while_ago(needed)
        if (stale := self.stale(names, needed, beside=beside)) or self.is_recorded([*names, *beside], needed):
            return sorted(stale)
        newest = self._history.cuts[0].horizons.keys() | self._tables.polled  # they have been in cuts only by turns
        return sorted(set(names) - newest or names)

    def perhaps_unannounced(self, names: Iterable[str]) -> list[str]:
        """A cut is recorded before its changes get their sync times. So these may be fresher than their times show."""
        cuts, tables = self._history.cuts, self._tables

        def has_newer_pass(name: str) -> bool:  # of another worker's
            return any(cut.horizons.get(name, 0) > tables.horizons.get(name, 0) for cut in cuts)

        return [name for name in names if has_newer_pass(name) or name in tables.unannounced]

    def instant(self, names: Collection[str], needed: int | None, beside: Collection[str] = ()) -> Instant:
        """The newest instant at which these tables were all recorded. It blocks, to look in the store."""
        self._hear_of_cuts()
        return self._known_instant(names, needed, beside)

    def instants(self, wanted: Iterable[InstantWanted]) -> list[Instant | GaplessError]:
        """The same for several requests, with one look at the store's cuts. A broken table fails only its own."""
        self._hear_of_cuts()
        outcomes: list[Instant | GaplessError] = []
        for one in wanted:
            try:
                outcomes.append(self._known_instant(*one))
            except GaplessError as error:
                outcomes.append(error)
        return outcomes

    def _hear_of_cuts(self) -> None:
        self._history.add(self._site.store.cuts.after(self._history.last.number))

    def _known_instant(self, names: Collection[str], needed: int | None, beside: Collection[str]) -> Instant:
        tables, history, everything = self._tables, self._history, [*names, *beside]
        # These two first, so that the cut cannot be older than they say.
        needed = self._or_a_while_ago(needed)
        stale = self.holding_back(names, needed, beside)
        since = self._stale_since(everything, needed) if stale else None
        watched = set(everything) - tables.polled
        cut = history.newest_with(watched) if watched else history.last

        states = {table.name: table.state for table in tables.among(names)}
        for name, state in states.items():  # another worker may have made the pass
            if name in tables.polled or (cut and state.horizon < cut.horizons[name]):
                states[name] = self._site.state(name)
        if not (cut and all(state.layout for state in states.values())):
            return Instant(None, states, stale, since or None)

        horizons = {}
        for name, state in states.items():
            at = state.horizon if name in tables.polled else cut.horizons[name]
            if state.spec and state.spec.ledger in beside:  # a member reads on to that round's changes of membership
                at = max(at, cut.horizons[state.spec.ledger])
            horizons[name] = min(at, state.horizon)
        return Instant(horizons, states, stale, since or None, cut)


def _last_read_whole(state: State, beside: Collection[str] = ()) -> int:
    """The table was complete at least when it was first read in.

    An expiry forgets when the last rescan began. And a member may not get that rescan's rows until a cut has them.
    """
    is_for_member = state.spec and state.spec.ledger in beside
    return state.born if is_for_member else state.rescanned or state.born
