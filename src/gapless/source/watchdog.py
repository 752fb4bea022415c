"""Watches a session from a second connection, to stop it when it holds up the application.

Our locks block only DDL. But while that waits for us, the application's every query queues behind it.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from gapless.db.pool import C, Pool
from gapless.errors import GaplessError, TryAgainError

_INTERVAL = 0.1  # seconds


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
