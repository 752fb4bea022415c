"""One PostgreSQL table and its entries in the queue, read inside a snapshot of the source."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from functools import cached_property
from itertools import count
from typing import NamedTuple, Self

import msgspec
import psycopg
from msgspec.structs import replace

from gapless.db.pool import Pool
from gapless.db.postgres import Connection, results, translate, translating
from gapless.errors import GaplessError
from gapless.source.interface import (
    BATCH_BYTES,
    BATCH_ROWS,
    FAILING_SQL_HINT,
    SEVERAL_PARENTS_HINT,
    Batch,
    RowError,
    Taps,
)
from gapless.source.plan import Plan, Relation
from gapless.source.postgres import queue, rendering
from gapless.source.postgres.catalog import native
from gapless.source.postgres.changes import Changes
from gapless.source.postgres.keys import following, index_order, key_values, matching
from gapless.source.watchdog import GaveWayError, Watchdog

# Rows arrive in pieces of this many bytes, so a batch has a bound even when huge rows follow small ones.
_PIECE = 8192
_FRAMING = 32  # about how many more bytes each piece takes to send
# A Unix socket has no timeout. If we froze, PostgreSQL would wait for ever to send more than its buffer holds.
_UNIX_SOCKET_BYTES = 2**17
_ROW_ERRORS = (
    psycopg.DataError,
    psycopg.IntegrityError,  # a cast to a domain
    psycopg.errors.AssertFailure,
    psycopg.errors.CardinalityViolation,
    psycopg.errors.ProgramLimitExceeded,
    psycopg.errors.StatementTooComplex,
)


class Session(NamedTuple):
    """The connection that holds a snapshot, and whom it reads for."""

    db: Connection
    backend: int
    others: Pool[Connection]  # for what cannot be done inside the snapshot
    store_id: str


class PostgresTableSnapshot:
    def __init__(self, session: Session, plan: Plan, changes: Changes, release: ExitStack) -> None:
        self._session = session
        self._plan = plan
        self._entries = changes.entries
        self._release = release
        self._watchdog: Watchdog | None = None
        self._cursors = count()
        self._found_by_key = 0  # how many rows the queued keys have led to
        self._bookmark = changes.bookmark
        self.layout = plan.layout
        self.taps = Taps(len(plan.taps), plan.shape(_type_of), [*changes.entries], changes.unwatched)
        self.queued, self.whole, self.ahead = changes.queued, changes.whole, changes.ahead

    def _watch(self) -> Watchdog:
        if not self._watchdog:
            self._watchdog = self._release.enter_context(closing(_cancel_when_waited_for(self._session)))
        return self._watchdog

    @contextmanager
    def _giving_way(self) -> Iterator[None]:
        """Wrap each statement that may take long, or that comes after slow work in the store."""
        watchdog = self._watch()
        try:
            if not watchdog.has_fired:
                yield
                return
        except psycopg.Error as error:
            if not watchdog.has_fired:
                raise read_error(error) from error
        raise GaveWayError(self._plan.spec.table)

    @contextmanager
    def _blaming_a_row(self, savepoint: str) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            # A function may raise an error with any code that it likes.
            if not (isinstance(error, _ROW_ERRORS) or error.diag.source_function == "exec_stmt_raise"):
                raise
            self._session.db.execute(f"ROLLBACK TO {savepoint}")
            hint = SEVERAL_PARENTS_HINT if isinstance(error, psycopg.errors.CardinalityViolation) else FAILING_SQL_HINT
            raise RowError(self._plan.spec.table, f"cannot be read: {error.diag.message_primary}", hint) from error

    def _read(self, query: str, first: str = "", skip: int = 0) -> Iterator[Batch]:
        """`first` is a statement to run beforehand, in the same round trip."""
        most = _UNIX_SOCKET_BYTES if self._session.db.info.host.startswith(("/", "@")) else BATCH_BYTES
        cursor, size = f"gapless_{next(self._cursors)}", most // _PIECE
        # A full piece means that more of its row follows, if only an empty piece.
        opening = (
            f"SAVEPOINT {cursor}; {first}; DECLARE {cursor} BINARY NO SCROLL CURSOR FOR"
            f" SELECT substr(body, generate_series(1, length(body) + 1, {_PIECE}), {_PIECE}), owner"
            f" FROM ({query} OFFSET {skip:d}) AS whole_rows (body, owner);"
        )
        unfinished: list[bytes] = []
        while True:
            with self._giving_way(), self._blaming_a_row(savepoint=cursor):
                [rows] = results(self._session.db, f"{opening} FETCH {size} FROM {cursor}")
            pieces = [row[0] for row in rows]
            if unfinished or _PIECE in map(len, pieces):
                batch = _join_pieces(rows, unfinished)
            else:
                batch = Batch(pieces, [row[1] for row in rows])
            if batch.bodies:
                yield batch
            if len(rows) < size:
                return
            opening, size = "", min(BATCH_ROWS, most // (sum(map(len, pieces)) // len(pieces) + _FRAMING))

    def _rows(self) -> str:
        return rendering.select(self._plan, self.layout.columns, self._plan.owner, self._plan.joined)

    def all_rows(self, skip: int = 0) -> Iterator[Batch]:
        self._bookmark = replace(self._bookmark, emptied=queue.START)  # also sweep out what a restore has left
        settings = "SET LOCAL enable_seqscan = on; SET LOCAL synchronize_seqscans = off"  # start at the first row
        return self._read(self._rows(), first=settings, skip=skip)

    def queued_rows(self) -> Iterator[Batch]:
        for n, entries in self._entries.items():
            for condition in self._plan.changed(n, entries):
                for batch in self._read(f"{self._rows()} WHERE {condition}"):
                    self._found_by_key += len(batch.bodies) if n == 0 else 0
                    yield batch._replace(may_repeat=n > 0)

    def queued_keys(self) -> Iterator[list[bytes]]:
        plan, queries = self._plan, []
        for n, entries in self._entries.items():
            if n == 0:
                keys = self._unless_all_found(entries)
                queries.append(rendering.select(plan, plan.layout.key, "NULL", f"{keys} AS t0"))
            stored_keys = rendering.select(plan, plan.layout.key, "NULL", plan.stored)
            queries += [f"{stored_keys} WHERE {condition}" for condition in plan.hidden(n, entries)]
        return (batch.bodies for query in queries for batch in self._read(query))

    def _unless_all_found(self, keys: str) -> str:
        """If every queued key has led to a row, none was deleted. Counting them is much cheaper than reading them."""
        if not queue.has_plain_values(self._plan.taps[0]):
            return keys
        return f"(WITH keys AS {keys} SELECT * FROM keys WHERE (SELECT count(*) FROM keys) > {self._found_by_key})"

    def surviving_keys(self, expected: int) -> None:
        """No row goes without either a trigger or a change of fingerprint."""

    @cached_property
    def _key_order(self) -> list[str]:
        with self._giving_way():
            return index_order(self._session.db, self._plan)

    def can_walk(self) -> bool:
        return bool(self._key_order)

    def keys_after(self, position: str, count: int) -> tuple[list[bytes], str]:
        keys = self._keys(f"{self._plan.table.sql} AS t0", following(self._plan, self._key_order, position, count))
        return keys, keys[-1].decode() if keys else position

    def rows_with(self, keys: list[bytes]) -> Iterator[Batch]:
        return self._read(f"{self._rows()} WHERE {matching(self._plan, keys)}")

    def live_keys(self, keys: list[bytes]) -> list[bytes]:
        return self._keys(self._plan.live, f"WHERE {matching(self._plan, keys)}")

    def _keys(self, rows: str, rest: str = "") -> list[bytes]:
        query = f"{rendering.select(self._plan, self.layout.key, 'NULL', rows)} {rest}"
        return [key for batch in self._read(query) for key in batch.bodies]

    def count(self, most: int) -> int:
        with self._giving_way():
            [(rows,)] = self._session.db.execute(
                f"SELECT count(*) FROM (SELECT FROM {self._plan.live} LIMIT {most:d}) AS t"
            )
        return int(rows)

    def joined_table(self, tap: int) -> Self:
        plan = self._plan.of_tap(tap, native(self._plan.taps[tap].relation).native)
        return self._with(plan, {0: self._entries[tap]} if tap in self._entries else {})

    def narrowed(self, tap: int, values: list[bytes] | None = None) -> Self:
        if values is None:
            return self._with(self._plan, {tap: self._entries[tap]})
        plan = self.joined_table(tap)._plan
        return self._with(self._plan, {tap: key_values(plan, values, plan.taps[0].columns)})

    def bare(self) -> Self:
        return self._with(self._plan.bare(), self._entries)

    def _with(self, plan: Plan, entries: dict[int, str]) -> Self:
        self._watch()  # so that they share it
        other = copy(self)
        other._plan, other.layout, other._entries, other._found_by_key = plan, plan.layout, entries, 0
        return other

    def close(self) -> None:
        self._release.close()

    def bookmark(self, horizon: int) -> str:
        token = self._bookmark.token if self._plan.spec.polled else horizon
        return msgspec.json.encode(replace(self._bookmark, token=token)).decode()

    def acknowledge(self, horizon: int) -> None:
        """If this is late or lost, the bookmark skips these entries, and the next acknowledgement deletes them."""
        if self._plan.spec.polled:
            return
        bookmark = replace(self._bookmark, token=horizon)
        with translating("the source"), self._session.others.connection() as db:
            try:
                db.execute(queue.acknowledgement(self._plan.spec.table, self._session.store_id, bookmark))
            except psycopg.Error:
                with suppress(psycopg.Error):
                    db.execute("ROLLBACK")
                raise


def _type_of(relation: Relation, column: str) -> tuple[str, str]:
    type_ = native(relation).native[column]
    return type_.declared, {"int2": "int8", "int4": "int8", "varchar": "text"}.get(type_.name, type_.name)


def _cancel_when_waited_for(session: Session) -> Watchdog:
    def is_waited_for(other: Connection) -> bool:
        blocked = "SELECT FROM pg_locks WHERE NOT granted AND $1 = ANY (pg_blocking_pids(pid)) LIMIT 1"
        return other.execute(blocked, (session.backend,)).rowcount > 0

    def cancel(_: Connection) -> None:
        session.db.cancel_safe(timeout=2)

    # It repeats, since PostgreSQL ignores a cancellation that arrives before its statement.
    return Watchdog(session.others, psycopg.Error, check=is_waited_for, action=cancel, repeats=True)


def _join_pieces(rows: list[tuple[bytes, bytes | None]], unfinished: list[bytes]) -> Batch:
    """The rows that end among these pieces. The start of one that does not is left in `unfinished`."""
    bodies, owners = [], []
    for piece, owner in rows:
        unfinished.append(piece)
        if len(piece) < _PIECE:
            bodies.append(b"".join(unfinished))
            owners.append(owner)
            unfinished.clear()
    return Batch(bodies, owners)


def read_error(error: psycopg.Error) -> GaplessError:
    """Our error for one in reading the application's tables."""
    ours = translate(error, "the source")
    if not isinstance(error, psycopg.errors.InsufficientPrivilege):
        return ours
    return GaplessError(
        ours.message,
        hint="Gapless must see every row: it needs SELECT, which `gapless install --role` grants, "
        "and BYPASSRLS where row security applies to it.",
    )
