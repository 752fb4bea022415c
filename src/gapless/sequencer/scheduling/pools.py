"""Bounded pools of threads for passes. Unlike the standard executor's, these threads never hold up an exit."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from gapless.sequencer.scheduling.decide import Lane

# They bound a process's memory, and each may hold a connection to the source and to the store.
_MOST_ALONE = {Lane.QUICK: 2, Lane.RESCANS: 2, Lane.POLLS: 3}
_MOST_LATE = 4


class ThreadPool:
    """Starts up to `size` threads, as they are needed."""

    def __init__(self, name: str, size: int) -> None:
        self._name = f"gapless {name}"
        self._size = size
        self._changed = threading.Condition()
        self._waiting: deque[Callable[[], None]] = deque()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._closed = False

    def submit(self, work: Callable[[], None]) -> None:
        """The work must not raise."""
        with self._changed:
            self._waiting.append(work)
            self._unfinished += 1
            if len(self._threads) < min(self._size, self._unfinished):
                self._threads.append(thread := threading.Thread(target=self._work, name=self._name, daemon=True))
                thread.start()
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                work = self._waiting.popleft()
            work()
            del work  # an idle thread must not keep its last snapshot or error alive
            with self._changed:
                self._unfinished -= 1

    def close(self) -> list[threading.Thread]:
        """Drop the work that has not begun. Returns the threads, to wait for."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            return list(self._threads)


class Pools(NamedTuple):
    lanes: dict[Lane, ThreadPool]
    most_late: int  # rounds at once that go on in the background

    @classmethod
    def of(cls, most_passes: int) -> "Pools":
        """`most_passes` is how many there are connections for. One of those is always left to the quick rounds."""
        spare, lanes = most_passes - 1, {}
        most_late = min(_MOST_LATE, spare // 2)
        spare -= most_late
        if spare < len(_MOST_ALONE):
            lanes = dict.fromkeys(_MOST_ALONE, ThreadPool("passes alone", spare))
        else:
            for done, (lane, most) in enumerate(_MOST_ALONE.items()):
                size = min(most, spare // (len(_MOST_ALONE) - done))
                lanes[lane], spare = ThreadPool(lane.value, size), spare - size
        # Beside the late rounds: a quick one, its ledger, and a pass that has been told to stop.
        return cls(lanes | {Lane.ROUND: ThreadPool(Lane.ROUND.value, most_late + 3)}, most_late)
