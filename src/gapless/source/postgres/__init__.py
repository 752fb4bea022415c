"""The PostgreSQL source."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import psycopg

from gapless.config.spec import Layout, Spec
from gapless.db.pool import Pool
from gapless.db.postgres import Connection, connect, is_idle, translating
from gapless.errors import TryAgainError
from gapless.source.interface import RejectedChangeError
from gapless.source.plan import Plan, Relation, bad_condition, make_plan
from gapless.source.postgres import capture, catalog, rendering
from gapless.source.postgres.snapshot import Bookmark, Pools, PostgresSnapshot
from gapless.source.postgres.updating import update_row

_BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = '100ms';" + rendering.SETTINGS


class _Known(NamedTuple):
    """A plan, which holds for as long as the fingerprint does."""

    plan: Plan
    fingerprint: str


class PostgresSource:
    local = False

    def __init__(self, url: str) -> None:
        self._pools = Pools(*(Pool(partial(connect, url), is_idle, size) for size in (6, 4)))
        self._known: dict[str, _Known] = {}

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

    def describe(self, spec: Spec) -> Layout:
        with self._reading() as db:
            return _plan(db, spec).layout

    def claim(self, store_id: str, *, take_over: bool) -> None:
        with self._connection() as db, capture.changing(db):
            capture.claim(db, store_id, take_over=take_over)

    def install(self, spec: Spec, store_id: str) -> None:
        with self._connection() as db, capture.changing(db):
            capture.claim(db, store_id, take_over=False)
            if not capture.is_sound(db, plan := _plan(db, spec)):
                capture.install(db, plan)

    def uninstall(self, keep: Collection[str] = ()) -> int:
        with self._connection() as db:
            return capture.uninstall(db, keep)

    def pulse(self) -> object:
        with self._connection() as db:
            return db.execute("SELECT pg_current_snapshot()::text, pg_postmaster_start_time()::text").fetchone()

    def snapshot(self, spec: Spec, bookmark: str, store_id: str) -> PostgresSnapshot:
        before = Bookmark.parse(bookmark)
        for pause in (0.005, 0.02, 0.1, 0.4, None):
            snapshot = self._snapshot(spec, before, store_id)
            if not spec.polled and snapshot.reader != store_id:
                snapshot.close()
                raise capture.another_store()
            # One token behind: another worker's pass has committed, and is about to say so. Failing that, rescan.
            if pause is None or not snapshot.token == before.previous != before.token:
                break
            snapshot.close()
            time.sleep(pause)
        return snapshot

    def _snapshot(self, spec: Spec, before: Bookmark, store_id: str) -> PostgresSnapshot:
        for _ in range(4):
            known = self._known.get(spec.table)
            if known and known.plan.spec == spec:
                with ExitStack() as stack:
                    db = stack.enter_context(self._reading(self._pools.readers))
                    if _lock(db, known.plan) and _fingerprint(db, known.plan) == known.fingerprint:
                        return PostgresSnapshot(db, self._pools, *known, before, stack)
            self._learn(spec, store_id)
        raise TryAgainError(f"Table {spec.table!r} keeps changing its shape; a migration may be under way.")

    def _learn(self, spec: Spec, store_id: str) -> None:
        self._known.pop(spec.table, None)
        with self._reading() as db:
            plan = _plan(db, spec)
            if spec.polled or capture.is_sound(db, plan):
                self._known[spec.table] = _Known(plan, _fingerprint(db, plan))
                return
        self.install(spec, store_id)

    def backlog(self, spec: Spec, bookmark: str) -> int:
        queue = capture.queue_name(spec.table)
        with self._reading() as db:
            [(count,)] = db.execute(f"SELECT count(*) FROM {queue}") if capture.exists(db, queue) else [(0,)]
        return int(count)

    def update(self, spec: Spec, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any]) -> bytes | None:
        with self._connection() as db:
            try:
                with db.transaction():
                    db.execute(rendering.SETTINGS + "SET LOCAL lock_timeout = '2s'")
                    return update_row(db, _plan(db, spec), key, owner, values)
            except (psycopg.DataError, psycopg.IntegrityError, *_REFUSALS):
                raise RejectedChangeError from None

    def close(self) -> None:
        for pool in self._pools:
            pool.close()


_REFUSALS = (
    psycopg.errors.RaiseException,
    psycopg.errors.GeneratedAlways,
    psycopg.errors.ProgramLimitExceeded,
    psycopg.errors.WithCheckOptionViolation,
)


def _plan(db: Connection, spec: Spec) -> Plan:
    plan = make_plan(spec, partial(catalog.describe, db))
    if spec.deleted_when is not None:
        try:
            db.execute(f"SELECT FROM {plan.live} LIMIT 0")
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            raise bad_condition(spec, str(error.diag.message_primary)) from None
    return plan


def _lock(db: Connection, plan: Plan) -> bool:
    """Lock before the first query: to an older snapshot, a truncated and refilled table looks empty."""
    names = [tap.relation.sql for tap in plan.taps if catalog.native(tap.relation).lockable]
    try:
        if names:
            db.execute(f"LOCK TABLE {', '.join(names)} IN ACCESS SHARE MODE")
    except (psycopg.errors.UndefinedTable, psycopg.errors.InvalidSchemaName, psycopg.errors.WrongObjectType):
        return False
    return True


def _fingerprint(db: Connection, plan: Plan) -> str:
    relations = [tap.relation.sql for tap in plan.taps]
    queue = [] if plan.spec.polled else [capture.queue_name(plan.spec.table)]
    return catalog.fingerprint(db, relations + queue, capture.trigger_names(plan))
