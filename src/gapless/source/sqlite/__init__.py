"""The SQLite source."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import apsw

from gapless.config.spec import Layout, Spec
from gapless.db.sqlite import connect, transaction
from gapless.errors import ConfigError
from gapless.source.capturing import Captures, NothingToInstall
from gapless.source.indexes import index_warnings
from gapless.source.interface import RoleNeeds
from gapless.source.plan import Relation
from gapless.source.spellings import misspelled_owner
from gapless.source.sqlite import capture, catalog, collations, planning, rendering, updating
from gapless.source.sqlite.application_file import ApplicationFile
from gapless.source.sqlite.by_triggers import Triggers
from gapless.source.sqlite.snapshot import Memory, SqliteSnapshot

_SCRIPT = """\
-- Written by `gapless install --sql`. It is safe to run twice.
-- The file must be in WAL mode, and SQLite cannot switch to that inside a transaction.
PRAGMA journal_mode = WAL;

SAVEPOINT gapless;
{statements}RELEASE gapless;
"""


class SqliteSource(Captures):
    pulse_interval = 0.006

    def __init__(self, path: Path) -> None:
        self._what = f"the source {path}"
        self._file = ApplicationFile(path, self._what, self._open)
        self._memory = Memory()
        self._triggers = Triggers(self._file)
        self._captures = {"triggers": self._triggers, "scans": NothingToInstall()}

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

    def install_script(self, specs: Sequence[Spec], grant: RoleNeeds | None) -> str:
        specs = [spec for spec in specs if not spec.polled]
        with self._file.connection() as db, transaction(db):
            statements = [line for spec in specs for line in capture.statements(db, planning.plan(db, spec))]
        return _SCRIPT.format(statements="".join(f"{statement};\n" for statement in statements)) if specs else ""

    def grant(self, grant: RoleNeeds) -> None:
        """A file has no roles."""

    def pulse(self) -> object:
        return self._file.pulse()

    quick_pulse = pulse

    def snapshot(self, store_id: str) -> SqliteSnapshot:
        snapshot = SqliteSnapshot(self._file, self._memory, self._triggers.installed)
        self._memory = snapshot.memory
        return snapshot

    def owners(self, spec: Spec, key: Sequence[Any]) -> list[bytes | None]:
        with self._file.connection() as db, transaction(db), updating.refusing():
            return updating.owners(db, planning.plan(db, spec), key)

    def check_writable(self, spec: Spec, columns: Sequence[str]) -> None:
        with self._file.connection() as db, transaction(db):
            updating.check_writable(db, planning.plan(db, spec), columns)

    def update(
        self, spec: Spec, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any], *, trial: bool = False
    ) -> bytes | None:
        with self._file.connection() as db, updating.refusing(), transaction(db, write=True):
            db.execute("SAVEPOINT unwritten")
            written = updating.update_row(db, planning.plan(db, spec), key, owner, values)
            if trial:
                db.execute("ROLLBACK TO unwritten")
            return written

    def close(self) -> None:
        self._file.close()
