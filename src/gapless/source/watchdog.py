"""Keeps a session of ours from holding up the application.

Our locks block only DDL. But while that waits for us, the application's every query queues behind it. So a `Watchdog`
stops a session that is waited for. And since that cannot help if this process is frozen, the database is told to end
a session that falls silent, which a `Heartbeat` keeps a healthy one from doing.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from gapless.db.pool import C, Pool
from gapless.errors import GaplessError, TryAgainError

_INTERVAL = 0.1  # seconds
_BEAT = 0.5


class GaveWayError(TryAgainError):
    def __init__(self, table: str) -> None:
        super().__init__(f"A pass over {table!r} gave way to a statement that needed its table.")


class Watchdog:
    """A thread that calls `check` until it is closed, and `action` when that returns true.

    Both get a connection from the pool. After a `driver_error` it goes on. Unless it `repeats`, it acts only once.
    """

    def __init__(
        self,
        pool: Pool[C],
        driver_error: type[Exception],
        *,
        check: Callable[[C], bool],
        action: Callable[[C], object],
        repeats: bool = False,
    ) -> None:
        self.has_fired = False
        self._done = threading.Event()

        def watch() -> None:
            while not self._done.wait(_INTERVAL):
                with suppress(driver_error, GaplessError), pool.connection() as db:
                    if check(db) and not self._done.is_set():
                        self.has_fired = True
                        action(db)
                if self.has_fired and not repeats:
                    return

        self._thread = threading.Thread(target=watch, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()


class Heartbeat:
    """A thread that calls `beat` twice a second until it is closed."""

    def __init__(self, beat: Callable[[], object]) -> None:
        self._done = threading.Event()
        self._beating = threading.Lock()

        def run() -> None:
            while not self._done.wait(_BEAT):
                with self._beating:
                    if not self._done.is_set():
                        beat()

        threading.Thread(target=run, daemon=True).start()

    def close(self) -> None:
        with self._beating:  # quicker than to wait for the thread to end
            self._done.set()
