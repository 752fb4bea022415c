"""A copy in SQLite."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, ClassVar

import apsw
import msgspec

from gapless.db import quote, sqlite
from gapless.errors import GaplessError
from gapless.mirroring.columns import STEP, TEMPORAL, CopyColumn, Grid, Shape
from gapless.mirroring.destinations.base import MARK, TEMPORARY_STAGE, Existing, Retyping, names
from gapless.mirroring.destinations.file import FileDestination
from gapless.mirroring.values import is_float

# The other kinds have no declared type, since any affinity would turn some numbers or strings into others.
_TYPES = {
    "integer": "INTEGER",
    "float": "REAL",
    "boolean": "BOOLEAN",
    "text": "TEXT",
    "bytes": "BLOB",
    "timestamptz": "TEXT",
    "json": "JSON TEXT",
}
_ADAPTED = ("decimal", "any")  # the kinds that `_adapted` changes
_ROWS_WORTH_A_RENAME = 10_000


class SQLite(FileDestination):
    stored_as: ClassVar[Mapping[str, str]] = dict.fromkeys(TEMPORAL, "text")
    replaces_by_key = True
    row_ids = ("rowid", "_rowid_", "oid")

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._db: apsw.Connection | None = None

    @property
    def db(self) -> apsw.Connection:
        if self._db is None:
            self.hold_lock()
            self._db = sqlite.connect(self.label, create=True)
            self._db.pragma("legacy_alter_table", True)  # so that `retype` leaves the user's views alone
            self._db.create_scalar_function("gapless_json", _as_json, 2, deterministic=True)
            self._db.create_scalar_function("gapless_seconds", _unix_seconds, 1, deterministic=True)
        return self._db

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with sqlite.translating(self.label):
            self._use_wal()
            with sqlite.transaction(self.db, write=True):
                yield
            with suppress(apsw.BusyError):
                self._use_wal()

    def _use_wal(self) -> None:
        # With a WAL, readers see the last run while the next is written. But each page is written twice,
        # which the first run can skip: a database with none but our own tables has nothing to read.
        in_use = self.query("SELECT 1 FROM sqlite_schema WHERE tbl_name NOT GLOB '_gapless*' LIMIT 1")
        if in_use and self.db.pragma("journal_mode", "wal") == "wal":
            self.db.pragma("synchronous", "normal")  # a power cut may undo a run, but its checkpoint goes with it

    def query(self, sql: str, *params: Any) -> list[tuple[Any, ...]]:
        return self.db.execute(sql, params).fetchall()

    def change(self, sql: str) -> int:
        self.db.execute(sql)
        return self.db.changes()

    def insert(self, table: str, shape: Shape, values: Sequence[list[Any]]) -> None:
        insert = f"INSERT OR FAIL INTO {quote(table)} ({names(shape.columns)})"
        sqlite.insert_columns(self.db, insert, list(map(_adapted, shape.columns, values)))

    def replace(self, table: str, shape: Shape, rows: Grid) -> None:
        for place, column in enumerate(shape.columns):
            if column.kind in _ADAPTED:
                rows.set_column(place, _adapted(column, rows.column(place)))
        insert = f"INSERT OR REPLACE INTO {quote(table)} ({names(shape.columns)})"
        sqlite.insert_values(self.db, insert, rows.width, rows.values)

    def remove(self, table: str, key: Sequence[CopyColumn], values: Sequence[list[Any]]) -> None:
        matches = " AND ".join(f"{quote(column.name)} = ?" for column in key)
        rows = zip(*map(_adapted, key, values), strict=True)
        self.db.executemany(f"DELETE FROM {quote(table)} WHERE {matches}", rows)

    def describe(self, tables: Sequence[str]) -> dict[str, Existing]:
        schema = self.query("SELECT name, instr(sql, $1) FROM sqlite_schema WHERE type <> 'trigger'", MARK)
        marked = {name.encode().lower(): bool(mark) for name, mark in schema}  # SQLite folds only ASCII
        return {
            table: Existing(is_ours, [name for name, *_ in self._columns(table)] if is_ours else [])
            for table in tables
            if (is_ours := marked.get(table.encode().lower())) is not None
        }

    def as_json(self, column: CopyColumn, value: str) -> str:
        return f"gapless_json('{column.kind}', {value})"

    def unix_seconds(self, text: str) -> str:
        return f"gapless_seconds({text})"

    def put_in_place(self, stage: str, table: str, shape: Shape) -> None:
        """A rename parses the whole schema again, so among many tables it is quicker to copy a small one."""
        if self.count(f"(SELECT 1 FROM {stage} LIMIT {_ROWS_WORTH_A_RENAME})") == _ROWS_WORTH_A_RENAME:
            super().put_in_place(stage, table, shape)
            return
        self.create(table, shape)
        self.query(f"INSERT INTO {quote(table)} SELECT {names(shape.columns)} FROM {stage}")
        self.query(f"DROP TABLE {stage}")

    def _columns(self, table: str) -> list[tuple[Any, ...]]:
        return self.query("SELECT name, type, dflt_value, hidden FROM pragma_table_xinfo($1)", table)

    def column_type(self, column: CopyColumn) -> str:
        return _TYPES.get(column.kind, "")

    def conversion(self, old: CopyColumn, new: CopyColumn) -> str | None:
        value = quote(old.name)
        if old.kind == "float" and new.kind in ("decimal", "any"):
            return f"CASE {value} WHEN 9e999 THEN 'Infinity' WHEN -9e999 THEN '-Infinity' ELSE {value} END"
        as_it_is = old.kind in ("integer", "decimal", "text") and new.kind in ("decimal", "any")
        return value if as_it_is or old.kind == new.kind or (old.kind, new.kind) == ("boolean", "integer") else None

    def approximation(self, old: CopyColumn, new: CopyColumn) -> str:
        if new.kind not in _ADAPTED:
            return super().approximation(old, new)
        # A column with no type holds numbers and strings as they are.
        return super().approximation(old, CopyColumn("", "", "text")) if old.kind == "bytes" else quote(old.name)

    def index_stage(self, stage: str, key: Sequence[CopyColumn]) -> None:
        self.query(f"CREATE INDEX {stage}_key ON {stage} ({names(key)}, {STEP})")
        if stage.startswith(TEMPORARY_STAGE):  # of another, it would leave statistics in the user's file
            self.query(f"ANALYZE temp.{stage}")

    def replace_key(self, table: str, shape: Shape) -> None:
        self.retype(table, [], shape)

    def retype(self, table: str, changes: Sequence[Retyping], shape: Shape) -> None:
        """SQLite cannot alter a type or a key. Its manual's way is to copy the table and put the copy in its place."""
        changed = {new.name: (self.definition(new), value) for _, new, value in changes}
        columns = []
        for name, declared, default, generated in self._columns(table):
            if generated:
                hint = "Drop that column, run the mirror, and add it again."
                fields = ", ".join(repr(new.field) for _, new, _ in changes) or "the key"
                raise GaplessError(f"The generated column {name!r} keeps us from widening {fields}.", hint)
            unchanged = f"{quote(name)} {declared}" + (f" DEFAULT ({default})" if default else ""), quote(name)
            columns.append(changed.get(name, unchanged))
        attached = (
            "SELECT sql FROM sqlite_schema WHERE tbl_name = $1 COLLATE NOCASE AND type <> 'table' AND sql NOTNULL"
        )
        self.replace_by_a_copy(table, columns, shape, [sql for (sql,) in self.query(attached, table)])

    def release(self) -> None:
        if self._db:
            self._db.close()
            self._db = None


def _adapted(column: CopyColumn, values: list[Any]) -> list[Any]:
    if column.kind == "decimal":
        return [value and _number(value) for value in values]
    if column.kind == "any":
        return [value and (msgspec.json.decode(value) if value[0] == '"' else _number(value)) for value in values]
    return values


def _as_json(*arguments: Any) -> str:
    """A stored value's JSON, given its column's kind and the value."""
    kind, value = arguments
    is_digits = kind == "decimal" and isinstance(value, str) and value[-1].isdecimal()
    if kind == "json" or is_digits:
        return str(value)
    return msgspec.json.encode(bool(value) if kind == "boolean" else value).decode()


def _unix_seconds(*arguments: Any) -> float | None:
    """SQLite's own functions stop at milliseconds, and know no offset without a colon."""
    with suppress(TypeError, ValueError):
        moment = datetime.fromisoformat(arguments[0])
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _number(digits: str) -> int | float | str:
    """A number as a number where SQLite has one that is exact, and otherwise as its digits."""
    if len(digits) <= 20 and digits.lstrip("-").isdecimal():
        return int(digits) if -(2**63) <= int(digits) < 2**63 else digits
    with suppress(ArithmeticError):
        if digits[-1].isdecimal() and is_float(digits):
            return float(digits)
    return digits
