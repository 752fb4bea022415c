"""Makes a table equal to a stage: another table, which holds the rows that it should have.

`load` and the mirror both end this way. The SQL is what SQLite, PostgreSQL and DuckDB read alike. A row that is already
right is not touched, because every write fires the table's triggers.

In all of the SQL, `t` is the table and `s` is the stage.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gapless.db import quote


class MergeCounts(NamedTuple):
    added: int
    changed: int
    removed: int


class Statements(NamedTuple):
    """In the order in which they should run."""

    delete: str
    update: str | None
    insert: str


@dataclass(frozen=True)
class MergeColumn:
    name: str  # in the table
    staged_name: str
    compared_as: str = ""  # SQL to put after a value, such as a cast, where the engine's own equality is too loose

    @property
    def in_table(self) -> str:
        return f"t.{quote(self.name)} {self.compared_as}"

    @property
    def in_stage(self) -> str:
        return f"s.{quote(self.staged_name)} {self.compared_as}"


@dataclass(frozen=True)
class Differences:
    """The rows in which the table and the stage differ, as SQL conditions."""

    extra: str  # on t
    missing: str  # on s
    changed: str | None = None  # on t and s together; None if a row has nothing that could change
    changeable: Sequence[MergeColumn] = ()
    scratch: str | None = None  # a temporary table that the conditions read, and that `apply` drops


@dataclass(frozen=True)
class Merge:
    write: Callable[[str], int]  # runs a statement, and counts the rows that it wrote
    table: str  # as SQL
    stage: str  # as SQL
    columns: Sequence[MergeColumn]
    insert_clause: str = ""  # such as OVERRIDING SYSTEM VALUE
    updates_in_place: bool = True  # if not, a changed row is deleted and inserted
    within: str = "1 = 1"  # a condition on t for the rows that the stage replaces; the others are never deleted

    def by_key(self, key: Sequence[MergeColumn]) -> Differences:
        """Rows pair off by `key`, which must not repeat in the stage. Every other column is compared."""
        same_key = " AND ".join(f"{column.in_table} = {column.in_stage}" for column in key)
        others = [column for column in self.columns if column not in key]
        held = ", ".join(column.in_table for column in others)
        staged = ", ".join(column.in_stage for column in others)
        return Differences(
            extra=f"{self.within} AND NOT EXISTS (SELECT 1 FROM {self.stage} AS s WHERE {same_key})",
            missing=f"NOT EXISTS (SELECT 1 FROM {self.table} AS t WHERE {same_key})",
            changed=f"{same_key} AND ({held}) IS DISTINCT FROM ({staged})" if others else None,
            changeable=others,
        )

    def by_content(self, table_row_id: str, stage_row_id: str, scratch: str = "_gapless_unpaired") -> Differences:
        """With no key, equal rows pair off, and those left over are noted in the temporary table `scratch`.

        Each id is an expression that tells equal rows apart, such as `t.rowid`.
        """
        values = ", ".join(f"c{number}" for number in range(len(self.columns)))
        held = ", ".join(column.in_table for column in self.columns)
        staged = ", ".join(column.in_stage for column in self.columns)
        # Within a group of equal rows, each side is numbered from 1. A row is unpaired if the other side has fewer.
        self.write(f"""
            CREATE TEMP TABLE {scratch} AS
            WITH both_sides (side, table_id, stage_id, {values}) AS (
                SELECT 0, {table_row_id}, NULL, {held} FROM {self.table} AS t WHERE {self.within}
                UNION ALL
                SELECT 1, NULL, {stage_row_id}, {staged} FROM {self.stage} AS s
            ), numbered AS (
                SELECT side, table_id, stage_id, row_number() OVER equal AS place,
                       count(table_id) OVER equal AS in_table, count(stage_id) OVER equal AS in_stage
                FROM both_sides
                WINDOW equal AS (
                    PARTITION BY {values} ORDER BY side, stage_id
                    ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
                )
            )
            SELECT table_id, stage_id FROM numbered
            WHERE CASE side WHEN 0 THEN place > in_stage ELSE place - in_table > in_table END
        """)
        return Differences(
            extra=f"{table_row_id} IN (SELECT table_id FROM {scratch})",
            missing=f"{stage_row_id} IN (SELECT stage_id FROM {scratch})",
            scratch=scratch,
        )

    def apply(self, differences: Differences) -> MergeCounts:
        """Deletes first and inserts last, so that a value in a unique column can pass from one row to another."""
        removed = self.delete(differences.extra)
        if self.updates_in_place or not differences.changed:
            changed = self.update(differences)
            added = self.insert(differences.missing)
        else:
            changed = self.write(f"DELETE FROM {self.table} AS t USING {self.stage} AS s WHERE {differences.changed}")
            added = self.insert(differences.missing) - changed
        self.finish(differences)
        return MergeCounts(added, changed, removed)

    # The steps of `apply`, for a caller that must order them across several tables.

    def delete(self, condition: str) -> int:
        return self.write(self._delete(condition))

    def update(self, differences: Differences) -> int:
        statement = self._update(differences)
        return self.write(statement) if statement else 0

    def insert(self, condition: str = "1 = 1") -> int:
        """Copy the staged rows that meet a condition. An empty table needs nothing more."""
        return self.write(self._insert(condition))

    def finish(self, differences: Differences) -> None:
        if differences.scratch:
            self.write(f"DROP TABLE {differences.scratch}")

    def statements(self, differences: Differences) -> Statements:
        """The steps as SQL. No two of them write the same row, so they can be parts of one statement."""
        return Statements(self._delete(differences.extra), self._update(differences), self._insert(differences.missing))

    def _delete(self, condition: str) -> str:
        return f"DELETE FROM {self.table} AS t WHERE {condition}"

    def _update(self, differences: Differences) -> str | None:
        if not differences.changed:
            return None
        settings = ", ".join(f"{quote(c.name)} = s.{quote(c.staged_name)}" for c in differences.changeable)
        return f"UPDATE {self.table} AS t SET {settings} FROM {self.stage} AS s WHERE {differences.changed}"

    def _insert(self, condition: str) -> str:
        names = ", ".join(quote(column.name) for column in self.columns)
        values = ", ".join(f"s.{quote(column.staged_name)}" for column in self.columns)
        return (
            f"INSERT INTO {self.table} ({names}) {self.insert_clause}"
            f" SELECT {values} FROM {self.stage} AS s WHERE {condition}"
        )
