"""The part of the configuration that decides what is stored for a table, and how it fits the table's columns."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from gapless.config.model import Config
from gapless.errors import ConfigError, nearest

ColumnType = Literal[
    "integer", "float", "decimal", "boolean", "text", "bytes", "date", "time", "timestamp", "timestamptz", "json", "any"
]


class Spec(Struct, kw_only=True, omit_defaults=True):
    """The store keeps this beside the rows, so every server can tell which settings they were rendered under."""

    table: str
    pk: list[str] | None = None
    columns: list[str] | None = None
    hidden: list[str] = []
    rename: dict[str, str] = {}
    owner_path: list[str] = []  # foreign keys to follow, then the owner's column
    deleted_when: str | None = None
    filters: list[str] = []
    date_column: str | None = None
    polled: bool = False
    retention: float | None = None  # seconds; None for ever
    needs_key: bool = False
    whole_tombstones: bool = False
    reserved: list[str] = []  # fields that the feeds add to each row
    address: str = ""  # where, and to whom, the tables style serves it

    @classmethod
    def of(cls, config: Config, name: str) -> "Spec":
        table = config.tables[name]
        feed = table.watermark
        return cls(
            table=name,
            pk=table.pk,
            columns=table.columns and sorted(set(table.columns)),
            hidden=sorted(set(table.hidden)),
            rename=table.rename,
            owner_path=table.owner_column.split(".") if table.owner_column else [],
            deleted_when=table.deleted_when,
            filters=list(dict.fromkeys(table.filters)),
            date_column=feed.date_column if feed else None,
            polled=table.poll is not None,
            retention=(table.retention and float(table.retention)) if feed or table.position else 0.0,
            needs_key=bool(feed or table.position),
            whole_tombstones=bool(feed),
            reserved=[*(["deleted", feed.changed_field] if feed else []), *(["object"] if table.position else [])],
            address=config.table_path(name) + (" shared" if table.shared else ""),
        )

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:16]

    def publishes(self, column: str) -> bool:
        return column not in self.hidden and (self.columns is None or column in self.columns)


class Column(Struct, frozen=True, array_like=True):
    name: str  # in the source
    field: str  # in JSON
    type: ColumnType


class Layout(Struct):
    """The published columns, in the table's order, and those of them that tell rows apart."""

    columns: list[Column]
    key: list[Column]  # empty for a keyless table

    def column(self, name: str) -> Column | None:
        return next((column for column in self.columns if column.name == name), None)


def lay_out(spec: Spec, found: Mapping[str, ColumnType], primary_key: Sequence[str]) -> Layout:
    """Fit a spec to the columns that its table has now.

    A missing `hidden` column stops the table like any other: it may have been renamed, and must stay unpublished.
    """
    dated = [spec.date_column] if spec.date_column else []
    named = (*(spec.pk or ()), *(spec.columns or ()), *spec.hidden, *spec.rename, *spec.filters, *dated)
    require_columns(spec.table, (*named, *spec.owner_path[:1]), found)

    columns = {name: Column(name, spec.rename.get(name, name), found[name]) for name in found if spec.publishes(name)}
    key = list(dict.fromkeys(spec.pk or primary_key))
    if not columns:
        raise ConfigError(f"Table {spec.table!r} publishes no column.", hint="Hide fewer, or remove the table.")
    if spec.needs_key and not key:
        raise ConfigError(
            f"Table {spec.table!r} has no primary key, so a row feed could not tell its rows apart.",
            hint='Name its unique columns with pk = ["…"], or remove the feed.',
        )
    for name in key:
        if name not in columns:
            raise ConfigError(
                f"Table {spec.table!r} does not publish its key column {name!r}.",
                hint='Publish it, or name other unique columns with pk = ["…"].',
            )
    _refuse_clashes(spec, columns.values())
    return Layout(list(columns.values()), [columns[name] for name in key])


def require_columns(table: str, names: Iterable[str], found: Iterable[str]) -> None:
    known = list(found)
    for name in names:
        if name not in known:
            raise ConfigError(f"Table {table!r} has no column {name!r}.", hint=nearest(name, known))


def _refuse_clashes(spec: Spec, columns: Iterable[Column]) -> None:
    if len(set(spec.reserved)) < len(spec.reserved):
        raise ConfigError(f"The changed_field of table {spec.table!r} is a field that its feeds already add.")
    taken = dict.fromkeys(spec.reserved, "a field that its feed adds")
    for column in columns:
        if column.field in taken:
            hint = f'Hide it, or publish it under another name: rename = {{ "{column.name}" = "…" }}.'
            if column.field in spec.reserved and column.field not in ("deleted", "object"):
                hint = 'Give the feed\'s own field another name: changed_field = "changed_at".'
            raise ConfigError(
                f"Column {column.name!r} of table {spec.table!r} would be published as {column.field!r}, "
                f"which is {taken[column.field]}.",
                hint,
            )
        taken[column.field] = f"also column {column.name!r}"
