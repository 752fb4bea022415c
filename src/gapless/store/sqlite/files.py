"""Opens the store's files, and brings each up to this release's format."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

import apsw

from gapless.db.sqlite import File, connect, transaction
from gapless.errors import ConfigError

WAIT = 5.0
PAGE_SIZE = 8192
SMALL_CACHE = 256  # KiB for each open file. It can be small, since the system caches the same pages for all workers.


class StoreFile(File):
    def __init__(self, path: Path, kind: str, *, durable: bool = True, create: bool = True) -> None:
        super().__init__(path, f"the store's file {path}", self._open, size=64)
        self._kind = kind
        self._durable = durable
        self._create = create

    def _open(self, path: Path) -> apsw.Connection:
        db = connect(path, create=self._create, wait=WAIT)
        try:
            with _closed_on_error(db):
                make_private(path)  # before anything is written. SQLite gives its log the same mode.
                _use_wal(db)
                db.pragma("synchronous", "FULL" if self._durable else "NORMAL")
                db.pragma("cache_size", -SMALL_CACHE)
                db.pragma("journal_size_limit", 2**23)
                if self._durable and self._kind != "table":  # or its log would grow to 8 MB, for a few small rows
                    db.pragma("wal_autocheckpoint", 64)
                db.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)  # or a query with a bound LIMIT is compiled each time
                db.pragma("secure_delete", "ON")  # what is pruned or hidden leaves the file too
                migrate(db, self._kind)
        except (apsw.IOError, apsw.FullError, apsw.CantOpenError):
            with suppress(apsw.Error):
                return self._open_for_reading()
            raise
        return db

    def _reusable(self, db: apsw.Connection) -> bool:
        return super()._reusable(db) and not db.readonly("main")  # the next user may find room

    def _open_for_reading(self) -> apsw.Connection:
        """The first connection to a file writes an index of its log, and a full disk has no room for that.

        With `readonly_shm`, SQLite keeps the index in memory. Such a connection cannot write.
        """
        uri = f"{self.path.absolute().as_uri()}?readonly_shm=1"
        db = apsw.Connection(uri, flags=apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI)
        with _closed_on_error(db):
            db.set_busy_timeout(int(WAIT * 1000))
            db.pragma("cache_size", -SMALL_CACHE)
            migrate(db, self._kind)
        return db


def make_private(path: Path) -> None:
    """The store has every published row, and secrets. Its folder may be one that anyone can read."""
    with suppress(OSError):  # it has gone, is another user's, or is on a disk that has no modes
        path.chmod(0o600)


@contextmanager
def _closed_on_error(db: apsw.Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        db.close()  # or it would keep its locks for as long as the error is remembered
        raise


@contextmanager
def waiting(db: apsw.Connection, seconds: float) -> Iterator[None]:
    """Wait for locks this long, in place of the usual time."""
    db.set_busy_timeout(int(seconds * 1000))
    try:
        yield
    finally:
        db.set_busy_timeout(int(WAIT * 1000))


def _use_wal(db: apsw.Connection) -> None:
    # SQLite does not wait for the lock that this takes, and several workers may meet a new file at once.
    deadline = time.monotonic() + WAIT
    while True:
        try:
            db.pragma("page_size", PAGE_SIZE)
            db.pragma("journal_mode", "WAL")
            return
        except apsw.BusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


@cache
def _migrations(kind: str) -> list[str]:
    scripts = sorted(files(__package__).joinpath("schema").iterdir(), key=lambda script: script.name)
    return [script.read_text("utf-8") for script in scripts if script.name.startswith(f"{kind}-")]


def migrate(db: apsw.Connection, kind: str) -> None:
    migrations = _migrations(kind)
    if checked_format(db, kind) == len(migrations):
        return
    with transaction(db, write=True):
        for script in migrations[checked_format(db, kind) :]:
            db.execute(script)
        db.pragma("user_version", len(migrations))


def checked_format(db: apsw.Connection, kind: str) -> int:
    """The file's format, unless a newer Gapless has upgraded it."""
    found, known = db.execute("PRAGMA user_version").get, len(_migrations(kind))
    if found > known:
        raise ConfigError(
            f"The store's file {db.filename} has format {found}, and this Gapless reads up to {known}.",
            hint="Upgrade Gapless.",
        )
    return int(found)
