"""What the scheduler knows of each table between rounds. Only its thread changes this; requests read it."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from gapless.clock import SECOND
from gapless.config.members import is_hidden
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.sequencer import horizon, schedule, syncs
from gapless.sequencer.passes import LongRescanError, Passed, Passes, StoppedError
from gapless.sequencer.pools import ThreadPool
from gapless.sequencer.schedule import Due, Lane, Recent
from gapless.site import Site
from gapless.source.interface import Watched
from gapless.source.plan import MissingTableError
from gapless.store.interface import PassRunningError
from gapless.store.model import Cut, State

log = logging.getLogger("gapless")


class Moment(NamedTuple):
    ticks: float = 0.0  # by the monotonic clock, to compare with when a request came
    time: int = 0  # by the store's clock, to tell a client


class Attempt:
    """A pass that has been handed to a pool of threads."""

    def __init__(self, pool: ThreadPool, run: Callable[["Attempt"], Passed], due: Due, began: Moment) -> None:
        self.due = due
        self.began = began
        self.stop = threading.Event()
        self.outcome = pool.submit(partial(run, self))

    def is_waiting(self) -> bool:
        return not (self.outcome.running() or self.outcome.done())


@dataclass
class Table:
    passes: Passes
    state: State
    upkeep_at: float
    recent: Recent = field(default_factory=Recent)
    attempt: Attempt | None = None  # a pass outside the rounds, waiting or running
    rescan_asked: bool = False
    last_turn: float = 0.0  # when a round last began a pass over it
    was_slow: bool = False  # whether its passes in rounds are, as far as the last one shows
    completed: Moment = field(default_factory=Moment)  # up to when a pass outside our own rounds has brought it
    busy_since: float | None = None  # since when it has needed a pass, and has neither had one nor failed
    retry_at: float = 0.0
    failure: str | None = None
    failed_at: float = 0.0  # when the pass that failed began

    @property
    def name(self) -> str:
        return self.passes.table

    @property
    def polled(self) -> bool:
        return self.passes.spec_for(self.state).polled

    def lags(self, now: int) -> bool:
        """Whether its horizon is not in the present second, and could be moved there."""
        if is_hidden(self.name):  # no client has a checkpoint in it
            return False
        return bool(self.state.layout and not self.failure and horizon.idle(self.state, now, SECOND) is not self.state)


class Tables:
    """The tables, with indexes that let a round leave the idle ones untouched."""

    def __init__(self, site: Site, passes: Iterable[Passes]) -> None:
        self._site = site
        self.all = {one.table: Table(one, State(), upkeep_at=0.0) for one in passes}
        for place, table in enumerate(self.all.values(), 1):  # spread out, so that their turns do not come together
            table.upkeep_at = time.monotonic() + self.upkeep_period(table) * place / len(self.all)
        self.lineage: str | None = None  # the store's, as the last round saw it
        self.polled = {name for name, table in self.all.items() if table.polled}
        self.watched: dict[str, Watched] = {}  # those with triggers that have been read in
        self.horizons: dict[str, int] = {}  # of the same
        self.due: dict[str, Due] = {}
        self.outdated = set(self.all)  # their states must be read again
        self.changed: set[str] = set()  # since the last round
        self.unreported = set(self.all)  # neither brought up to date yet, nor known to be at fault
        self._unannounced: set[str] = set()
        self.unacknowledged: list[tuple[Table, Passed]] = []
        self._unplanned: set[str] = set()

    def upkeep_period(self, table: Table) -> float:
        return schedule.upkeep_period(table.passes.spec, self._site.config.snapshot_ttl, len(self.all))

    def note_passes_of_others(self, horizons: Mapping[str, int]) -> None:
        self.outdated.update(name for name, horizon in horizons.items() if horizon > self.horizons.get(name, 0))

    def note_rounds_of_others(self, names: Iterable[str], after: Moment) -> None:
        """These tables were left out of our last round, and were in another worker's that began `after` it.

        That spares each worker a pass of its own over a slow table. Members need more of a round: see `ledgers`.
        """
        for table in (self.all[name] for name in names if name not in self.due):
            if not (is_hidden(table.name) or table.passes.spec.ledger):
                table.completed, table.busy_since = max(table.completed, after), None

    def read_outdated(self, began: Moment) -> None:
        names, self.outdated = self.outdated, set()
        for table in (self.all[name] for name in names if name in self.all):
            try:
                state = self._site.state(table.name)
            except GaplessError as error:
                self.outdated.add(table.name)
                self.failed(table, error, began)
                continue
            if state != table.state:
                self.changed.add(table.name)
                self._unannounced.add(table.name)  # whoever wrote it may have crashed before announcing
            self.remember(table, state)

    def remember(self, table: Table, state: State) -> None:
        name, table.state = table.name, state
        table.passes.note_in_force(state)
        self._unplanned.add(name)
        if table.polled != (name in self.polled):
            self.polled = self.polled ^ {name}  # a new set, since a request may be reading the old one
        if state.spec and state.layout and not (state.spec.polled or table.polled):
            self.watched[name], self.horizons[name] = Watched(state.spec, state.bookmark), state.horizon
        elif name in self.watched:
            del self.watched[name], self.horizons[name]

    def plan(self, now: int, *, everything: bool = False) -> None:
        """Bring `due` up to date for the tables that have changed, and for the polled ones."""
        if self.lineage is None:
            return
        for name in self.all if everything else self._unplanned | self.polled:
            table = self.all[name]
            spec, recent = table.passes.spec_for(table.state), table.recent
            if table.rescan_asked:
                recent = recent._replace(forced=schedule.REQUESTED)
            if due := schedule.due(table.state, spec, self.lineage, table.passes.poll, recent, now):
                self.due[name] = due
            else:
                was_due = self.due.pop(name, None)
                if was_due and (spec.polled or was_due.reason in schedule.ROUTINE):
                    table.busy_since = None  # another worker may have made the pass that it waited for
                if spec.polled:
                    self.unreported.discard(name)
        self._unplanned = set()

    def ask_for_rescan(self, name: str) -> None:
        self.all[name].rescan_asked = True
        self._unplanned.add(name)

    def hand_over(self, table: Table, due: Due | None) -> None:
        table.recent = table.recent._replace(handed_over=due)
        self._unplanned.add(table.name)

    def succeeded(self, table: Table, passed: Passed, began: Moment) -> None:
        if table.failure or table.name in self.unreported:
            log.info("Table %r is up to date, with %d rows.", table.name, passed.state.rows)
        table.recent = Recent(was_quick=time.monotonic() - began.ticks < 1)
        table.failure, table.busy_since, table.retry_at = None, None, 0.0
        self.unreported.discard(table.name)
        self._unannounced.add(table.name)
        self.unacknowledged.append((table, passed))
        self.remember(table, passed.state)

    def note_round(self, left_out: Collection[str], left_out_before: Collection[str], began: Moment) -> None:
        for table in (self.all[name] for name in left_out_before if name not in left_out):
            table.busy_since = None
        for table in (self.all[name] for name in left_out):
            if not table.failure:
                table.busy_since = table.busy_since or began.ticks
        self.unreported -= {name for name in self.unreported if name in self.watched and name not in left_out}
        self.changed.clear()

    def announce(self, before: Cut, cut: Cut) -> bool:
        """Give sync times to what a round's cut shows, and the one before did not. Returns whether there was any."""
        store, has_news = self._site.store, False
        # A long poll on several tables may have slept through these, since no cut showed them when they were announced.
        heard_too_early = cut.horizons.keys() - before.horizons.keys()
        for name in sorted(self._unannounced):
            state = self.all[name].state
            if syncs.announce(store, name, state):
                has_news = True
            elif before.horizons.get(name, 0) < max(state.changed, state.renewed) <= cut.horizons.get(name, 0):
                heard_too_early.add(name)
            self._unannounced.remove(name)
        if heard_too_early:
            store.syncs.record(min(heard_too_early), [syncs.NEW_CUT])
        return has_news or bool(heard_too_early)

    def acknowledge(self, began: Moment) -> None:
        """Let go of the queues that passes have read."""
        while self.unacknowledged:
            table, passed = self.unacknowledged.pop(0)
            try:
                passed.acknowledge()
            except GaplessError as error:
                self.did_not_pass(table, error, began)

    def did_not_pass(self, table: Table, error: Exception, began: Moment) -> None:
        if isinstance(error, PassRunningError):
            self._wait_for_other_worker(table)
        elif isinstance(error, LongRescanError):
            self.hand_over(table, Due(Lane.QUICK if schedule.is_small(table.state) else Lane.RESCANS, error.reason))
        elif isinstance(error, StoppedError):
            self.hand_over(table, Due(Lane.RESCANS))
        else:
            self.failed(table, error, began)
            table.passes.note_fault(
                error if isinstance(error, GaplessError) else GaplessError(f"A pass met {error!r}.")
            )

    def _wait_for_other_worker(self, table: Table) -> None:
        now, state = time.monotonic(), table.state
        table.busy_since = table.busy_since or now
        table.retry_at = now + min(0.25, (now - table.busy_since) / 4)
        if state.fault or state.spec == table.passes.spec_for(state):
            self.unreported.discard(table.name)
        self.outdated.add(table.name)
        self.hand_over(table, None)

    def failed(self, table: Table, error: Exception, began: Moment) -> None:
        """Whatever went wrong, the table keeps its last state, and we try again."""
        now, transient = time.monotonic(), isinstance(error, TryAgainError)
        cheap = transient or isinstance(error, ConfigError | MissingTableError)
        # An entry in the queue may be what fails, and a rescan reads none.
        forced = table.recent.forced or (None if transient else schedule.AFTER_FAILURE)
        table.recent = Recent(failed=True, forced=forced, was_quick=now - began.ticks < 1)
        table.retry_at = now + schedule.pause_after_failure(now - began.ticks, cheap=cheap)
        table.failed_at, table.busy_since = began.ticks, None
        self.unreported.discard(table.name)
        self._unplanned.add(table.name)
        if table.failure != str(error):
            table.failure = str(error)
            log.warning("Table %r: %s", table.name, error, exc_info=None if isinstance(error, GaplessError) else error)
