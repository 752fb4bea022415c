"""The application's SQLite file, which we keep open only while we read it.

In WAL mode, commits stay in a log beside the file until the last connection closes. If we held one all day, a plain
copy of the file would lack them, and they would be written over any backup that was copied into its place.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import apsw

from gapless.db.sqlite import File
from gapless.errors import GaplessError, TryAgainError
from gapless.source.sqlite.wal_index import log_position

# Opening and closing the file each lock it for a moment, so we stay while writes follow one another.
_LINGER = 0.05  # seconds
_LONGEST_LINGER = 1  # for a schema so large that opening it is slow
_QUIET = 0.5  # seconds with no commit, after which the log is copied into the file


class _Stamp(NamedTuple):
    """Changes when the file itself is written or replaced."""

    inode: int = 0
    size: int = 0
    changed: int = 0  # nanoseconds

    @classmethod
    def of(cls, path: Path) -> "_Stamp":
        try:
            stat = os.stat(path)
        except OSError:
            return cls()
        return cls(stat.st_ino, stat.st_size, stat.st_ctime_ns)

    @property
    def is_recent(self) -> bool:
        """Whether another write could get the same time. File systems count it in ticks, and some in seconds."""
        tick = 0.02 if self.changed % 10**9 else 2
        return abs(time.time() - self.changed / 1e9) < tick


class ApplicationFile(File):
    def __init__(self, path: Path, what: str, open_: Callable[[Path], apsw.Connection]) -> None:
        super().__init__(path, what, self._open_timed, size=64)
        self._open = open_
        self._linger = _LINGER
        self._real_path = os.path.realpath(path)  # SQLite keeps the log beside that
        self._lock = threading.RLock()
        self._stamp = _Stamp()  # of the file that the pooled connections know
        self._has_opened = False
        self._lent = 0
        self._opened = self._returned = 0.0  # when the first connection was opened, and the last one came back
        self._is_shared = self._has_log()  # whether someone else had the file open when we last did not
        self._flushed: bytes | None = None  # the log's position when we last copied it into the file
        self._keeper: threading.Thread | None = None

    def _open_timed(self, path: Path) -> apsw.Connection:
        began = time.thread_time()
        db = self._open(path)
        self._linger = min(max(_LINGER, 50 * (time.thread_time() - began)), _LONGEST_LINGER)
        return db

    def pulse(self) -> object:
        """Differs from an earlier one if anything was committed since. It needs no connection."""
        position, stamp = log_position(self._real_path), _Stamp.of(self.path)
        if not (stamp.inode and self._has_opened):
            with self.connection():  # which says what is wrong, if it cannot be opened
                self._has_opened = True
        if position and self._is_shared:  # then the file itself changes only when the log is flushed
            return position, stamp.inode
        return object() if stamp.is_recent and not position else (position, stamp)

    @contextmanager
    def connection(self) -> Iterator[apsw.Connection]:
        with self._lock:
            self._notice_restore()
            if not (self._lent or self.idle):
                self._opened = time.monotonic()
            self._lent += 1
        try:
            with self.translating(), self._pool.connection() as db:
                yield db
                # The application may have just closed the file, and then we alone keep its commits in the log.
                if not self._is_shared and time.monotonic() - self._opened < _QUIET:
                    self._flush(db)
        finally:
            with self._lock:
                self._lent -= 1
                self._returned = time.monotonic()
                if self.idle and not self._keeper:
                    self._keeper = threading.Thread(target=self._keep, name="gapless-sqlite", daemon=True)
                    self._keeper.start()

    def _notice_restore(self) -> None:
        """Close the connections that remember a file which has been replaced or overwritten since."""
        stamp = _Stamp.of(self.path)
        if stamp.inode != self._stamp.inode:
            if self._lent:  # both files would share the log's index, and opening the new one would cut that short
                raise TryAgainError(f"The file of {self.what} was replaced while it was being read.")
            self._take_log_along(stamp)
            self._pool.close()
        elif stamp != self._stamp and self._has_flushed(log_position(self._real_path)):
            self._pool.close()
        self._stamp = stamp

    def _take_log_along(self, new: _Stamp) -> None:
        """SQLite leaves behind the log of a file that was moved, and would apply it to the next file of that name."""
        with suppress(OSError, apsw.Error):
            if self.idle and (not new.inode or os.stat(f"{self._real_path}-wal").st_mtime_ns <= new.changed):
                with self._pool.connection() as old:
                    old.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)

    def _has_flushed(self, position: bytes | None) -> bool:
        return position in (None, self._flushed)

    def _flush(self, db: apsw.Connection) -> None:
        """Copy the log into the file. That makes nobody wait."""
        if self._has_flushed(position := log_position(self._real_path)):
            return
        try:
            logged, copied = db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_PASSIVE)
        except apsw.BusyError:  # someone else is doing it
            return
        except apsw.Error:  # we may only read the file, or its disk is full: trying again would not help
            logged = copied = 0
        with self._lock:
            self._flushed = position if copied == logged else None
            if (stamp := _Stamp.of(self.path)).inode == self._stamp.inode:
                self._stamp = stamp

    def _keep(self) -> None:
        """Close the connections once they lie unused, and flush the log once it is quiet. Then end."""
        position, since = None, 0.0
        while True:
            time.sleep(_LINGER / 2)
            with self._lock:
                if self._keeper is not threading.current_thread():
                    return
                if self.idle and not self._lent and time.monotonic() - self._returned > self._linger:
                    self._leave()
                previous, position = position, log_position(self._real_path)
                if self._has_flushed(position) and not self.idle:
                    self._keeper = None
                    return
            if position != previous:
                since = time.monotonic()
            elif not self._has_flushed(position) and time.monotonic() - since > _QUIET:
                since = time.monotonic()
                with suppress(GaplessError), self.connection() as db:
                    self._flush(db)

    def _leave(self) -> None:
        with suppress(TryAgainError):
            self._notice_restore()
        self._pool.close()
        self._is_shared = self._has_log()

    def _has_log(self) -> bool:
        return os.path.exists(f"{self._real_path}-wal")

    def close(self) -> None:
        with self._lock:
            self._leave()
            self._keeper = None
