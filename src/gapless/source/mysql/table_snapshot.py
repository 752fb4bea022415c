"""One MySQL table and the entries in its queues, read inside a snapshot of the source."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from functools import partial
from typing import NamedTuple, Self

import msgspec
import pymysql
from msgspec.structs import replace
from pymysql.constants import ER

from gapless.db.mysql import DENIED, TABLE_CHANGED, Connection, code, is_transient, reason, translate, translating
from gapless.db.mysql_rows import Row
from gapless.db.pool import Pool
from gapless.errors import GaplessError, TryAgainError
from gapless.source.interface import (
    FAILING_SQL_HINT,
    SEVERAL_PARENTS_HINT,
    Batch,
    RowError,
    SnapshotTooOldError,
    Taps,
)
from gapless.source.mysql import progress, queue, rendering
from gapless.source.mysql.catalog import native
from gapless.source.mysql.changes import Changes
from gapless.source.mysql.keys import as_entry, following, index_order, matching
from gapless.source.plan import Plan, Relation
from gapless.source.watchdog import GaveWayError, Watchdog

ENTRIES_AT_ONCE = 500  # in one query. MariaDB turns a longer list into a join, which may scan the table.


class Session(NamedTuple):
    db: Connection  # holds the snapshot
    watchdog: Watchdog
    others: Pool[Connection]  # for what cannot be done inside it


class MySqlTableSnapshot:
    def __init__(self, session: Session, plan: Plan, changes: Changes, release: ExitStack) -> None:
        self._session = session
        self._plan = plan
        self._changes = changes
        self._release = release
        self._queued: dict[int, Collection[bytes]] = {
            n: entries
            for n, entries in enumerate(changes.taken.entries if changes.taken else ())
            if entries and n not in (changes.unwatched or ())
        }
        self.layout = plan.layout
        self.taps = Taps(len(plan.taps), plan.signature(_type_of), [*self._queued], changes.unwatched)
        self.queued, self.rescan_reason, self.ahead = changes.queued, changes.rescan_reason, changes.ahead

    @property
    def _all(self) -> str:
        return rendering.select(self._plan, self.layout.columns, self._plan.joined, with_owner=True)

    def _read(self, query: str) -> Iterator[Batch]:
        table = self._plan.spec.table
        try:
            with reading(table), closing(self._session.db.stream(query)) as rows:
                self._release.callback(rows.close)  # in case our caller stops between two batches
                with _blaming_a_row(table, rows):
                    yield from rendering.batches(self._plan, rows)
        except TryAgainError:
            if self._session.watchdog.has_fired:
                raise GaveWayError(table) from None
            raise

    def _entries(self) -> Iterator[tuple[int, list[bytes]]]:
        """Each tap's number, with a few of its entries at a time."""
        for n, entries in zip(self._queued, map(sorted, self._queued.values()), strict=True):
            for start in range(0, len(entries), ENTRIES_AT_ONCE):
                yield n, entries[start : start + ENTRIES_AT_ONCE]

    def all_rows(self, skip: int = 0) -> Iterator[Batch]:
        return self._read(f"{self._all} LIMIT {skip:d}, {2**63}")

    def queued_rows(self) -> Iterator[Batch]:
        for place, (n, entries) in enumerate(self._entries()):
            among = partial(queue.matching, self._plan.taps[n], entries)
            conditions = self._plan.joining(n, among) if n else [among(())]
            for condition in conditions:
                for batch in self._read(f"{self._all} WHERE {condition}"):
                    yield batch._replace(may_repeat=n > 0 or place > 0)  # entries 'a' and 'A' can find one row

    def queued_keys(self) -> Iterator[list[bytes]]:
        plan = self._plan
        for n, entries in self._entries():
            if n == 0:
                yield [queue.as_body(plan.layout.key, entry) for entry in entries]
            elif plan.taps[n].hiding:
                stored_keys = rendering.select(plan, plan.layout.key, plan.stored, with_owner=False)
                for condition in plan.hidden_by(n, partial(queue.matching, plan.taps[n], entries)):
                    yield from (batch.bodies for batch in self._read(f"{stored_keys} WHERE {condition}"))

    def surviving_keys(self, expected: int) -> None:
        """No row goes without a trigger, a change of fingerprint, or the loss of the witnesses."""

    def can_walk(self) -> bool:
        return bool(index_order(self._plan))

    def keys_after(self, position: str, count: int) -> tuple[list[bytes], str]:
        plan = self._plan
        keys = self._keys(f"{plan.table.sql} AS t0 {following(plan, index_order(plan), position, count)}")
        return keys, keys[-1].decode() if keys else position

    def rows_with(self, keys: list[bytes]) -> Iterator[Batch]:
        for condition in self._matching(keys):
            yield from self._read(f"{self._all} WHERE {condition}")

    def live_keys(self, keys: list[bytes]) -> list[bytes]:
        return [key for where in self._matching(keys) for key in self._keys(f"{self._plan.live} WHERE {where}")]

    def _matching(self, keys: list[bytes]) -> Iterator[str]:
        return (matching(self._plan, keys[n : n + ENTRIES_AT_ONCE]) for n in range(0, len(keys), ENTRIES_AT_ONCE))

    def _keys(self, rows: str) -> list[bytes]:
        query = rendering.select(self._plan, self.layout.key, rows, with_owner=False)
        return [key for batch in self._read(query) for key in batch.bodies]

    def count(self, most: int) -> int:
        with reading(self._plan.spec.table):
            [(rows,)] = self._session.db.query(
                f"SELECT COUNT(*) FROM (SELECT 1 FROM {self._plan.live} LIMIT {most:d}) AS t"
            )
        return int(rows)

    def joined_table(self, tap: int) -> Self:
        plan = self._plan.of_tap(tap, native(self._plan.taps[tap].relation).native)
        return self._with(plan, {0: self._queued.get(tap, ())})

    def narrowed(self, tap: int, values: list[bytes] | None = None) -> Self:
        if values is None:
            return self._with(self._plan, {tap: self._queued[tap]})
        plan = self.joined_table(tap)._plan
        return self._with(self._plan, {tap: [as_entry(plan, value) for value in values]})

    def bare(self) -> Self:
        return self._with(self._plan.bare(), self._queued)

    def with_deleted(self, *, content: bool) -> Self:
        return self._with(self._plan.with_deleted(content=content), self._queued)

    def _with(self, plan: Plan, queued: dict[int, Collection[bytes]]) -> Self:
        other = copy(self)
        other._plan, other.layout, other._queued = plan, plan.layout, queued
        return other

    def close(self) -> None:
        self._release.close()

    def bookmark(self, horizon: int) -> str:
        bookmark = self._changes.bookmark
        return msgspec.json.encode(bookmark if self._plan.spec.polled else replace(bookmark, token=horizon)).decode()

    def acknowledge(self, horizon: int) -> None:
        """If this is late or lost, the next pass reads the same entries again, and finds no difference."""
        if not self._changes.taken:
            return
        deletions = self._changes.taken.deletions()
        with translating(), self._session.others.connection() as db:
            progress.acknowledge(db, self._plan.spec.table, replace(self._changes.bookmark, token=horizon), deletions)


def _type_of(relation: Relation, column: str) -> tuple[str, object]:
    """The width of a number or a text changes no value. The order of an enum's labels decides how it sorts."""
    type_ = native(relation).native[column]
    is_listed = type_.declared.startswith(("enum", "set"))
    return type_.declared, type_.declared if is_listed else (type_.kind, type_.declared.partition(" ")[2])


@contextmanager
def _blaming_a_row(table: str, rows: Iterator[Row]) -> Iterator[None]:
    """Each function and each type has its own numbers for errors, so this goes by those that no row can cause."""
    try:
        yield
    except RowError:
        for _ in rows:  # to leave a result unread would end the connection, and its snapshot
            pass
        raise
    except pymysql.Error as error:
        if is_transient(error) or code(error) in (*DENIED, ER.BAD_FIELD_ERROR, ER.NO_SUCH_TABLE, ER.PARSE_ERROR):
            raise
        hint = SEVERAL_PARENTS_HINT if code(error) == ER.SUBQUERY_NO_1_ROW else FAILING_SQL_HINT
        raise RowError(table, f"cannot be read: {reason(error)}", hint) from error


@contextmanager
def reading(table: str) -> Iterator[None]:
    """Gives our error for one in reading the application's tables."""
    try:
        yield
    except pymysql.Error as error:
        if code(error) == TABLE_CHANGED:  # it was truncated or rebuilt after the snapshot began
            raise SnapshotTooOldError(table) from error
        ours = translate(error)
        if code(error) in DENIED:
            ours = GaplessError(ours.message, "Gapless needs SELECT on each table that it reads or watches.")
        raise ours from error
