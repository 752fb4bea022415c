"""The PostgreSQL source."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import psycopg

from gapless.config.spec import Layout, Spec
from gapless.db.pool import Pool
from gapless.db.postgres import Connection, connect, is_idle, translating
from gapless.errors import GaplessError
from gapless.source.interface import CaptureBrokenError, SnapshotOutdatedError, Watched
from gapless.source.plan import Plan, Relation
from gapless.source.postgres import capture, catalog, planning, rendering, updating
from gapless.source.postgres.snapshot import Bookmark, Pools, PostgresTableSnapshot

_BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = '100ms';" + rendering.SETTINGS


class _Known(NamedTuple):
    """A plan, which holds for as long as the fingerprint does."""

    plan: Plan
    fingerprint: str


class _Memory(NamedTuple):
    """What outlasts a snapshot, for each table."""

    known: dict[str, _Known]
    unacknowledged: dict[str, tuple[int, float]]  # the token that the source has yet to be told, and since when


class PostgresSource:
    local = False

    def __init__(self, url: str) -> None:
        self._pools = Pools(*(Pool(partial(connect, url), is_idle, size) for size in (6, 4)))
        self._memory = _Memory({}, {})

    @contextmanager
    def _connection(self, pool: Pool[Connection] | None = None) -> Iterator[Connection]:
        with translating("the source"), (pool or self._pools.brief).connection() as db:
            yield db

    @contextmanager
    def _reading(self, pool: Pool[Connection] | None = None) -> Iterator[Connection]:
        with self._connection(pool) as db:
            try:
                db.execute(_BEGIN)
                yield db
            finally:
                with suppress(psycopg.Error):  # the pool drops a connection that is lost
                    db.execute("ROLLBACK")

    def relations(self) -> dict[str, Relation]:
        with self._reading() as db:
            return {name: relation for name in catalog.names(db) if (relation := catalog.describe(db, name))}

    def relation(self, name: str) -> Relation | None:
        with self._reading() as db:
            return catalog.describe(db, name)

    def describe(self, spec: Spec) -> Layout:
        with self._reading() as db:
            return planning.plan(db, spec).layout

    def claim(self, store_id: str, *, take_over: bool) -> None:
        with self._connection() as db, capture.changing(db):
            capture.claim(db, store_id, take_over=take_over)

    def install(self, spec: Spec, store_id: str) -> None:
        with self._connection() as db, capture.changing(db):
            capture.claim(db, store_id, take_over=False)
            if not capture.is_sound(db, plan := planning.plan(db, spec)):
                capture.install(db, plan)

    def uninstall(self, keep: Collection[str] = ()) -> int:
        with self._connection() as db:
            return capture.uninstall(db, keep)

    def pulse(self) -> object:
        with self._connection() as db:
            return db.execute("SELECT pg_current_snapshot()::text, pg_postmaster_start_time()::text").fetchone()

    def snapshot(self, store_id: str) -> "PostgresSnapshot":
        with ExitStack() as stack:
            db = stack.enter_context(self._reading(self._pools.readers))
            db.execute("SELECT")  # the first query fixes the instant
            return PostgresSnapshot(db, self._pools, self._memory, store_id, stack.pop_all())

    def repair(self, spec: Spec, store_id: str) -> None:
        self.install(spec, store_id)

    def backlog(self, spec: Spec, bookmark: str) -> int:
        queue = capture.queue_name(spec.table)
        with self._reading() as db:
            [(count,)] = db.execute(f"SELECT count(*) FROM {queue}") if capture.exists(db, queue) else [(0,)]
        return int(count)

    def owners(self, spec: Spec, key: Sequence[Any]) -> list[bytes | None]:
        with self._reading() as db, updating.refusing():
            return updating.owners(db, planning.plan(db, spec), key)

    def check_writable(self, spec: Spec, columns: Sequence[str]) -> None:
        with self._reading() as db:
            updating.check_writable(db, planning.plan(db, spec), columns)

    def update(self, spec: Spec, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any]) -> bytes | None:
        with self._connection() as db, updating.refusing(), db.transaction():
            db.execute(rendering.SETTINGS + "SET LOCAL lock_timeout = '2s'")
            return updating.update_row(db, planning.plan(db, spec), key, owner, values)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()


class PostgresSnapshot:
    def __init__(self, db: Connection, pools: Pools, memory: _Memory, store_id: str, release: ExitStack) -> None:
        self._db = db
        self._pools = pools
        self._memory = memory
        self._store_id = store_id
        self._release = release

    def with_work(self, tables: Sequence[Watched]) -> set[str]:
        return {table.spec.table for table in tables if self._has_work(table)}

    def _has_work(self, watched: Watched) -> bool:
        try:
            with closing(self.table(*watched)) as table:
                return table.queued or table.whole
        except GaplessError:
            return True

    def table(self, spec: Spec, bookmark: str) -> PostgresTableSnapshot:
        before = Bookmark.parse(bookmark)
        with translating("the source"), ExitStack() as stack:
            self._db.execute("SAVEPOINT gapless")
            stack.callback(self._leave_table)
            known = self._plan(spec)
            _lock(self._db, known.plan)
            table = PostgresTableSnapshot(self._db, self._pools, *known, before, stack)
        with ExitStack() as stack:
            stack.callback(table.close)
            if not spec.polled and table.reader != self._store_id:
                raise capture.another_store()
            if table.token == before.previous != before.token:
                self._await_acknowledgement(spec.table, before.token)
            stack.pop_all()
        return table

    def _leave_table(self) -> None:
        with suppress(psycopg.Error):  # the next statement reports a lost connection
            self._db.execute("ROLLBACK TO gapless; RELEASE gapless")

    def _await_acknowledgement(self, table: str, token: int) -> None:
        """Another worker's pass has committed, and is about to tell the source. Failing that, we rescan."""
        awaited, since = self._memory.unacknowledged.get(table, (0, 0))
        if awaited != token:
            self._memory.unacknowledged[table] = token, (since := time.monotonic())
        if time.monotonic() - since < 0.3:
            raise SnapshotOutdatedError(table)

    def _plan(self, spec: Spec) -> _Known:
        known = self._memory.known.get(spec.table)
        if not (known and known.plan.spec == spec and _fingerprint(self._db, known.plan) == known.fingerprint):
            plan = planning.plan(self._db, spec)
            if not (spec.polled or capture.is_sound(self._db, plan)):
                raise CaptureBrokenError(spec.table)
            known = self._memory.known[spec.table] = _Known(plan, _fingerprint(self._db, plan))
        return known

    def close(self) -> None:
        self._release.close()


def _lock(db: Connection, plan: Plan) -> None:
    """To a snapshot that is older than its lock, a table that was truncated and refilled looks empty."""
    names = [tap.relation.sql for tap in plan.taps if catalog.native(tap.relation).lockable]
    if not names:
        return
    try:
        db.execute(f"LOCK TABLE {', '.join(names)} IN ACCESS SHARE MODE")
    except (psycopg.errors.UndefinedTable, psycopg.errors.InvalidSchemaName, psycopg.errors.WrongObjectType):
        raise SnapshotOutdatedError(plan.spec.table) from None
    # pg_relation_filenode gives the present storage, and pg_class that of the snapshot.
    rewritten = db.execute(
        "WITH RECURSIVE family (oid) AS (SELECT unnest($1::oid[])"
        " UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid)"
        " SELECT FROM pg_class JOIN family USING (oid)"
        " WHERE relfilenode <> coalesce(pg_relation_filenode(oid), 0)",
        ([catalog.native(tap.relation).oid for tap in plan.taps],),
    )
    if rewritten.rowcount:
        raise SnapshotOutdatedError(plan.spec.table)


def _fingerprint(db: Connection, plan: Plan) -> str:
    relations = [tap.relation.sql for tap in plan.taps]
    queue = [] if plan.spec.polled else [capture.queue_name(plan.spec.table)]
    return catalog.fingerprint(db, relations + queue, capture.trigger_names(plan))
