"""The page cache of a connection while it writes. It grows only if the writes are scattered.

Rows that come for 5,000 owners in turn go to 10,000 pages of the indexes in turn. If those do not fit, every row
reads two pages and writes two. So do random keys, and filters with many values.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import apsw

from gapless.store.sqlite.files import PAGE_SIZE, SMALL_CACHE

_STEP = 4096  # KiB. Each writer starts with so much.
_SCATTERED = 128  # pages that one batch of rows had to read

_spare_steps = threading.Semaphore(24)  # which all the writers of a process share


class PageCache:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db
        self._steps = 1
        self.is_scattered = False
        db.pragma("cache_size", -_STEP)

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Make room for the pages that this block has to read, since the next batch is likely to want them too."""
        self._take_misses()
        yield
        if (missed := self._take_misses()) >= _SCATTERED:
            self.is_scattered = True
            wanted = 1 + missed * PAGE_SIZE // 1024 // _STEP
            for _ in range(min(wanted, self._steps)):  # a page may have been missed many times, so it at most doubles
                self._steps += _spare_steps.acquire(blocking=False)
            self._db.pragma("cache_size", -_STEP * self._steps)

    def _take_misses(self) -> int:
        return self._db.status(apsw.SQLITE_DBSTATUS_CACHE_MISS, reset=True)[0]

    def close(self) -> None:
        for _ in range(self._steps - 1):
            _spare_steps.release()
        self._db.pragma("cache_size", -SMALL_CACHE)
