"""The whole PostgreSQL source at one instant: one repeatable-read transaction."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

import psycopg

from gapless.config.spec import Spec
from gapless.db.postgres import results, translating
from gapless.source.interface import Watched
from gapless.source.postgres import captures
from gapless.source.postgres.captures import Connections, PostgresCapture, Session, read_error
from gapless.source.postgres.fingerprint import SERVER
from gapless.source.postgres.queue import Moment
from gapless.source.postgres.table_snapshot import PostgresTableSnapshot
from gapless.source.watchdog import Heartbeat

_PRESENT = f"SELECT {SERVER}, pg_current_snapshot()::text, pg_backend_pid(), pg_is_in_recovery(); SAVEPOINT opened"
# Any role may ask this. An idle primary sends no commits, so the last one's time counts only if more may be waiting.
_LAG = """
    SELECT CASE WHEN EXISTS (SELECT FROM pg_stat_wal_receiver) AND pg_last_wal_replay_lsn() >= pg_last_wal_receive_lsn()
    THEN 0 ELSE greatest(0, extract(epoch FROM now() - coalesce(pg_last_xact_replay_timestamp(), 'epoch'))) END
"""


class PostgresSnapshot:
    def __init__(self, connections: Connections, kinds: Mapping[str, PostgresCapture], store_id: str) -> None:
        with translating("the source"), ExitStack() as stack:
            self._db = stack.enter_context(connections.readers.connection())
            stack.callback(self._attempt, "ROLLBACK")
            *_, [(server, snapshot, backend, standby)] = results(self._db, f"{captures.BEGIN} {_PRESENT}")
            stack.enter_context(closing(Heartbeat(partial(self._attempt, ""))))
            self._release = stack.pop_all()
        self._session = Session(self._db, backend, connections.others, store_id, Moment(server, snapshot), standby)
        self._kinds = kinds
        self.lag = self._lag() if standby else 0.0

    def _lag(self) -> float:
        try:
            [(seconds,)] = self._db.execute(_LAG)
        except psycopg.Error:  # a replica that shares its primary's storage has no log to replay
            self._session.reset()
            return 0.0
        return float(seconds)

    def _attempt(self, statement: str) -> None:
        with suppress(psycopg.Error):  # the next statement reports a lost connection, or the pool drops it
            self._db.execute(statement)

    def with_work(self, tables: Sequence[Watched]) -> set[str]:
        work = set()
        for kind, capture in self._kinds.items():
            if its_own := [table for table in tables if table.spec.capture == kind]:
                try:
                    with translating("the source"):
                        work |= capture.with_work(self._session, its_own)
                finally:
                    self._session.reset()
        return work

    def table(self, spec: Spec, bookmark: str) -> PostgresTableSnapshot:
        with ExitStack() as stack:
            stack.callback(self._session.reset)
            try:
                plan, changes = self._kinds[spec.capture].open(self._session, spec, bookmark)
            except psycopg.Error as error:
                raise read_error(error) from error
            return PostgresTableSnapshot(self._session, plan, changes, stack.pop_all())

    def close(self) -> None:
        self._release.close()
