"""What each engine offers the mirror. SQL that all three read alike is here and in `staging` and `applying`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from gapless.db import literal, quote
from gapless.errors import GaplessError, TryAgainError
from gapless.mirroring.columns import TEMPORAL, CopyColumn, Grid, Naming, Shape

# How the names of stages begin.
TEMPORARY_STAGE = "_gapless_stage_"
NEW_TABLE = "_gapless_new_"

# Every table of ours carries this text in a constraint. Unlike a record kept elsewhere, it goes when the table is
# dropped and survives a dump, so we never mistake a user's table of the same name for ours.
MARK = "mirrored by gapless"


class NeededMoreRoom(Exception):
    """A transaction outgrew a limit of our own making and was rolled back. The limit is lifted, so run it again."""


class TooManyTables(GaplessError):
    """The engine cannot write so many tables in one transaction."""


class Existing(NamedTuple):
    """A table, view or index that the destination has."""

    is_ours: bool  # it carries the MARK
    columns: Sequence[str]  # if it is ours


class Retyping(NamedTuple):
    old: CopyColumn
    new: CopyColumn
    value: str  # SQL for the new value, from the old


def names(columns: Sequence[CopyColumn], prefix: str = "") -> str:
    return ", ".join(prefix + quote(column.name) for column in columns)


class Destination(ABC):
    """Connects on first use. From then until `close`, it refuses any other mirror."""

    label: str  # for messages
    naming: ClassVar[Naming] = Naming()
    stored_as: ClassVar[Mapping[str, str]] = {}  # kinds that the engine has no type for
    replaces_by_key: ClassVar[bool] = False  # it has `replace` and `remove`
    row_ids: ClassVar[Sequence[str]] = ()  # the names of a system column that tells equal rows apart
    updates_in_place: ClassVar[bool] = True  # if not, a changed row is deleted and inserted

    @abstractmethod
    def transaction(self) -> AbstractContextManager[object]:
        """Everything below happens inside one of these, which also translates the driver's errors."""

    @abstractmethod
    def query(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        """Parameters are written $1, $2."""

    @abstractmethod
    def change(self, sql: str) -> int:
        """Run a statement, and count the rows that it wrote."""

    @abstractmethod
    def insert(self, table: str, shape: Shape, values: Sequence[list[Any]]) -> None:
        """The bulk path. `values` has a list for each of the shape's columns.

        The engine may go on with it while the next rows are decoded. Then a later call raises its failure.
        """

    def end_page(self) -> None:  # noqa: B027
        """The next insert may be another table's, which must not get the blame if the engine refuses these rows."""

    def replace(self, table: str, shape: Shape, rows: Grid) -> None:
        """Insert rows, over those that have the same key. Needed only by an engine that `replaces_by_key`."""
        raise NotImplementedError

    def remove(self, table: str, key: Sequence[CopyColumn], values: Sequence[list[Any]]) -> None:
        """Delete rows by key. Needed only by an engine that `replaces_by_key`."""
        raise NotImplementedError

    @abstractmethod
    def describe(self, tables: Sequence[str]) -> dict[str, Existing]:
        """What stands under each of these names. A name that is free is left out."""

    @abstractmethod
    def as_json(self, column: CopyColumn, value: str) -> str:
        """SQL for the text of a value as the server's JSON spells it."""

    @abstractmethod
    def unix_seconds(self, text: str) -> str:
        """SQL for a time in ISO 8601, which is UTC unless it says otherwise, as a float."""

    @abstractmethod
    def column_type(self, column: CopyColumn) -> str: ...

    @abstractmethod
    def conversion(self, old: CopyColumn, new: CopyColumn) -> str | None:
        """SQL that turns a stored value into just what the wider column would have stored, if there is any."""

    @abstractmethod
    def release(self) -> None:
        """Let go of whatever would keep the user's own programs out, until the next transaction."""

    @abstractmethod
    def close(self) -> None: ...

    def may_hold_a_copy(self) -> bool:
        """False if to look would leave a file behind."""
        return True

    def has_table(self, table: str) -> bool:
        return bool(self.describe([table]))

    def count(self, source: str) -> int:
        return int(self.query(f"SELECT count(*) FROM {source}")[0][0])

    def compared_as(self, column: CopyColumn) -> str:
        """SQL to put after a value, where the engine takes different values for equal."""
        return ""

    def row_id(self, shape: Shape) -> str | None:
        """None if the table's own columns hide it."""
        taken = {column.name.lower() for column in shape.columns}
        return next((name for name in self.row_ids if name not in taken), None)

    def put_in_place(self, stage: str, table: str, shape: Shape) -> None:
        """Give a new table its own name, once it is full."""
        self.query(f"ALTER TABLE {stage} RENAME TO {quote(table)}")

    def unless_keys_repeat(self, work: Callable[[], None]) -> bool:
        """Try work that adds a primary key, and say if it is done. That is quicker than to look for repeats first."""
        return False

    def readable(self, column: CopyColumn, value: str) -> str:
        """A value for a report. Drivers fail on dates that Python lacks, such as infinity."""
        return f"CAST({value} AS text)" if column.kind in TEMPORAL else value

    def primary_key(self, shape: Shape) -> list[str]:
        return [f"PRIMARY KEY ({names(shape.key_columns)})"] if shape.key else []

    def index_stage(self, stage: str, key: Sequence[CopyColumn]) -> None:  # noqa: B027
        """Prepare the stage for joins on the key, if the engine cannot join without an index."""

    def analyze(self, table: str, columns: Sequence[CopyColumn]) -> None:  # noqa: B027
        """Tell the planner about new rows. One that expects a single row where there are many takes quadratic time."""

    def replace_index(self, index: str, table: str, columns: Sequence[CopyColumn]) -> None:
        self.query(f"DROP INDEX IF EXISTS {index}")
        self.query(f"CREATE INDEX {index} ON {quote(table)} ({names(columns)})")

    def replace_key(self, table: str, shape: Shape) -> None:  # noqa: B027
        """Give an empty table another primary key."""

    def keeps_values(self, old: CopyColumn | None, new: CopyColumn) -> bool:
        """Whether a column can change from `old` to `new` in place, with no value lost."""
        if old is None or old == new or not old.used:
            return True
        return new.used and self.conversion(old, new) is not None

    def approximation(self, old: CopyColumn, new: CopyColumn) -> str:
        """SQL that keeps a value in any wider column, though perhaps not spelled as the server would spell it."""
        value = quote(old.name)
        text = self.as_json(old, value)
        if old.kind == "boolean" and new.kind in ("decimal", "any"):
            text = f"CAST(CAST({value} AS integer) AS text)"
        elif new.kind not in ("any", "json"):
            text = f"trim({text}, '\"')"  # of a number, a time or base64, in which nothing is escaped
        return f"CASE WHEN {value} IS NOT NULL THEN {text} END"

    def _retyping(self, old: CopyColumn, new: CopyColumn, approximate: bool) -> Retyping:
        if not (old.used and new.used):
            return Retyping(old, new, "NULL")
        return Retyping(
            old, new, self.conversion(old, new) or (self.approximation(old, new) if approximate else "NULL")
        )

    def create(self, table: str, shape: Shape) -> None:
        definitions = [self.definition(column) for column in shape.columns]
        self.query(self.creation(table, definitions, shape, temporary=table.startswith(TEMPORARY_STAGE)))

    def definition(self, column: CopyColumn) -> str:
        return f"{quote(column.name)} {self.column_type(column)}".rstrip()

    def creation(self, table: str, definitions: list[str], shape: Shape, *, temporary: bool) -> str:
        constraints = [] if temporary else [*self.primary_key(shape), f"CHECK ({literal(MARK)} <> '')"]
        kind = "TEMP TABLE" if temporary else "TABLE"
        return f"CREATE {kind} {quote(table)} ({', '.join(definitions + constraints)})"

    def reshape(self, table: str, old: Shape, new: Shape, *, approximate: bool = False) -> None:
        """Add and widen columns in place.

        Values that cannot be converted exactly become null, for a whole run to fill, unless we may `approximate` them.
        """
        before = old.by_field
        for column in new.columns:
            if column.field not in before:
                self.query(f"ALTER TABLE {quote(table)} ADD COLUMN {self.definition(column)}")
        pairs = [(before[column.field], column) for column in new.columns if column.field in before]
        if changes := [
            self._retyping(a, b, approximate) for a, b in pairs if self.column_type(a) != self.column_type(b)
        ]:
            self.retype(table, changes, new if old.key == new.key else old)
        if old.key != new.key:
            self.replace_key(table, new)

    @abstractmethod
    def retype(self, table: str, changes: Sequence[Retyping], shape: Shape) -> None: ...

    def alteration(self, table: str, change: Retyping) -> str:
        column, kind = quote(change.new.name), self.column_type(change.new)
        return f"ALTER TABLE {quote(table)} ALTER COLUMN {column} TYPE {kind} USING CAST({change.value} AS {kind})"

    def replace_by_a_copy(self, table: str, columns: list[tuple[str, str]], shape: Shape, attached: list[str]) -> None:
        """Each column is a definition and a value. The `attached` statements make its indexes and triggers again."""
        wider, temporary = f"{NEW_TABLE}wider", table.startswith(TEMPORARY_STAGE)
        self.query(self.creation(wider, [text for text, _ in columns], shape, temporary=temporary))
        self.query(f"INSERT INTO {wider} SELECT {', '.join(value for _, value in columns)} FROM {quote(table)}")
        self.query(f"DROP TABLE {quote(table)}")
        self.query(f"ALTER TABLE {wider} RENAME TO {quote(table)}")
        for statement in attached:
            self.query(statement)

    def cannot_widen(self, column: CopyColumn, reason: str) -> GaplessError:
        return GaplessError(
            f"Field {column.field!r} now needs the type {self.column_type(column)}, but {reason}.",
            hint="Change or drop what depends on that column, and run the mirror again.",
        )

    def in_use(self) -> TryAgainError:
        return TryAgainError(f"Another mirror is writing to {self.label}.", hint="Run one at a time.")
