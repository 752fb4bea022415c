"""Opens the store's files, and brings each up to this release's format."""

import time
from functools import cache
from importlib.resources import files
from pathlib import Path

import apsw

from gapless.db.sqlite import File, connect, transaction
from gapless.errors import ConfigError

WAIT = 5.0
PAGE_SIZE = 8192
# Page caches, in KiB. An open file keeps only a small one, since the system caches the same pages for all workers.
SMALL_CACHE, LARGE_CACHE = 256, 4096


def store_file(path: Path, kind: str, *, durable: bool = True, create: bool = True) -> File:
    def open_(path: Path) -> apsw.Connection:
        db = connect(path, create=create, wait=WAIT)
        try:
            _use_wal(db)
            db.pragma("synchronous", "FULL" if durable else "NORMAL")
            db.pragma("cache_size", -SMALL_CACHE)
            db.pragma("journal_size_limit", 2**23)
            db.pragma("secure_delete", "ON")  # what is pruned or hidden leaves the file too
            migrate(db, kind)
        except BaseException:
            db.close()  # or it would keep its locks for as long as the error is remembered
            raise
        return db

    return File(path, f"the store's file {path}", open_, size=64)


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
