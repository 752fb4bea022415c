"""Capture by triggers, which write the keys of changed rows to a ring. Any number of stores can read that."""

import logging
import time
from collections.abc import Sequence

import apsw

from gapless.config.spec import Spec
from gapless.db.sqlite import File, transaction
from gapless.errors import ConfigError
from gapless.source.capturing import Capture
from gapless.source.plan import Plan
from gapless.source.sqlite import capture, planning
from gapless.source.sqlite.ddl import Definitions
from gapless.source.sqlite.snapshot import Bookmark

log = logging.getLogger("gapless")

_CALM = 0.3  # seconds for which the schema must stand still before we repair triggers


class Triggers(Capture):
    def __init__(self, file: File) -> None:
        self._file = file
        self.installed: set[str] = set()  # the tables on which this server has put triggers, or found them
        self._left_at: int | None = None  # the schema_version after our own last change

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
        self.installed.add(spec.table)

    def _switch_to_wal(self, db: apsw.Connection) -> None:
        """In any other mode, our reads would block the application."""
        if (mode := db.pragma("journal_mode")) == "wal":
            return
        if db.pragma("journal_mode", "wal") != "wal":
            raise ConfigError(f"Cannot switch {self._file.what} to WAL mode.", hint="Keep it on a local disk.")
        log.warning(
            "Switched %s from journal mode %s to WAL, so that reading it blocks no write. "
            "Its newest commits can lie in a -wal file beside it, so back it up with SQLite's .backup.",
            self._file.what,
            mode.upper(),
        )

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

    def uninstall(self, keep: Sequence[Spec]) -> int:
        with self._file.connection() as db:
            return capture.uninstall(db, [spec.table for spec in keep])


def _is_as_installed(db: apsw.Connection, plan: Plan) -> bool:
    """Capture is sound in any order, but only in ours does DDL on other tables cost no rescan."""
    return capture.is_sound(db, plan) and Definitions.read(db, plan).ring_is_last
