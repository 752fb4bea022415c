"""A round: one snapshot of the source, and a pass over each table that has work in it.

Each table that it passes, or finds idle, shows that one instant at its horizon. The others are left out of its cut.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping, Set
from concurrent.futures import wait
from contextlib import ExitStack, closing

from gapless.clock import micros
from gapless.errors import GaplessError
from gapless.sequencer import schedule
from gapless.sequencer.alone import PassesAlone
from gapless.sequencer.passes import Passed
from gapless.sequencer.schedule import Due, Lane
from gapless.sequencer.tables import Attempt, Moment, Table, Tables
from gapless.site import Site
from gapless.source.interface import CaptureBrokenError, Snapshot, SnapshotOutdatedError
from gapless.store.interface import PassRunningError
from gapless.store.model import SlowSpell

LONGEST_PASS = 1.0  # seconds, after which a pass goes on alone, and the round ends without its table
_SLOW_PASS = 0.1  # seconds
_SLOW_BUDGET = 0.5  # seconds that a round may spend on rescans and slow passes. The next round takes the rest.


class Round:
    """Make it while holding the lock on rounds, and after reading the tables' states."""

    def __init__(self, site: Site, tables: Tables, alone: PassesAlone, began: Moment, last_slow: SlowSpell) -> None:
        self._site = site
        self._tables = tables
        self._alone = alone
        self._began = began
        self._budget = _SLOW_BUDGET
        self._has_snapshot = True
        self._slow_seconds = 0.0
        self._earlier_slow = last_slow
        self.unfinished = False  # whether another round should follow at once
        # A table that needs more than a routine rescan is out, unless this round passes it.
        self.left_out = {
            name
            for name, due in tables.due.items()
            if name not in tables.polled and (due.reason not in schedule.ROUTINE or tables.all[name].failure)
        }

    def run(self, due: Mapping[str, Due], advance: Collection[str], urgency: Callable[[str], float]) -> None:
        """Pass the tables that are `due` or have work, as far as time allows. Then move the horizons in `advance`."""
        tables = self._tables
        if tables.watched:
            with ExitStack() as stack:
                snapshot = stack.enter_context(closing(self._site.source.snapshot(self._site.store.id)))
                work = snapshot.with_work(list(tables.watched.values())) - self.left_out
                self.left_out |= work
                for line in self._lines(work, due, urgency):
                    for table in line:
                        if self._has_snapshot and (self._budget > 0 or table is line[0]):
                            self._pass(table, snapshot, due.get(table.name, Due(Lane.ROUND)), stack)
                        else:
                            self.unfinished = True
        for name in advance:
            if name not in self.left_out and tables.all[name].lags(self._began.time):
                self._advance(tables.all[name])

    def _lines(self, work: Set[str], due: Collection[str], urgency: Callable[[str], float]) -> list[list[Table]]:
        """The tables to pass, in two lines. The head of each is passed even if the budget is spent, so none starves.

        Those that were slow last time come second, so that they keep no other out of the round, and they take turns.
        """
        wanting = (self._tables.all[name] for name in sorted({*work, *due}))
        free = [table for table in wanting if not table.attempt or table.attempt.is_waiting()]
        free.sort(key=lambda table: table.last_turn)
        quick = [table for table in free if not table.was_slow]
        quick.sort(key=lambda table: (urgency(table.name), table.name not in work))
        slow = [table for table in free if table.was_slow]
        is_wanted = any(urgency(table.name) < math.inf for table in slow)
        if schedule.may_make_slow_passes(self._earlier_slow, self._site.store.now(), is_wanted=is_wanted):
            return [quick, slow]
        return [quick]

    def last_slow(self) -> SlowSpell:
        if not self._slow_seconds:
            return self._earlier_slow
        return SlowSpell(ended=self._site.store.now(), took=micros(self._slow_seconds))

    def horizons(self) -> dict[str, int]:
        horizons = dict(self._tables.horizons)
        for name in self.left_out:
            horizons.pop(name, None)
        return horizons

    def rescans(self) -> dict[str, str]:
        """Why tables were left out for a rescan."""
        due = self._tables.due
        return {name: reason for name in self.left_out & due.keys() if (reason := due[name].reason)}

    def _pass(self, table: Table, snapshot: Snapshot, due: Due, stack: ExitStack) -> None:
        known, began = table.state, Moment(time.monotonic(), self._began.time)

        def run(attempt: Attempt) -> Passed:
            passed = table.passes.run_in_round(snapshot, known, began.time, reason=due.reason, stop=attempt.stop)
            # If it was left alone, its queue may be long. Emptying that must not hold up the scheduler.
            return table.passes.finish(passed) if table.attempt is attempt else passed

        attempt = Attempt(self._alone.pools[Lane.ROUND], run, due, self._began)
        has_ended = wait([attempt.outcome], LONGEST_PASS).done
        spent, routine = time.monotonic() - began.ticks, False
        table.last_turn = began.ticks
        if spent >= _SLOW_PASS:
            table.was_slow = True
            self._slow_seconds += spent
        if not has_ended:
            self._leave_alone(table, attempt, stack)
            return

        try:
            passed = attempt.outcome.result()
        except CaptureBrokenError:  # a repair may wait for locks
            self._tables.hand_over(table, Due(Lane.QUICK))
        except SnapshotOutdatedError:
            self._try_next_round(table)
        except Exception as error:
            self._tables.did_not_pass(table, error, began)
        else:
            table.was_slow = spent >= _SLOW_PASS
            routine = not (passed.rescanned or table.was_slow)
            table.rescan_asked &= not passed.rescanned
            self._tables.succeeded(table, passed, began)
            self.left_out.discard(table.name)
        if table.failure or table.recent.handed_over:
            self.left_out.add(table.name)
        if not routine:
            self._budget -= spent

    def _leave_alone(self, table: Table, attempt: Attempt, stack: ExitStack) -> None:
        """The pass keeps the snapshot, so the round can read nothing more."""
        self._has_snapshot, self.unfinished = False, True
        if attempt.outcome.cancel():  # it never began, since every thread is held up
            return
        release = stack.pop_all()
        attempt.outcome.add_done_callback(lambda _: release.close())
        if sum(other.due.lane is Lane.ROUND for other in self._alone.attempts) >= self._alone.most_from_rounds:
            attempt.stop.set()
        if table.attempt:  # a routine rescan that was waiting, and will be due again
            table.attempt.outcome.cancel()
        self._alone.follow(table, attempt)

    def _try_next_round(self, table: Table) -> None:
        self._tables.outdated.add(table.name)
        self.left_out.add(table.name)
        if table.busy_since and time.monotonic() - table.busy_since > LONGEST_PASS:
            self._tables.hand_over(table, Due(Lane.QUICK))  # a pass alone tries for longer, and reports a fault

    def _advance(self, table: Table) -> None:
        try:
            state = table.passes.advance(table.state, self._began.time)
        except PassRunningError:  # a routine rescan, which will move the horizon itself
            return
        except GaplessError as error:
            self._tables.failed(table, error, self._began)
            state = None
        if state:
            self._tables.remember(table, state)
        elif table.polled:
            self._tables.outdated.add(table.name)
        else:
            self._try_next_round(table)
