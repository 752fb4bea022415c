"""Opens the store's files, and brings each up to this release's format."""

import time
from functools import cache
from importlib.resources import files
from pathlib import Path

import apsw

from gapless.db.sqlite import File, connect, transaction
from gapless.errors import ConfigError

WAIT = 5.0


def store_file(path: Path, kind: str, *, durable: bool = True) -> File:
    def open_(path: Path) -> apsw.Connection:
        db = connect(path, create=True, wait=WAIT)
        _use_wal(db)
        db.pragma("synchronous", "FULL" if durable else "NORMAL")
        db.pragma("journal_size_limit", 2**23)
        db.pragma("secure_delete", "ON")  # what is pruned or hidden leaves the file too
        _migrate(db, kind)
        return db

    return File(path, f"the store's file {path}", open_, size=64)


def _use_wal(db: apsw.Connection) -> None:
    # SQLite does not wait for the lock that this takes, and several workers may meet a new file at once.
    deadline = time.monotonic() + WAIT
    while True:
        try:
            db.pragma("page_size", 8192)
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


def _migrate(db: apsw.Connection, kind: str) -> None:
    migrations = _migrations(kind)
    if db.pragma("user_version") == len(migrations):
        return
    with transaction(db, write=True):
        version = db.pragma("user_version")
        if version > len(migrations):
            raise ConfigError(
                f"The store's file {db.filename} has format {version}, and this Gapless reads up to {len(migrations)}.",
                hint="Upgrade Gapless.",
            )
        for script in migrations[version:]:
            db.execute(script)
        db.pragma("user_version", len(migrations))
