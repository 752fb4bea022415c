"""The whole MySQL source at one instant: one repeatable-read transaction."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

import pymysql
from pymysql.constants import ER

from gapless.config.spec import Spec
from gapless.db.mysql import SERVER, Connection, code, translating
from gapless.db.pool import Pool
from gapless.source.interface import CaptureBrokenError, SnapshotTooOldError, Watched
from gapless.source.mysql import locks, planning
from gapless.source.mysql.capture import TableCapture
from gapless.source.mysql.catalog import native
from gapless.source.mysql.changes import Changes, find_changes
from gapless.source.mysql.definer import DefinerError
from gapless.source.mysql.exchanges import Alters
from gapless.source.mysql.memory import Known, Memory
from gapless.source.mysql.progress import Bookmark, Present
from gapless.source.mysql.survey import untouched_by_ddl, with_empty_queues
from gapless.source.mysql.table_snapshot import MySqlTableSnapshot, Session, reading
from gapless.source.receipts import another_store

_RESET = "ROLLBACK TO opened"  # lets go of every lock, but keeps the snapshot. It fails if a deadlock has ended that.


class MySqlSnapshot:
    lag = 0.0  # a replica tells that only to a privileged account

    def __init__(self, readers: Pool[Connection], others: Pool[Connection], memory: Memory, store_id: str) -> None:
        self._began = time.monotonic()
        with translating(), ExitStack() as stack:
            self._db = stack.enter_context(readers.connection())
            stack.enter_context(self._db.snapshot())
            [(self._server,)] = self._db.query(f"SAVEPOINT opened; SELECT {SERVER}")
            self._release = stack.pop_all()
        self._others = others
        self._memory = memory
        self._store_id = store_id

    def with_work(self, tables: Sequence[Watched]) -> set[str]:
        watched = [table for table in tables if not table.spec.polled]
        self._memory.surveyed = [table.spec for table in watched]
        try:
            idle = self._idle(watched) if watched else set()
            self._db.execute(_RESET)
        except pymysql.Error:  # opening each table will say what to do
            idle = set()
            self._db.attempt(_RESET)
        return {table.spec.table for table in tables} - idle

    def _idle(self, tables: Sequence[Watched]) -> set[str]:
        memory = self._memory
        empty = with_empty_queues(self._db, memory, [table.spec for table in tables])
        if not empty or (now := Present.read(self._db)).store != self._store_id:
            return set()
        idle, suspects, texts = set(), [], {spec.table: text for spec, text in tables}
        for spec, text in tables:
            if spec.table not in empty or (bookmark := Bookmark.parse(text)).mismatch(spec.table, now):
                continue
            if bookmark.loads == now.loads or memory.quiet.get(spec.table) == (text, now.loads):
                idle.add(spec.table)
            elif known := memory.recall(spec):
                suspects.append((known.capture, bookmark))
        if suspects:
            self._db.execute(_RESET)
            with self._others.connection() as other:
                cleared = untouched_by_ddl(self._db, other, suspects, self._alters())
            memory.quiet |= {table: (texts[table], now.loads) for table in cleared}
            idle |= cleared
        return idle

    def table(self, spec: Spec, bookmark: str) -> MySqlTableSnapshot:
        if self._db.closed:  # the read of another table was cut short
            raise SnapshotTooOldError(spec.table)
        with ExitStack() as stack, reading(spec.table):
            stack.callback(self._db.attempt, _RESET)
            open_table = self._open_polled if spec.polled else self._open_watched
            return open_table(spec, bookmark, stack)

    def _open_polled(self, spec: Spec, bookmark: str, stack: ExitStack) -> MySqlTableSnapshot:
        plan = planning.plan(self._db, spec)
        tables = [native(tap.relation).name for tap in plan.taps]
        locks.lock(self._db, tables)
        changes = Changes(Bookmark(token=Bookmark.parse(bookmark).token), "it is polled")
        return MySqlTableSnapshot(self._session(tables, stack), plan, changes, stack.pop_all())

    def _open_watched(self, spec: Spec, bookmark: str, stack: ExitStack) -> MySqlTableSnapshot:
        capture, now = self._lock(spec)
        if not now.store:
            raise CaptureBrokenError(spec.table)
        if now.store != self._store_id:
            raise another_store()
        session = self._session([*capture.tables, *capture.queues], stack)
        before = Bookmark.parse(bookmark)
        alters = self._alters() if before.loads != now.loads else None
        if alters and alters.since > self._began and alters.may_have_exchanged(capture.plan, before.alters):
            raise SnapshotTooOldError(spec.table)  # it may be older than the rows that were swapped in
        changes = find_changes(self._db, capture, before, now, alters)
        if not (changes.rescan_reason or changes.queued):
            self._memory.quiet[spec.table] = bookmark, now.loads
        return MySqlTableSnapshot(session, capture.plan, changes, stack.pop_all())

    def _alters(self) -> Alters:
        self._memory.alters = alters = Alters.read(self._db, self._server, self._memory.alters)
        return alters

    def _session(self, locked: list[str], stack: ExitStack) -> Session:
        watchdog = stack.enter_context(closing(locks.giving_way(self._db, self._server, locked, self._others)))
        return Session(self._db, watchdog, self._others)

    def _lock(self, spec: Spec) -> tuple[TableCapture, Present]:
        """Keep DDL off a table's capture, which must have been sound from before the snapshot until now.

        The catalog is not part of a snapshot. Triggers that are there now may have been missing at its instant.
        """
        known = self._memory.recall(spec)
        now = known and self._lock_if_current(known)
        if not now:
            self._db.attempt(_RESET)  # planning uses the tables, and must not queue behind one who waits for us
            known = None
            with self._others.connection() as db, suppress(DefinerError):  # a repair will mend that, or report it
                known = self._memory.learn(db, spec)
            if not known:
                raise CaptureBrokenError(spec.table)
            if known.since < self._began:
                now = self._lock_if_current(known)
        if not (known and now and known.since < self._began):
            raise SnapshotTooOldError(spec.table)
        self._memory.known[spec.table] = known._replace(loads=now.loads)
        self._memory.out_of_reach.discard(spec.table)
        return known.capture, now

    def _lock_if_current(self, known: Known) -> Present | None:
        capture = known.capture
        try:
            locks.lock(self._db, [*capture.tables, *capture.queues])
            now = Present.read(self._db, capture.plan.spec.table)
        except pymysql.Error as error:
            if code(error) != ER.NO_SUCH_TABLE:
                raise
            return None
        if now.loads == known.loads:
            return now
        with self._others.connection() as db:  # inside the snapshot, MySQL may show the catalog as it was
            return now if capture.is_current(db) else None

    def close(self) -> None:
        self._release.close()
