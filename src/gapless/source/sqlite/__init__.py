"""The SQLite source."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import apsw

from gapless.config.spec import Layout, Spec
from gapless.db.sqlite import File, connect, transaction
from gapless.errors import ConfigError
from gapless.source.indexes import index_warnings
from gapless.source.interface import Grant
from gapless.source.plan import Relation
from gapless.source.sqlite import capture, catalog, collations, planning, rendering, updating
from gapless.source.sqlite.snapshot import Bookmark, Memory, SqliteSnapshot

_CALM = 0.3  # seconds for which the schema must stand still before we repair triggers
_SCRIPT = """\
-- Written by `gapless install --sql`. It is safe to run twice.
-- The file must be in WAL mode, and SQLite cannot switch to that inside a transaction.
PRAGMA journal_mode = WAL;

"""


class SqliteSource:
    local = True

    def __init__(self, path: Path) -> None:
        self._what = f"the source {path}"
        self._file = File(path, self._what, self._open, size=64)
        # data_version means something only from one call to the next on the same connection.
        self._pulse = File(path, self._what, partial(self._open, wait=0), size=1)
        self._memory = Memory()
        self._left_at: int | None = None  # the schema_version after our own last change
        self._pulsed: tuple[object, str] = None, ""  # that connection, and a name for it

    def _open(self, path: Path, wait: float = 2) -> apsw.Connection:
        if not path.is_file():
            raise ConfigError(f"There is no SQLite database at {str(path)!r}.", hint="Check the path of the source.")
        db = connect(path, wait=wait)
        db.pragma("foreign_keys", True)
        db.collation_needed(collations.stand_in)
        rendering.prepare(db)
        return db

    def relations(self) -> dict[str, Relation]:
        found = {}
        with self._file.connection() as db, transaction(db):
            for name in catalog.names(db):
                with suppress(apsw.SQLError):  # a broken view, or a virtual table whose module we lack
                    found[name] = catalog.describe(db, name)
        return {name: relation for name, relation in found.items() if relation}

    def relation(self, name: str) -> Relation | None:
        with self._file.connection() as db, transaction(db):
            return catalog.describe(db, name)

    def describe(self, spec: Spec) -> Layout:
        with self._file.connection() as db, transaction(db):
            return planning.plan(db, spec).layout

    def index_warnings(self, spec: Spec) -> list[str]:
        with self._file.connection() as db, transaction(db):
            return index_warnings(planning.plan(db, spec), planning.SqliteCatalog(db, watching=False))

    def claim(self, store_id: str, *, take_over: bool) -> None:
        """Any number of stores can read a ring."""

    def is_installed(self, spec: Spec) -> bool:
        with self._file.connection() as db, transaction(db):
            return capture.is_sound(db, planning.plan(db, spec))

    def install(self, spec: Spec, store_id: str | None) -> None:
        if self.is_installed(spec):
            return
        with self._file.connection() as db:
            if db.pragma("journal_mode", "wal") != "wal":  # in any other mode, our reads would block the application
                raise ConfigError(f"Cannot switch {self._what} to WAL mode.", hint="Keep it on a local disk.")
            with transaction(db, write=True):
                if not capture.is_sound(db, plan := planning.plan(db, spec)):
                    db.execute(";".join(capture.statements(db, plan)))
                self._left_at = db.pragma("schema_version")

    def install_script(self, specs: Sequence[Spec], grant: Grant | None) -> str:
        with self._file.connection() as db, transaction(db):
            statements = [line for spec in specs for line in capture.statements(db, planning.plan(db, spec))]
        return _SCRIPT + "".join(f"{statement};\n" for statement in statements) if specs else ""

    def grant(self, grant: Grant) -> None:
        """A file has no roles."""

    def uninstall(self, keep: Collection[str] = ()) -> int:
        with self._file.connection() as db:
            return capture.uninstall(db, keep)

    def pulse(self) -> object:
        with self._pulse.connection() as db:
            if db is not self._pulsed[0]:
                self._pulsed = db, uuid4().hex
            return self._pulsed[1], db.execute("PRAGMA data_version").get

    def snapshot(self, store_id: str) -> SqliteSnapshot:
        snapshot = SqliteSnapshot(self._file, self._memory)
        self._memory = snapshot.memory
        return snapshot

    def repair(self, spec: Spec, store_id: str) -> None:
        if self._is_calm():
            self.install(spec, store_id)

    def _is_calm(self) -> bool:
        """Wait to see whether a migration is still running.

        Its next step may have begun by reading. If we wrote now, SQLite would refuse that step's first write at
        once, whatever its busy timeout.
        """
        with self._file.connection() as db:
            before = db.pragma("schema_version")
            if before != self._left_at:
                time.sleep(_CALM)
            return db.pragma("schema_version") in (before, self._left_at)

    def backlog(self, spec: Spec, bookmark: str) -> int:
        queue = capture.queue_name(spec.table)
        with self._file.connection() as db, transaction(db):
            if not db.table_exists("main", queue):
                return 0
            last = db.execute(f"SELECT max(seq) FROM {queue}").get or 0
        return max(0, last - (Bookmark.parse(bookmark).seq or 1))

    def owners(self, spec: Spec, key: Sequence[Any]) -> list[bytes | None]:
        with self._file.connection() as db, transaction(db), updating.refusing():
            return updating.owners(db, planning.plan(db, spec), key)

    def check_writable(self, spec: Spec, columns: Sequence[str]) -> None:
        with self._file.connection() as db, transaction(db):
            updating.check_writable(db, planning.plan(db, spec), columns)

    def update(self, spec: Spec, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any]) -> bytes | None:
        with self._file.connection() as db, updating.refusing(), transaction(db, write=True):
            return updating.update_row(db, planning.plan(db, spec), key, owner, values)

    def close(self) -> None:
        self._file.close()
        self._pulse.close()
