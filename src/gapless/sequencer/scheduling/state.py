"""What the scheduler knows of each table between rounds. Only its thread changes this; requests read it."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gapless.clock import SECOND
from gapless.config.members import is_hidden
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.sequencer import horizon, sync_times
from gapless.sequencer.passes import rescans
from gapless.sequencer.passes.table import LongRescanError, Passed, Passes, StoppedError
from gapless.sequencer.pools import Attempt, Lane
from gapless.sequencer.scheduling import decide
from gapless.sequencer.scheduling.decide import Due, Recent
from gapless.site import Site
from gapless.source.interface import CaptureBrokenError, SnapshotTooOldError, Watched
from gapless.source.plan import MissingTableError
from gapless.store.interface import PassRunningError
from gapless.store.model import Cut, State

log = logging.getLogger("gapless")


class Moment(NamedTuple):
    ticks: float = 0.0  # by the monotonic clock, to compare with when a request came
    time: int = 0  # by the store's clock, to tell a client


@dataclass
class ScheduledTable:
    passes: Passes
    state: State = field(default_factory=State)
    recent: Recent = field(default_factory=Recent)
    rescan_asked: bool = False
    busy_since: float | None = None  # since when it has needed more than a round's pass, and has not failed
    locked_since: float | None = None  # since when each attempt has found it in another process's pass
    retry_at: float = 0.0
    failure: str | None = None
    failing_since: float = 0.0
    tried_at: float = 0.0  # when the last pass that passed or failed began

    @property
    def name(self) -> str:
        return self.passes.table

    @property
    def polled(self) -> bool:
        return self.passes.spec_for(self.state).apart

    @property
    def is_sound(self) -> bool:
        """Whether it holds what the source last showed, under the settings in force."""
        return bool(self.state.layout and not self.failure and self.state.spec == self.passes.spec_for(self.state))

    @property
    def slowness(self) -> float:
        return self.recent.took if self.recent.took >= decide.SLOW else 0

    def lags(self, now: int) -> bool:
        """Whether its horizon is not in the present second, and could be moved there."""
        if is_hidden(self.name):  # no client has a checkpoint in it
            return False
        return bool(self.state.layout and not self.failure and horizon.idle(self.state, now, SECOND) is not self.state)


class ScheduledTables:
    """The tables, with indexes that let a round leave the idle ones untouched."""

    def __init__(self, site: Site, passes: Iterable[Passes]) -> None:
        self._site = site
        self.all = {one.table: ScheduledTable(one) for one in passes}
        self.lineage: str | None = None  # the store's, as the last round saw it
        self.polled = {name for name, table in self.all.items() if table.polled}
        self.watched: dict[str, Watched] = {}  # those that have been read in, and have no `poll` of their own
        self.horizons: dict[str, int] = {}  # of the same
        self.due: dict[str, Due] = {}
        self.attempts: dict[str, Attempt[Passed]] = {}  # the passes that have not been collected
        self.to_reload = set(self.all)  # their states must be read again
        self.has_changed = False  # since the last round
        self.unreported = set(self.all)  # neither in a cut yet, nor known to be at fault
        self.unacknowledged: list[tuple[ScheduledTable, Passed]] = []
        self.unannounced: set[str] = set()  # their last changes may have no sync time yet
        self._unplanned: set[str] = set()

    def among(self, names: Iterable[str]) -> Iterator[ScheduledTable]:
        """A member's request also names a ledger, which is none of these."""
        return (self.all[name] for name in names if name in self.all)

    def routine_rescans(self) -> Iterator[tuple[ScheduledTable, str]]:
        """Those that are for a round to make, or to make a slice of."""
        for name, due in self.due.items():
            if due.lane is Lane.ROUND and due.reason and due.is_routine and name not in self.attempts:
                yield self.all[name], due.reason

    def awaiting_pass_alone(self) -> set[str]:
        """No round can bring these up to date."""
        return {name for name, due in self.due.items() if due.lane is not Lane.ROUND and not due.is_routine}

    def note_cuts_of_others(self, cuts: Iterable[Cut]) -> None:
        for cut in cuts:
            self.to_reload.update(name for name, at in cut.horizons.items() if at > self.horizons.get(name, 0))
            for table in self.among(cut.waiting):
                table.recent = table.recent._replace(took=cut.waiting[table.name].took / SECOND)

    def reload_states(self) -> None:
        names, self.to_reload = self.to_reload, set()
        for table in self.among(sorted(names)):
            try:
                state = self._site.state(table.name)
            except GaplessError as error:
                self.to_reload.add(table.name)
                self.failed(table, error, time.monotonic())
                continue
            if state != table.state:
                self.has_changed = True
                self.unannounced.add(table.name)  # whoever wrote it may have crashed before announcing
            self.remember(table, state)

    def remember(self, table: ScheduledTable, state: State) -> None:
        name, table.state = table.name, state
        self._unplanned.add(name)
        if table.polled != (name in self.polled):
            self.polled = self.polled ^ {name}  # a new set, since a request may be reading the old one
        if state.spec and state.layout and not (state.spec.apart or table.polled):
            self.watched[name], self.horizons[name] = Watched(state.spec, state.bookmark), state.horizon
        elif name in self.watched:
            del self.watched[name], self.horizons[name]

    def plan(self, now: int, *, everything: bool = False) -> None:
        """Bring `due` up to date for the tables that have changed, and for the polled ones."""
        if self.lineage is None:
            return
        for table in self.among(self.all if everything else sorted(self._unplanned | self.polled)):
            spec, recent = table.passes.spec_for(table.state), table.recent
            if table.rescan_asked:
                recent = recent._replace(forced=recent.forced or rescans.POLL)
            if due := decide.due(table.state, spec, self.lineage, table.passes.poll, recent, now):
                self.due[table.name] = due
            else:
                self.due.pop(table.name, None)
                if spec.apart:  # another worker may have made the poll that it waited for
                    table.busy_since = None
                    self.unreported.discard(table.name)
        self._unplanned = set()

    def ask_for_rescan(self, table: ScheduledTable) -> None:
        table.rescan_asked = True
        self._unplanned.add(table.name)

    def begin(self, table: ScheduledTable, attempt: Attempt[Passed]) -> None:
        if table.rescan_asked:  # it stays owed if this pass fails. One that is asked for meanwhile is another.
            table.recent, table.rescan_asked = table.recent._replace(forced=table.recent.forced or rescans.POLL), False
        self.attempts[table.name] = attempt

    def collect(self, table: ScheduledTable, attempt: Attempt[Passed]) -> State | None:
        """Take note of an attempt that has ended. Returns the table's new state, if it passed."""
        if self.attempts.get(table.name) is attempt:
            del self.attempts[table.name]
        if attempt.outcome.cancelled():
            return None
        self.has_changed = True
        try:
            passed = attempt.outcome.result()
        except Exception as error:
            self._did_not_pass(table, attempt, error)
            return None
        is_read_in = table.name in self.unreported or attempt.lane is Lane.RESCANS  # a cut may have shown it already
        if table.failure or (is_read_in and not table.recent.took):
            log.info("Table %r is up to date, with %d rows.", table.name, passed.state.rows)
        if table.name in self.polled:  # it is in no cut, and may be due again already
            self.unreported.discard(table.name)
        table.recent, table.failure = Recent(took=attempt.took), None
        table.retry_at = attempt.began + 2 * attempt.took if table.polled else 0  # or a slow view is read without end
        table.tried_at, table.busy_since, table.locked_since = attempt.began, None, None
        self.unannounced.add(table.name)
        self.unacknowledged.append((table, passed))
        if passed.state.horizon >= table.state.horizon or passed.state.lineage != table.state.lineage:
            self.remember(table, passed.state)  # unless we have heard of a later pass meanwhile
        return passed.state

    def _did_not_pass(self, table: ScheduledTable, attempt: Attempt[Passed], error: Exception) -> None:
        self.to_reload.add(table.name)
        now, in_round = time.monotonic(), attempt.lane is Lane.ROUND
        if isinstance(error, PassRunningError):
            table.locked_since = table.locked_since or now
            table.retry_at = now + min(0.25, (now - table.locked_since) / 4)
            if table.state.fault or table.state.spec == table.passes.spec_for(table.state):
                self.unreported.discard(table.name)
            self._hand_over(table, None)
        elif in_round and isinstance(error, SnapshotTooOldError):
            table.busy_since = table.busy_since or now
            if now - table.busy_since > 1:  # a pass alone tries for longer, and reports a fault
                self._hand_over(table, Due(Lane.QUICK))
        elif in_round and isinstance(error, CaptureBrokenError):  # a repair may wait for locks
            self._hand_over(table, Due(Lane.QUICK))
        elif isinstance(error, LongRescanError):
            self._hand_over(table, decide.alone(table.state, error.reason))
        elif isinstance(error, StoppedError):
            self._hand_over(table, Due(Lane.RESCANS))
        else:
            self.failed(table, error, attempt.began, attempt.took)

    def _hand_over(self, table: ScheduledTable, due: Due | None) -> None:
        table.recent = table.recent._replace(handed_over=due)
        self._unplanned.add(table.name)

    def failed(self, table: ScheduledTable, error: Exception, began: float, took: float = 0.0) -> None:
        """Whatever went wrong, the table keeps its last state, and we try again."""
        now, cheap = time.monotonic(), isinstance(error, TryAgainError | ConfigError | MissingTableError)
        table.failing_since = table.failing_since if table.failure else now
        # An entry in the queue may be what fails, and a rescan reads none.
        forced = table.recent.forced or (None if cheap else rescans.AFTER_FAILURE)
        table.recent = Recent(failed=True, forced=forced, took=took)
        table.retry_at = now + decide.pause_after_failure(took, now - table.failing_since, cheap=cheap)
        table.tried_at, table.busy_since = began, None
        self.unreported.discard(table.name)
        self._unplanned.add(table.name)
        table.passes.note_fault(error)
        if table.failure != str(error):
            table.failure = str(error)
            log.warning("Table %r: %s", table.name, error, exc_info=None if isinstance(error, GaplessError) else error)

    def announce(self, before: Cut, cut: Cut, tell: sync_times.Tell) -> bool:
        """Give sync times to what a cut shows, and the one before did not. Returns whether there was any."""
        store, has_news = self._site.store, False
        self.unreported = {name for name in self.unreported if name not in cut.horizons}
        # A long poll on several tables may have slept through news, if no cut showed it when it was announced.
        is_different = cut is not before and (cut.is_late or before.is_late)
        heard_too_early = set(cut.horizons) if is_different else cut.horizons.keys() - before.horizons.keys()
        for name in sorted(self.unannounced):
            state = self.all[name].state
            try:
                is_news = sync_times.announce(store, name, state, tell)
            except GaplessError as error:  # it is announced after its next try
                self.failed(self.all[name], error, time.monotonic())
                continue
            if is_news:
                has_news = True
            elif before.horizons.get(name, 0) < max(state.changed, state.renewed) <= cut.horizons.get(name, 0):
                heard_too_early.add(name)
            self.unannounced.remove(name)
        if heard_too_early:
            store.syncs.record(min(heard_too_early), [sync_times.NEW_CUT])
        return has_news or bool(heard_too_early)

    def acknowledge(self) -> None:
        """Let go of the queues that passes have read."""
        while self.unacknowledged:
            table, passed = self.unacknowledged.pop(0)
            try:
                passed.acknowledge()
            except GaplessError as error:
                self.failed(table, error, time.monotonic())
