"""What the destinations that are files share: keeping a second mirror away."""

import os

import apsw

from gapless.db import sqlite
from gapless.mirroring.destinations.base import Destination


class FileDestination(Destination):
    def __init__(self, path: str) -> None:
        self.label, self._lock_file = path, f"{os.path.realpath(path)}-mirror.lock"
        self._lock: apsw.Connection | None = None

    def may_hold_a_copy(self) -> bool:
        return os.path.exists(self.label) and os.path.exists(self._lock_file)

    def hold_lock(self) -> None:
        """Lock an empty file beside ours. SQLite's locks work on any system, between threads too, and die with us."""
        if self._lock:
            return
        with sqlite.translating(f"the lock file of {self.label}"):
            lock = sqlite.connect(self._lock_file, create=True, wait=0)
            try:
                lock.pragma("journal_mode", "off")
                lock.execute("BEGIN IMMEDIATE")
            except apsw.BusyError:
                lock.close()
                raise self.in_use() from None
        self._lock = lock

    def close(self) -> None:
        self.release()
        if self._lock:
            self._lock.close()
            self._lock = None
