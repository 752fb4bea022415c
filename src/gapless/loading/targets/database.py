"""What a load asks of each engine."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from gapless.db.merge import Differences, Merge, MergeCounts
from gapless.errors import GaplessError
from gapless.loading.kinds import Kind, TargetColumn, TargetTable

LOCK_WAIT = 5  # seconds
ALL_ROWS = "1 = 1"

Batch = list[Sequence[Any]]  # some rows: their positions in the files, then their values in each column of the table


class Lock(NamedTuple):
    table: str  # as SQL
    creates: bool
    alters: bool


class Write(NamedTuple):
    """All that is to be written to one table."""

    name: str
    table: TargetTable
    merge: Merge
    differences: Differences


class Referrer(NamedTuple):
    """A foreign key, as the table that it refers to sees it."""

    name: str  # of its table
    table: str  # as SQL
    columns: Sequence[str]  # as SQL on `t`, with what makes each compare as the parent's column does
    targets: Sequence[str]  # the names of the parent's columns
    on_delete: str  # such as CASCADE, SET NULL or RESTRICT
    on_update: str


class RejectedError(Exception):
    """The source would not take a row of a file."""

    def __init__(self, position: int, column: str | None, reason: str) -> None:
        self.position, self.column, self.reason = position, column, reason


class Database(Protocol):
    """A stage is a temporary table, `(position, c0, c1, ...)`, that holds the rows which a table should have."""

    exact: bool  # whether it has decimals of any length, and a NaN
    insert_clause: str
    temporary_clause: str  # makes a temporary table end with the load
    row_lock_clause: str  # makes a SELECT keep others from referring to its rows
    longest_name: int  # of a column, in bytes
    reserved_names: Sequence[str]

    def sql_name(self, name: str) -> str:
        """A table's name as SQL. It is equal for all the names of one table, whether or not that exists yet."""

    def describe(self, name: str) -> TargetTable | None:
        """The table as it is now, or None if there is none."""

    def declared_type(self, kind: Kind, existing: TargetTable | None) -> str:
        """The type of a new column."""

    def compared_as(self, column: TargetColumn) -> str:
        """SQL to put after two values so that they are equal only if they are the same, whatever the collation."""

    def row_id(self, table: TargetTable) -> str | None:
        """An expression that tells equal rows of the table `t` apart."""

    def finds_quickly(self, name: str) -> bool:
        """Whether it can look up many keys in a table without reading the whole table for each."""

    def referrers(self, table: str) -> list[Referrer]:
        """The foreign keys that refer to a table, which is given as SQL."""

    def looking_up(self) -> AbstractContextManager[object]:
        """A block whose queries want few rows of tables that may be large."""

    def attempt(self) -> AbstractContextManager[object]:
        """A block that may fail and leave the database fit for use. All staging is done in such blocks."""

    def create_stage(self, stage: str, table: TargetTable) -> None: ...

    def fill_stage(self, stage: str, table: TargetTable, batches: Iterable[Batch]) -> None: ...

    def finish_stage(self, stage: str, key: Sequence[str]) -> None:
        """Make it quick to join by these columns."""

    def lock(self, locks: Sequence[Lock]) -> None:
        """Keep other writers out of these tables until the end."""

    def query(self, sql: str) -> tuple[Any, ...] | None:
        """The first row."""

    def write(self, sql: str) -> int:
        """The number of rows written, not counting those of triggers and foreign keys."""

    def apply(self, writes: Sequence[Write]) -> list[MergeCounts]:
        """Foreign keys between these tables need hold only when all of them are written."""

    def advance_sequences(self, table: str, *, has_new_rows: bool) -> None:
        """See that the ids which the source makes for a table will not be those of loaded rows."""


def not_a_table(name: str) -> GaplessError:
    return GaplessError(f"{name!r} is not a plain table, so a load cannot write to it.", hint="Load into another name.")


def broken_rule(name: str | None, reason: str) -> GaplessError:
    whose = repr(name) if name else "the source"
    return GaplessError(f"The new rows break a rule of {whose}: {reason.rstrip('.')}.", hint="Nothing was changed.")
