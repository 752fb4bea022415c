"""Capture from the log. It is capture by scans, which are told the changed keys whenever the log can vouch for them.

So a bookmark means the same to every worker and server, and a lost slot costs a scan and nothing more.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress

import psycopg
from msgspec.structs import replace

from gapless.config.spec import Spec
from gapless.db.postgres import Connection, translate
from gapless.errors import ConfigError, GaplessError
from gapless.source.interface import CaptureBrokenError, Method, Review, Watched
from gapless.source.plan import MissingTableError, Plan
from gapless.source.postgres import capture, planning
from gapless.source.postgres.by_scans import Mark, Scans, catalog_version
from gapless.source.postgres.captures import Changes, Connections, PostgresCapture, Session
from gapless.source.postgres.changes import roots
from gapless.source.postgres.fingerprint import CATALOG_VERSION
from gapless.source.postgres.log import needs, publication
from gapless.source.postgres.log.follower import Follower
from gapless.source.postgres.log.instant import POSITIONS, Instant
from gapless.source.postgres.log.journal import Journal, Seen
from gapless.source.postgres.log.publication import Published
from gapless.source.postgres.log.stream import replication_connection

log = logging.getLogger("gapless")

# Seconds for which the stream is waited for. A table's pass then waits for as long as its scan would take.
PATIENCE = 0.2
_REPAIR_EVERY = 5.0  # seconds
_FROM_THE_LOG = "log"  # a bookmark's note, if the log will tell what happens after it
_OTHER_KEY = "its `pk` is not its primary key, which is all that the log gives"


class Log(PostgresCapture):
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._scans = Scans(connections)
        self._follower: Follower | None = None  # only a server has one. A command scans.
        self._starting = threading.Lock()
        self._is_closed = False
        self._published: tuple[object, dict[int, Published]] = (None, {})  # in one version of the catalog
        self._missed: tuple[Journal | None, int] = None, 0  # the last position that was not reached in time
        self._told_of_all: tuple[Journal, Seen] | None = None  # if no table has to be scanned after that instant
        self._repaired_at: dict[str, float] = {}  # when that was last tried, for each table that still needs it
        self._warned: set[str] = set()

    def listen(self, wake: Callable[[], None]) -> bool:
        with self._starting:
            if not (self._follower or self._is_closed):
                self._follower = Follower(self._connections.url, self._connections.others, wake)
                self._follower.has_tried.wait(PATIENCE)  # so that one scan is enough
        if not (self._follower and (told := self._told_of_all)):
            return False
        journal, seen = told
        return journal is self._follower.journal and not journal.is_ahead_of(seen)

    def close(self) -> None:
        with self._starting:
            self._is_closed = True
        if self._follower:
            self._follower.close()

    def with_work(self, session: Session, tables: Sequence[Watched]) -> set[str]:
        marks = {table.spec.table: Mark.parse(table.bookmark) for table in tables}
        every_root = {root for mark in marks.values() for root in mark.roots}
        instant = self._instant(session)
        self._look_up(session, every_root)
        work = {name for name, mark in marks.items() if self._is_repair_due(session, name, mark.roots)}
        self._told_of_all = None
        if not instant:
            return work | self._scans.with_work(session, tables)

        instant.keep(every_root)
        if not self._is_behind(instant) and not instant.wait(PATIENCE):
            self._missed = instant.journal, instant.position
        instant.trim(marks.values())
        if instant.can_go_on(every_root) and instant.wait(0):
            self._told_of_all = instant.journal, instant.now
        told = [table for table in tables if any(map(instant.is_published, marks[table.spec.table].roots))]
        names = {table.spec.table for table in told}
        work |= self._scans.with_work(session, told, instant.is_unwritten)
        return work | self._scans.with_work(session, [table for table in tables if table.spec.table not in names])

    def open(self, session: Session, spec: Spec, bookmark: str) -> tuple[Plan, Changes]:
        before = Mark.parse(bookmark)
        self._look_up(session, before.roots)
        instant, told = self._instant(session), None
        if instant and any(map(instant.is_published, before.roots)):
            told = instant.keys
            if not instant.wait(0):  # before the table is locked
                is_old_news = self._is_behind(instant) and self._missed[1] != instant.position
                instant.wait(instant.scan_seconds(before.roots) + (0 if is_old_news else PATIENCE))
        try:
            plan, changes = self._scans.open(session, spec, bookmark, told)
        except (ConfigError, MissingTableError):  # if it has lost its key, it must leave the publication all the same
            if self._is_repair_due(session, spec.table, before.roots):
                raise CaptureBrokenError(spec.table) from None
            raise

        tapped = roots(plan)
        if self._is_repair_due(session, spec.table, tapped):
            raise CaptureBrokenError(spec.table)
        note, moves_on = "", False
        if instant:
            instant.keep(tapped)
            note = _FROM_THE_LOG if instant.can_go_on(tapped) else ""
            # Even if a scan has found nothing, a new bookmark may let the log take over.
            moves_on = any(instant.can_go_on([root]) and not instant.is_unwritten(root, before) for root in tapped)
        assert isinstance(changes.progress, Mark)
        queued = bool(changes.entries or changes.rescan_reason or moves_on or note != before.note)
        return plan, changes._replace(progress=replace(changes.progress, note=note), queued=queued)

    def _is_behind(self, instant: Instant) -> bool:
        """Whether the stream is still short of an earlier round, as while it works through a large transaction."""
        return self._missed[0] is instant.journal and not instant.journal.reaches(self._missed[1], 0)

    def _look_up(self, session: Session, oids: Iterable[int]) -> dict[int, Published]:
        """These tables, among others, as the snapshot shows them."""
        if publication not in session.found:
            [[(version,)]] = session.once(publication.VERSION)
            version = version, catalog_version(session)
            known = self._published
            if known[0] != version:
                known = self._published = version, {}
            session.found[publication] = known[1]
        published: dict[int, Published] = session.found[publication]
        if unknown := {oid for oid in oids if oid not in published}:
            published |= publication.read(session.db, unknown)
        return published

    def _instant(self, session: Session) -> Instant | None:
        if Instant not in session.found:
            journal = self._follower.journal if self._follower else None
            if journal and journal.server == session.now.server and not session.standby:
                session.once(publication.VERSION, CATALOG_VERSION, POSITIONS)  # each is needed in a moment
                session.found[Instant] = Instant(session, journal, self._look_up(session, ()))
        instant: Instant | None = session.found.setdefault(Instant, None)
        return instant

    def _is_repair_due(self, session: Session, table: str, oids: Collection[int]) -> bool:
        """Scans make up for what is missing, so a repair that does not succeed is only tried now and then."""
        published = self._look_up(session, oids)
        if not any(published[oid].mending for oid in oids if oid in published):
            self._repaired_at.pop(table, None)
            return False
        return time.monotonic() > self._repaired_at.get(table, -math.inf) + _REPAIR_EVERY

    def require_usable(self) -> None:
        with self._connections.connection() as db:
            for error in needs.lacking(db):
                raise error

    def repair(self, spec: Spec, store_id: str) -> None:
        """First it frees the application's writes to any table, whether or not that can still be served."""
        with self._connections.reading() as db:
            listed = publication.read(db, publication.listed(db))
        for oid, table in listed.items():
            if table.obstacle:
                try:
                    self._mend(oid, is_serving=True)
                except GaplessError as error:
                    self._warn_once(f"{_why(table)}. Gapless could not: {error.message}")
        self.install(spec, store_id)
        self._repaired_at[spec.table] = time.monotonic()

    def install(self, spec: Spec, store_id: str | None) -> None:
        try:
            with self._connections.reading() as db:
                tapped = roots(planning.plan(db, spec))
            for oid in tapped:
                self._mend(oid, is_serving=bool(store_id))
        except GaplessError as error:
            if not store_id:
                raise
            self._warn_once(f"Table {spec.table!r} is not read from the log until it can be published: {error}")

    def _mend(self, oid: int, *, is_serving: bool) -> None:
        """In a transaction of its own, so that we never hold two tables' locks."""
        with self._connections.connection() as db, capture.changing(db):
            if statements := publication.mending(db, [oid]):
                if is_serving:
                    capture.refuse_during_restore(db)
                _run(db, statements)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def uninstall(self, keep: Sequence[Spec]) -> int:
        with self._connections.reading() as db:
            if not publication.exists(db):
                return 0
            doomed = publication.listed(db)
            for spec in keep:
                with suppress(MissingTableError):
                    doomed -= set(roots(planning.plan(db, spec)))
            statements = [table.dropping for table in publication.read(db, doomed).values()]
        for statement in statements if keep else [publication.DROP]:
            with self._connections.connection() as db, capture.changing(db):
                _run(db, [statement])
        return len(doomed)

    def script(self, plans: Sequence[Plan]) -> list[str]:
        with self._connections.reading() as db:
            return publication.script(db, {root for plan in plans for root in roots(plan)})

    def grants(self, role: str, plans: Sequence[Plan]) -> list[str]:
        return [*self._scans.grants(role, plans), needs.granting(role)]

    def review(self, specs: Collection[Spec]) -> Review:
        with self._connections.reading() as db:
            misfits = list(needs.lacking(db))
            if not db.execute(f"SELECT FROM {needs.OUR_SLOTS}").rowcount:  # or else a server has what it needs
                misfits += needs.lacking_room(db)
                misfits = misfits or self._try_connecting()
            plans = [planning.plan(db, spec) for spec in specs]
            tapped = {root for plan in plans for root in roots(plan)}
            tables = publication.read(db, tapped | publication.listed(db)).values()
            mending = publication.mending(db, tapped)
        review = Review([*map(str, misfits)], self._scans.review(specs).warnings)
        for plan in filter(_has_other_key, plans):
            review.warnings.append(f"Table {plan.spec.table!r} is scanned at each change, because {_OTHER_KEY}.")
        for table in tables:
            if table.obstacle:
                (review.misfits if table.is_listed else review.warnings).append(
                    f"A table is scanned, because {_why(table)}."
                )
        if mending:
            review.warnings.append(
                f"The publication {publication.NAME!r} is missing or out of date. `gapless install` mends it, and so "
                f"does `gapless serve` unless it has --no-install. They run, as the tables' owner: {'; '.join(mending)}"
            )
        return review

    def _try_connecting(self) -> list[ConfigError]:
        try:
            replication_connection(self._connections.url).close()
        except GaplessError as error:
            message = f"The log needs a replication connection. {error.message}"
            return [ConfigError(message, hint="If `source` is a pooler, point it at PostgreSQL itself.")]
        return []

    def method(self, spec: Spec, bookmark: str) -> Method:
        with self._connections.reading() as db:
            plan = planning.plan(db, spec)
            tables = publication.read(db, roots(plan)).values()
            [(slots, behind)] = db.execute(
                "SELECT count(*), max(CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_flush_lsn() END"
                f" - confirmed_flush_lsn)::int8 FROM {needs.OUR_SLOTS}"
            )
            reasons = [_why(table) for table in tables if not table.identity]
            if _has_other_key(plan):
                reasons.append(_OTHER_KEY)
            if not slots:
                lacks = next(iter([*needs.lacking(db), *needs.lacking_room(db)]), None)
                reasons.append("no server is reading the log" + (f". {lacks}".removesuffix(".") if lacks else ""))
        if behind is None or Mark.parse(bookmark).note != _FROM_THE_LOG:
            reasons.append("the log takes over once the transactions that were open when it began have ended")
        return Method("scan", reasons[0], behind) if reasons else Method("log", None, behind)


def _has_other_key(plan: Plan) -> bool:
    return bool(plan.table.primary_key) and set(plan.taps[0].columns) != set(plan.table.primary_key)


def _why(table: Published) -> str:
    """Why the log does not tell its changes. It follows "because"."""
    if not table.obstacle:
        return f"{table.sql} is not in the publication. Run `gapless install`"
    harm = f". Its updates and deletions may fail until you run `{table.dropping}`" if table.is_listed else ""
    return f"{table.sql} {table.obstacle}{harm}"


def _run(db: Connection, statements: list[str]) -> None:
    try:
        db.execute(";".join(statements))
    except psycopg.errors.InsufficientPrivilege as error:
        raise GaplessError(
            translate(error, "the source").message,
            hint="Run `gapless install --role ROLE` as the owner of the tables and of the publication, with CREATE on "
            "the database.",
        ) from None
