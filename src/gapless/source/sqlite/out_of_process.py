"""A SQLite source for when Gapless is a guest in another program's process. `gapless.sqlite_process` says why."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from gapless.errors import GaplessError
from gapless.source.sqlite import SqliteSource
from gapless.sqlite_process import Child


class OutOfProcessSource:
    """Passes every call on to the same source in a child process, which it starts again if that has died."""

    pulse_interval = 0.012

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._running: tuple[Child, Any] | None = None

    def __getattr__(self, method: str) -> Any:
        with self._lock:
            if not (self._running and self._running[0].alive):
                child = Child()
                self._running = child, child.call(SqliteSource, self._path)
            return getattr(self._running[1], method)

    def quick_pulse(self) -> object:
        return object()

    def listen(self, specs: object, wake: object) -> bool:
        return False

    def close(self) -> None:
        if self._running:
            child, source = self._running
            with suppress(GaplessError):
                source.close()
            child.close()
