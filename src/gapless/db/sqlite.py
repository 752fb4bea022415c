"""Connecting to SQLite."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import apsw

from gapless.db.pool import Pool
from gapless.db.sqlite_owner import refuse_to_lock_out_owner
from gapless.errors import GaplessError, TryAgainError

_ROWS_PER_STATEMENT = (250, 50, 10, 1)
_MOST_VALUES = 2500
_LACKING = ("no such collation", "no such function", "unknown function", "no such module")


class DamagedFileError(GaplessError):
    def __init__(self, what: str, reason: object) -> None:
        super().__init__(f"Cannot use {what}: {reason}.", hint="If it is the right file, restore it from a backup.")
        self.what = what


def connect(path: str | Path, *, create: bool = False, wait: float = 5) -> apsw.Connection:
    """Open a database that waits up to `wait` seconds for a lock."""
    refuse_to_lock_out_owner(Path(path))
    db = apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE | (apsw.SQLITE_OPEN_CREATE if create else 0))
    db.set_busy_timeout(int(wait * 1000))
    return db


def is_idle(db: apsw.Connection) -> bool:
    return not db.in_transaction


@contextmanager
def transaction(db: apsw.Connection, *, write: bool = False) -> Iterator[apsw.Connection]:
    db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    try:
        yield db
        db.execute("COMMIT")
    finally:
        if db.in_transaction:  # a full disk or an I/O error has rolled back already
            db.execute("ROLLBACK")


def insert_columns(db: apsw.Connection, insert: str, columns: Sequence[Sequence[Any]]) -> None:
    """Run `insert` with some rows as its VALUES. They are given column by column."""
    width = len(columns)
    values = [None] * (width * len(columns[0]))
    for position, column in enumerate(columns):
        values[position::width] = column
    insert_values(db, insert, width, values)


def insert_values(db: apsw.Connection, insert: str, width: int, values: list[Any]) -> None:
    """The same, for one list that holds row after row."""
    # Much of the cost is for each execution, so a statement takes many rows. A few sizes keep them all prepared.
    row, done = f"({','.join('?' * width)})", 0
    for size in _ROWS_PER_STATEMENT:
        step = size * width
        if (size == 1 or step <= _MOST_VALUES) and (starts := range(done, len(values) - step + 1, step)):
            db.executemany(f"{insert} VALUES {','.join([row] * size)}", (values[n : n + step] for n in starts))
            done = starts[-1] + step


def is_lacking(error: Exception) -> bool:
    """Whether a statement needs a function, a collation or a module that only the application has."""
    return isinstance(error, apsw.SQLError) and str(error).startswith(_LACKING)


def translate(error: apsw.Error | OSError, what: str) -> GaplessError:
    """Our error for the driver's. `what` names the database, as in "the source app.db"."""
    if isinstance(error, apsw.BusyError | apsw.LockedError):
        return TryAgainError(f"Another process has locked {what}.", hint="Try again when it has finished.")
    if isinstance(error, apsw.FullError) or (
        isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    ):
        return TryAgainError(f"The disk that holds {what} is full.", hint="Free some space; nothing was lost.")
    if isinstance(error, apsw.CorruptError | apsw.NotADBError):
        return DamagedFileError(what, error)
    if is_lacking(error):
        return GaplessError(
            f"Cannot use {what}: {error}.", hint="Only the application has that. Leave out the columns that need it."
        )
    if isinstance(error, apsw.IOError | apsw.CantOpenError | apsw.ReadOnlyError | OSError):
        return GaplessError(f"Cannot use {what}: {error}.", hint="Check its path, permissions and free disk space.")
    return GaplessError(f"Cannot use {what}: {error}.")


@contextmanager
def translating(what: str) -> Iterator[None]:
    try:
        yield
    except apsw.Error as error:
        raise translate(error, what) from error


class File:
    """Pooled connections to one database file. They are reopened after an error, and when the file is replaced."""

    def __init__(self, path: Path, what: str, open_: Callable[[Path], apsw.Connection], size: int = 8) -> None:
        self.path = path
        self.what = what
        self._pool = Pool(lambda: open_(path), self._reusable, size)
        self._inode = 0

    def _reusable(self, db: apsw.Connection) -> bool:
        return is_idle(db)

    @property
    def idle(self) -> int:
        return self._pool.idle

    def inode(self) -> int:
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return 0

    @contextmanager
    def connection(self) -> Iterator[apsw.Connection]:
        if (inode := self.inode()) != self._inode:
            self._inode = inode
            self.close()
        with self.translating(), self._pool.connection() as db:
            yield db

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except apsw.Error as error:
            if not isinstance(error, apsw.BusyError):
                self.close()
            # SQLite calls it a full disk only when the file or its log cannot grow.
            if isinstance(error, apsw.IOError | apsw.CantOpenError | apsw.ReadOnlyError) and self._has_no_room():
                raise translate(apsw.FullError(), self.what) from error
            raise translate(error, self.what) from error

    def _has_no_room(self) -> bool:
        with suppress(OSError):
            return shutil.disk_usage(self.path.parent).free < 2**16
        return False

    def close(self) -> None:
        self._pool.close()
