"""Passes outside the rounds: long rescans, polls and repairs. Each reads a snapshot of its own."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from gapless.clock import Clock
from gapless.sequencer import schedule
from gapless.sequencer.passes import Passed
from gapless.sequencer.pools import ThreadPool
from gapless.sequencer.schedule import Due, Lane
from gapless.sequencer.tables import Attempt, Moment, Table, Tables
from gapless.source.interface import CaptureBrokenError, SnapshotOutdatedError

# Threads in each pool. They bound a process's memory, and each may hold a connection to the source and to the store.
THREADS = {Lane.ROUND: 4, Lane.QUICK: 2, Lane.RESCANS: 2, Lane.POLLS: 4}
_MOST_FROM_ROUNDS = 2  # passes at once that outlast their round. One more is stopped, and starts among the rescans.

_LOCK_WAIT = 0.05  # seconds. A round may hold the table's lock for a moment, and another worker for hours.


def _make_pools(spare: int) -> dict[Lane, ThreadPool]:
    """Pools that together run at most `spare` passes outside the rounds."""
    pools = {Lane.ROUND: ThreadPool(Lane.ROUND.value, THREADS[Lane.ROUND])}
    lanes = [lane for lane in THREADS if lane is not Lane.ROUND]
    if spare < len(lanes):
        return pools | dict.fromkeys(lanes, ThreadPool("passes alone", spare))
    for done, lane in enumerate(lanes):
        size = min(THREADS[lane], spare // (len(lanes) - done))
        pools[lane], spare = ThreadPool(lane.value, size), spare - size
    return pools


class PassesAlone:
    def __init__(self, tables: Tables, now: Clock, wake: Callable[[], None], most_passes: int) -> None:
        """`most_passes` is how many there are connections for. One of those is always left to the rounds."""
        spare = most_passes - 1
        self.pools = _make_pools(spare)
        in_pools = sum(size for lane, size in THREADS.items() if lane is not Lane.ROUND)
        self.most_from_rounds = max(0, min(_MOST_FROM_ROUNDS, spare - in_pools))
        self._tables = tables
        self._now = now
        self._wake = wake
        self._ended: SimpleQueue[tuple[Table, Attempt]] = SimpleQueue()
        self.attempts: set[Attempt] = set()  # that have not been collected

    def start(self, table: Table, due: Due) -> None:
        if table.rescan_asked:  # it stays owed if this pass fails. One that is asked for meanwhile is another.
            table.recent, table.rescan_asked = table.recent._replace(forced=schedule.REQUESTED), False
        forced, quick = table.recent.forced, due.lane is Lane.QUICK

        def run(attempt: Attempt) -> Passed:
            attempt.began = Moment(time.monotonic(), self._now())
            return Passed(table.passes.run(wait=_LOCK_WAIT, forced=forced, quick=quick, stop=attempt.stop))

        self.follow(table, Attempt(self.pools[due.lane], run, due, Moment(time.monotonic(), self._now())))

    def follow(self, table: Table, attempt: Attempt) -> None:
        """Wake the scheduler when this attempt has ended."""

        def ended(_: object) -> None:
            self._ended.put((table, attempt))
            self._wake()

        table.attempt = attempt
        self.attempts.add(attempt)
        attempt.outcome.add_done_callback(ended)

    def collect(self) -> None:
        """Take note of the attempts that have ended."""
        while not self._ended.empty():
            table, attempt = self._ended.get()
            self.attempts.remove(attempt)
            if table.attempt is attempt:
                table.attempt = None
            if attempt.outcome.cancelled():
                continue
            self._tables.outdated.add(table.name)
            try:
                passed = attempt.outcome.result()
            except Exception as error:
                if attempt.due.lane is Lane.ROUND and isinstance(error, CaptureBrokenError | SnapshotOutdatedError):
                    # It began in a round, so it could neither repair capture nor take another snapshot.
                    self._tables.hand_over(table, Due(Lane.QUICK))
                else:
                    self._tables.did_not_pass(table, error, attempt.began)
                continue
            self._tables.succeeded(table, passed, attempt.began)
            self._tables.changed.add(table.name)
            table.completed = attempt.began
            if table.polled:  # so that a view which is slower than its schedule is not read all the time
                table.retry_at = 2 * time.monotonic() - attempt.began.ticks

    def close(self) -> list[threading.Thread]:
        """Stop every pass at its next batch. Returns the threads, to wait for."""
        threads = [thread for pool in set(self.pools.values()) for thread in pool.close()]
        for attempt in list(self.attempts):
            attempt.stop.set()
        return threads
