"""The SQLite store: a folder of files.

SQLite has one writer per file. So each table has a file of its own, whose write lock is the lock on its passes, and
rate counts have another, which nothing slow ever locks.
"""

import hashlib
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import apsw

from gapless.clock import Clock, system_clock
from gapless.db.sqlite import File, transaction, translate
from gapless.store.interface import PassRunningError
from gapless.store.sqlite.files import WAIT, store_file
from gapless.store.sqlite.metadata import SqliteKeys, SqliteNotes, SqliteSyncs
from gapless.store.sqlite.view import SqliteView
from gapless.store.sqlite.writer import SqliteWriter


class SqliteStore:
    local = True

    def __init__(self, folder: Path, clock: Clock | None = None) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise translate(error, f"the store's folder {folder}") from error
        self._folder = folder
        self._clock = clock or system_clock
        self._catalog = store_file(folder / "catalog.db", "catalog")
        self._counts = store_file(folder / "counts.db", "counts", durable=False)
        self._tables: dict[str, File] = {}
        self.keys = SqliteKeys(self._catalog, self._counts, self._clock)
        self.syncs = SqliteSyncs(self._catalog, self._clock)
        self.notes = SqliteNotes(self._counts)
        self.id, self.secret = self._identity()

    def _identity(self) -> tuple[str, bytes]:
        with self._catalog.connection() as db:
            while not (identity := db.execute("SELECT id, secret FROM store").get):
                db.execute(
                    "INSERT INTO store SELECT ?, ?, 0 WHERE NOT EXISTS (SELECT * FROM store)",
                    (secrets.token_hex(8), secrets.token_bytes(32)),
                )
        return identity[0], identity[1]

    def _file(self, table: str) -> File:
        if table not in self._tables:
            readable = re.sub(r"[^a-z0-9]+", "_", table.lower())[:40]
            path = self._folder / f"table-{readable}-{hashlib.sha256(table.encode()).hexdigest()[:12]}.db"
            self._tables.setdefault(table, store_file(path, "table"))
        return self._tables[table]

    def now(self) -> int:
        return self._clock()

    @contextmanager
    def read(self, table: str) -> Iterator[SqliteView]:
        with self._file(table).connection() as db, transaction(db):
            yield SqliteView(db)

    @contextmanager
    def write(self, table: str, wait: float) -> Iterator[SqliteWriter]:
        with self._file(table).connection() as db, ExitStack() as stack:
            db.set_busy_timeout(int(wait * 1000))
            try:
                stack.enter_context(transaction(db, write=True))
            except apsw.BusyError:
                raise PassRunningError(table) from None
            finally:
                db.set_busy_timeout(int(WAIT * 1000))
            yield SqliteWriter(db)

    def size(self) -> int:
        total = 0
        for path in self._folder.glob("*.db*"):
            with suppress(FileNotFoundError):  # a log goes when its last connection closes
                total += path.stat().st_size
        return total

    def close(self) -> None:
        for file in (self._catalog, self._counts, *self._tables.values()):
            file.close()
