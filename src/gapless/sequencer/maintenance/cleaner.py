"""Keeps each table's part of the store small. Whoever writes versions also prunes them.

A slow pass does so before it commits. The scheduler does it for quick ones, in turns that idle tables get too.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from gapless.config.spec import Spec
from gapless.errors import GaplessError
from gapless.sequencer.cuts import CutHistory
from gapless.sequencer.maintenance.open_runs import OpenRuns, Period
from gapless.sequencer.maintenance.packing import needs_upgrade, pack
from gapless.sequencer.maintenance.pruning import batch_size, prune
from gapless.sequencer.passes.table import Turn
from gapless.sequencer.scheduling import decide
from gapless.sequencer.scheduling.state import ScheduledTable, ScheduledTables
from gapless.site import Site
from gapless.store.interface import PassRunningError, RoundRunningError, Writer
from gapless.store.model import State

log = logging.getLogger("gapless")

_MOST_AT_ONCE, _FIRST_AT_ONCE = 25, 8  # tables
# Seconds for which a replaced version stays. In that time a request that began before it was replaced can read its
# first page, and note its run.
_GRACE = 5.0
_BUSY = 2**20  # bytes. A table that may have written this much gets its next turn early.


class _Sighting(NamedTuple):
    """How far a table had come at one time."""

    ticks: float = 0.0
    horizon: int = 0
    changes: int = 0

    def bytes_until(self, changes: int, state: State) -> int:
        return (changes - self.changes) * state.widest


@dataclass
class _Record:
    turn_at: float
    sightings: list[_Sighting] = field(default_factory=list)  # oldest first. The list is replaced, never changed.
    pruned: _Sighting | None = None  # up to which it has been
    failure: str | None = None


def period(spec: Spec, snapshot_ttl: float, table_count: int) -> float:
    """Seconds between two turns of an idle table, which move its horizon and prune it.

    Many tables take turns, one each second. The horizon must still move many times within the retention, since a sync
    checkpoint of a quiet table is as old as that horizon.
    """
    seconds = max(min(30.0, snapshot_ttl / 2), table_count)
    return max(1.0, min(seconds, spec.retention / 10)) if spec.retention else seconds


class Cleaner:
    def __init__(self, site: Site, tables: ScheduledTables, history: CutHistory) -> None:
        self._site = site
        self._tables = tables
        self._history = history
        self._runs = OpenRuns(site.store, site.config.snapshot_ttl)
        self._grace = min(_GRACE, site.config.snapshot_ttl)
        # The first turns come as soon as they can prune, since a deploy or a sleep may be near. The rest, one a second.
        self._records = {
            name: _Record(time.monotonic() + min(self._period(table), self._grace + max(1, place - _FIRST_AT_ONCE)))
            for place, (name, table) in enumerate(tables.all.items(), 1)
        }
        self.backlog: dict[str, ScheduledTable] = {}  # the tables whose turn has not ended, in their order

    def _period(self, table: ScheduledTable) -> float:
        return period(table.passes.spec, self._site.config.snapshot_ttl, len(self._tables.all))

    def due(self, now: float) -> list[str]:
        """The tables that have waited longest for their turn. Call it about once a second."""
        waiting = []
        for name, table in self._tables.all.items():
            record, state = self._records[name], table.state
            if not record.sightings and needs_upgrade(state):
                self.backlog[name] = table
            outlived = self._note_sighting(record, state, now)
            record.pruned = record.pruned or record.sightings[0]
            if record.turn_at <= now or record.pruned.bytes_until(outlived.changes, state) >= _BUSY:
                waiting.append(name)
        return sorted(waiting, key=lambda name: self._records[name].turn_at)[:_MOST_AT_ONCE]

    def _note_sighting(self, record: _Record, state: State, now: float) -> _Sighting:
        """Returns the last sighting that has had its grace. That ends early if the table has since been rewritten."""
        outlived, recent = _Sighting(), list[_Sighting]()
        for seen in record.sightings:
            is_rewritten = (
                state.changes - seen.changes >= state.rows and seen.bytes_until(state.changes, state) >= _BUSY
            )
            if now >= seen.ticks + self._grace or is_rewritten:
                outlived, recent = seen, []
            recent.append(seen)
        is_new = not recent or recent[-1].horizon < state.horizon
        record.sightings = [*recent, _Sighting(now, state.horizon, state.changes)] if is_new else recent
        return outlived

    def turn(self, stop: threading.Event) -> Turn:
        """For a pass that is about to begin."""
        return Turn(stop, partial(self._after_pass, time.monotonic()))

    def _after_pass(self, began: float, writer: Writer, before: State) -> None:
        """It runs in the pass's thread. A table whose passes are all slow is never free for the scheduler's turn."""
        state = writer.state
        if time.monotonic() - began < decide.SLOW or not (before.layout and state.spec):
            return
        name, runs = state.spec.table, cache(self._runs.periods)
        self._note_sighting(self._records[name], before, began)

        def keep_up() -> None:
            for _ in range(1 + 2 * (state.changes - before.changes) // batch_size(state)):
                if not self._tidy(name, writer, runs):
                    break

        if error := writer.attempt(keep_up):  # the pass is published all the same
            self._report(name, error)

    def take_turns(self, names: Sequence[str], seconds: float) -> None:
        """Add these tables to the backlog, and work on that for so many seconds, a batch of each table in turn."""
        deadline = time.monotonic() + seconds
        for table in self._tables.among(names):
            self._records[table.name].turn_at = time.monotonic() + self._period(table)
            self.backlog[table.name] = table
        # With the lock on rounds, no other worker's round finds a table locked and leaves it out.
        with suppress(RoundRunningError), self._site.store.cuts.lock(0.1, after=self._history.last.number) as cuts:
            self._history.add(cuts.newer)
            runs = cache(self._runs.periods)
            while self.backlog and time.monotonic() < deadline:
                table = self.backlog.pop(name := next(iter(self.backlog)))
                is_wanted = name in self._tables.attempts or name in self._history.last.waiting  # by a pass
                if not is_wanted and self._take_turn(name, runs):
                    self.backlog[name] = table

    def _take_turn(self, name: str, runs: Callable[[], list[Period]]) -> bool:
        record, store = self._records[name], self._site.store
        try:
            with store.write(name, wait=0) as writer:
                more = self._tidy(name, writer, runs)
            more = more or store.shrink(name)
        except PassRunningError:
            return False
        except Exception as error:  # the feeds go on, and its next turn tries again
            self._report(name, error)
            return False
        record.failure = None
        return more

    def _report(self, name: str, error: Exception) -> None:
        if self._records[name].failure != str(error):
            trace = None if isinstance(error, GaplessError) else error
            log.warning("Cannot tidy the store of table %r: %s", name, error, exc_info=trace)
        self._records[name].failure = str(error)

    def _tidy(self, name: str, writer: Writer, runs: Callable[[], list[Period]]) -> bool:
        """Do one batch of work. Returns whether there may be more."""
        record = self._records[name]
        outlived = self._note_sighting(record, writer.state, time.monotonic())
        if prune(writer, outlived.horizon, [*runs(), *self._starts_of_runs(name)]):
            return True
        record.pruned = outlived if outlived.horizon else record.pruned
        return pack(writer)

    def _starts_of_runs(self, name: str) -> list[Period]:
        """Where a new run may start: at the newest cut or, while some table is behind, at an earlier one."""
        ledger, starts = self._tables.all[name].passes.spec.ledger, []
        for cut in self._history.cuts:
            if at := cut.horizons.get(name):
                starts += [at, max(at, cut.horizons.get(ledger, 0))]
        if ledger:
            starts.append(self._site.state(ledger).horizon_in(name))
        return [Period(at, at) for at in starts]
