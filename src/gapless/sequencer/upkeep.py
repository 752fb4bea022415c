"""Every table gets a turn now and then, even if it is idle: its horizon moves, and its part of the store is tidied."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from gapless.clock import micros
from gapless.errors import GaplessError
from gapless.sequencer.cuts import CutHistory
from gapless.sequencer.open_runs import OpenRuns, Period
from gapless.sequencer.packing import needs_upgrade, pack
from gapless.sequencer.pruning import prune
from gapless.sequencer.tables import Table, Tables
from gapless.site import Site
from gapless.store.interface import PassRunningError, RoundRunningError
from gapless.store.model import State

log = logging.getLogger("gapless")

_MOST_AT_ONCE = 25  # tables
# Seconds for which a replaced version stays in any case, from the commit that replaced it. In that time a request that
# began before the commit can read its first page, and note its run.
_GRACE = 5.0
_BUSY = 2**20  # bytes. A table that may have written this much gets its next turn early.


@dataclass
class _Sighting:
    """How far a table had come at one time."""

    ticks: float
    horizon: int
    changes: int
    settled: int = 0  # its horizon at the sighting before, which was at least the grace earlier
    was_busy: bool = False  # between those two

    def is_far_behind(self, state: State) -> bool:
        return (state.changes - self.changes) * state.widest >= _BUSY


class Upkeep:
    def __init__(self, site: Site, tables: Tables, history: CutHistory) -> None:
        self._site = site
        self._tables = tables
        self._history = history
        self._runs = OpenRuns(site.store, site.config.snapshot_ttl)
        self._grace = min(_GRACE, site.config.snapshot_ttl)
        self._sightings: dict[str, _Sighting] = {}
        self._failures: dict[str, str] = {}
        self.backlog: dict[str, Table] = {}  # the tables whose turn has not ended, in their order

    def start(self) -> None:
        """Let the store know that from now on, runs are noted."""
        with suppress(GaplessError):  # the first turn tries again
            self._runs.periods()

    def due(self, now: float) -> list[str]:
        """The tables that have waited longest for their turn."""
        waiting = [table for table in self._tables.all.values() if table.upkeep_at <= now or self._is_busy(table, now)]
        return [table.name for table in sorted(waiting, key=lambda table: table.upkeep_at)[:_MOST_AT_ONCE]]

    def _is_busy(self, table: Table, now: float) -> bool:
        """Whether it has written much that can be pruned by now."""
        seen = self._last_sighting(table, now)
        return now >= seen.ticks + self._grace and (seen.was_busy or seen.is_far_behind(table.state))

    def _last_sighting(self, table: Table, now: float) -> _Sighting:
        if table.name not in self._sightings:
            self._sightings[table.name] = _Sighting(now, table.state.horizon, table.state.changes)
            if needs_upgrade(table.state):
                self.backlog[table.name] = table
        return self._sightings[table.name]

    def take_turns(self, names: Sequence[str], seconds: float) -> None:
        """Add these tables to the backlog, and work on that for so many seconds, a batch of each table in turn."""
        deadline = time.monotonic() + seconds
        for table in (self._tables.all[name] for name in names):
            table.upkeep_at = time.monotonic() + self._tables.upkeep_period(table)
            self._note_sighting(table)
            self.backlog[table.name] = table
        # With the lock on rounds, no other worker's round finds a table locked and leaves it out.
        with suppress(RoundRunningError), self._site.store.cuts.lock(0.1, after=self._history.newest.number) as cuts:
            self._history.add(cuts.newer)
            runs = cache(self._runs.periods)
            while self.backlog:
                table = self.backlog.pop(next(iter(self.backlog)))
                if self._tidy(table, runs):
                    self.backlog[table.name] = table
                if time.monotonic() > deadline:
                    break

    def _note_sighting(self, table: Table) -> None:
        state, now = table.state, time.monotonic()
        seen = self._last_sighting(table, now)
        if now >= seen.ticks + self._grace:
            was_busy = seen.is_far_behind(state)
            self._sightings[table.name] = _Sighting(now, state.horizon, state.changes, seen.horizon, was_busy)

    def _in_cuts(self, table: Table) -> list[Period]:
        """Where a new run may start: at the newest cut or, while some table is behind, at an earlier one."""
        oldest = self._site.store.now() - micros(self._site.config.snapshot_ttl)
        cuts = [cut for cut in self._history.cuts if cut is self._history.newest or cut.time >= oldest]
        names = table.name, table.passes.spec.ledger
        return [Period(at, at) for cut in cuts for name in names if (at := cut.horizons.get(name))]

    def _settled(self, table: Table) -> int:
        """The horizon from which on everything is kept."""
        settled = self._sightings[table.name].settled
        if ledger := table.passes.spec.ledger:  # members read no further than it has come
            oldest = self._site.store.now() - micros(self._site.config.snapshot_ttl)
            return min(settled, max(self._site.state(ledger).horizon, oldest))
        return settled

    def _tidy(self, table: Table, runs: Callable[[], list[Period]]) -> bool:
        """Do one batch of work. Returns whether there may be more."""
        site, name = self._site, table.name
        try:
            needed = [*runs(), *self._in_cuts(table)]
            more = prune(site, name, settled=self._settled(table), needed=needed)
            more = more or pack(site, name) or site.store.shrink(name)
        except PassRunningError:
            return False
        except Exception as error:  # the feeds go on, and its next turn tries again
            if self._failures.get(name) != str(error):
                self._failures[name] = str(error)
                log.warning(
                    "Cannot tidy the store of table %r: %s", name, error, exc_info=not isinstance(error, GaplessError)
                )
            return False
        self._failures.pop(name, None)
        return more
