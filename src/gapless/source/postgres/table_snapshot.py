"""One PostgreSQL table and its entries in the queue, read inside a snapshot of the source."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Self

import psycopg

from gapless.config.spec import Layout
from gapless.db.postgres import results
from gapless.source.interface import (
    BATCH_BYTES,
    BATCH_ROWS,
    FAILING_SQL_HINT,
    SEVERAL_PARENTS_HINT,
    Batch,
    RowError,
    Taps,
)
from gapless.source.plan import Plan, Relation, Tap
from gapless.source.postgres import queue, rendering
from gapless.source.postgres.captures import Changes, Session, giving_way
from gapless.source.postgres.catalog import native
from gapless.source.postgres.keys import following, index_order, key_values, matching
from gapless.source.postgres.read_ahead import read_ahead
from gapless.source.watchdog import Watchdog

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


class PostgresTableSnapshot:
    def __init__(self, session: Session, plan: Plan, changes: Changes, release: ExitStack) -> None:
        self._session = session
        self._plan = plan
        self._entries, self._sizes = changes.entries, changes.sizes
        self._release = release
        self._watchdog: Watchdog | None = None
        self._cursors = count()
        self._found_by_key = 0  # how many rows the queued keys have led to
        self._progress = changes.progress
        self._by_row = changes.by_row
        self._counts = changes.counts
        self.layout = plan.layout
        if (signature := plan.signature(_type_of)) and changes.by_row:  # their links are of another kind
            signature += str(changes.by_row)
        by_row = {n: self._joining(n).layout.key for n in changes.by_row}
        self.taps = Taps(len(plan.taps), signature, [*changes.entries], changes.unwatched, by_row, 0 in changes.counts)
        self.queued, self.rescan_reason, self.ahead = changes.queued, changes.rescan_reason, changes.ahead

    def _watch(self) -> Watchdog:
        if not self._watchdog:
            self._watchdog = self._release.enter_context(self._session.watchdog())
        return self._watchdog

    def _giving_way(self) -> AbstractContextManager[None]:
        return giving_way(self._watch(), self._plan.spec.table)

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
        self._progress = self._progress.after_rescan()
        settings = "SET LOCAL enable_seqscan = on; SET LOCAL synchronize_seqscans = off"  # start at the first row
        return read_ahead(self._read(self._rows(), first=settings, skip=skip), self._release)

    def queued_rows(self) -> Iterator[Batch]:
        for n, entries in self._entries.items():
            for condition in self._plan.changed(n, entries):
                for batch in read_ahead(self._read(f"{self._rows()} WHERE {condition}"), self._release):
                    self._found_by_key += len(batch.bodies) if n == 0 else 0
                    yield batch._replace(may_repeat=n > 0)

    def queued_keys(self) -> Iterator[list[bytes]]:
        plan, queries = self._plan, []
        for n, entries in self._entries.items():
            if n == 0 and (keys := self._unless_all_found(entries)):
                queries.append(rendering.select(plan, plan.layout.key, "NULL", f"{keys} AS t0"))
            stored_keys = rendering.select(plan, plan.layout.key, "NULL", plan.stored)
            queries += [f"{stored_keys} WHERE {condition}" for condition in plan.hidden(n, entries)]
        return (batch.bodies for query in queries for batch in self._read(query))

    def _unless_all_found(self, keys: str) -> str | None:
        """If every queued key has led to a row, none was deleted. Counting them is much cheaper than reading them."""
        if not queue.has_plain_values(self._plan.taps[0]):
            return keys
        if keys in self._sizes:
            return keys if self._sizes[keys] > self._found_by_key else None
        return f"(WITH keys AS {keys} SELECT * FROM keys WHERE (SELECT count(*) FROM keys) > {self._found_by_key})"

    def surviving_keys(self, expected: int) -> Iterator[list[bytes]] | None:
        plan = self._plan
        if 0 not in self._counts:
            return None
        if (self._counts[0] if plan.live == plan.stored else self.count(expected)) >= expected:
            return None
        return (batch.bodies for batch in self._read(rendering.select(plan, self.layout.key, "NULL", plan.live)))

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
        query = f"SAVEPOINT counting; SELECT count(*) FROM (SELECT FROM {self._plan.live} LIMIT {most:d}) AS t"
        with self._giving_way(), self._blaming_a_row(savepoint="counting"):
            [[(rows,)]] = results(self._session.db, query)
        return int(rows)

    def _joining(self, tap: int) -> Plan:
        return self._plan.of_tap(tap, native(self._plan.taps[tap].relation).native)

    def joined_table(self, tap: int) -> Self:
        plan = self._joining(tap)
        if tap in self._by_row:
            names, columns = plan.table.primary_key, {column.name: column for column in plan.layout.columns}
            layout = Layout(plan.layout.columns, [columns[name] for name in names])
            plan = replace(plan, layout=layout, taps=[Tap(plan.table, names)])
        other = self._with(plan, {0: self._entries[tap]} if tap in self._entries else {})
        other._counts = {0: self._counts[tap]} if tap in self._counts else {}
        other.taps = Taps(loses_rows=tap in self._counts)
        return other

    def narrowed(self, tap: int, values: list[bytes] | None = None) -> Self:
        if values is None:
            return self._with(self._plan, {tap: self._entries[tap]})
        plan = self._joining(tap)
        return self._with(self._plan, {tap: key_values(plan, values, plan.taps[0].columns)})

    def bare(self) -> Self:
        return self._with(self._plan.bare(), self._entries)

    def with_deleted(self, *, content: bool) -> Self:
        return self._with(self._plan.with_deleted(content=content), self._entries)

    def _with(self, plan: Plan, entries: dict[int, str]) -> Self:
        self._watch()  # so that they share it
        other = copy(self)
        other._plan, other.layout, other._entries, other._found_by_key = plan, plan.layout, entries, 0
        return other

    def close(self) -> None:
        self._release.close()

    def bookmark(self, horizon: int) -> str:
        return self._progress.bookmark(horizon)

    def acknowledge(self, horizon: int) -> None:
        self._progress.acknowledge(horizon)


def _type_of(relation: Relation, column: str) -> tuple[str, str]:
    type_ = native(relation).native[column]
    return type_.declared, {"int2": "int8", "int4": "int8", "varchar": "text"}.get(type_.name, type_.name)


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
