"""A copy in DuckDB."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any

import duckdb
from msgspec.json import encode

from gapless.db import literal, quote
from gapless.errors import GaplessError, TryAgainError
from gapless.mirroring.columns import CopyColumn, Shape
from gapless.mirroring.destinations.base import MARK, Existing, NeededMoreRoom, Retyping, names
from gapless.mirroring.destinations.bulk import Arrays
from gapless.mirroring.destinations.file import FileDestination

_TYPES = {
    "integer": "BIGINT",
    "float": "DOUBLE",
    "boolean": "BOOLEAN",
    "bytes": "BLOB",
    "date": "DATE",
    "time": "TIME",
    "timestamp": "TIMESTAMP",
    "timestamptz": "TIMESTAMPTZ",
    "any": "JSON",
    "json": "JSON",
}
_OLDEST_READER = "v1.4.0"
_MOST_DIGITS = 38
_LOCK_WAIT = 5
_MEMORY = 64 * 2**20
_MEMORY_PER_COLUMN = 2**20
_MEMORY_STEP = 2**22  # to change the limit is slow, so it is raised by this much more than is needed
_VECTOR_ROWS = 2048
_GATHERED_BYTES = 2**20
_HERE = "database_name = current_database() AND schema_name = current_schema()"
_OF_TABLE = f"{_HERE} AND table_name = $1"
# A view has columns, but is not among the tables.
_DESCRIBE = f"""
    SELECT lower(table_name), coalesce(bool_or(contains(sql, $2)), false), list(column_name)
    FROM (SELECT table_name, column_name FROM duckdb_columns() WHERE {_HERE})
    LEFT JOIN (SELECT table_name, sql FROM duckdb_tables() WHERE {_HERE}) USING (table_name)
    WHERE lower(table_name) IN (SELECT unnest(from_json($1, '["VARCHAR"]')))
    GROUP BY table_name
"""


class DuckDB(FileDestination):
    updates_in_place = False  # DuckDB holds all of an UPDATE in memory, but writes an INSERT out as it goes
    row_ids = ("rowid",)

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._db: duckdb.DuckDBPyConnection | None = None
        self._settings: list[tuple[Any, ...]] = []
        self._memory = 0
        self._limits_memory = True
        self._gathered: dict[tuple[str, Shape], Arrays] = {}
        self._inserter = ThreadPoolExecutor(1, "gapless insert")
        self._inserting: Future[object] | None = None

    @property
    def db(self) -> duckdb.DuckDBPyConnection:
        self._start_inserts()
        self._finish_insert()
        if self._db is None:
            self.hold_lock()
            self._db = self._connect()
            # Settings belong to the file, which a notebook may have open too, so `release` puts them back.
            self._settings = self.query("SELECT current_setting('memory_limit'), current_setting('threads')")
            self._db.execute("SET threads = 1; SET enable_progress_bar = false")
            self._memory = 0
            self._allow_memory(_MEMORY)
        return self._db

    def _finish_insert(self) -> None:
        """An insert runs while the next rows are decoded. Its failure is raised by the next use of the connection."""
        if self._inserting:
            wait([self._inserting])
            inserted, self._inserting = self._inserting, None
            inserted.result()

    def _connect(self) -> duckdb.DuckDBPyConnection:
        path, deadline = os.path.abspath(self.label), time.monotonic() + _LOCK_WAIT
        while True:
            try:
                if not os.path.exists(path):  # the file keeps its format, and others in this process need not name it
                    duckdb.connect(path, config={"storage_compatibility_version": _OLDEST_READER}).close()
                return duckdb.connect(path)
            except duckdb.IOException as error:
                said = str(error).lower().replace(self.label.lower(), "")  # the path may hold any word
                if not re.search(r"\block", said):
                    raise
                if time.monotonic() > deadline:
                    hint = "DuckDB lets only one process open a file that is being written. Close it there."
                    raise TryAgainError(f"Another process has {self.label} open.", hint) from None
                time.sleep(0.1)

    def _allow_memory(self, size: int) -> None:
        """Left alone, DuckDB would keep the whole table in memory. Past this limit it spills to disk."""
        if self._limits_memory and size > self._memory:
            self._memory = size + _MEMORY_STEP
            self.db.execute(f"SET memory_limit = '{self._memory}B'")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self.db.begin()
            try:
                yield
                self.db.commit()
            except BaseException:
                self._gathered.clear()
                with suppress(duckdb.Error):
                    self._finish_insert()
                with suppress(duckdb.Error):
                    self.db.rollback()
                raise
        except duckdb.Error as error:
            # A commit reports the lack of memory under another class, with the same words.
            out_of_memory = isinstance(error, duckdb.OutOfMemoryException) or "MiB used)" in str(error)
            if self._limits_memory and out_of_memory:
                self._limits_memory = False
                self.release()
                raise NeededMoreRoom from None
            raise GaplessError(f"Cannot use {self.label}: {_reason(error)}.") from error

    def query(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        return self.db.execute(sql, params).fetchall()

    def change(self, sql: str) -> int:
        counted = self.query(sql)
        return int(counted[0][0]) if counted else 0

    def insert(self, table: str, shape: Shape, values: Sequence[list[Any]]) -> None:
        """Each statement costs much, so rows are gathered first. That can reorder them, which a stage allows."""
        if (arrays := self._gathered.get((table, shape))) is None:
            arrays = self._gathered[table, shape] = Arrays(shape.columns, map(self.column_type, shape.columns))
        arrays.add(values)
        if arrays.size > _GATHERED_BYTES:
            self._start_inserts()

    def _start_inserts(self) -> None:
        gathered, self._gathered = self._gathered, {}
        for (table, shape), arrays in gathered.items():
            vector = arrays.size * _VECTOR_ROWS // max(arrays.rows, 100)  # what each of DuckDB's operators holds
            self._allow_memory(_MEMORY + _MEMORY_PER_COLUMN * len(shape.columns) + max(16 * arrays.size, 6 * vector))
            statement = f"INSERT INTO {quote(table)} ({names(shape.columns)}) {arrays.query}"
            self._inserting = self._inserter.submit(self.db.execute, statement, arrays.parameters)

    def describe(self, tables: Sequence[str]) -> dict[str, Existing]:
        found = self.query(_DESCRIBE, encode([table.lower() for table in tables]).decode(), MARK)
        by_name = {name: Existing(is_ours, columns) for name, is_ours, columns in found}
        return {table: by_name[table.lower()] for table in tables if table.lower() in by_name}

    def as_json(self, column: CopyColumn, value: str) -> str:
        if column.kind == "decimal":
            return f"CAST({value} AS VARCHAR)"
        if column.kind == "bytes":
            value = f"base64({value})"
        elif column.kind == "timestamp":
            value = f"replace(CAST({value} AS VARCHAR), ' ', 'T')"
        elif column.kind == "timestamptz":
            in_utc = f"replace(CAST(make_timestamp(epoch_us({value})) AS VARCHAR), ' ', 'T') || 'Z'"
            value = f"CASE WHEN isfinite({value}) THEN {in_utc} ELSE CAST({value} AS VARCHAR) END"
        return f"CAST(to_json({value}) AS VARCHAR)"

    def unix_seconds(self, text: str) -> str:
        with_zone = (
            f"CASE WHEN regexp_matches({text}, ':.*[Z+-]') THEN {text} ELSE CAST({text} AS TIMESTAMP) || 'Z' END"
        )
        return f"epoch_us(CAST({with_zone} AS TIMESTAMPTZ)) / 1e6"

    def column_type(self, column: CopyColumn) -> str:
        if column.kind == "decimal" and sum(column.digits) <= _MOST_DIGITS:
            return f"DECIMAL({_MOST_DIGITS}, {column.digits[1]})"
        return _TYPES.get(column.kind, "VARCHAR")

    def conversion(self, old: CopyColumn, new: CopyColumn) -> str | None:
        was, now = self.column_type(old), self.column_type(new)
        if (was == now and (old.kind == new.kind or now == "JSON")) or (was, now) == ("BOOLEAN", "BIGINT"):
            return quote(old.name)
        if old.kind == "integer":
            return f"to_json({quote(old.name)})" if now == "JSON" else quote(old.name)
        return quote(old.name) if was.startswith("DECIMAL") and now.startswith("DECIMAL") else None

    def primary_key(self, shape: Shape) -> list[str]:
        return []  # its index would have to fit in memory, and would keep the key from widening

    def replace_index(self, index: str, table: str, columns: Sequence[CopyColumn]) -> None:
        """It would have to fit in memory."""

    def retype(self, table: str, changes: Sequence[Retyping], shape: Shape) -> None:
        indexes = self.query(f"SELECT index_name, sql, comment FROM duckdb_indexes() WHERE {_OF_TABLE}", table)
        try:
            if indexes:
                self._retype_a_copy(table, changes, indexes)
            for change in () if indexes else changes:
                self.query(self.alteration(table, change))
        except (duckdb.CatalogException, duckdb.DependencyException, duckdb.BinderException) as error:
            raise self.cannot_widen(changes[0].new, f"DuckDB says: {_reason(error)}") from None

    def _retype_a_copy(self, table: str, changes: Sequence[Retyping], indexes: list[tuple[Any, ...]]) -> None:
        """An index is in the way until its dropping commits. So the table is copied, and the copy takes its place."""
        found = f"SELECT column_name, data_type, column_default, comment FROM duckdb_columns() WHERE {_OF_TABLE}"
        columns = self.query(f"{found} ORDER BY column_index", table)
        [(comment,)] = self.query(f"SELECT comment FROM duckdb_tables() WHERE {_OF_TABLE}", table)
        comments = {f"TABLE {quote(table)}": comment} | {f"INDEX {quote(name)}": text for name, _, text in indexes}
        comments |= {f"COLUMN {quote(table, name)}": text for name, *_, text in columns}
        changed = {new.name: (self.definition(new), value) for _, new, value in changes}
        copied = [
            changed.get(name, (f"{quote(name)} {type_}" + (f" DEFAULT ({default})" if default else ""), quote(name)))
            for name, type_, default, _ in columns
        ]
        self.replace_by_a_copy(table, copied, Shape(), [sql for _, sql, _ in indexes])
        for subject, text in comments.items():
            if text is not None:
                self.query(f"COMMENT ON {subject} IS {literal(text)}")

    def release(self) -> None:
        if self._db:
            with suppress(duckdb.Error):
                for memory, threads in self._settings:
                    self._db.execute(f"SET memory_limit = '{memory}'; SET threads = {threads}")
            self._db.close()
            self._db = None


def _reason(error: duckdb.Error) -> str:
    return str(error).partition("\n")[0].rstrip(".!")
