"""How far each table is known to be complete, and so which answers are stale. Any thread may ask."""

import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gapless.clock import micros
from gapless.config.members import is_hidden
from gapless.sequencer.cuts import CutHistory
from gapless.sequencer.requests import PATIENCE
from gapless.sequencer.tables import Moment, Tables
from gapless.site import Site
from gapless.store.model import Cut, State


class Instant(NamedTuple):
    # Where to read each table, so that all show one instant of the source. None if no cut has them all.
    horizons: dict[str, int] | None
    states: dict[str, State]  # each is at least as new as its table's horizon
    stale: list[str]  # the tables that are behind, and so hold the instant back
    stale_since: int | None  # if there are any, the time up to which the instant is complete


class _Known(NamedTuple):
    checked: Moment  # when the last good look at the source began
    behind: dict[str, Moment]  # the tables that it could not vouch for, and when each was last in a round
    cut: int  # the number of the cut that it made, or found still true
    older_cuts: dict[int, Moment]  # by their numbers, when each was last true

    def last_true(self, cut: Cut) -> Moment:
        """When a look at the source last found nothing that this cut lacks, in the tables that it has."""
        return self.checked if cut.number >= self.cut else self.older_cuts.get(cut.number, Moment())


class Freshness:
    def __init__(self, site: Site, tables: Tables, history: CutHistory) -> None:
        self._site = site
        self._tables = tables
        self._history = history
        self._known = _Known(Moment(), {}, 0, {})  # replaced whole, never changed

    @property
    def behind(self) -> Collection[str]:
        return self._known.behind

    def note_check(self, began: Moment, left_out: Iterable[str]) -> None:
        before, own = self._known, self._history.own
        assert own  # the first check is a round
        behind = {name: before.behind.get(name, before.checked) for name in left_out}
        older_cuts = {cut.number: before.last_true(cut) for cut in self._history.cuts if cut.number < own.number}
        self._known = _Known(began, behind, own.number, older_cuts)

    def stale(self, names: Collection[str], asked: float | None, *, together: bool = False) -> dict[str, int]:
        """Those that may lack a write committed before `asked`, each with the time up to which it is complete.

        That is 0 for a table that was never read in. With no `asked`, it finds those that have been behind a while.
        With `together`, only a round makes a table complete, and not a pass of its own. So it is for a member, who
        names hidden tables too: it reads no further than the ledger, which only a round moves.
        """
        known, tables, found = self._known, self._tables, {}
        asked = time.monotonic() - 2 * PATIENCE if asked is None else asked
        suspects = names if known.checked.ticks < asked else known.behind and known.behind.keys() & names
        needs_one_round = together or any(map(is_hidden, suspects))
        together = together or (bool(suspects) and any(map(is_hidden, names)))
        for name in suspects:
            table, last_round = tables.all[name], known.behind.get(name, known.checked)
            complete = last_round if together else max(last_round, table.completed)
            in_rounds = name not in tables.polled or (name in known.behind and is_hidden(name))  # by its ledger
            if (complete.ticks < asked or table.failure) and in_rounds:
                cut = self._history.last_with([name])
                found[name] = max(complete.time, cut.time if cut else 0, _last_read_whole(table.state))
        if needs_one_round and len(found) < len(suspects):
            found |= self._behind_by_turns({*names} - found.keys() - tables.polled, asked, known)
        for name in tables.polled and tables.polled.intersection(names):
            table = tables.all[name]
            overdue = self._site.store.now() > table.state.rescanned + micros((table.passes.poll or 0) + PATIENCE)
            if overdue or table.failure:
                found[name] = _last_read_whole(table.state)
        return found

    def _behind_by_turns(self, names: set[str], asked: float, known: _Known) -> dict[str, int]:
        """Each table has been in a round since `asked`. Unless one round had them all, those left out are stale."""
        cut = self._history.last_with(names)
        if cut and known.last_true(cut).ticks >= asked:
            return {}
        complete = cut and max(cut.time, known.last_true(cut).time)
        return {name: complete or self._tables.all[name].state.born for name in names & known.behind.keys()}

    def instant(self, names: Collection[str], asked: float | None) -> Instant:
        """The newest instant at which these tables were all recorded. It blocks, to look in the store."""
        tables, history = self._tables, self._history
        stale = self.stale(names, asked, together=True)  # first, so that the cut cannot be older than this says
        history.add(self._site.store.cuts.after(history.newest.number))
        polled = tables.polled.intersection(names)
        watched = [name for name in names if name not in polled] if polled else names
        cut = history.last_with(watched) if watched else history.newest

        states = {name: tables.all[name].state for name in watched}
        states |= {name: self._site.state(name) for name in polled}
        horizons = None
        if cut and all(states[name].layout for name in polled):
            horizons = {name: cut.horizons[name] for name in watched} | {name: states[name].horizon for name in polled}
            for name in [name for name in watched if states[name].horizon < horizons[name]]:  # another worker's round
                states[name] = self._site.state(name)
        stale_since: int | None
        if cut and stale.keys() - polled:
            stale_since = min(filter(None, [cut.time, *(stale[name] for name in stale.keys() & polled)]))
        else:
            stale_since = min(filter(None, stale.values()), default=None)
        return Instant(horizons, states, sorted(stale), stale_since)


def _last_read_whole(state: State) -> int:
    """An expiry forgets when the last rescan began. The table was complete at least when it was first read in."""
    return state.rescanned or state.born
