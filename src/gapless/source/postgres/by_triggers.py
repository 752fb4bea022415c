"""Capture by triggers, which write the keys of changed rows to a queue."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import psycopg

from gapless.config.spec import Spec
from gapless.db import quote
from gapless.db.postgres import Connection
from gapless.errors import TryAgainError
from gapless.source.interface import CaptureBrokenError, SnapshotTooOldError, Watched
from gapless.source.plan import Plan
from gapless.source.postgres import capture, planning, queue
from gapless.source.postgres.captures import MISSING, Changes, Connections, PostgresCapture, Session
from gapless.source.postgres.changes import find_changes, roots, summary_query
from gapless.source.postgres.fingerprint import SERVER, Families, families, families_query, fingerprint, members_of
from gapless.source.postgres.grants import usage
from gapless.source.postgres.queue import Bookmark, Claim, Moment
from gapless.source.postgres.survey import Survey, survey
from gapless.source.receipts import another_store

log = logging.getLogger("gapless")


class _Known(NamedTuple):
    """A plan whose capture is sound, for as long as the fingerprint holds."""

    plan: Plan
    fingerprint: str


class Triggers(PostgresCapture):
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._has_protected = False
        # These two only save work: losing either changes no answer.
        self._plans: dict[str, _Known] = {}
        self._survey: Survey | None = None

    def claim(self, store_id: str, *, take_over: bool) -> None:
        with self._connections.connection() as db, capture.changing(db):
            capture.claim(db, store_id, take_over=take_over)

    def is_installed(self, spec: Spec) -> bool:
        with self._connections.reading() as db:
            if capture.is_published(db):
                raise capture.PublishedQueueError
            return capture.is_sound(db, planning.plan(db, spec))

    def install(self, spec: Spec, store_id: str | None) -> None:
        with self._connections.connection() as db:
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

    def script(self, plans: Sequence[Plan]) -> list[str]:
        return capture.script(plans)

    def grants(self, role: str, plans: Sequence[Plan]) -> list[str]:
        return [
            usage("gapless", role),
            f"GRANT SELECT, DELETE ON gapless.queue_entries TO {quote(role)}",
            f"GRANT SELECT, INSERT, DELETE ON gapless.queue_reader, gapless.queue_receipts TO {quote(role)}",
        ]

    def uninstall(self, keep: Sequence[Spec]) -> int:
        with self._connections.connection() as db:
            return capture.uninstall(db, [spec.table for spec in keep])

    def backlog(self, spec: Spec, bookmark: str) -> int:
        with self._connections.reading() as db:
            if not capture.Found.read(db).complete:
                return 0
            [present] = db.execute(f"SELECT {SERVER}, pg_current_snapshot()::text")
            entries = queue.entries_since(spec.table, Bookmark.parse(bookmark).read_up_to(Moment(*present)))
            [(rows,)] = db.execute(f"SELECT coalesce(sum(size), 0) FROM {entries}")
        return int(rows)

    def with_work(self, session: Session, tables: Sequence[Watched]) -> set[str]:
        names = {table.spec.table for table in tables}
        if session.standby:
            return names
        try:
            made = survey(session.db, session.now, self._survey, session.store_id, tables)
        except (*MISSING, psycopg.errors.InsufficientPrivilege):  # opening each table will say what to do
            return names
        self._survey, session.found[Survey] = made, made.families
        return names - made.idle.keys()

    def open(self, session: Session, spec: Spec, bookmark: str) -> tuple[Plan, Changes]:
        if session.standby:
            raise TryAgainError(
                "The source is a read-only standby, whose queue cannot be emptied.",
                hint='Point `source` at the primary, or do without triggers, with poll = "2s" at the top.',
            )
        before, (plan, found) = Bookmark.parse(bookmark), self._plan(session, spec)
        try:
            [claimed], [summary] = session.lock(
                plan, queue.BY_INDEX, queue.CLAIM, summary_query(plan, before, session.now)
            )
        except (SnapshotTooOldError, psycopg.errors.InsufficientPrivilege):
            session.reset()
            self._plans.pop(spec.table, None)  # the planner, too, may have seen some of the present
            if not capture.Found.read(session.db).complete:
                raise CaptureBrokenError(spec.table) from None
            raise
        claim = Claim(*claimed)
        capture.require_known_format(claim.format or 0)
        if not claim.readers or claim.is_published:
            raise CaptureBrokenError(spec.table)
        if claim.readers != [session.store_id]:
            raise another_store()
        return plan, find_changes(session, plan, before, found, claim, summary)

    def _plan(self, session: Session, spec: Spec) -> tuple[Plan, Families]:
        known = self._plans.get(spec.table)
        if known and known.plan.spec == spec:
            found = _families(session, known.plan)
            if _fingerprint(known.plan, found) == known.fingerprint:
                return known.plan, found
        if capture.fails_writes(session.db, spec.table):
            raise CaptureBrokenError(spec.table)
        plan = planning.plan(session.db, spec)
        if not capture.is_sound(session.db, plan):
            raise CaptureBrokenError(spec.table)
        found = _families(session, plan)
        self._plans[spec.table] = _Known(plan, _fingerprint(plan, found))
        return plan, found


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


def _families(session: Session, plan: Plan) -> Families:
    surveyed: Families = session.found.get(Survey, {})
    if all(root in surveyed for root in roots(plan)):
        return surveyed
    return families(session.db.execute(families_query(roots(plan))))


def _fingerprint(plan: Plan, found: Families) -> str:
    return fingerprint(plan.spec.table, members_of(roots(plan), found), "")
