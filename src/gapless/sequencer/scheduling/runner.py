"""The one thread that starts passes: in the background, and for requests that need their tables fresh.

Each step asks the source whether anything was committed. If so, or if something else is due, it runs a round.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from gapless.clock import SECOND
from gapless.errors import GaplessError
from gapless.sequencer.memberships import Ledger
from gapless.sequencer.passes import Passed, Passes
from gapless.sequencer.scheduling import decide, freshness
from gapless.sequencer.scheduling.decide import Lane
from gapless.sequencer.scheduling.freshness import NO_ROUND, CutHistory, Freshness
from gapless.sequencer.scheduling.pools import Pools
from gapless.sequencer.scheduling.rounds import Round, Workshop
from gapless.sequencer.scheduling.state import Attempt, Moment, Table, Tables
from gapless.sequencer.upkeep import Upkeep
from gapless.site import Site
from gapless.store.interface import CutWriter, RoundRunningError
from gapless.store.model import Cut

log = logging.getLogger("gapless")

# Seconds between steps. While a request waits they are short, and shorter still if a look costs no round trip.
_TICK, _EAGER_TICK, _EAGER_LOCAL_TICK = 1.0, 0.012, 0.006
# Changes come in bursts, so the steps are shortest for a second after one.
_BURST_TICK, _BURST = 0.002, 1.0
_ROUND_WAIT = 0.5  # seconds, for another worker's round
_PASS_WAIT = 0.05  # seconds. A round may hold a table's lock for a moment, and another worker for hours.
_REJOIN = 0.1  # seconds between rounds that only try the tables which the last one left out
_BRIEF_FAILURE = 1.0  # seconds. Requests wait out a lock or a lost connection that lasts no longer.


@dataclass
class Request:
    """A wish that these tables have every write committed so far. A member's names its ledger too."""

    tables: frozenset[str]
    advance: bool  # whether it also needs their horizons in the present second, for a checkpoint that is a time
    rescan: bool = False
    asked: float = field(default_factory=lambda: time.monotonic())
    needed: int = NO_ROUND  # see `freshness`
    done: Future[None] = field(default_factory=Future)


class _Look(NamedTuple):
    """What the last step found. While the first three stay the same, its work still stands."""

    pulse: object
    second: int
    last_sync: int
    round: int


class Scheduler:
    def __init__(self, site: Site, passes: Iterable[Passes], *, adopt: bool = False) -> None:
        """With `adopt`, this configuration's [[members]] replace any that the store has."""
        self._site = site
        self.tables = tables = Tables(site, passes)
        self._ledgers = Ledger.all(site.config, site.store, adopt=adopt)
        self._history = CutHistory([*tables.all, *(ledger.name for ledger in self._ledgers)])
        self.freshness = Freshness(site, tables, self._history)
        self.failure: str | None = None  # why the last step failed
        self.is_starting = True  # until a step has ended with every table in a cut or reported
        self.on_news: Callable[[], object] = lambda: None  # called when this process has announced a change
        self._upkeep = Upkeep(site, tables, self._history)
        self._shop = Workshop(site, tables, self._ledgers, self._upkeep, Pools.of(site.shares.passes), self.wake)
        self._late: list[Round] = []
        self._requests: list[Request] = []
        self._look: _Look | None = None
        self._left_out = frozenset[str]()  # of our last round's first cut
        self._last_cut = self._last_sync = 0  # that the tables' states take account of
        self._last_round = self._routine_at = self._failing_since = self._burst_ends = 0.0
        self._step_began: float | None = None
        self._thread = threading.Thread(target=self._loop, name="gapless scheduler", daemon=True)

        self._changed = threading.Condition()  # guards what other threads set:
        self._new_requests: list[Request] = []
        self.listeners = 0
        self._woken = self._stopped = False

    # What other threads call

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Each pass stops at its next batch."""
        self._stopped = True
        self.wake()
        deadline = time.monotonic() + 2
        threads = [thread for pool in self._shop.pools.lanes.values() for thread in pool.close()]
        for attempt in list(self.tables.attempts.values()):
            attempt.stop.set()
        for thread in (self._thread, *threads):
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))

    def wake(self) -> None:
        with self._changed:
            self._woken = True
            self._changed.notify()

    def listen(self, more: int) -> None:
        """Count the long polls that are waiting."""
        with self._changed:
            self.listeners += more
            if self.listeners == more:
                self.wake()

    def ask(self, request: Request) -> None:
        """Its `done` is set when its tables are fresh, or there is no use in waiting for that. It never blocks."""
        request.done.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it
        look, began = self._look, self._step_began
        if look and not request.rescan and self._stands_for(look, request):
            request.needed = look.round
            request.done.set_result(None)
        elif began and request.asked - began > freshness.PATIENCE and not request.rescan:
            request.done.set_result(None)  # the source or the store is not answering
        else:
            with self._changed:
                self._new_requests.append(request)
                self._changed.notify()

    def _stands_for(self, look: _Look, request: Request) -> bool:
        site, tables, names, now = self._site, self.tables, request.tables, self._site.store.now()
        if look.second != now // SECOND or any(name in tables.due for name in names):
            return False
        if not self.freshness.is_recorded(names, look.round) or self._horizons_lag(request, now):
            return False
        try:
            if not (tables.polled >= names or (site.source.local and look.pulse == self._pulse())):
                return False
            if not self._reads_our_states(request):
                return True
            return site.store.local and look.last_sync == site.store.syncs.latest()
        except GaplessError:
            return False

    def _reads_our_states(self, request: Request) -> bool:
        """Whether it relies on our cuts or our ledgers, which lack what another process has written since."""
        return not request.advance or any(ledger.name in request.tables for ledger in self._ledgers)

    def _horizons_lag(self, request: Request, now: int) -> bool:
        ready = [table for table in self.tables.among(request.tables) if table.name not in self._left_out]
        if request.advance and any(table.lags(now) for table in ready):
            return True
        for ledger in self._ledgers:
            if ledger.name in request.tables and ledger.name not in self._left_out:
                polled = self.tables.among(ledger.served & request.tables & self.tables.polled)
                if any(table.state.horizon > ledger.state.horizon_in(table.name) for table in polled):
                    return True  # members may read it that far once a round has seen the memberships
        return not self._short_of_members([request]).keys() <= self._left_out

    def _short_of_members(self, requests: Iterable[Request]) -> dict[str, int]:
        """The tables that members ask for and that have not reached the last change of membership, with its stamp.

        Only those: otherwise each change of membership would write to every table with that owner.
        """
        return {
            table.name: ledger.state.changed
            for request in requests
            for ledger in self._ledgers
            if ledger.name in request.tables
            for table in self.tables.among(ledger.served & request.tables)
            if table.state.layout and table.state.horizon < ledger.state.changed
        }

    # The thread

    def _loop(self) -> None:
        while not self._stopped:
            with self._changed:
                new, self._new_requests, self._woken = self._new_requests, [], False
            began = Moment(time.monotonic(), self._site.store.now())
            self._step_began = self._step_began or began.ticks
            self._requests += new
            for table in self.tables.among(name for request in new if request.rescan for name in request.tables):
                self.tables.ask_for_rescan(table)
            try:
                self._step(began)
            except RoundRunningError:  # the step has not ended, so requests stop waiting if this goes on
                continue
            except Exception as error:  # every table keeps its last state, and we try again
                self._step_failed(error)
            self._step_began = None
            self._rest(time.monotonic() - began.ticks)

    def _step_failed(self, error: Exception) -> None:
        if self.failure != str(error) and not self._stopped:
            log.warning("Tables are served as they last were: %s", error, exc_info=not isinstance(error, GaplessError))
        if not self.failure:
            self._failing_since = time.monotonic()
        self.failure, self._look = str(error), None
        if time.monotonic() - self._failing_since > _BRIEF_FAILURE:
            self._release(lambda _: False)

    def _rest(self, spent: float) -> None:
        tables = self.tables
        with self._changed:
            if self.failure:
                tick = _BRIEF_FAILURE / 10 if self._requests else _TICK
            elif self.listeners and time.monotonic() < self._burst_ends:
                tick = _BURST_TICK
            elif (
                self._requests or self.listeners or self._upkeep.backlog or tables.unacknowledged or tables.has_routine
            ):
                tick = _EAGER_LOCAL_TICK if self._site.source.local else _EAGER_TICK
            else:
                tick = min([_TICK, *((table.passes.poll or math.inf) / 10 for table in tables.among(tables.polled))])
            if spent > tick / 2 and not self._requests:  # work that nobody waits for gets half of the time
                self._changed.wait_for(lambda: self._new_requests or self._stopped, min(spent, _TICK))
                tick = 0
            self._changed.wait_for(lambda: self._new_requests or self._woken, tick)

    def _step(self, began: Moment) -> None:
        tables, before = self.tables, self._look
        is_new_second = not before or before.second != began.time // SECOND
        self._collect()
        tables.acknowledge(began)
        if is_new_second or any(map(self._reads_our_states, self._requests)):
            self._hear_of_other_writers()
        tables.read_outdated(began)
        tables.plan(began.time, everything=is_new_second)
        self._start_passes_alone(began)

        pulse, upkeep = self._pulse(), self._upkeep.due(began.ticks) if is_new_second else []
        # A late round must be heard from every second, or other workers would stop waiting for it.
        if not before or before.pulse != pulse or upkeep or (is_new_second and self._late) or self._has_work(began):
            number = self._run_round(began, upkeep)
        else:
            number = before.round
        self.freshness.note_look(began, number)
        self._look = _Look(pulse, began.time // SECOND, self._last_sync, number)
        self.is_starting = bool(tables.unreported)
        if self.failure:
            self.failure = None
            log.info("The source and the store can be used again.")

        for request in self._requests:
            request.needed = min(request.needed, number)
        self._release(self._is_worth_waiting)
        if not self.listeners:  # else it would slow their answers, and the next step comes soon
            tables.acknowledge(began)
        if upkeep or self._upkeep.backlog:  # it gets as much time as the passes took, so that pruning keeps up
            self._upkeep.take_turns(upkeep, seconds=max(0.02, time.monotonic() - began.ticks))

    def _pulse(self) -> object:
        return self._site.source.pulse() if len(self.tables.polled) < len(self.tables.all) else None

    def _collect(self) -> None:
        """Take in what has ended in the background."""
        for round_ in [round_ for round_ in self._late if round_.has_outcomes]:
            self._complete(round_)
        of_rounds = {attempt for round_ in self._late for attempt in round_.passes.values()}
        for name, attempt in list(self.tables.attempts.items()):
            if attempt.outcome.done() and attempt not in of_rounds:
                self.tables.collect(self.tables.all[name], attempt)

    def _hear_of_other_writers(self) -> None:
        """Commands, and other workers' passes alone, change tables outside the rounds."""
        store = self._site.store
        if self.tables.lineage is None:  # no round yet, so every state is still to be read
            news = dict.fromkeys(self._history.tables, store.syncs.latest())
            self._history.add(store.cuts.after(0))
        else:
            news = store.syncs.tables_after(self._last_sync)
        for ledger in self._ledgers:
            if ledger.name in news:
                ledger.state = self._site.state(ledger.name)
        self._last_sync = max(news.values(), default=self._last_sync)
        self.tables.outdated.update(news)

    def _start_passes_alone(self, began: Moment) -> None:
        for name, due in self.tables.due.items():
            table = self.tables.all[name]
            if due.lane is not Lane.ROUND and name not in self.tables.attempts and self._is_ready(table):
                if not due.is_routine or table.polled:
                    table.busy_since = table.busy_since or began.ticks
                attempt = Attempt(due.lane, partial(self._pass_alone, table, due.lane))
                self.tables.begin(table, attempt)
                attempt.outcome.add_done_callback(lambda _: self.wake())
                self._shop.pools.lanes[due.lane].submit(attempt.run)

    def _pass_alone(self, table: Table, lane: Lane, stop: threading.Event) -> Passed:
        turn, forced = self._upkeep.turn(stop), table.recent.forced
        return Passed(table.passes.run(wait=_PASS_WAIT, forced=forced, quick=lane is Lane.QUICK, turn=turn))

    def _urgency(self, name: str) -> float:
        """Lowest for a table that some request needs alone, and infinite for one that none needs."""
        return min((len(request.tables) for request in self._requests if name in request.tables), default=math.inf)

    def _is_ready(self, table: Table) -> bool:
        """Whether to try a table now. One that nobody waits for is tried less often."""
        now, is_wanted = time.monotonic(), self._urgency(table.name) < math.inf
        if table.failure:
            return now >= table.retry_at and (is_wanted or now >= table.tried_at + _TICK)
        return is_wanted or now >= table.retry_at

    def _routine(self, began: Moment) -> dict[str, str]:
        """The one routine rescan, or slice of one, that a round may make."""
        for name, due in self.tables.due.items() if began.ticks >= self._routine_at else ():
            is_free = name not in self.tables.attempts and name not in self._left_out
            retry_at = self.tables.all[name].retry_at
            if due.lane is Lane.ROUND and due.reason and due.is_routine and is_free and began.ticks >= retry_at:
                return {name: due.reason}
        return {}

    def _has_work(self, began: Moment) -> bool:
        """Whether there is any for a round, though nothing was committed."""
        tables = self.tables
        if (
            tables.has_changed
            or self._routine(began)
            or any(self._horizons_lag(request, began.time) for request in self._requests)
        ):
            return True
        in_round = {name for name, due in tables.due.items() if due.lane is Lane.ROUND and not due.is_routine}
        may_rejoin = {name for name in self._left_out if name not in tables.due or tables.due[name].is_routine}
        may_rejoin -= {ledger.name for ledger in self._ledgers if not self._left_out.isdisjoint(ledger.sources)}
        for name in in_round | may_rejoin:
            attempt, table = tables.attempts.get(name), tables.all.get(name)
            is_free = not (attempt and attempt.outcome.running()) and (not table or self._is_ready(table))
            if is_free and (self._urgency(name) < math.inf or began.ticks >= self._last_round + _REJOIN):
                return True
        return False

    def _run_round(self, began: Moment, upkeep: Collection[str]) -> int:
        """Returns the number of the round whose cuts show this instant."""
        tables = self.tables
        with self._lock_rounds() as writer:
            before = self._history.last
            tables.read_outdated(began)
            tables.plan(began.time)
            self._start_passes_alone(began)
            round_ = Round(self._shop, began, before)
            round_.run(
                routine := self._routine(began),
                self._is_ready,
                self._urgency,
                may_be_late=len(self._late) < self._shop.pools.most_late,
            )
            round_.advance({*upkeep, *(name for one in self._requests if one.advance for name in one.tables)})
            round_.reserve_stamp()
            round_.go_on()
            round_.reach(self._short_of_members(self._requests))
            tables.plan(began.time)
            cut = self._record(writer, round_)
        if routine:  # it gets half of the time at most
            self._routine_at = 2 * time.monotonic() - began.ticks
        left_out = self._history.tables - tables.polled - cut.horizons.keys()
        for table in tables.among(self._left_out - left_out):
            table.busy_since = None
        self._left_out, self._last_round, tables.has_changed = left_out, began.ticks, False
        self._announce(round_, before, cut)
        self._start_passes_alone(began)
        return cut.round

    def _complete(self, round_: Round) -> None:
        """Add to a late round's cut."""
        with self._lock_rounds() as writer:
            if round_ not in self._late:
                return
            before = self._history.last
            round_.go_on()
            cut = self._record(writer, round_)
        self._announce(round_, before, cut)

    @contextmanager
    def _lock_rounds(self) -> Iterator[CutWriter]:
        """Take the lock, and hear of the cuts that other workers have recorded."""
        tables, history, store = self.tables, self._history, self._site.store
        with store.cuts.lock(_ROUND_WAIT, after=history.last.number) as writer:
            history.add(writer.newer)
            if tables.lineage not in (None, writer.lineage):  # the store has gone back in time
                history.start_again(store.cuts.after(0))
                tables.outdated.update(tables.all)
                self._late, self._last_sync = [], store.syncs.latest()
            tables.lineage = writer.lineage
            tables.note_cuts_of_others(cut for cut in history.cuts if cut.number > self._last_cut)
            self._last_cut = history.last.number
            yield writer

    def _record(self, writer: CutWriter, round_: Round) -> Cut:
        """Write a round's cut, unless the last one says the same."""
        last, now = self._history.last, self._site.store.now()
        cut = round_.cut(last, now)
        ours = {one.number: one.since if one.is_running else None for one in (*self._late, round_)}
        cut = decide.with_late_rounds(cut, last, ours, round_.take_waits(), now)
        if decide.says_the_same(cut, last):
            return last
        writer.add(cut, keep=[kept.number for kept in self._history.worth_keeping([cut])])
        return cut

    def _announce(self, round_: Round, before: Cut, cut: Cut) -> None:
        """Only once the cut has committed, so that a long poll which wakes finds the change in it."""
        self._history.add([cut])
        self._last_cut = cut.number
        self._late = [one for one in dict.fromkeys([*self._late, round_]) if one.is_running]
        self.tables.note_recorded(cut.horizons)
        if self.tables.announce(before, cut) or round_.has_news:
            self.on_news()
            self._burst_ends = time.monotonic() + _BURST

    def _release(self, is_worth_waiting: Callable[[Request], bool]) -> None:
        requests, self._requests = self._requests, []
        for request in requests:
            if is_worth_waiting(request):
                self._requests.append(request)
            else:
                request.done.set_result(None)

    def _is_worth_waiting(self, request: Request) -> bool:
        """Whether some of its tables are not ready for it, and may be soon."""
        now, patience, tables = time.monotonic(), freshness.PATIENCE, self.tables
        if now >= request.asked + 2 * patience:
            return False
        for table in tables.among(request.tables & (tables.due.keys() | self._left_out)):
            if table.tried_at < request.asked or not (table.failure or table.polled):
                if table.busy_since and now - table.busy_since < patience:
                    return True
                if table.failure and not table.busy_since and table.retry_at < now + patience / 2:
                    return True
        if self.freshness.is_recorded(request.tables, request.needed):
            return False
        failed = {table.name for table in tables.among(request.tables) if table.failure}
        failed |= {ledger.name for ledger in self._ledgers if failed & ledger.sources}
        recent = self.freshness.round_at(now - patience)
        hopeful = [name for name in request.tables - failed if self.freshness.is_recorded([name], recent)]
        return not self.freshness.is_recorded(hopeful, request.needed)
