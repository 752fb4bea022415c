"""The threads that make passes. Unlike the standard executor's, they never hold up an exit."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from enum import Enum
from queue import SimpleQueue
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Lane(Enum):
    """Where a pass runs. Each has its own threads, so that one kind of slow work holds up no other."""

    ROUND = "rounds"
    QUICK = "quick passes"  # repairs, new settings for a small table, and polls that were quick last time
    RESCANS = "rescans"  # first reads, and the rescans of large tables that a round cannot make
    POLLS = "polls"


# They bound a process's memory, and each may hold a connection to the source and to the store.
_MOST_ALONE = {Lane.QUICK: 2, Lane.RESCANS: 2, Lane.POLLS: 3}
_MOST_LATE = 4


class Attempt(Generic[T]):
    """Work for another thread. Its `outcome` can be cancelled until it has begun, and `stop` ends it after that."""

    def __init__(self, lane: Lane, work: Callable[[threading.Event], T]) -> None:
        self.lane = lane
        self._work = work
        self.stop = threading.Event()
        self.outcome: Future[T] = Future()
        self.began = self.took = 0.0

    def run(self) -> None:
        if self.outcome.set_running_or_notify_cancel():
            self.began = time.monotonic()
            try:
                result = self._work(self.stop)
                self.took = time.monotonic() - self.began
                self.outcome.set_result(result)
            except Exception as error:
                self.took = time.monotonic() - self.began
                self.outcome.set_exception(error)


class _Job(NamedTuple):
    work: Callable[[], None]
    if_dropped: Callable[[], None]


class Pools:
    def __init__(self, most_passes: int) -> None:
        """`most_passes` is how many there are connections for. One of those is always left to the quick rounds."""
        self.most_late = min(_MOST_LATE, (most_passes - 1) // 2)  # rounds at once that go on in the background
        spare, wanted = most_passes - 1 - self.most_late, sum(_MOST_ALONE.values())
        # Beside the late rounds: a quick one, its ledger, and a pass that has been told to stop.
        self._sizes = {Lane.ROUND: self.most_late + 3}
        if spare < len(_MOST_ALONE):  # the lanes must share
            self._sizes[Lane.RESCANS] = spare
        else:
            self._sizes |= {lane: max(1, most * spare // wanted) for lane, most in _MOST_ALONE.items()}
        self._queues = {lane: SimpleQueue[_Job | None]() for lane in self._sizes}
        self._threads = {lane: list[threading.Thread]() for lane in self._sizes}
        self._idle = {lane: threading.Semaphore(0) for lane in self._sizes}
        self._closed = False
        self._closing = threading.Lock()  # so that no job is queued behind the end

    def submit(self, lane: Lane, work: Callable[[], None], if_dropped: Callable[[], None] = lambda: None) -> None:
        """One of the two is called, and must not raise. A lane's threads start as they are needed."""
        lane = lane if lane in self._sizes else Lane.RESCANS
        with self._closing:
            if self._closed:
                if_dropped()
                return
            self._queues[lane].put(_Job(work, if_dropped))
        if not self._idle[lane].acquire(blocking=False) and len(self._threads[lane]) < self._sizes[lane]:
            thread = threading.Thread(target=self._work, args=[lane], name=f"gapless {lane.value}", daemon=True)
            self._threads[lane].append(thread)
            thread.start()

    def _work(self, lane: Lane) -> None:
        while job := self._queues[lane].get():
            (job.if_dropped if self._closed else job.work)()
            del job  # an idle thread must not keep its last snapshot or error alive
            self._idle[lane].release()
        self._queues[lane].put(None)

    def close(self) -> list[threading.Thread]:
        """Drop the work that has not begun. Returns the threads, to wait for."""
        with self._closing:
            self._closed = True
        for queue in self._queues.values():
            queue.put(None)
        return [thread for threads in self._threads.values() for thread in threads]
