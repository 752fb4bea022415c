"""A round: one snapshot of the source, and a pass over each table that has work in it, in one thread.

Each table that it passes, or finds idle, shows that one instant at its horizon. The scheduler waits only briefly, and
records a cut of what is done by then. If more is to come the round is *late*, and adds to that cut as it goes on.
"""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import wait
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from gapless.clock import micros
from gapless.errors import GaplessError
from gapless.sequencer.memberships import Ledger, Recorded, Sighting, next_stamp
from gapless.sequencer.passes import Passed
from gapless.sequencer.scheduling import decide
from gapless.sequencer.scheduling.decide import Lane
from gapless.sequencer.scheduling.pools import Pools
from gapless.sequencer.scheduling.state import Attempt, Moment, Table, Tables
from gapless.sequencer.upkeep import Upkeep
from gapless.site import Site
from gapless.source.interface import Snapshot
from gapless.store.interface import PassRunningError
from gapless.store.model import Cut, State, Wait


class Workshop(NamedTuple):
    """What all of a scheduler's rounds work with."""

    site: Site
    tables: Tables
    ledgers: Sequence[Ledger]
    upkeep: Upkeep
    pools: Pools
    wake: Callable[[], None]  # the scheduler


class Round:
    """Make it under the lock on rounds, after reading the tables' states. `last` is the last cut to be recorded."""

    def __init__(self, shop: Workshop, began: Moment, last: Cut) -> None:
        self._shop = shop
        self._tables = tables = shop.tables
        self._last = last
        self._began = began
        self.number = max(last.number + 1, began.time)  # so that numbers rise even if some cuts are lost
        self._stamp = last.stamp  # see `memberships`
        self._horizons = dict(tables.horizons)  # of the tables and ledgers that show this instant so far
        self.since = began.time  # when its present pass began
        self._is_late = False
        self.has_news = False  # for a member
        self._waits: dict[str, Wait | None] = {}  # for its next cut to say

        self.passes: dict[str, Attempt[Passed]] = {}
        self._recordings: dict[Ledger, Attempt[Recorded]] = {}
        self._before = {name: tables.all[name].state for ledger in shop.ledgers for name in ledger.tables}
        self._polled = {name for name in self._before.keys() & tables.polled if _is_usable(tables.all[name])}
        self._passed: dict[str, State] = {}
        self._known: dict[Ledger, int] = {}  # how far each ledger had come at this instant
        self._owed = set(shop.ledgers)  # those that have yet to hear of some of its tables

    @property
    def is_running(self) -> bool:
        return bool(self.passes or self._recordings or self._owed)

    @property
    def has_outcomes(self) -> bool:
        return any(attempt.outcome.done() for attempt in self._attempts().values()) or not self._attempts()

    def _attempts(self) -> dict[str, Attempt[Any]]:
        return {**self.passes, **{ledger.name: attempt for ledger, attempt in self._recordings.items()}}

    def run(
        self,
        routine: Mapping[str, str],
        is_ready: Callable[[Table], bool],
        urgency: Callable[[str], float],
        *,
        may_be_late: bool,
    ) -> None:
        """Start the passes, with these `routine` rescans among them, and wait for the quick ones."""
        tables = self._tables
        if tables.watched:
            snapshot = self._shop.site.source.snapshot(self._shop.site.store.id)
            try:
                work = self._find_work(snapshot) | dict(routine)
                line = [table for table in tables.among(sorted(work)) if is_ready(table) and self._is_free(table)]
            except BaseException:
                snapshot.close()
                raise
            line.sort(key=lambda table: (_slowness(table), urgency(table.name), table.state.rows))
            self._start(snapshot, line, work)
            quick = [self.passes[table.name] for table in line if not (may_be_late and _slowness(table))]
            wait([attempt.outcome for attempt in quick[-1:]], decide.QUICK)
        if not may_be_late:
            for attempt in self.passes.values():  # the one that is running starts again alone
                attempt.stop.set()
                attempt.outcome.cancel()
        self._collect()

    def _find_work(self, snapshot: Snapshot) -> dict[str, str | None]:
        """The tables that are not up to date, which it leaves out of the cut. Each has its reason for a rescan."""
        tables = self._tables
        work: dict[str, str | None] = dict.fromkeys(snapshot.with_work(list(tables.watched.values())))
        work |= {name: due.reason for name, due in tables.due.items() if not due.is_routine or tables.all[name].failure}
        for name in work:
            self._horizons.pop(name, None)
        alone = {name for name, due in tables.due.items() if due.lane is not Lane.ROUND and not due.is_routine}
        return {name: reason for name, reason in work.items() if name in tables.watched and name not in alone}

    def _is_free(self, table: Table) -> bool:
        """A pass that is still waiting for its turn, in a late round or a pool, gives way to this one."""
        attempt = self._tables.attempts.get(table.name)
        return not self._must_wait(table.name) and (not attempt or attempt.outcome.cancel())

    def _must_wait(self, name: str) -> bool:
        return decide.must_wait(name, self._last, self._began.time)

    def _start(self, snapshot: Snapshot, line: list[Table], reasons: Mapping[str, str | None]) -> None:
        def pass_all(attempts: list[Attempt[Passed]]) -> None:
            with suppress(GaplessError), closing(snapshot):
                for attempt in attempts:
                    attempt.run()

        for table in line:
            attempt = Attempt(Lane.ROUND, partial(self._pass, table, snapshot, table.state, reasons[table.name]))
            self.passes[table.name] = attempt
            self._tables.begin(table, attempt)
        if line:
            self._shop.pools.lanes[Lane.ROUND].submit(partial(pass_all, list(self.passes.values())))
        else:
            snapshot.close()

    def _pass(
        self, table: Table, snapshot: Snapshot, known: State, reason: str | None, stop: threading.Event
    ) -> Passed:
        turn = self._shop.upkeep.turn(stop)
        passed = table.passes.run_in_round(snapshot, known, self._began.time, self._last.stamp, reason, turn)
        # A late pass's queue may be long. Emptying that must not hold up the scheduler.
        return passed.acknowledged() if self._is_late else passed

    def _collect(self) -> None:
        for name, attempt in list(self.passes.items()):
            if attempt.outcome.done():
                del self.passes[name]
                if state := self._tables.collect(self._tables.all[name], attempt):
                    self._note_passed(name, state)
                    self._note_wait(name, attempt.took)
                elif self._tables.all[name].failure:
                    self._horizons.pop(name, None)

    def _note_passed(self, name: str, state: State) -> None:
        self._horizons[name], self._passed[name] = state.horizon, state
        for ledger in (*self._known, *self._recordings):
            if name in ledger.served:
                self._owed.add(ledger)
                self._horizons.pop(ledger.name, None)

    def _note_wait(self, name: str, took: float) -> None:
        self._waits[name] = Wait(self.number, micros(took)) if self._is_late else None
        self.since = self._shop.site.store.now()

    def advance(self, names: Collection[str]) -> None:
        """Bring these tables' horizons into the present second."""
        for table in self._tables.among(names):
            if table.lags(self._began.time):
                self._move_horizon(table, partial(table.passes.advance, began=self._began.time))

    def reach(self, wanted: Mapping[str, int]) -> None:
        """Bring these tables' horizons up to changes of membership."""
        for table in self._tables.among(wanted):
            self._move_horizon(table, partial(table.passes.reach, stamp=wanted[table.name]))

    def _move_horizon(self, table: Table, move: Callable[[State], State | None]) -> None:
        if table.name in self._tables.attempts or not (table.name in self._horizons or table.polled):
            return
        try:
            state = move(table.state)
        except PassRunningError:  # which will move the horizon itself
            return
        except GaplessError as error:
            self._tables.failed(table, error, self._began.ticks)
            self._horizons.pop(table.name, None)
            return
        if not state:  # the next round will have its new state
            self._tables.outdated.add(table.name)
            self._horizons.pop(table.name, None)
            return
        self._tables.remember(table, state)
        self._passed[table.name] = state
        if not table.polled:
            self._horizons[table.name] = state.horizon

    def reserve_stamp(self) -> None:
        """For the changes of membership at this instant: after what it shows so far, and before any later round's."""
        ledgers, tables = self._shop.ledgers, self._tables
        horizons = (tables.all[name].state.horizon for ledger in ledgers for name in ledger.tables)
        self._stamp = max([self._stamp + 1, *(at + 1 for at in horizons), *(next_stamp(one.state) for one in ledgers)])

    def go_on(self) -> None:
        """Take in the passes that have ended, and record the memberships once their tables are among them."""
        self._collect()
        for ledger in self._shop.ledgers:
            if ledger in self._owed and not (ledger in self._recordings or self.passes.keys() & ledger.sources):
                self._record(ledger)
        for ledger, attempt in list(self._recordings.items()):
            if attempt.outcome.done():
                del self._recordings[ledger]
                self._collect_recording(ledger, attempt)

    def _record(self, ledger: Ledger) -> None:
        self._owed.remove(ledger)
        names = (name for name in ledger.tables if name in self._horizons or name in self._polled)
        shown = {name: self._passed.get(name, self._before[name]) for name in names}
        if not shown.keys() >= ledger.sources or (not self._is_late and self._must_wait(ledger.name)):
            return
        sighting = Sighting(self._began.time, self._stamp, self._known.get(ledger), shown, self._before)
        if recorded := ledger.recorded_already(sighting):
            self._note_recorded(ledger, recorded)
            return
        self._recordings[ledger] = attempt = Attempt(Lane.ROUND, lambda _: ledger.record(sighting))
        self._shop.pools.lanes[Lane.ROUND].submit(attempt.run)
        wait([attempt.outcome], decide.QUICK)

    def _collect_recording(self, ledger: Ledger, attempt: Attempt[Recorded]) -> None:
        try:
            self._note_recorded(ledger, attempt.outcome.result())
            self._note_wait(ledger.name, attempt.took)
        except PassRunningError:
            if ledger in self._known:  # it has only to hear of late tables, which it can do at any time
                self._owed.add(ledger)
        except Exception as error:
            for source in self._tables.among(ledger.sources):
                self._tables.failed(source, error, attempt.began)
                source.passes.note_fault(error)

    def _note_recorded(self, ledger: Ledger, recorded: Recorded) -> None:
        ledger.state, self.has_news = recorded.state, self.has_news or recorded.has_news
        if recorded.known is not None:
            self._known[ledger] = recorded.known
            if ledger not in self._owed:
                self._horizons[ledger.name] = recorded.known

    def cut(self, last: Cut, now: int) -> Cut:
        """What it shows so far. If more is to come, the scheduler is woken whenever some of that ends."""
        if self._is_late:
            number, rescanning = max(last.number + 1, now), last.rescans
        else:
            due = self._tables.due
            number = self.number
            rescanning = {name: reason for name in due.keys() - self._horizons.keys() if (reason := due[name].reason)}
        for name, attempt in self._attempts().items():
            if not self._is_late:
                took = self._tables.all[name].recent.took if name in self.passes else 0
                self._waits[name] = Wait(self.number, micros(took))
            if not self._is_late or name not in self.passes:
                attempt.outcome.add_done_callback(lambda _: self._shop.wake())
        self._is_late |= self.is_running
        return Cut(
            number=number,
            round=self.number,
            time=self._began.time,
            horizons=dict(self._horizons),
            stamp=max(self._stamp, last.stamp),
            rescans={name: reason for name, reason in rescanning.items() if name not in self._tables.polled},
        )

    def take_waits(self) -> dict[str, Wait | None]:
        waits, self._waits = self._waits, {}
        return waits


def _slowness(table: Table) -> float:
    return table.recent.took if table.recent.took >= decide.SLOW else 0


def _is_usable(polled: Table) -> bool:
    """Whether it holds what the source last showed, under the settings in force."""
    state = polled.state
    return bool(state.layout and not polled.failure and state.spec == polled.passes.spec_for(state))
