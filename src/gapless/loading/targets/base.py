"""Makes a table equal to a set of staged rows, in the SQL that SQLite and PostgreSQL share.

Rows are staged in a temporary table, `gapless_stage (line, c0, c1, ...)`, before any lock is taken. Every write to
the real table fires its triggers, so a row that is already right is not touched.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from gapless.db import quote
from gapless.errors import GaplessError, TryAgainError
from gapless.loading.kinds import Column, Kind, Table

Batch = list[Sequence[Any]]  # some rows: their lines, then their values in each column of the table


class Changes(NamedTuple):
    added: int
    changed: int
    removed: int


class RejectedError(Exception):
    """The source would not take a row of the file."""

    def __init__(self, line: int, column: str | None, reason: str) -> None:
        self.line, self.column, self.reason = line, column, reason


class Target(ABC):
    exact: ClassVar[bool]  # whether it has decimals of any length, and a NaN
    _temporary: ClassVar[str]  # the schema of temporary tables
    _insert_clause: ClassVar[str] = ""
    name: str
    _table: str  # the name as SQL

    @abstractmethod
    def describe(self) -> Table | None:
        """The table as it is now, or None if there is none."""

    @abstractmethod
    def answers_to(self, name: str) -> bool:
        """Whether a name in the configuration means this table."""

    @abstractmethod
    def new_column(self, name: str, kind: Kind) -> Column: ...

    @abstractmethod
    def stage(self, table: Table, batches: Iterable[Batch]) -> None: ...

    @abstractmethod
    def _lock(self, *, exists: bool) -> None:
        """Keep other writers out until the end."""

    @abstractmethod
    def _query(self, sql: str) -> tuple[Any, ...] | None:
        """The first row."""

    @abstractmethod
    def _write(self, sql: str) -> int:
        """The number of rows written, not counting those of triggers."""

    @abstractmethod
    def _comparable(self, value: str, column: Column) -> str:
        """An expression that is equal for two values only if they are the same, whatever the collation."""

    @abstractmethod
    def _row_id(self, table: Table) -> str:
        """An expression that tells equal rows of the table `t` apart."""

    def stored_as(self, kind: Kind) -> Kind:
        return Kind.FLOAT if kind == Kind.DECIMAL and not self.exact else kind

    def repeated_key(self, table: Table) -> tuple[Any, ...] | None:
        """Two staged lines that share a key, followed by that key."""
        if not table.key:
            return None
        key = ", ".join(staged for _, staged in self._sides(table, table.key))
        return self._query(
            f"SELECT min(line), max(line), {key} FROM {self._stage} AS s"
            f" GROUP BY {key} HAVING count(*) > 1 ORDER BY 2 LIMIT 1"
        )

    def prepare(self, existing: Table | None, table: Table) -> int:
        """Lock the table, create it or add its new columns, and count its rows."""
        self._lock(exists=existing is not None)
        if self.describe() != existing:
            raise TryAgainError(f"Table {self.name!r} was altered while the file was read.", hint="Load it again.")
        if existing is None:
            parts = [f"{quote(c.name)} {c.declared}{' NOT NULL' * c.required}" for c in table.columns]
            parts += [f"PRIMARY KEY ({', '.join(map(quote, table.key))})"] if table.key else []
            self._write(f"CREATE TABLE {self._table} ({', '.join(parts)})")
            return 0
        held = {column.name for column in existing.columns}
        for column in table.columns:
            if column.name not in held:
                self._write(f"ALTER TABLE {self._table} ADD COLUMN {quote(column.name)} {column.declared}")
        return self._count(self._table)

    def apply(self, table: Table, held: int) -> Changes:
        if not held:
            changes = Changes(self._insert(table, ""), 0, 0)
        else:
            changes = self._by_key(table) if table.key else self._by_content(table)
        if (rows := self._count(self._table)) != (wanted := self._count(self._stage)):
            raise GaplessError(
                f"Table {self.name!r} would end up with {rows:,} rows, not the file's {wanted:,}.",
                hint="It repeats a key, or a trigger or a conflict rule of its own adds or drops rows.",
            )
        return changes

    def _by_key(self, table: Table) -> Changes:
        """Deletes first and inserts last, so that a value in a unique column can pass from one row to another."""
        same_key = " AND ".join(f"{held} = {staged}" for held, staged in self._sides(table, table.key))
        removed = self._write(
            f"DELETE FROM {self._table} AS t WHERE NOT EXISTS (SELECT 1 FROM {self._stage} AS s WHERE {same_key})"
        )
        changed = 0
        if others := {c.name: f"s.c{n}" for n, c in enumerate(table.columns) if c.name not in table.key}:
            held, staged = map(", ".join, zip(*self._sides(table, others), strict=True))
            changed = self._write(
                f"UPDATE {self._table} AS t SET {', '.join(f'{quote(name)} = {new}' for name, new in others.items())}"
                f" FROM {self._stage} AS s WHERE {same_key} AND ({held}) IS DISTINCT FROM ({staged})"
            )
        added = self._insert(table, f"LEFT JOIN {self._table} AS t ON {same_key} WHERE t.{quote(table.key[0])} IS NULL")
        return Changes(added, changed, removed)

    def _by_content(self, table: Table) -> Changes:
        """With no key, equal rows pair off. Those left over are deleted from the table, or inserted from the file."""
        sides = self._sides(table, [column.name for column in table.columns])
        names = ", ".join(f"c{n}" for n in range(len(sides)))
        held, staged = map(", ".join, zip(*sides, strict=True))
        surplus, row_id = f"{self._temporary}.gapless_surplus", self._row_id(table)
        self._write(f"""
            CREATE TABLE {surplus} AS
            WITH everything (id, line, {names}) AS (
                SELECT {row_id}, 0, {held} FROM {self._table} AS t
                UNION ALL
                SELECT NULL, line, {staged} FROM {self._stage} AS s
            ), ranked AS (
                SELECT id, line, row_number() OVER equal AS n,
                       count(id) OVER equal AS held, count(*) OVER equal AS total
                FROM everything
                WINDOW equal AS (
                    PARTITION BY {names} ORDER BY line ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
                )
            )
            SELECT id, line FROM ranked WHERE n > CASE WHEN line = 0 THEN total - held ELSE 2 * held END
        """)
        removed = self._write(f"DELETE FROM {self._table} AS t WHERE {row_id} IN (SELECT id FROM {surplus})")
        added = self._insert(table, f"WHERE s.line IN (SELECT line FROM {surplus})")
        self._write(f"DROP TABLE {surplus}")
        return Changes(added, 0, removed)

    def _insert(self, table: Table, restriction: str) -> int:
        names = ", ".join(quote(column.name) for column in table.columns)
        values = ", ".join(f"s.c{n}" for n in range(len(table.columns)))
        return self._write(
            f"INSERT INTO {self._table} ({names}) {self._insert_clause}"
            f" SELECT {values} FROM {self._stage} AS s {restriction}"
        )

    def _sides(self, table: Table, names: Iterable[str]) -> list[tuple[str, str]]:
        """For each of these columns, how to compare it in the table `t` and in the stage `s`."""
        numbered = {column.name: (n, column) for n, column in enumerate(table.columns)}
        return [
            (self._comparable(f"t.{quote(column.name)}", column), self._comparable(f"s.c{n}", column))
            for n, column in map(numbered.__getitem__, names)
        ]

    def _count(self, table: str) -> int:
        (count,) = self._query(f"SELECT count(*) FROM {table}") or (0,)
        return int(count)

    @property
    def _stage(self) -> str:
        return f"{self._temporary}.gapless_stage"


def not_a_table(name: str) -> GaplessError:
    return GaplessError(f"{name!r} is not a plain table, so a load cannot write to it.", hint="Load into another name.")


def broken_rule(name: str, reason: str) -> GaplessError:
    return GaplessError(f"The file's rows break a rule of {name!r}: {reason.rstrip('.')}.", hint="Nothing was changed.")
