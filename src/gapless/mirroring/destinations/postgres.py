"""A copy in PostgreSQL, in the first schema of the connection's search path."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psycopg

from gapless.db import postgres, quote, without_secrets
from gapless.errors import GaplessError
from gapless.mirroring.columns import CopyColumn, Naming, Shape
from gapless.mirroring.destinations.base import MARK, Destination, Existing, Retyping, TooManyTables, names
from gapless.mirroring.destinations.bulk import CSV, as_csv
from gapless.mirroring.destinations.postgres_views import views_that_use

_TYPES = {
    "integer": "bigint",
    "float": "double precision",
    "decimal": "numeric",
    "boolean": "boolean",
    "bytes": "bytea",
    "date": "date",
    "time": "time",
    "timestamp": "timestamp",
    "timestamptz": "timestamptz",
    "any": "jsonb",
    "json": "jsonb",
}
_ESCAPED_NUL = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")
# The lock_timeout keeps queries from queueing for long behind an ALTER that waits.
_SETTINGS = postgres.unhurried(lock_timeout="5s", jit="off", timezone="UTC", standard_conforming_strings="on")
_DESCRIBE = """
    SELECT name,
           EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND strpos(pg_get_constraintdef(oid), $2) > 0),
           array(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
    FROM unnest($1::text[]) AS name
    JOIN pg_class AS c ON relname = name AND relnamespace = to_regnamespace(quote_ident(current_schema()))
"""


class Postgres(Destination):
    naming = Naming(postgres.LONGEST_NAME, postgres.SYSTEM_COLUMNS)
    row_ids = ("ctid",)

    def __init__(self, url: str) -> None:
        self.label = without_secrets(url)
        self._url = url
        self._lock: postgres.Connection | None = None
        self._db: postgres.Connection | None = None
        self._to_refresh: list[str] = []  # materialized views that this transaction has made again
        self._copying = ExitStack()
        self._copies: dict[str, psycopg.Copy] = {}  # the one that is open, by its target

    @property
    def db(self) -> postgres.Connection:
        self.end_page()
        if self._db is None:
            self._db = postgres.connect(self._url)
        return self._db

    def hold_lock(self) -> None:
        """The lock lives in an open transaction of its own, since a pooler would mislay a session's lock."""
        if self._lock:
            with suppress(psycopg.OperationalError):
                self._lock.execute("SELECT")
                return
            self.close()
        lock = postgres.connect(self._url)
        lock.execute(f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SETTINGS}")
        taken = lock.execute("SELECT pg_try_advisory_xact_lock(hashtext(concat('gapless mirror ', current_schema())))")
        if taken.fetchone() != (True,):
            lock.close()
            raise self.in_use()
        self._lock = lock

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with postgres.translating(self.label):
            self.hold_lock()
            if self._db and not postgres.is_idle(self._db):
                self.release()
            try:
                with self.db.transaction(), self._copying:
                    self.db.execute(_SETTINGS)
                    self._to_refresh = []
                    yield
                    for view in self._to_refresh:
                        self.db.execute(f"REFRESH MATERIALIZED VIEW {view}")
            except psycopg.errors.OutOfMemory as error:
                if "max_locks_per_transaction" not in (error.diag.message_hint or ""):
                    raise
                hint = "Raise max_locks_per_transaction there, or copy fewer tables at a time with --table."
                raise TooManyTables(f"{self.label} cannot lock all of these tables in one transaction.", hint) from None

    def query(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        cursor = self.db.execute(sql, params or None)
        return cursor.fetchall() if cursor.description else []

    def change(self, sql: str) -> int:
        return self.db.execute(sql).rowcount

    def insert(self, table: str, shape: Shape, values: Sequence[list[Any]]) -> None:
        """The COPY stays open for the next rows, so that PostgreSQL reads these while we decode those."""
        lines, target = as_csv(shape.columns, values), f"{quote(table)} ({names(shape.columns)})"
        if b"\0" in lines or (b"\\" in lines and b"\\u0000" in lines):
            _refuse_nul(shape, values)
        if target not in self._copies:
            self._copies[target] = self._copying.enter_context(postgres.copying(self.db, target, CSV))
            self._copying.callback(self._copies.clear)
        self._copies[target].write(lines)

    def end_page(self) -> None:
        self._copying.close()

    def describe(self, tables: Sequence[str]) -> dict[str, Existing]:
        return {name: Existing(*found) for name, *found in self.query(_DESCRIBE, list(tables), MARK)}

    def as_json(self, column: CopyColumn, value: str) -> str:
        if column.kind == "bytes":
            value = f"translate(encode({value}, 'base64'), chr(10), '')"
        elif column.kind == "timestamptz":
            value = (
                f"(to_json({value} AT TIME ZONE 'UTC') #>> '{{}}') || CASE WHEN isfinite({value}) THEN 'Z' ELSE '' END"
            )
        return f"to_json({value})::text"

    def unix_seconds(self, text: str) -> str:
        return f"extract(epoch FROM {text}::timestamptz)::double precision"

    def put_in_place(self, stage: str, table: str, shape: Shape) -> None:
        super().put_in_place(stage, table, shape)
        self._add_key(table, shape)

    def unless_keys_repeat(self, work: Callable[[], None]) -> bool:
        with suppress(psycopg.errors.UniqueViolation), self.db.transaction():
            work()
            return True
        return False

    def column_type(self, column: CopyColumn) -> str:
        return _TYPES.get(column.kind, "text")

    def conversion(self, old: CopyColumn, new: CopyColumn) -> str | None:
        if self.column_type(old) == self.column_type(new) or (old.kind, new.kind) == ("integer", "decimal"):
            return quote(old.name)
        if (old.kind, new.kind) == ("boolean", "integer"):
            return f"{quote(old.name)}::integer"
        is_json = new.kind in ("any", "json") and old.kind in ("integer", "decimal", "text")
        if is_json or (old.kind, new.kind) == ("boolean", "json"):
            return f"to_jsonb({quote(old.name)})"
        return None

    def compared_as(self, column: CopyColumn) -> str:
        return "::text" if column.kind in ("decimal", "any", "json") else ""  # 1.0 equals 1.00, but is not the same

    def analyze(self, table: str, columns: Sequence[CopyColumn]) -> None:
        # Autovacuum comes too late for the next run, and never sees a temporary or uncommitted table.
        self.query(f"ANALYZE (SKIP_LOCKED) {quote(table)} ({names(columns)})")

    def replace_key(self, table: str, shape: Shape) -> None:
        keys = self.query(
            "SELECT conname FROM pg_constraint WHERE conrelid = $1::regclass AND contype = 'p'", quote(table)
        )
        changes = [f"DROP CONSTRAINT {quote(name)}" for (name,) in keys]
        changes += [f"ALTER COLUMN {quote(column.name)} DROP NOT NULL" for column in shape.columns]
        self.query(f"ALTER TABLE {quote(table)} {', '.join(changes)}")
        self._add_key(table, shape)

    def _add_key(self, table: str, shape: Shape) -> None:
        for key in self.primary_key(shape):
            self.query(f"ALTER TABLE {quote(table)} ADD {key}")

    def retype(self, table: str, changes: Sequence[Retyping], shape: Shape) -> None:
        views = views_that_use(self.db, table, [change.old.name for change in changes])
        for view in reversed(views):
            with self._explaining(changes[0], f"the view {view.name} cannot be dropped"):
                view.drop(self.db)
        for change in changes:
            with self._explaining(change, "PostgreSQL says"):
                self.query(self.alteration(table, change))
        for view in views:
            with self._explaining(changes[0], f"the view {view.name} cannot be made again with it"):
                view.create(self.db)
            if view.holds_rows or view.name in self._to_refresh:
                self._to_refresh = [*(name for name in self._to_refresh if name != view.name), view.name]

    @contextmanager
    def _explaining(self, change: Retyping, trouble: str) -> Iterator[None]:
        try:
            yield
        except (psycopg.NotSupportedError, psycopg.ProgrammingError, psycopg.InternalError) as error:
            said = str(error.diag.message_detail or error.diag.message_primary).rstrip(".")
            raise self.cannot_widen(change.new, f"{trouble}: {said}") from None

    def release(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def close(self) -> None:
        self.release()
        if self._lock:
            with suppress(psycopg.Error):
                self._lock.execute("ROLLBACK")  # now, where closing would free the lock a moment later
            self._lock.close()
            self._lock = None


def _refuse_nul(shape: Shape, values: Sequence[list[Any]]) -> None:
    by_field = dict(zip(shape.by_field, values, strict=True))
    for column in shape.columns:
        is_json = column.kind in ("any", "json")
        for row, value in enumerate(by_field[column.field]):
            if isinstance(value, str) and (_ESCAPED_NUL.search(value) if is_json else "\0" in value):
                named = ", ".join(f"{field}={by_field[field][row]!r:.80}" for field in shape.key or list(by_field)[:3])
                raise GaplessError(
                    f"Field {column.field!r} of the row with {named} holds U+0000, which PostgreSQL cannot store.",
                    hint="Correct it at the source, or mirror into SQLite or DuckDB.",
                )
