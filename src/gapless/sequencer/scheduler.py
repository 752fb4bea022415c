"""The one thread that decides when passes run: in the background, and for requests that need their tables fresh.

Each step asks the source whether anything was committed. If so, or if something else is due, it runs a round.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from typing import NamedTuple

from gapless.clock import SECOND
from gapless.errors import GaplessError
from gapless.sequencer import schedule
from gapless.sequencer.alone import PassesAlone
from gapless.sequencer.cuts import CutHistory
from gapless.sequencer.freshness import Freshness
from gapless.sequencer.ledgers import Ledgers
from gapless.sequencer.passes import Passes
from gapless.sequencer.requests import PATIENCE, Request, Requests
from gapless.sequencer.rounds import Round
from gapless.sequencer.schedule import Due, Lane
from gapless.sequencer.tables import Moment, Table, Tables
from gapless.sequencer.upkeep import Upkeep
from gapless.site import Site
from gapless.store.interface import RoundRunningError

log = logging.getLogger("gapless")

# Seconds between steps. While a request waits they are short, and shorter still if a look costs no round trip.
_TICK, _EAGER_TICK, _EAGER_LOCAL_TICK = 1.0, 0.012, 0.006
# Changes come in bursts, so the steps are shortest for a second after one.
_BURST_TICK, _BURST = 0.002, 1.0
_LOCK_WAIT = 0.5  # seconds, for another worker's round
_BRIEF_FAILURE = 1.0  # seconds. Requests wait out a lock or a lost connection that lasts no longer.


class _Settled(NamedTuple):
    """While all this stays the same, the last step's work still stands."""

    pulse: object
    second: int
    last_sync: int
    troubled: frozenset[str]  # it does not stand for these tables


class Scheduler:
    def __init__(self, site: Site, passes: Iterable[Passes], *, adopt: bool = False) -> None:
        """With `adopt`, this configuration's [[members]] replace any that the store has."""
        self._site = site
        self.tables = Tables(site, passes)
        self._history = CutHistory(self.tables.all)
        self.freshness = Freshness(site, self.tables, self._history)
        self.ledgers = Ledgers(site, self.tables, adopt=adopt)
        self.failure: str | None = None  # why the last step failed
        self.is_starting = True  # until a step has ended with every table read in or reported
        self.on_news: Callable[[], object] = lambda: None  # called when this process has announced a change
        self._alone = PassesAlone(self.tables, site.store.now, self.wake, site.shares.passes)
        self._upkeep = Upkeep(site, self.tables, self._history)
        self._requests = Requests(self.tables)
        self._step_began: float | None = None
        self._failing_since = 0.0
        self._burst_ends = 0.0
        self._settled: _Settled | None = None
        self._last_round = Moment()  # when it began
        self._last_sync = 0
        self._thread = threading.Thread(target=self._loop, name="gapless scheduler", daemon=True)

        self._changed = threading.Condition()  # guards what other threads set:
        self._new_requests: list[Request] = []
        self._listeners = 0
        self._woken = self._stopped = False

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self.wake()
        deadline = time.monotonic() + 2
        for thread in (self._thread, *self._alone.close()):
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))

    def wake(self) -> None:
        with self._changed:
            self._woken = True
            self._changed.notify()

    def listen(self, more: int) -> None:
        """Count the long polls that are waiting."""
        with self._changed:
            self._listeners += more
            if self._listeners == more:
                self.wake()

    def is_settled(self, names: Collection[str], *, advance: bool) -> bool:
        """Whether these tables are known to be fresh as they are. It never blocks."""
        site, settled, now = self._site, self._settled, self._site.store.now()
        if not (settled and settled.second == now // SECOND and settled.troubled.isdisjoint(names)):
            return False
        try:
            if not (self.tables.polled.issuperset(names) or (site.source.local and settled.pulse == self._pulse())):
                return False
            if (advance and any(self.tables.all[name].lags(now) for name in names)) or any(self.ledgers.lagging(names)):
                return False
            if not self._reads_our_states(names, advance=advance):
                return True
            return site.store.local and settled.last_sync == site.store.syncs.latest()
        except GaplessError:
            return False

    def _reads_our_states(self, names: Collection[str], *, advance: bool) -> bool:
        """Whether a request relies on our cut or our ledgers, which lack what another process has written since."""
        return not advance or bool(self.ledgers.asked_for(names))

    def request(self, names: Collection[str], asked: float, *, advance: bool, rescan: bool) -> Future[None] | None:
        """Ask for a step that starts after now. Returns its end, or None if there is no use in waiting for that."""
        began = self._step_began
        is_stuck = began is not None and asked - began > PATIENCE  # the source or the store is not answering
        if is_stuck and not rescan:
            return None
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it
        with self._changed:
            self._new_requests.append(Request(frozenset(names), asked, advance, rescan, done))
            self._changed.notify()
        return done

    def _loop(self) -> None:
        self._upkeep.start()
        while not self._stopped:
            with self._changed:
                new, self._new_requests, self._woken = self._new_requests, [], False
            began = Moment(time.monotonic(), self._site.store.now())
            self._step_began = self._step_began or began.ticks
            self._requests.waiting += new
            for name in (name for request in new if request.rescan for name in request.tables):
                self.tables.ask_for_rescan(name)
            try:
                unfinished = self._step(began)
            except RoundRunningError:  # the step has not ended, so requests stop waiting if this goes on
                continue
            except Exception as error:  # every table keeps its last state, and we try again
                self._step_failed(error)
                unfinished = False
            self._step_began = None
            if not unfinished:
                self._rest(time.monotonic() - began.ticks)

    def _step_failed(self, error: Exception) -> None:
        if self.failure != str(error) and not self._stopped:
            log.warning("Tables are served as they last were: %s", error, exc_info=not isinstance(error, GaplessError))
        if not self.failure:
            self._failing_since = time.monotonic()
        self.failure, self._settled = str(error), None
        if time.monotonic() - self._failing_since > _BRIEF_FAILURE:
            self._requests.release()

    def _rest(self, spent: float) -> None:
        with self._changed:
            if self.failure:
                tick = _BRIEF_FAILURE / 10 if self._requests.waiting else _TICK
            elif self._listeners and time.monotonic() < self._burst_ends:
                tick = _BURST_TICK
            elif self._requests.waiting or self._listeners or self._upkeep.backlog or self.tables.unacknowledged:
                tick = _EAGER_LOCAL_TICK if self._site.source.local else _EAGER_TICK
            else:
                tick = min([_TICK, *((self.tables.all[n].passes.poll or math.inf) / 10 for n in self.tables.polled)])
            if spent > tick / 2 and not self._requests.waiting:  # work that nobody waits for gets half of the time
                self._changed.wait_for(lambda: self._new_requests or self._stopped, min(spent, _TICK))
                tick = 0
            self._changed.wait_for(lambda: self._new_requests or self._woken, tick)

    def _step(self, began: Moment) -> bool:
        """Returns whether there is more to do at once."""
        tables, before = self.tables, self._settled
        is_new_second = not before or before.second != began.time // SECOND
        self._alone.collect()
        tables.acknowledge(began)
        if is_new_second or any(self._reads_our_states(r.tables, advance=r.advance) for r in self._requests.waiting):
            self._hear_of_other_writers()
        tables.read_outdated(began)
        tables.plan(began.time, everything=is_new_second)
        due = self._dispatch(began)

        pulse, unfinished = self._pulse(), False
        upkeep = self._upkeep.due(began.ticks) if is_new_second else []
        advance = {*upkeep, *self._requests.to_advance()}
        if due or not before or before.pulse != pulse or self._needs_round(advance, began.time):
            unfinished = self._run_round(began, advance)
        else:
            self.freshness.note_check(began, self.freshness.behind)
        self.is_starting = bool(tables.unreported)
        if self.failure:
            self.failure = None
            log.info("The source and the store can be used again.")

        troubled = frozenset([*self.freshness.behind, *tables.due])
        self._settled = _Settled(object() if unfinished else pulse, began.time // SECOND, self._last_sync, troubled)
        self._requests.release(troubled)
        if not self._listeners:  # else it would slow their answers, and the next step comes soon
            tables.acknowledge(began)
        if upkeep or self._upkeep.backlog:  # it gets as much time as the passes took, so that pruning keeps up
            self._upkeep.take_turns(upkeep, seconds=max(0.02, time.monotonic() - began.ticks))
        return unfinished

    def _pulse(self) -> object:
        return self._site.source.pulse() if len(self.tables.polled) < len(self.tables.all) else None

    def _hear_of_other_writers(self) -> None:
        """Commands, and other workers' rescans, change tables outside the rounds."""
        if self.tables.lineage is None:  # no round yet, and every state is about to be read
            self._last_sync = self._site.store.syncs.latest()
            self._history.add(self._site.store.cuts.after(0))
            self.tables.outdated.update(self.tables.all)
        elif news := self._site.store.syncs.tables_after(self._last_sync):
            self._last_sync = max(news.values())
            self.tables.outdated.update(news)

    def _dispatch(self, began: Moment) -> dict[str, Due]:
        """Start what is due outside the rounds, and return what is due in one."""
        in_round = {}
        for name, due in self.tables.due.items():
            table = self.tables.all[name]
            if not self._is_ready(table):
                continue
            if due.reason not in schedule.ROUTINE or table.polled:
                table.busy_since = table.busy_since or began.ticks
            if due.lane is Lane.ROUND:
                in_round[name] = due
            else:
                self._alone.start(table, due)
        return in_round

    def _is_ready(self, table: Table) -> bool:
        """Whether to try a table now. One that nobody waits for is tried less often."""
        if table.attempt:
            return False
        now, is_wanted = time.monotonic(), self._requests.urgency(table.name) < math.inf
        if table.failure:
            return now >= table.retry_at and (is_wanted or now >= table.failed_at + _TICK)
        return is_wanted or now >= table.retry_at

    def _needs_round(self, advance: Collection[str], now: int) -> bool:
        """Whether there is work for one, though nothing was committed."""
        tables, behind = self.tables, self.freshness.behind
        may_rejoin = any(self._is_ready(tables.all[name]) for name in behind if name not in tables.due)
        horizon_lags = any(tables.all[name].lags(now) for name in advance if name not in behind)
        lagging = (table for request in self._requests.waiting for table, _ in self.ledgers.lagging(request.tables))
        members_lag = any(table.name not in behind for table in lagging)
        return bool(tables.changed) or may_rejoin or horizon_lags or members_lag

    def _run_round(self, began: Moment, advance: Collection[str]) -> bool:
        tables, history = self.tables, self._history
        with self._site.store.cuts.lock(_LOCK_WAIT, after=history.newest.number) as cuts:
            history.add(cuts.newer)
            if tables.lineage not in (None, cuts.lineage):  # the store has gone back in time
                history.start_again(self._site.store.cuts.after(0))
                tables.outdated.update(tables.all)
                self._last_sync = self._site.store.syncs.latest()
            tables.lineage, before = cuts.lineage, history.newest
            if before is not history.own:
                tables.note_passes_of_others(before.horizons)
                since_ours = history.since_own()
                caught_up = [name for name in self.freshness.behind if any(name in c.horizons for c in since_ours)]
                tables.note_rounds_of_others(caught_up, self._last_round)
            tables.read_outdated(began)
            tables.plan(began.time)
            due = self._dispatch(began)

            round_ = Round(self._site, tables, self._alone, began, before.last_slow)
            round_.run(due, advance, self._requests.urgency)
            has_news = self.ledgers.settle(round_.left_out, (r.tables for r in self._requests.waiting), began)
            tables.plan(began.time)
            cut = history.record(cuts, began.time, round_.horizons(), round_.rescans(), round_.last_slow())
        self._last_round = began
        history.adopt(cut)
        tables.note_round(round_.left_out, self.freshness.behind, began)
        # Only now, so that a long poll which wakes finds the change in the cut.
        has_news |= tables.announce(before, cut)
        self.freshness.note_check(began, round_.left_out)
        if has_news:
            self.on_news()
            self._burst_ends = time.monotonic() + _BURST
        self._dispatch(began)
        return round_.unfinished
