"""The SQLite source."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import apsw

from gapless.config.spec import Layout, Spec
from gapless.db.sqlite import connect, transaction
from gapless.errors import ConfigError
from gapless.source.indexes import index_warnings
from gapless.source.interface import Grant
from gapless.source.plan import Plan, Relation
from gapless.source.spellings import misspelled_owner
from gapless.source.sqlite import capture, catalog, collations, planning, rendering, updating
from gapless.source.sqlite.application_file import ApplicationFile
from gapless.source.sqlite.ddl import Definitions
from gapless.source.sqlite.snapshot import Bookmark, Memory, SqliteSnapshot

log = logging.getLogger("gapless")

_CALM = 0.3  # seconds for which the schema must stand still before we repair triggers
_SCRIPT = """\
-- Written by `gapless install --sql`. It is safe to run twice.
-- The file must be in WAL mode, and SQLite cannot switch to that inside a transaction.
PRAGMA journal_mode = WAL;

SAVEPOINT gapless;
{statements}RELEASE gapless;
"""


class SqliteSource:
    local = True

    def __init__(self, path: Path) -> None:
        self._what = f"the source {path}"
        self._file = ApplicationFile(path, self._what, self._open)
        self._memory = Memory()
        self._installed: set[str] = set()  # the tables on which this server has put triggers, or found them
        self._left_at: int | None = None  # the schema_version after our own last change

    def _open(self, path: Path) -> apsw.Connection:
        if not path.is_file():
            raise ConfigError(f"There is no SQLite database at {str(path)!r}.", hint="Check the path of the source.")
        db = connect(path, wait=2)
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

    def misspelled_owner(self, table: Spec, members: Spec) -> bytes | None:
        with self._file.connection() as db, transaction(db):
            return misspelled_owner(table, members, planning.SqliteCatalog(db, watching=False))

    def claim(self, store_id: str, *, take_over: bool) -> None:
        """Any number of stores can read a ring."""

    def is_installed(self, spec: Spec) -> bool:
        with self._file.connection() as db, transaction(db):
            return capture.is_sound(db, planning.plan(db, spec))

    def install(self, spec: Spec, store_id: str | None) -> None:
        with self._file.connection() as db:
            with transaction(db):
                is_done = _is_as_installed(db, planning.plan(db, spec))
            if not is_done:
                self._switch_to_wal(db)
                with transaction(db, write=True):
                    if not _is_as_installed(db, plan := planning.plan(db, spec)):
                        capture.install(db, plan)
                    self._left_at = db.pragma("schema_version")
        self._installed.add(spec.table)

    def _switch_to_wal(self, db: apsw.Connection) -> None:
        """In any other mode, our reads would block the application."""
        if (mode := db.pragma("journal_mode")) == "wal":
            return
        if db.pragma("journal_mode", "wal") != "wal":
            raise ConfigError(f"Cannot switch {self._what} to WAL mode.", hint="Keep it on a local disk.")
        log.warning(
            "Switched %s from journal mode %s to WAL, so that reading it blocks no write. "
            "Its newest commits can lie in a -wal file beside it, so back it up with SQLite's .backup.",
            self._what,
            mode.upper(),
        )

    def install_script(self, specs: Sequence[Spec], grant: Grant | None) -> str:
        with self._file.connection() as db, transaction(db):
            statements = [line for spec in specs for line in capture.statements(db, planning.plan(db, spec))]
        return _SCRIPT.format(statements="".join(f"{statement};\n" for statement in statements)) if specs else ""

    def grant(self, grant: Grant) -> None:
        """A file has no roles."""

    def uninstall(self, keep: Collection[str] = ()) -> int:
        with self._file.connection() as db:
            return capture.uninstall(db, keep)

    def pulse(self) -> object:
        return self._file.pulse()

    def snapshot(self, store_id: str) -> SqliteSnapshot:
        snapshot = SqliteSnapshot(self._file, self._memory, self._installed)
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


def _is_as_installed(db: apsw.Connection, plan: Plan) -> bool:
    """Capture is sound in any order, but only in ours does DDL on other tables cost no rescan."""
    return capture.is_sound(db, plan) and Definitions.read(db, plan).ring_is_last
