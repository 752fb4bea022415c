"""The one thread that starts passes: in the background, and for requests that need their tables fresh.

Each step asks the source whether anything was committed. If so, or if something else is due, it runs a round.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from gapless.clock import SECOND
from gapless.errors import GaplessError
from gapless.sequencer.cuts import CutHistory
from gapless.sequencer.ledger_writer import Ledger
from gapless.sequencer.maintenance.cleaner import Cleaner
from gapless.sequencer.passes.table import Passed, Passes
from gapless.sequencer.pools import Attempt, Lane, Pools
from gapless.sequencer.scheduling import decide, freshness
from gapless.sequencer.scheduling.freshness import Freshness
from gapless.sequencer.scheduling.requests import Request, Requests
from gapless.sequencer.scheduling.rounds import Round, Workshop
from gapless.sequencer.scheduling.state import Moment, ScheduledTable, ScheduledTables
from gapless.sequencer.sync_times import Tell
from gapless.site import Site
from gapless.store.interface import CutWriter, RoundRunningError
from gapless.store.model import Cut

log = logging.getLogger("gapless")

_TICK = 1.0  # seconds between steps. While a request waits, they come as often as the source can bear.
# Changes come in bursts, so the steps are shortest for a second after one.
_BURST_TICK, _BURST = 0.002, 1.0
_ROUND_WAIT = 0.5  # seconds, for another worker's round
_PASS_WAIT = 0.05  # seconds. A round may hold a table's lock for a moment, and another worker for hours.
_REJOIN = 0.1  # seconds between rounds that only try the tables which the last one left out
_BRIEF_FAILURE = 1.0  # seconds. Requests wait out a lock or a lost connection that lasts no longer.


class _Look(NamedTuple):
    """What the last step found. While the first three stay the same, its work still stands."""

    pulse: object
    second: int
    last_sync: int
    round: int


class Scheduler:
    def __init__(self, site: Site, passes: Iterable[Passes], ledgers: list[Ledger]) -> None:
        self._site = site
        self.tables = tables = ScheduledTables(site, passes)
        self._ledgers = ledgers
        self._history = CutHistory([*tables.all, *(ledger.name for ledger in self._ledgers)])
        self.freshness = Freshness(site, tables, self._history)
        self.failure: str | None = None  # why the last step failed
        self.on_news: Callable[[], object] = lambda: None  # called when a change may have been announced
        self.tell: Tell = lambda *_: None  # called with what this process is about to announce
        self._cleaner = Cleaner(site, tables, self._history)
        self._requests = Requests(tables, self._ledgers, self.freshness)
        pools = Pools(site.shares.passes)
        self._shop = Workshop(site, tables, self._ledgers, self._requests, self._cleaner, pools, self.wake)
        self._late: list[Round] = []
        self._look: _Look | None = None
        self._left_out = frozenset[str]()  # of our last round's first cut
        self._last_cut = self._last_sync = 0  # that the tables' states take account of
        self._last_round = self._routine_at = self._failing_since = self._burst_ends = 0.0
        self._step_began: float | None = None
        self._captured = [table.passes.spec for table in tables.all.values() if not table.polled]
        self._is_told = False  # whether the source will say when there is work
        self._hears_of_commits = False  # by that or by its pulse, and nothing else is going on
        self._commit_heard_at = -math.inf
        self._thread = threading.Thread(target=self._loop, name="gapless scheduler", daemon=True)

        self._changed = threading.Condition()  # guards what other threads set:
        self._new_requests: list[Request] = []
        self.listeners = 0
        self._woken = self.is_stopped = False

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Each pass stops at its next batch, and no request waits any longer."""
        self.is_stopped = True
        self.wake()
        deadline = time.monotonic() + 2
        threads = self._shop.pools.close()
        for attempt in list(self.tables.attempts.values()):
            attempt.stop.set()
        for thread in (self._thread, *threads):
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))

    def wake(self) -> None:
        with self._changed:
            self._woken = True
            self._changed.notify()

    def _on_commit(self) -> None:
        if self.listeners:
            self.wake()
            self._expect_news()

    def _expect_news(self) -> None:
        was_quiet, self._commit_heard_at = self.is_quiet, time.monotonic()
        if was_quiet:  # another worker may be the one to publish it
            self.on_news()

    @property
    def is_quiet(self) -> bool:
        """Whether no process is likely to have news before `on_news` is next called."""
        return self._hears_of_commits and time.monotonic() > self._commit_heard_at + _BURST

    def listen(self, more: int, tables: Iterable[str] = ()) -> None:
        """Count the long polls that are waiting, and those on each of these tables."""
        with self._changed:
            self._requests.listeners.update(dict.fromkeys(tables, more))
            self.listeners += more
            if self.listeners == more:
                self.wake()

    def ask(self, request: Request) -> None:
        """Its `done` is set when its tables are fresh, or there is no use in waiting for that. It never blocks."""
        request.done.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it
        look, began = self._look, self._step_began
        if look and not (request.rescan or request.new_round) and self._stands_for(look, request):
            request.needed = look.round
            request.done.set_result(None)
        elif self.is_stopped or (began and request.asked - began > freshness.PATIENCE and not request.rescan):
            request.done.set_result(None)  # the source or the store is not answering
        else:
            with self._changed:
                self._new_requests.append(request)
                self._changed.notify()

    def _stands_for(self, look: _Look, request: Request) -> bool:
        store, names, now = self._site.store, request.tables, self._site.store.now()
        if look.second != now // SECOND or any(name in self.tables.due for name in names):
            return False
        is_recorded = self.freshness.is_recorded(names, look.round)
        if not is_recorded or self._requests.horizons_lag(request, self._left_out, now):
            return False
        try:
            if self._reads_our_states(request) and not (store.local and look.last_sync == store.syncs.latest()):
                return False
            is_polled = look.pulse is None or self.tables.polled >= names
            return is_polled or look.pulse == self._site.source.quick_pulse()
        except GaplessError:
            return False

    def _reads_our_states(self, request: Request) -> bool:
        """Whether it relies on our cuts or our ledgers, which lack what another process has written since."""
        return not request.move_horizons or bool(self._requests.ledgers_of(request))

    def _loop(self) -> None:
        self._site.source.listen(self._captured, self._on_commit)
        while not self.is_stopped:
            with self._changed:
                new, self._new_requests, self._woken = self._new_requests, [], False
            began = Moment(time.monotonic(), self._site.store.now())
            self._step_began = self._step_began or began.ticks
            self._requests.waiting += new
            for table in self.tables.among(name for request in new if request.rescan for name in request.tables):
                if table.polled:
                    self.tables.ask_for_rescan(table)
            try:
                self._step(began)
            except RoundRunningError:  # the step has not ended, so requests stop waiting if this goes on
                continue
            except Exception as error:  # every table keeps its last state, and we try again
                self._step_failed(error)
            self._step_began = None
            self._rest(time.monotonic() - began.ticks)
            self._wait_for_a_commit()
        self._requests.waiting += self._new_requests
        self._requests.release(None)

    def _step_failed(self, error: Exception) -> None:
        if self.failure != str(error) and not self.is_stopped:
            log.warning("Tables are served as they last were: %s", error, exc_info=not isinstance(error, GaplessError))
        if not self.failure:
            self._failing_since = time.monotonic()
        self.failure, self._look = str(error), None
        if time.monotonic() - self._failing_since > _BRIEF_FAILURE:
            self._requests.release(None)

    def _rest(self, spent: float) -> None:
        tables, is_awaited = self.tables, bool(self._requests.waiting)
        has_more = self._cleaner.backlog or tables.unacknowledged or next(tables.routine_rescans(), None)
        is_busy = is_awaited or has_more or self.failure or self._late or self._left_out
        self._is_told = self._site.source.listen(self._captured, self._on_commit) and not is_busy
        self._hears_of_commits = self._is_told or not (is_busy or tables.polled or self._site.config.poll)
        polls = [self._site.config.poll, *(table.passes.poll for table in tables.among(tables.polled))]
        idle_tick = min([_TICK, *(poll / 10 for poll in polls if poll)])
        with self._changed:
            if self.failure:
                tick = _BRIEF_FAILURE / 10 if is_awaited else _TICK
            elif self.listeners and time.monotonic() < self._burst_ends:
                tick = _BURST_TICK
            elif is_awaited or self.listeners or has_more:
                tick = self._site.source.pulse_interval
            else:
                tick = idle_tick
            if spent > tick / 2 and not is_awaited:  # work that nobody waits for gets half of the time
                self._changed.wait_for(lambda: self._new_requests or self.is_stopped, min(spent, _TICK))
                tick = 0
            self._changed.wait_for(lambda: self._new_requests or self._woken, idle_tick if self._is_told else tick)

    def _wait_for_a_commit(self) -> None:
        """Long polls need many pulses a second. With nothing else going on, one step a second is enough beside them."""
        source, look = self._site.source, self._look
        while look and self.listeners and self.is_quiet and not self._is_told:
            if self._new_requests or self._woken or look.second != self._site.store.now() // SECOND:
                return
            self._step_began = began = time.monotonic()
            try:
                if source.pulse() != look.pulse:
                    return
            except Exception:  # the step will meet it again, and report it
                return
            self._step_began, pause = None, max(source.pulse_interval, time.monotonic() - began)
            with self._changed:
                self._changed.wait_for(lambda: self._new_requests or self._woken, pause)

    def _step(self, began: Moment) -> None:
        tables, before = self.tables, self._look
        is_new_second = not before or before.second != began.time // SECOND
        self._collect()
        tables.acknowledge()
        if is_new_second or any(map(self._reads_our_states, self._requests.waiting)):
            self._hear_of_other_writers()
        tables.reload_states()
        self._start_passes_alone(began, everything=is_new_second)

        pulse, to_clean = self._pulse(), self._cleaner.due(began.ticks) if is_new_second else []
        if self.listeners and not self._is_told and before and before.pulse != pulse:
            self._expect_news()
        # A late round must be heard from every second, or other workers would stop waiting for it.
        is_quiet = before and before.pulse == pulse and not to_clean and not (is_new_second and self._late)
        number = before.round if before and is_quiet and not self._has_work(began) else self._run_round(began, to_clean)
        poll = self._history.poll if self._site.config.poll else None
        self.freshness.note_look(began._replace(time=poll.time) if poll else began, number)
        self._look = _Look(pulse, began.time // SECOND, self._last_sync, number)
        if self.failure:
            self.failure = None
            log.info("The source and the store can be used again.")

        for request in self._requests.waiting:
            if not (request.rescan and poll and poll.began != began.time):  # which waits for a poll
                request.needed = min(request.needed, number)
        self._requests.release(began)
        if not self.listeners:  # else it would slow their answers, and the next step comes soon
            tables.acknowledge()
        if to_clean or self._cleaner.backlog:  # it gets as much time as the passes took, so that pruning keeps up
            self._cleaner.take_turns(to_clean, seconds=max(0.02, time.monotonic() - began.ticks))

    def _pulse(self) -> object:
        is_all_polled = self._site.config.poll or len(self.tables.polled) == len(self.tables.all)
        return None if is_all_polled else self._site.source.pulse()

    def _poll_is_due(self, began: Moment) -> bool:
        """It comes early at a start, after a PATCH, and for a table that only a poll can bring back."""
        if not (interval := self._site.config.poll):
            return False
        tables, last = self.tables, self._history.last
        is_asked = any(request.rescan and request.needed == freshness.NO_ROUND for request in self._requests.waiting)
        busy = {*tables.awaiting_pass_alone(), *tables.attempts, *decide.resting(last, began.time)}
        busy.update(last.waiting if decide.alive(last, began.time) else ())
        unpolled = self._unpolled(self._left_out - busy)
        if not tables.unreported.isdisjoint(unpolled):  # just read in, so there is no earlier instant to serve
            return True
        is_behind = any(not table.failure for table in tables.among(unpolled)) or self._is_any_held_up(began.time)
        is_wanted = not self._look or is_asked or is_behind or self._routine_rescan(began.ticks)
        return decide.poll_is_due(self._history.poll, 0 if is_wanted else interval, began.time)

    def _is_any_held_up(self, now: int) -> bool:
        """Whether a table in a late round stands behind a much slower one, and no later poll could have taken it."""
        last, poll = self._history.last, self._history.poll
        for late in self._late:
            for table in self.tables.among(name for name, attempt in late.attempts.items() if not attempt.began):
                had_offer = poll and poll.round > late.number and not decide.must_wait(table.name, last, poll.began)
                if not (had_offer or decide.must_wait(table.name, last, now)):
                    return True
        return False

    def _unpolled(self, names: Iterable[str]) -> set[str]:
        watched = self.tables.among(self.tables.watched.keys() & names)
        return {table.name for table in watched if not self._history.is_as_polled(table.name, table.state)}

    def _collect(self) -> None:
        """Take in what has ended in the background."""
        for round_ in [round_ for round_ in self._late if round_.has_outcomes]:
            with self._lock_rounds() as writer:
                if round_ not in self._late:
                    break
                before = self._history.last
                round_.go_on()
                cut = self._record(writer, round_)
            self._announce(round_, before, cut)
        of_rounds = {attempt for round_ in self._late for attempt in round_.attempts.values()}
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
                ledger.load()
        self._last_sync = max(news.values(), default=self._last_sync)
        self.tables.to_reload.update(news)

    def _start_passes_alone(self, began: Moment, *, everything: bool = False) -> None:
        self.tables.plan(began.time, everything=everything)
        if self._late and not self._shop.pools.most_late:  # it has borrowed their connection
            return
        for name, due in self.tables.due.items():
            table = self.tables.all[name]
            if due.lane is not Lane.ROUND and name not in self.tables.attempts and self._requests.is_ready(table):
                if not due.is_routine or table.polled:
                    table.busy_since = table.busy_since or began.ticks
                attempt = Attempt(due.lane, partial(self._pass_alone, table, due.lane))
                self.tables.begin(table, attempt)
                attempt.outcome.add_done_callback(lambda _: self.wake())
                self._shop.pools.submit(due.lane, attempt.run)

    def _pass_alone(self, table: ScheduledTable, lane: Lane, stop: threading.Event) -> Passed:
        turn, forced = self._cleaner.turn(stop), table.recent.forced
        return Passed(table.passes.run(wait=_PASS_WAIT, forced=forced, quick=lane is Lane.QUICK, turn=turn))

    def _routine_rescan(self, now: float) -> dict[str, str]:
        """The one that the next round may make, if any."""
        for table, reason in self.tables.routine_rescans():
            if now >= max(self._routine_at, table.retry_at) and table.name not in self._left_out:
                return {table.name: reason}
        return {}

    def _has_work(self, began: Moment) -> bool:
        """Whether there is any for a round, though nothing was committed."""
        tables, requests, left_out = self.tables, self._requests, self._left_out
        if tables.has_changed or self._routine_rescan(began.ticks) or self._poll_is_due(began):
            return True
        if any(request.new_round and request.needed == freshness.NO_ROUND for request in requests.waiting):
            return True
        if any(requests.horizons_lag(request, left_out, began.time) for request in requests.waiting):
            return True
        behind = left_out | {name for name, due in tables.due.items() if not due.is_routine}
        blocked = {ledger.name for ledger in self._ledgers if not left_out.isdisjoint(ledger.sources)}
        for name in behind - blocked - tables.awaiting_pass_alone():
            attempt, table = tables.attempts.get(name), tables.all.get(name)
            is_free = not (attempt and attempt.outcome.running()) and (not table or requests.is_ready(table))
            if is_free and (requests.urgency(name) < math.inf or began.ticks >= self._last_round + _REJOIN):
                return True
        return False

    def _run_round(self, began: Moment, to_clean: Collection[str]) -> int:
        """Returns the number of the round whose cuts show this instant."""
        tables = self.tables
        with self._lock_rounds() as writer:
            tables.reload_states()
            self._start_passes_alone(began)
            before, routine = self._history.last, self._routine_rescan(began.ticks)
            round_ = Round(self._shop, began, before)
            if not self._site.config.poll or self._poll_is_due(began):
                round_.read(routine, self._may_be_late, self._history.poll)
            else:
                round_.repeat(self._history.poll, self._unpolled(tables.all))
            round_.settle(to_clean)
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

    def _may_be_late(self) -> bool:
        """With no connection set aside for late rounds, one may use that of the passes alone while it is free."""
        is_free = all(one.lane is Lane.ROUND or one.outcome.done() for one in self.tables.attempts.values())
        return len(self._late) < (self._shop.pools.most_late or int(is_free))

    @contextmanager
    def _lock_rounds(self) -> Iterator[CutWriter]:
        """Take the lock, and hear of the cuts that other workers have recorded."""
        tables, history, store = self.tables, self._history, self._site.store
        with store.cuts.lock(_ROUND_WAIT, after=history.last.number) as writer:
            history.add(writer.newer)
            if tables.lineage not in (None, writer.lineage):  # the store has gone back in time
                history.start_again(store.cuts.after(0))
                tables.to_reload.update(tables.all)
                self._late, self._last_sync = [], store.syncs.latest()
            tables.lineage = writer.lineage
            tables.note_cuts_of_others(cut for cut in history.cuts if cut.number > self._last_cut)
            self._last_cut = history.last.number
            yield writer

    def _record(self, writer: CutWriter, round_: Round) -> Cut:
        """Write a round's cut, unless the last one says the same."""
        last, now = self._history.last, self._site.store.now()
        cut, waits = round_.cut(last, now)
        ours = {one.number: one.since if one.is_running else None for one in (*self._late, round_)}
        cut = decide.with_late_rounds(cut, last, ours, waits, now)
        if decide.says_the_same(cut, last):
            return last
        writer.add(cut, keep=[kept.number for kept in self._history.worth_keeping([cut])])
        return cut

    def _announce(self, round_: Round, before: Cut, cut: Cut) -> None:
        """Only once the cut has committed, so that a long poll which wakes finds the change in it."""
        self._history.add([cut])
        self._last_cut = cut.number
        self._late = [one for one in dict.fromkeys([*self._late, round_]) if one.is_running]
        if round_.has_news:  # its ledger has announced that already
            self.on_news()
        if self.tables.announce(before, cut, self.tell) or round_.has_news:
            self._burst_ends = time.monotonic() + _BURST
        self.on_news()  # even with none of our own: the round before may have been another worker's
