"""Tells whether a table's file is damaged."""

import os
from contextlib import closing
from itertools import islice
from pathlib import Path

import apsw
import msgspec

from gapless.db.sqlite import connect, transaction
from gapless.store.chunks import Chunks
from gapless.store.sqlite.chunks import SqliteChunkTable
from gapless.store.sqlite.files import PAGE_SIZE


def size_of(path: Path | str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def check_length(db: apsw.Connection, path: Path) -> None:
    """Raise if the file was cut short. SQLite would read the missing bytes as zeros, and does not always notice."""
    needed = db.execute("PRAGMA page_count").get * PAGE_SIZE
    # Pages move from the log to the file, so the file is measured last.
    if size_of(path) < needed and size_of(f"{path}-wal") + size_of(path) < needed:
        raise apsw.CorruptError("it has been cut short")


def is_damaged(path: Path) -> bool:
    """It may read the whole file, so it is for confirming a suspicion."""
    if not size_of(path):
        return True
    try:
        with closing(connect(path)) as db, transaction(db):
            check_length(db, path)
            msgspec.json.decode(db.execute("SELECT * FROM state").get or b"")
            if db.execute("PRAGMA integrity_check(1)").get != "ok":
                return True
            _read_chunks(db)
            return False
    except (apsw.CorruptError, apsw.NotADBError, apsw.SQLError, msgspec.DecodeError, UnicodeDecodeError):
        return True


def _read_chunks(db: apsw.Connection) -> None:
    """To SQLite they are only bytes."""
    if db.table_exists("main", "chunks"):  # a file of release 0.1 has none until it is opened
        chunks, found = Chunks(SqliteChunkTable(db)), db.execute("SELECT place FROM versions WHERE place IS NOT NULL")
        while places := [place for (place,) in islice(found, 2000)]:
            chunks.bodies(places)


def remove(path: Path) -> None:
    """The file goes first, so that nobody opens it and starts a log that its successor would take for its own."""
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
