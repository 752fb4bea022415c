"""The PostgreSQL source."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import psycopg

from gapless.config.spec import Layout, Spec
from gapless.db.pool import Pool
from gapless.db.postgres import IF_FROZEN, Connection, connect, is_idle, translating, unhurried
from gapless.db.shares import UNCAPPED, Shares
from gapless.errors import TryAgainError
from gapless.source.indexes import index_warnings
from gapless.source.interface import Grant, UnreadableError
from gapless.source.plan import Plan, Relation
from gapless.source.postgres import capture, catalog, planning, queue, rendering, updating
from gapless.source.postgres.fingerprint import SERVER
from gapless.source.postgres.grants import granting
from gapless.source.postgres.queue import Bookmark, Moment
from gapless.source.postgres.snapshot import BEGIN, Memory, PostgresSnapshot, selecting_nothing
from gapless.source.postgres.table_snapshot import read_error
from gapless.source.spellings import misspelled_owner

log = logging.getLogger("gapless")

_PRESENT = f"SELECT {SERVER}, pg_current_snapshot()::text"
_SCRIPT = """\
-- Written by `gapless install --sql`. It is safe to run twice. Run it in one transaction, as the tables' owner.

SET lock_timeout = '1s';  -- so that the application does not queue behind a statement that waits for its table

{statements}RESET lock_timeout;
"""


class PostgresSource:
    local = False

    def __init__(self, url: str, shares: Shares = UNCAPPED) -> None:
        self._readers = Pool(partial(connect, url), is_idle, shares.passes)  # hold snapshots
        self._others = Pool(partial(connect, url), is_idle, shares.source_queries)  # never wait for a rescan
        self._memory = Memory()
        self._has_protected = False

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        with translating("the source"), self._others.connection() as db:
            yield db

    @contextmanager
    def _reading(self) -> Iterator[Connection]:
        with self._connection() as db:
            try:
                db.execute(BEGIN)
                yield db
            finally:
                with suppress(psycopg.Error):  # the pool drops a connection that is lost
                    db.execute("ROLLBACK")

    def _plan(self, spec: Spec) -> Plan:
        with self._reading() as db:
            return planning.plan(db, spec)

    def relations(self) -> dict[str, Relation]:
        with self._reading() as db:
            return {name: relation for name in catalog.names(db) if (relation := catalog.describe(db, name))}

    def relation(self, name: str) -> Relation | None:
        with self._reading() as db:
            return catalog.describe(db, name)

    def describe(self, spec: Spec) -> Layout:
        with self._reading() as db:
            plan = planning.plan(db, spec)
            try:
                with suppress(psycopg.errors.LockNotAvailable):  # a migration is under way
                    db.execute(selecting_nothing(plan))
            except psycopg.errors.InsufficientPrivilege as error:  # which is also what row security raises
                raise UnreadableError(spec.table, read_error(error)) from None
            return plan.layout

    def index_warnings(self, spec: Spec) -> list[str]:
        with self._reading() as db:
            return index_warnings(planning.plan(db, spec), planning.PostgresCatalog(db))

    def misspelled_owner(self, table: Spec, members: Spec) -> bytes | None:
        with self._reading() as db:
            return misspelled_owner(table, members, planning.PostgresCatalog(db))

    def claim(self, store_id: str, *, take_over: bool) -> None:
        with self._connection() as db, capture.changing(db):
            capture.claim(db, store_id, take_over=take_over)

    def is_installed(self, spec: Spec) -> bool:
        with self._reading() as db:
            if capture.is_published(db):
                raise capture.PublishedQueueError
            return capture.is_sound(db, planning.plan(db, spec))

    def install(self, spec: Spec, store_id: str | None) -> None:
        with self._connection() as db:
            with capture.changing(db):
                if store_id:
                    capture.claim(db, store_id, take_over=False)
                else:
                    capture.readers(db)  # refuses a newer format
                if capture.fails_writes(db, spec.table):  # its next pass says that it needs `poll`
                    capture.remove(db, spec.table)
                    return
                is_new = _install(db, planning.plan(db, spec), store_id)
            if is_new or not self._has_protected:
                self._protect(db, is_serving=bool(store_id))

    def _protect(self, db: Connection, *, is_serving: bool) -> None:
        """A server can do without, so it goes on if the queue is too busy."""
        try:
            with capture.changing(db):
                if is_serving:
                    capture.refuse_during_restore(db)
                capture.protect_application(db)
        except (psycopg.Error, TryAgainError) as error:
            if not is_serving:
                raise
            log.warning("Could not cap the queue, or open it to backups: %s. Run `gapless install`.", error)
        self._has_protected = True

    def repair(self, spec: Spec, store_id: str) -> None:
        self.install(spec, store_id)

    def install_script(self, specs: Sequence[Spec], grant: Grant | None) -> str:
        parts = capture.script([self._plan(spec) for spec in specs]) if specs else []
        parts += self._granting(grant) if grant else []
        return _SCRIPT.format(statements="".join(f"{part};\n\n" for part in parts))

    def grant(self, grant: Grant) -> None:
        statements = self._granting(grant)
        with self._connection() as db, capture.changing(db):
            db.execute(";".join(statements))

    def _granting(self, grant: Grant) -> list[str]:
        return granting(grant.role, [self._plan(spec) for spec in grant.reads], grant.writes)

    def uninstall(self, keep: Collection[str] = ()) -> int:
        with self._connection() as db:
            return capture.uninstall(db, keep)

    def pulse(self) -> object:
        with self._connection() as db:
            return db.execute(_PRESENT).fetchone()

    def snapshot(self, store_id: str) -> PostgresSnapshot:
        return PostgresSnapshot(self._readers, self._others, self._memory, store_id)

    def backlog(self, spec: Spec, bookmark: str) -> int:
        with self._reading() as db:
            if not capture.Found.read(db).complete:
                return 0
            [present] = db.execute(_PRESENT)
            entries = queue.entries_since(spec.table, Bookmark.parse(bookmark).read_up_to(Moment(*present)))
            [(rows,)] = db.execute(f"SELECT coalesce(sum(size), 0) FROM {entries}")
        return int(rows)

    def owners(self, spec: Spec, key: Sequence[Any]) -> list[bytes | None]:
        with self._reading() as db, updating.refusing():
            return updating.owners(db, planning.plan(db, spec), key)

    def check_writable(self, spec: Spec, columns: Sequence[str]) -> None:
        with self._reading() as db:
            updating.check_writable(db, planning.plan(db, spec), columns)

    def update(self, spec: Spec, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any]) -> bytes | None:
        with self._connection() as db, updating.refusing(), db.transaction():
            db.execute(unhurried(**rendering.SETTINGS, **IF_FROZEN, lock_timeout="2s"))
            return updating.update_row(db, planning.plan(db, spec), key, owner, values)

    def close(self) -> None:
        self._readers.close()
        self._others.close()


def _install(db: Connection, plan: Plan, store_id: str | None) -> bool:
    """Returns whether it made triggers."""
    is_sound = capture.is_sound(db, plan)
    if is_sound and store_id and not capture.is_published(db):
        return False
    if store_id:
        capture.refuse_during_restore(db)
    if is_sound:
        capture.mend_queue(db)
    else:
        capture.install(db, plan)
    if store_id:
        capture.claim(db, store_id, take_over=False)
    return not is_sound
