"""A round: one snapshot of the source, and a pass over each table that has work in it, in one thread.

Each table that it passes, or finds idle, shows that one instant at its horizon. The scheduler waits only briefly, and
records a cut of what is done by then. If more is to come the round is *late*, and adds to that cut as it goes on.

Under the top-level `poll`, only some rounds take a snapshot. The others go on as if nothing had been committed since.
"""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, NamedTuple

from gapless.clock import micros
from gapless.errors import GaplessError
from gapless.sequencer import horizon
from gapless.sequencer.ledger_writer import Ledger, Recorded, Sighting, next_stamp
from gapless.sequencer.maintenance.cleaner import Cleaner
from gapless.sequencer.passes.table import Passed
from gapless.sequencer.pools import Attempt, Lane, Pools
from gapless.sequencer.scheduling import decide
from gapless.sequencer.scheduling.requests import Requests
from gapless.sequencer.scheduling.state import Moment, ScheduledTable, ScheduledTables
from gapless.site import Site
from gapless.source.interface import Snapshot
from gapless.store.interface import PassRunningError
from gapless.store.model import Cut, Poll, State, Wait


class Workshop(NamedTuple):
    """What all of a scheduler's rounds work with."""

    site: Site
    tables: ScheduledTables
    ledgers: Sequence[Ledger]
    requests: Requests
    cleaner: Cleaner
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
        self.attempts: dict[str, Attempt[Any]] = {}  # for the tables and ledgers that are still to come
        self.since = began.time  # when the present one began
        self.has_news = False  # for a member
        self._is_late = False
        self._poll: Poll | None = None
        self._horizons = dict(tables.horizons)  # of the tables and ledgers that show this instant so far
        self._waits: dict[str, Wait | None] = {}  # for its next cut to say

        # For the ledgers: see `ledger_writer`.
        self._stamp = last.stamp
        self._before = {name: tables.all[name].state for ledger in shop.ledgers for name in ledger.tables}
        self._states = dict(self._before)
        self._polled = {table.name for table in tables.among(self._before.keys() & tables.polled) if table.is_sound}
        self._known: dict[str, int] = {}  # how far each had come at this instant
        self._owed = {ledger.name for ledger in shop.ledgers}  # those that have yet to hear of some of their tables

    @property
    def time(self) -> int:
        """It shows every write that was committed before this."""
        return self._poll.time if self._poll else self._began.time

    @property
    def is_running(self) -> bool:
        return bool(self.attempts or self._owed)

    @property
    def has_outcomes(self) -> bool:
        return not self.attempts or any(attempt.outcome.done() for attempt in self.attempts.values())

    def read(self, routine: Mapping[str, str], may_be_late: Callable[[], bool], last_poll: Poll | None) -> None:
        """Make the quick passes, and the `routine` rescans too."""
        if self._shop.site.config.poll:
            self._poll = Poll(self.number, 0, self._began.time, last_poll.time if last_poll else 0)
        if self._tables.watched:
            quick = self._start_passes(routine, may_be_late())
            wait([attempt.outcome for attempt in quick[-1:]], decide.QUICK)
        if not may_be_late():  # the pass that is running starts again alone
            for attempt in self.attempts.values():
                attempt.stop.set()
                attempt.outcome.cancel()
        self._collect_passes()

    def repeat(self, poll: Poll | None, unpolled: Collection[str]) -> None:
        """Instead of reading, show the last poll's instant again, with the tables that are still at it."""
        self._poll = poll
        self._leave_out(unpolled)

    def settle(self, to_clean: Collection[str]) -> None:
        """Then tell the ledgers, and move the horizons that requests need, and those of the tables in `to_clean`."""
        tables, requests, ledgers = self._tables, self._shop.requests, self._shop.ledgers
        asked = (name for request in requests.waiting if request.move_horizons for name in request.tables)
        for table in tables.among(sorted({*to_clean, *asked})):
            if table.lags(self._began.time):
                self._move_horizon(table, partial(table.passes.advance, began=self._began.time))
        # The stamp for changes of membership: after what this round shows so far, and before what later ones will.
        horizons = (horizon.resumed(table.state) + 1 for table in tables.among(self._before))
        self._stamp = max([self._stamp + 1, *horizons, *(next_stamp(ledger.state) for ledger in ledgers)])
        self.go_on()
        for name, stamp in (requests.short_of_listeners() | requests.short_of_members(requests.waiting)).items():
            self._move_horizon(tables.all[name], partial(tables.all[name].passes.reach, stamp=stamp))

    def _start_passes(self, routine: Mapping[str, str], may_be_late: bool) -> list[Attempt[Passed]]:
        """Returns those that should be quick."""

        def pass_all(release: ExitStack, *attempts: Attempt[Passed]) -> None:
            with suppress(GaplessError), release:
                for attempt in attempts:
                    attempt.run()

        site, requests = self._shop.site, self._shop.requests
        with ExitStack() as stack:
            snapshot = stack.enter_context(closing(site.source.snapshot(site.store.id)))
            if poll := self._poll:  # a replica that has fallen behind still has what it had
                self._poll = poll._replace(time=min(poll.began, max(poll.time, poll.began - micros(snapshot.lag))))
            work = self._leave_out(snapshot.with_work([*self._tables.watched.values()])) | dict(routine)
            names = sorted(work.keys() - decide.resting(self._last, self._began.time))
            line = [table for table in self._tables.among(names) if self._is_free(table)]
            line.sort(key=lambda table: (table.slowness, requests.urgency(table.name), table.state.rows))
            for table in line:
                attempt = Attempt(Lane.ROUND, partial(self._pass, table, snapshot, table.state, work[table.name]))
                self.attempts[table.name] = attempt
                self._tables.begin(table, attempt)
            if line:
                run = partial(pass_all, stack.pop_all())
                self._shop.pools.submit(Lane.ROUND, partial(run, *self.attempts.values()), if_dropped=run)
        return [self.attempts[table.name] for table in line if not (may_be_late and table.slowness)]

    def _leave_out(self, changed: Collection[str]) -> dict[str, str | None]:
        """Of the cut: these, and all others that are not up to date. Returns those to pass, with reasons to rescan."""
        tables = self._tables
        work: dict[str, str | None] = dict.fromkeys(changed)
        for name, due in tables.due.items():
            # A table that is always late would never be chosen for a routine rescan, so its passes take that along.
            is_late = name in work and due.lane is Lane.ROUND and tables.all[name].slowness
            if is_late or not due.is_routine or tables.all[name].failure:
                work[name] = due.reason
        for name in work:
            self._horizons.pop(name, None)
        return {name: work[name] for name in (work.keys() & tables.watched) - tables.awaiting_pass_alone()}

    def _is_free(self, table: ScheduledTable) -> bool:
        """A pass that is still waiting for its turn, in a late round or a pool, gives way to this one."""
        if not self._shop.requests.is_ready(table) or decide.must_wait(table.name, self._last, self._began.time):
            return False
        attempt = self._tables.attempts.get(table.name)
        return not attempt or attempt.outcome.cancel()

    def _pass(
        self, table: ScheduledTable, snapshot: Snapshot, known: State, reason: str | None, stop: threading.Event
    ) -> Passed:
        turn = self._shop.cleaner.turn(stop)
        passed = table.passes.run_in_round(snapshot, known, self._began.time, self._last.stamp, reason, turn)
        # A late pass's queue may be long. Emptying that must not hold up the scheduler.
        return passed.acknowledged() if self._is_late else passed

    def _collect_passes(self) -> None:
        for table in self._tables.among([name for name, attempt in self.attempts.items() if attempt.outcome.done()]):
            attempt = self.attempts.pop(table.name)
            if state := self._tables.collect(table, attempt):
                self._note_ended(table.name, attempt)
                self._horizons[table.name], self._states[table.name] = state.horizon, state
                for ledger in self._shop.ledgers:
                    if table.name in ledger.served and (ledger.name in self._known or ledger.name in self.attempts):
                        self._owed.add(ledger.name)
                        self._horizons.pop(ledger.name, None)
            elif table.failure:
                self._horizons.pop(table.name, None)

    def _note_ended(self, name: str, attempt: Attempt[Any]) -> None:
        # A ledger hears of every late table. If it waited for that reason, so would the members of quick tables.
        was_late = self._is_late and (name in self._tables.all or attempt.took >= decide.QUICK)
        self._waits[name] = Wait(self.number, micros(attempt.took)) if was_late else None
        self.since = self._shop.site.store.now()

    def _move_horizon(self, table: ScheduledTable, move: Callable[[State], State | None]) -> None:
        attempt = self._tables.attempts.get(table.name)  # one that awaits its turn in a late round is no obstacle
        if (attempt and attempt.began) or not (table.name in self._horizons or table.polled):
            return
        try:
            state = move(table.state)
        except PassRunningError:  # which will move the horizon itself
            return
        except GaplessError as error:
            self._tables.failed(table, error, self._began.ticks)
            state = None
        if state:
            self._tables.remember(table, state)
            self._states[table.name] = state
        else:  # the next round will have its new state
            self._tables.to_reload.add(table.name)
        if self._horizons.pop(table.name, None) and state:
            self._horizons[table.name] = state.horizon

    def go_on(self) -> None:
        """Take in the passes that have ended, and tell each ledger once its membership tables are among them."""
        self._collect_passes()
        for ledger in self._shop.ledgers:
            if ledger.name in self._owed and self.attempts.keys().isdisjoint([ledger.name, *ledger.sources]):
                self._owed.remove(ledger.name)
                self._tell(ledger)
            if (attempt := self.attempts.get(ledger.name)) and attempt.outcome.done():
                del self.attempts[ledger.name]
                try:
                    self._note_recorded(ledger, attempt.outcome.result())
                    self._note_ended(ledger.name, attempt)
                except PassRunningError:
                    if ledger.name in self._known:  # it has only to hear of late tables, which it can do at any time
                        self._owed.add(ledger.name)
                except Exception as error:
                    # Its tables show the fault. Those that another ledger needs too are spared, if any are left.
                    own = ledger.sources.difference(*(one.sources for one in self._shop.ledgers if one is not ledger))
                    for source in self._tables.among(sorted(own or ledger.sources)):
                        self._tables.failed(source, error, attempt.began, attempt.took)

    def _tell(self, ledger: Ledger) -> None:
        shown = {name: self._states[name] for name in ledger.tables if name in self._horizons or name in self._polled}
        if not shown.keys() >= ledger.sources:
            return
        sighting = Sighting(self.time, self._stamp, self._known.get(ledger.name), shown, self._before)
        if recorded := ledger.recorded_already(sighting):
            self._note_recorded(ledger, recorded)
        elif self._is_late or not decide.must_wait(ledger.name, self._last, self._began.time):
            self.attempts[ledger.name] = attempt = Attempt(Lane.ROUND, lambda _: ledger.record(sighting))
            self._shop.pools.submit(Lane.ROUND, attempt.run)
            wait([attempt.outcome], decide.QUICK)

    def _note_recorded(self, ledger: Ledger, recorded: Recorded) -> None:
        ledger.state, self.has_news = recorded.state, self.has_news or recorded.has_news
        if recorded.known is not None:
            self._known[ledger.name] = recorded.known
            if ledger.name not in self._owed:
                # Members read each table at least this far, to have every joining and leaving. Later stamps
                # may be those of a pass outside the rounds, whose snapshot is newer than this instant.
                self._horizons[ledger.name] = min(recorded.known, ledger.last_change)

    def cut(self, last: Cut, now: int) -> tuple[Cut, dict[str, Wait | None]]:
        """What it shows so far, and who has begun or ceased to wait. The scheduler is woken whenever more has ended."""
        tables, waits, self._waits = self._tables, self._waits, {}
        if self._poll and self._poll.round == self.number:
            self._poll = self._poll._replace(took=micros(time.monotonic() - self._began.ticks))
        cut = Cut(number=self.number, round=self.number, time=self.time, horizons=dict(self._horizons), poll=self._poll)
        cut.stamp = max(self._stamp, last.stamp)
        if self._is_late:
            cut.number, cut.rescans = max(last.number + 1, now), last.rescans
        else:
            left_out = sorted(tables.due.keys() - self._horizons.keys() - tables.polled)
            cut.rescans = {name: reason for name in left_out if (reason := tables.due[name].reason)}
            took = {table.name: micros(table.recent.took) for table in tables.among(self.attempts)}
            waits |= {name: Wait(self.number, took.get(name, 0)) for name in self.attempts}
        for name, attempt in self.attempts.items():
            if not self._is_late or name not in tables.all:
                attempt.outcome.add_done_callback(lambda _: self._shop.wake())
        self._is_late |= self.is_running
        return cut, waits
