"""A PostgreSQL table and its queue, read in one repeatable-read transaction."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from typing import NamedTuple

import msgspec
import psycopg

from gapless.db import quote
from gapless.db.pool import Pool
from gapless.db.postgres import Connection, translate, translating
from gapless.errors import GaplessError, TryAgainError
from gapless.source.interface import FIRST_BATCH, Batch, next_batch_size
from gapless.source.plan import Plan
from gapless.source.postgres import capture, rendering
from gapless.source.postgres.catalog import native
from gapless.source.postgres.lock_watchdog import LockWatchdog


class Bookmark(msgspec.Struct):
    fingerprint: str = ""
    token: int = 0  # what the source was told last
    previous: int = 0  # what it had been told before that

    @classmethod
    def parse(cls, text: str) -> "Bookmark":
        return msgspec.json.decode(text or "{}", type=cls)


class Pools(NamedTuple):
    readers: Pool[Connection]  # hold snapshots
    brief: Pool[Connection]  # everything else, which therefore never waits for a rescan


class PostgresTableSnapshot:
    def __init__(
        self, db: Connection, pools: Pools, plan: Plan, fingerprint: str, before: Bookmark, release: ExitStack
    ) -> None:
        """Takes over what `release` holds, unless it fails."""
        self._db = db
        self._pools = pools
        self._plan = plan
        self._fingerprint = fingerprint
        self._release = release
        self._queue = capture.queue_name(plan.spec.table)
        self._watchdog: LockWatchdog | None = None
        self._cursors = count()
        self._before = before
        self._runs: tuple[list[int], list[int]] = ([], [])
        self.token = before.token
        self.reader: str | None = None
        self.layout = plan.layout
        self.queued, self.whole, self.ahead = False, True, 0
        if not plan.spec.polled:
            self._read_queue()
        self._release = release.pop_all()

    def _read_queue(self) -> None:
        # The queue's statistics are always out of date, and its file stays as large as it ever was.
        self._db.execute("SET LOCAL enable_seqscan = off")
        [(self.reader, token, first)] = self._db.execute(
            "SELECT (SELECT id FROM gapless.queue_reader), (SELECT token FROM gapless.queue_tokens WHERE name = $1),"
            f" (SELECT min(id) FROM {self._queue})",
            (self._plan.spec.table,),
        )
        self.token = token or 0
        self.queued = first is not None
        self.ahead = self.token if self.token > self._before.token else 0
        self.whole = (self._fingerprint, self.token) != (self._before.fingerprint, self._before.token)
        if not self.queued:
            return
        # Entries commit out of order, so we remember exactly which we saw, as runs of consecutive ids.
        with self._giving_way():
            [(firsts, lasts, whole)] = self._db.execute(
                f"""
                SELECT array_agg(first), array_agg(last), bool_or(whole)
                FROM (
                    SELECT min(id) AS first, max(id) AS last, bool_or(whole) AS whole
                    FROM (
                        SELECT id, id - row_number() OVER (ORDER BY id) AS run,
                            coalesce(old_key, new_key) IS NULL OR array_position(old_key || new_key, NULL) > 0 AS whole
                        FROM {self._queue} WHERE id >= {first}
                    ) AS entries GROUP BY run
                ) AS runs
                """
            )
        self._runs = firsts, lasts
        self.whole |= bool(whole)

    @contextmanager
    def _giving_way(self) -> Iterator[None]:
        """Wrap each statement that may take long, or that comes after slow work in the store."""
        try:
            if not self._watchdog:
                [(backend,)] = self._db.execute("SELECT pg_backend_pid()")
                self._watchdog = self._release.enter_context(
                    closing(LockWatchdog(self._db, backend, self._pools.brief))
                )
            if not self._watchdog.gave_way:
                yield
                return
        except psycopg.errors.InsufficientPrivilege as error:
            raise GaplessError(
                translate(error, "the source").message,
                hint="Gapless must see every row: it needs SELECT, and BYPASSRLS where row security applies to it.",
            ) from error
        except psycopg.Error as error:
            if not (self._watchdog and self._watchdog.gave_way):
                raise translate(error, "the source") from error
        raise TryAgainError(f"A pass over {self._plan.spec.table!r} gave way to a statement that needed its table.")

    def _entries(self, n: int) -> str:
        """The keys queued by a tap, under their columns' names and types."""
        tap = self._plan.taps[n]
        types = native(tap.relation).native
        typed = ", ".join(
            f"key[{place}]::{types[column].declared} AS {quote(column)}" for place, column in enumerate(tap.columns, 1)
        )
        return (
            f"(SELECT {typed} FROM (SELECT DISTINCT key FROM {self._queue}, LATERAL (VALUES (old_key), (new_key))"
            f" AS keys (key) WHERE id BETWEEN {min(self._runs[0])} AND {max(self._runs[1])} AND tap = {n}"
            " AND key IS NOT NULL) AS keys)"
        )

    def _read(self, query: str) -> Iterator[Batch]:
        name, size = f"gapless_{next(self._cursors)}", FIRST_BATCH
        with self._giving_way():
            self._db.execute(f"DECLARE {name} NO SCROLL CURSOR FOR {query}")
        while True:
            with self._giving_way():
                rows = self._db.execute(f"FETCH {size} FROM {name}", binary=True).fetchall()
            bodies = [row[0] for row in rows]
            if rows:
                yield Batch(bodies, [row[1] for row in rows])
            if len(rows) < size:
                return
            size = next_batch_size(bodies)

    def _rows(self) -> str:
        return rendering.select(self._plan, self.layout.columns, self._plan.owner, self._plan.joined)

    def all_rows(self) -> Iterator[Batch]:
        with translating("the source"):
            self._db.execute("SET LOCAL enable_seqscan = on")
        return self._read(self._rows())

    def queued_rows(self) -> Iterator[Batch]:
        for n in range(len(self._plan.taps)):
            for condition in self._plan.changed(n, self._entries(n)):
                for batch in self._read(f"{self._rows()} WHERE {condition}"):
                    yield batch._replace(may_repeat=n > 0)

    def queued_keys(self) -> Iterator[list[bytes]]:
        plan = self._plan
        queries = [rendering.select(plan, self.layout.key, "NULL", f"{self._entries(0)} AS t0")]
        for n in range(len(plan.taps)):
            stored = rendering.select(plan, self.layout.key, "NULL", plan.stored)
            queries += [f"{stored} WHERE {condition}" for condition in plan.hidden(n, self._entries(n))]
        return (batch.bodies for query in queries for batch in self._read(query))

    def surviving_keys(self, expected: int) -> None:
        """No row goes without either a trigger or a change of fingerprint."""

    def close(self) -> None:
        self._release.close()

    def bookmark(self, horizon: int) -> str:
        token = self.token if self._plan.spec.polled else horizon
        return msgspec.json.encode(Bookmark(self._fingerprint, token, self.token)).decode()

    def acknowledge(self, horizon: int) -> None:
        """If this is lost, or a later pass got there first, the tokens differ and the table is rescanned."""
        if self._plan.spec.polled:
            return
        with translating("the source"), self._pools.brief.connection() as db, db.transaction():
            db.execute(
                # Were the database's default serializable, our delete could make the application's transactions fail.
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
                "SET LOCAL synchronous_commit = off; SET LOCAL lock_timeout = '1s'; SET LOCAL statement_timeout = 0;"
                "SET LOCAL idle_in_transaction_session_timeout = '5s';"
                "SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
            )
            # The queue may have been made anew since, and then these ids are other entries'. Its fingerprint has
            # changed with it, so a rescan follows that does not need them.
            db.execute(
                f"""
                WITH told AS (
                    UPDATE gapless.queue_tokens SET token = $1
                    WHERE name = $2 AND token = $3 AND (SELECT id FROM gapless.queue_reader) = $4 RETURNING true
                )
                DELETE FROM {self._queue} USING unnest($5::bigint[], $6::bigint[]) AS runs (first, last)
                WHERE id BETWEEN first AND last AND EXISTS (SELECT FROM told)
                """,
                (horizon, self._plan.spec.table, self.token, self.reader, *self._runs),
            )
