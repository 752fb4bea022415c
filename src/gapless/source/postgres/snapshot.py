"""The whole PostgreSQL source at one instant: one repeatable-read transaction."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import psycopg

from gapless.config.spec import Spec
from gapless.db.pool import Pool
from gapless.db.postgres import IF_FROZEN, Connection, results, translating, unhurried
from gapless.errors import TryAgainError
from gapless.source.interface import CaptureBrokenError, SnapshotOutdatedError, Watched
from gapless.source.plan import Plan
from gapless.source.postgres import capture, catalog, planning, queue, rendering
from gapless.source.postgres.changes import Changes, find_changes, roots, summary_query
from gapless.source.postgres.fingerprint import (
    SERVER,
    Families,
    changed_since_snapshot,
    families,
    families_query,
    fingerprint,
    members_of,
)
from gapless.source.postgres.queue import Bookmark, Claim, Moment
from gapless.source.postgres.survey import Survey, survey
from gapless.source.postgres.table_snapshot import PostgresTableSnapshot, Session, read_error
from gapless.source.receipts import another_store
from gapless.source.watchdog import Heartbeat

BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;" + unhurried(
    **rendering.SETTINGS, **IF_FROZEN, lock_timeout="100ms"
)
_RESET = "ROLLBACK TO opened"  # lets go of every lock and setting, and of a failure, but keeps the snapshot
_MISSING = (psycopg.errors.UndefinedTable, psycopg.errors.InvalidSchemaName)


class _Known(NamedTuple):
    """A plan whose capture is sound, for as long as the fingerprint holds."""

    plan: Plan
    fingerprint: str


@dataclass
class Memory:
    """What outlasts a snapshot. It only saves work: losing any of it changes no answer."""

    plans: dict[str, _Known] = field(default_factory=dict)
    survey: Survey | None = None


class PostgresSnapshot:
    def __init__(self, readers: Pool[Connection], others: Pool[Connection], memory: Memory, store_id: str) -> None:
        with translating("the source"), ExitStack() as stack:
            self._db = stack.enter_context(readers.connection())
            stack.callback(self._attempt, "ROLLBACK")
            present = f"SELECT {SERVER}, pg_current_snapshot()::text, pg_backend_pid(), pg_is_in_recovery()"
            *_, [(server, snapshot, backend, self._standby)] = results(self._db, f"{BEGIN} {present}; SAVEPOINT opened")
            stack.enter_context(closing(Heartbeat(partial(self._attempt, ""))))
            self._release = stack.pop_all()
        self._now = Moment(server, snapshot)
        self._session = Session(self._db, backend, others, store_id)
        self._memory = memory
        self._surveyed: Families = {}

    def _attempt(self, statement: str) -> None:
        with suppress(psycopg.Error):  # the next statement reports a lost connection, or the pool drops it
            self._db.execute(statement)

    def with_work(self, tables: Sequence[Watched]) -> set[str]:
        names = {table.spec.table for table in tables}
        if self._standby or not names:
            return names
        with translating("the source"):
            try:
                made = survey(self._db, self._now, self._memory.survey, self._session.store_id, tables)
            except (*_MISSING, psycopg.errors.InsufficientPrivilege):  # opening each table will say what to do
                return names
            finally:
                self._attempt(_RESET)
        self._memory.survey, self._surveyed = made, made.families
        return names - made.idle.keys()

    def table(self, spec: Spec, bookmark: str) -> PostgresTableSnapshot:
        before = Bookmark.parse(bookmark)
        with ExitStack() as stack:
            stack.callback(self._attempt, _RESET)
            try:
                plan, changes = self._open_polled(spec, before) if spec.polled else self._open_watched(spec, before)
            except psycopg.Error as error:
                raise read_error(error) from error
            return PostgresTableSnapshot(self._session, plan, changes, stack.pop_all())

    def _open_polled(self, spec: Spec, before: Bookmark) -> tuple[Plan, Changes]:
        plan = planning.plan(self._db, spec)
        self._lock(plan)
        return plan, Changes(Bookmark(token=before.token), "it is polled", {})

    def _open_watched(self, spec: Spec, before: Bookmark) -> tuple[Plan, Changes]:
        if self._standby:
            raise TryAgainError(
                "The source is a read-only standby, whose queue cannot be emptied.",
                hint="Point `source` at the primary, or give each table `poll`.",
            )
        plan, found = self._plan(spec)
        [claimed], [summary] = self._lock(plan, queue.BY_INDEX, queue.CLAIM, summary_query(plan, before, self._now))
        claim = Claim(*claimed)
        capture.require_known_format(claim.format or 0)
        if not claim.readers or claim.is_published:
            raise CaptureBrokenError(spec.table)
        if claim.readers != [self._session.store_id]:
            raise another_store()
        return plan, find_changes(self._db, plan, before, self._now, found, claim, summary)

    def _plan(self, spec: Spec) -> tuple[Plan, Families]:
        known = self._memory.plans.get(spec.table)
        if known and known.plan.spec == spec:
            found = self._families(known.plan)
            if _fingerprint(known.plan, found) == known.fingerprint:
                return known.plan, found
        if capture.fails_writes(self._db, spec.table):
            raise CaptureBrokenError(spec.table)
        plan = planning.plan(self._db, spec)
        if not capture.is_sound(self._db, plan):
            raise CaptureBrokenError(spec.table)
        found = self._families(plan)
        self._memory.plans[spec.table] = _Known(plan, _fingerprint(plan, found))
        return plan, found

    def _families(self, plan: Plan) -> Families:
        if all(root in self._surveyed for root in roots(plan)):
            return self._surveyed
        return families(self._db.execute(families_query(roots(plan))))

    def _lock(self, plan: Plan, *then: str) -> list[list[tuple[Any, ...]]]:
        """Keep DDL off the plan's tables, and run more statements in the same round trip. Returns their rows."""
        names = {catalog.native(tap.relation).oid: tap.relation.sql for tap in plan.taps}
        statements = [
            selecting_nothing(plan),
            planning.finding_operators(plan),
            changed_since_snapshot(names, views=plan.spec.polled),
        ]
        try:
            _, _, changed, *rest = results(self._db, ";".join([*statements, *then]))
        except (*_MISSING, psycopg.errors.InsufficientPrivilege) as error:
            self._attempt(_RESET)
            if not (plan.spec.polled or capture.Found.read(self._db).complete):
                raise CaptureBrokenError(plan.spec.table) from None
            if not isinstance(error, _MISSING):
                raise
            raise SnapshotOutdatedError(plan.spec.table) from None
        if changed:
            self._memory.plans.pop(plan.spec.table, None)  # the planner, too, may have seen some of the present
            raise SnapshotOutdatedError(plan.spec.table)
        return rest

    def close(self) -> None:
        self._release.close()


def selecting_nothing(plan: Plan) -> str:
    """A query that locks the plan's tables, and fails unless we see all their rows.

    LOCK TABLE would need a grant on every column.
    """
    names = dict.fromkeys(tap.relation.sql for tap in plan.taps)
    return f"SELECT FROM {', '.join(f'{name} AS t{n}' for n, name in enumerate(names))} LIMIT 0"


def _fingerprint(plan: Plan, found: Families) -> str:
    return fingerprint(plan.spec.table, members_of(roots(plan), found), "")
