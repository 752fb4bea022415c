"""A mirrored table's columns and their values, in terms that no engine owns."""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import iadd
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gapless.db import free_name

TEMPORAL = ("date", "time", "timestamp", "timestamptz")
_DECLARABLE = {"integer", "float", "decimal", "boolean", "text", "bytes", "json", *TEMPORAL}

STEP, STATE, GIVEN = "_gapless_step", "_gapless_state", "_gapless_given"  # the stage's own columns


class CopyColumn(Struct, frozen=True, omit_defaults=True):
    field: str  # in a row's JSON
    name: str  # in the destination
    kind: str = "unknown"  # see `values`
    declared: str | None = None  # the type that the server last gave
    used: bool = False  # it has held a value, so from now on its kind can only widen
    digits: tuple[int, int] = (0, 0)  # of a decimal: the most seen before and after the point


class Shape(Struct, frozen=True):
    """A table's columns and key."""

    columns: tuple[CopyColumn, ...] = ()
    key: tuple[str, ...] = ()  # fields

    @property
    def by_field(self) -> dict[str, CopyColumn]:
        return {column.field: column for column in self.columns}

    @property
    def key_columns(self) -> list[CopyColumn]:
        by_field = self.by_field
        return [by_field[field] for field in self.key]


class Naming(Struct, frozen=True):
    """What an engine allows in a column's name."""

    max_bytes: int = 2**20
    reserved: tuple[str, ...] = ()


class Grid:
    """Values in one list, row after row, as they are decoded and as SQLite takes them. To copy them is costly."""

    def __init__(self, rows: Iterable[Iterable[Any]], width: int) -> None:
        self.values: list[Any] = reduce(iadd, rows, [])
        self.width = width

    def column(self, place: int) -> list[Any]:
        return self.values[place :: self.width]

    def columns(self) -> list[list[Any]]:
        return [self.column(place) for place in range(self.width)]

    def set_column(self, place: int, values: list[Any]) -> None:
        self.values[place :: self.width] = values

    def drop_column(self, place: int) -> None:
        del self.values[place :: self.width]
        self.width -= 1

    def only_rows(self, numbers: Iterable[int]) -> "Grid":
        width = self.width
        return Grid((self.values[number * width : (number + 1) * width] for number in numbers), width)


def with_fields(shape: Shape, fields: Iterable[str], naming: Naming) -> Shape:
    """Add a column for each new field. A name that is taken, in either case, gets a number: `name_2`."""
    columns = shape.by_field
    taken = {
        name.lower() for name in (STEP, STATE, GIVEN, *naming.reserved, *(column.name for column in shape.columns))
    }
    for field in fields:
        if field not in columns:
            columns[field] = CopyColumn(field, free_name(field, taken, naming.max_bytes))
            taken.add(columns[field].name.lower())
    return Shape(tuple(columns.values()), shape.key)


def with_declared(
    shape: Shape, declared: Mapping[str, str], stored_as: Mapping[str, str], *, only_widen: bool
) -> Shape:
    """Start a column afresh if the server gives it a new type. `stored_as` replaces the kinds that an engine lacks.

    With `only_widen` its old values must stay, so it becomes text if that is the new type, and else the values decide.
    """

    def updated(column: CopyColumn) -> CopyColumn:
        said = declared.get(column.field, "")
        kind = stored_as.get(said, said)
        booleans_as_json = (said, column.kind) == ("boolean", "json")  # as 0.2 stored them, if one was a 2
        if said not in _DECLARABLE or (kind == column.declared and not booleans_as_json):
            return column
        if not (only_widen and column.used):
            return CopyColumn(column.field, column.name, kind, declared=kind)
        if kind == "text" and column.kind not in ("any", "json"):
            return CopyColumn(column.field, column.name, kind, declared=kind, used=True)
        return replace(column, declared=kind)

    return Shape(tuple(map(updated, shape.columns)), shape.key)
