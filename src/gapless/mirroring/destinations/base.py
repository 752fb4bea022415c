"""What each engine offers the mirror. SQL that all three read alike is here and in `staging`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from gapless.db import literal, quote
from gapless.errors import GaplessError, TryAgainError
from gapless.mirroring.columns import TEMPORAL, Column, Naming, Shape

STAGE = "_gapless_stage"  # a temporary table

# Every table of ours carries this text in a constraint. Unlike a record kept elsewhere, it goes when the table is
# dropped and survives a dump, so we never mistake a user's table of the same name for ours.
MARK = "mirrored by gapless"


class NeededMoreRoom(Exception):
    """A transaction outgrew a limit of our own making and was rolled back. The limit is lifted, so run it again."""


def names(columns: Sequence[Column], prefix: str = "") -> str:
    return ", ".join(prefix + quote(column.name) for column in columns)


class Destination(ABC):
    """Connects on first use. From then until `close`, it refuses any other mirror."""

    label: str  # for messages
    naming: ClassVar[Naming] = Naming()
    stored_as: ClassVar[Mapping[str, str]] = {}  # kinds that the engine has no type for
    batch_rows: ClassVar[int | None] = None  # how many rows `insert` takes best, if not a whole page
    fills_directly: ClassVar[bool] = False  # `insert` replaces rows by key, so a new table needs no stage
    updates_in_place: ClassVar[bool] = True  # if not, a changed row is deleted and inserted

    @abstractmethod
    def transaction(self) -> AbstractContextManager[object]:
        """Everything below happens inside one of these, which also translates the driver's errors."""

    @abstractmethod
    def query(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        """Parameters are written $1, $2."""

    @abstractmethod
    def change(self, sql: str) -> int:
        """Run an INSERT, UPDATE or DELETE, and count its rows."""

    @abstractmethod
    def insert(self, table: str, shape: Shape, values: Sequence[list[Any]]) -> None:
        """The bulk path. `values` has a list for each of the shape's columns."""

    def remove(self, table: str, key: Sequence[Column], values: Sequence[list[Any]]) -> None:
        """Delete rows by key. Needed only by an engine that `fills_directly`."""
        raise NotImplementedError

    @abstractmethod
    def describe(self, table: str) -> tuple[str, list[str]] | None:
        """The text of a table's constraints and the names of its columns, or None if the name is free."""

    @abstractmethod
    def column_type(self, column: Column) -> str: ...

    @abstractmethod
    def conversion(self, old: Column, new: Column) -> str | None:
        """SQL that turns a stored value into just what the wider column would have stored, if there is any."""

    @abstractmethod
    def release(self) -> None:
        """Let go of whatever would keep the user's own programs out, until the next transaction."""

    @abstractmethod
    def close(self) -> None: ...

    def comparable(self, column: Column, value: str) -> str:
        return value

    def readable(self, column: Column, value: str) -> str:
        """A value for a report. Drivers fail on dates that Python lacks, such as infinity."""
        return f"CAST({value} AS text)" if column.kind in TEMPORAL else value

    def primary_key(self, shape: Shape) -> list[str]:
        return [f"PRIMARY KEY ({names(shape.key_columns)})"] if shape.key else []

    def index_stage(self, key: Sequence[Column]) -> None:  # noqa: B027
        """Prepare the stage for joins on the key."""

    def replace_key(self, table: str, shape: Shape) -> None:  # noqa: B027
        """Give an empty table another primary key."""

    def keeps_values(self, old: Column | None, new: Column) -> bool:
        return old is None or old == new or not old.used or (new.used and self.conversion(old, new) is not None)

    def converted(self, old: Column, new: Column) -> str:
        return (old.used and new.used and self.conversion(old, new)) or "NULL"

    def create(self, table: str, shape: Shape) -> None:
        self.query(self.creation(table, [self.definition(c) for c in shape.columns], shape, temporary=table == STAGE))

    def definition(self, column: Column) -> str:
        return f"{quote(column.name)} {self.column_type(column)}".rstrip()

    def creation(self, table: str, definitions: list[str], shape: Shape, *, temporary: bool) -> str:
        constraints = [] if temporary else [*self.primary_key(shape), f"CHECK ({literal(MARK)} <> '')"]
        return f"CREATE {'TEMP ' * temporary}TABLE {quote(table)} ({', '.join(definitions + constraints)})"

    def reshape(self, table: str, old: Shape, new: Shape) -> None:
        """Add and widen columns in place. Values that cannot be converted become null, for a whole run to fill."""
        before = old.by_field
        for column in new.columns:
            if column.field not in before:
                self.query(f"ALTER TABLE {quote(table)} ADD COLUMN {self.definition(column)}")
        pairs = [(before[column.field], column) for column in new.columns if column.field in before]
        if changes := [(was, now) for was, now in pairs if self.column_type(was) != self.column_type(now)]:
            self.retype(table, changes, new if old.key == new.key else old)
        if old.key != new.key:
            self.replace_key(table, new)

    @abstractmethod
    def retype(self, table: str, changes: Sequence[tuple[Column, Column]], shape: Shape) -> None: ...

    def alteration(self, table: str, old: Column, new: Column) -> str:
        kind = self.column_type(new)
        using = f"CAST({self.converted(old, new)} AS {kind})"
        return f"ALTER TABLE {quote(table)} ALTER COLUMN {quote(new.name)} TYPE {kind} USING {using}"

    def cannot_widen(self, column: Column, reason: str) -> GaplessError:
        return GaplessError(
            f"Field {column.field!r} now needs the type {self.column_type(column)}, but {reason}.",
            hint="Drop what depends on that column, run the mirror, and create it again.",
        )

    def in_use(self) -> TryAgainError:
        return TryAgainError(f"Another mirror is writing to {self.label}.", hint="Run one at a time.")
