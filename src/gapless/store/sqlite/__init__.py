"""The SQLite store: a folder of files.

SQLite has one writer per file. So each table has a file of its own, whose write lock is the lock on its passes, and
rate counts have another, which nothing slow ever locks.
"""

import os
import secrets
import tempfile
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from gapless.clock import Clock, system_clock
from gapless.db.sqlite import translate
from gapless.errors import GaplessError
from gapless.store.sqlite.cuts import SqliteCuts
from gapless.store.sqlite.disposable import DisposableFile
from gapless.store.sqlite.files import StoreFile, make_private
from gapless.store.sqlite.metadata import SqliteKeys, SqliteNotes, SqliteSyncs
from gapless.store.sqlite.table_files import TableFiles
from gapless.store.sqlite.view import SqliteView
from gapless.store.sqlite.writer import SqliteWriter

_LEAST_ROOM = 2**18  # bytes. A small pass needs about this much for its log.


class SqliteStore:
    local = True

    def __init__(self, folder: Path, clock: Clock | None = None) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise translate(error, f"the store's folder {folder}") from error
        for kind in ("catalog", "counts", "cuts", "table-*"):  # a copy from a backup has any mode
            for path in folder.glob(f"{kind}.db*"):
                make_private(path)
        self._folder = folder
        self._clock = clock or system_clock
        self._catalog = StoreFile(folder / "catalog.db", "catalog")
        self._counts = DisposableFile(folder / "counts.db", "counts", self._catalog)
        self.notes = SqliteNotes(self._counts)
        self._tables = TableFiles(folder, self._catalog, self.notes, self._clock)
        self.keys = SqliteKeys(self._catalog, self._counts, self._clock)
        self.syncs = SqliteSyncs(self._catalog, self._clock)
        self.cuts = SqliteCuts(DisposableFile(folder / "cuts.db", "cuts", self._catalog))
        self.id, self.secret = self._identity()
        with suppress(GaplessError), self._counts.connection():  # make it now, while the disk has room
            pass

    def _identity(self) -> tuple[str, bytes]:
        with self._catalog.connection() as db:
            while not (identity := db.execute("SELECT id, secret FROM store").get):
                db.execute(
                    "INSERT INTO store SELECT ?, ?, 0 WHERE NOT EXISTS (SELECT * FROM store)",
                    (secrets.token_hex(8), secrets.token_bytes(32)),
                )
        return identity[0], identity[1]

    def now(self) -> int:
        return self._clock()

    def read(self, table: str) -> AbstractContextManager[SqliteView]:
        return self._tables.read(table)

    def write(self, table: str, wait: float) -> AbstractContextManager[SqliteWriter]:
        return self._tables.write(table, wait)

    def is_copy(self) -> bool:
        """No dump of a database carries this store, and nothing tells a folder that was copied from one that moved."""
        return False

    def adopt_home(self) -> None:
        pass

    def check_writable(self) -> None:
        # Only a write tells: a quota, or a disk that was remounted read-only, leaves the free space as it was.
        try:
            with tempfile.TemporaryFile(dir=self._folder) as probe:
                probe.write(os.urandom(_LEAST_ROOM))
        except OSError as error:
            raise translate(error, f"the store's folder {self._folder}") from error

    def scrub(self, table: str, wait: float) -> None:
        self._tables.scrub(table, wait)

    def shrink(self, table: str) -> bool:
        return self._tables.shrink(table)

    def size(self) -> int:
        total = 0
        for path in self._folder.glob("*.db*"):
            with suppress(FileNotFoundError):  # a log goes when its last connection closes
                total += path.stat().st_size
        return total

    def close(self) -> None:
        self._tables.close()
        self.cuts.close()
        self._catalog.close()
        self._counts.close()
