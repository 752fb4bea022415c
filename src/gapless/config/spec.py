"""The part of the configuration that decides what is stored for a table, and how it fits the table's columns."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from gapless.config.model import ColumnType as ColumnType
from gapless.config.model import Config, Field
from gapless.errors import ConfigError, all_of, nearest

MAX_CHILDREN = 100_000  # in one list


class MisfitError(ConfigError):
    """A part of a table's settings does not fit the database. Whoever catches it says which part."""


class FieldSpec(Struct, kw_only=True, omit_defaults=True):
    """A `Field`. They are kept in lists, since their order shows in the rows."""

    name: str
    parent: str | None = None
    children: str | None = None
    columns: list[str] | None = None
    value: str | None = None
    sql: str | None = None
    type: ColumnType | None = None
    order: list[str] = []
    deleted_when: str | None = None
    rename: dict[str, str] = {}
    prefixes: dict[str, str] = {}
    strings: list[str] = []
    fields: "list[FieldSpec]" = []

    @classmethod
    def of_all(cls, fields: Mapping[str, str | Field]) -> "list[FieldSpec]":
        given = {name: Field.of(field) for name, field in fields.items()}
        return [cls(name=name, **{**asdict(f), "fields": cls.of_all(f.fields)}) for name, f in given.items()]

    @property
    def origin(self) -> str:
        """A field whose origin has changed is another field, and its old values may be ones to hide."""
        return msgspec.json.encode([self.parent, self.children, self.value, self.sql, self.deleted_when]).decode()

    def publishes(self, column: str) -> bool:
        return column in (self.columns or ())


class Deletion(Struct, omit_defaults=True):
    """When a table's rows count as deleted."""

    when: str | None = None
    with_parent: str | None = None

    @classmethod
    def of_all(cls, config: Config) -> "dict[str, Deletion]":
        tables = config.tables.items()
        return {name: cls(t.deleted_when, t.deleted_with) for name, t in tables if t.deleted_when or t.deleted_with}


class Spec(Struct, kw_only=True, omit_defaults=True):
    """The store keeps this beside the rows, so every server can tell which settings they were rendered under."""

    table: str
    source_table: str = ""  # for a hidden table of memberships, whose own name the source does not know
    pk: list[str] | None = None
    columns: list[str] | None = None
    hidden: list[str] = []
    rename: dict[str, str] = {}
    owner_path: list[str] = []  # foreign keys to follow, then the owner's column
    deleted_when: str | None = None
    deleted_with: str | None = None
    deletions: dict[str, Deletion] = {}  # of the tables that `deleted_with` may lead to; only the source knows which
    references: dict[str, str] = {}
    prefixes: dict[str, str] = {}
    strings: list[str] = []
    fields: list[FieldSpec] = []
    filters: list[str] = []
    date_column: str | None = None
    list_order: str | None = None
    polled: bool = False
    retention: float | None = None  # seconds; None for ever; 0 if nothing sets it (see State.retention)
    needs_key: bool = False
    whole_tombstones: bool = False
    reserved: list[str] = []  # fields that the feeds add to each row
    ledger: str = ""  # if its owners have members, the table of the store that records them
    address: str = ""  # where, and to whom, the tables style serves it

    @classmethod
    def of(cls, config: Config, name: str) -> "Spec":
        table = config.tables[name]
        feed = table.watermark
        joins = table.fields or table.deleted_with or "." in (table.owner_column or "")
        return cls(
            table=name,
            pk=table.pk,
            columns=table.columns and sorted(set(table.columns)),
            hidden=sorted(set(table.hidden)),
            rename=table.rename,
            owner_path=table.owner_column.split(".") if table.owner_column else [],
            deleted_when=table.deleted_when,
            deleted_with=table.deleted_with,
            deletions=Deletion.of_all(config) if table.deleted_with else {},
            references=config.references if joins else {},
            prefixes=table.prefixes,
            strings=sorted(set(table.strings)),
            fields=FieldSpec.of_all(table.fields),
            filters=list(dict.fromkeys(table.filters)),
            date_column=feed.date_column if feed else None,
            list_order=table.position.list_order if table.position else None,
            polled=table.poll is not None,
            retention=float(table.retention) if table.retention else None if feed else 0.0,
            needs_key=bool(feed or table.position),
            whole_tombstones=bool(feed) and table.tombstones == "row",
            ledger=table.members[0].ledger if table.members else "",
            reserved=[*(["deleted", feed.changed_field] if feed else []), *(["object"] if table.position else [])],
            address=config.table_path(name) + (" shared" if table.shared else ""),
        )

    @property
    def relation(self) -> str:
        """The table's name in the source."""
        return self.source_table or self.table

    @property
    def has_joins(self) -> bool:
        """Whether its rows may be made from other tables too."""
        return bool(self.fields or self.deleted_with or len(self.owner_path) > 1)

    @property
    def ordered_by(self) -> str | None:
        return self.list_order and self.list_order.removeprefix("-")

    @property
    def rank_facet(self) -> int:
        """The number of the facet that `list_order` adds."""
        return len(self.filters) + bool(self.date_column)

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:16]

    def publishes(self, column: str) -> bool:
        return column not in self.hidden and (self.columns is None or column in self.columns)


class Spelling(Struct, frozen=True, array_like=True):
    """How a value is published as text."""

    prefix: str
    type: ColumnType  # what it would be otherwise


class Column(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A column of the source, or one of the configured `fields`."""

    name: str  # in the source, or in `fields`
    field: str  # in JSON
    type: ColumnType  # as published
    spelling: Spelling | None = None
    origin: str = ""  # for one of `fields`, where it comes from
    shape: Literal["value", "values", "object", "objects"] = "value"
    members: "tuple[Column, ...]" = ()  # those of each object; for a list of values, the one value

    @property
    def source_type(self) -> ColumnType:
        return self.spelling.type if self.spelling else self.type


class Layout(Struct):
    """The published columns in the table's order, then the fields; and the columns that tell rows apart."""

    columns: list[Column]
    key: list[Column]  # empty for a keyless table

    def column(self, name: str) -> Column | None:
        return next((column for column in self.columns if column.name == name), None)


def lay_out(
    spec: Spec, found: Mapping[str, ColumnType], primary_key: Sequence[str], fields: Sequence[Column]
) -> Layout:
    """Fit a spec to the columns that its table has now.

    A missing `hidden` column stops the table like any other: it may have been renamed, and must stay unpublished.
    """
    if spec.source_table:
        spec = _fit_memberships(spec, found, primary_key)
    indexed = filter(None, (*spec.filters, spec.date_column, spec.ordered_by))
    named = (*(spec.pk or ()), *(spec.columns or ()), *spec.hidden, *spec.rename)
    field_names = {field.name for field in fields}
    or_fields = [name for name in (*indexed, *spec.prefixes, *spec.strings) if name not in field_names]
    require_columns(spec.table, (*named, *spec.owner_path[:1], *or_fields), found, field_names)

    try:
        published = _published(spec, found, fields)
    except MisfitError as error:
        raise ConfigError(f"In table {spec.table!r}, {error.message}.", error.hint) from None
    columns = {column.name: column for column in published if not column.origin}
    key = list(dict.fromkeys(spec.pk or primary_key))
    if not published:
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
    _refuse_clashes(spec, published)
    return Layout(published, [columns[name] for name in key])


def _fit_memberships(spec: Spec, found: Mapping[str, ColumnType], primary_key: Sequence[str]) -> Spec:
    """A hidden table holds the owner's column, and whatever the key is."""
    for name in spec.columns or ():
        if found.get(name, "text") not in ("integer", "text", "decimal", "any"):
            raise ConfigError(
                f"The owner_column {name!r} of the [[members]] in table {spec.relation!r} is of type {found[name]}.",
                hint="Members need owners that are numbers, text or UUIDs.",
            )
    return replace(spec, table=spec.relation, columns=[*(spec.columns or ()), *(spec.pk or primary_key)])


def lay_out_object(spec: FieldSpec, found: Mapping[str, ColumnType], fields: Sequence[Column]) -> list[Column]:
    """The same for a parent or a child.

    Its columns come in the order of the settings. A migration that rebuilds a table may change the table's own order,
    and that must not make every object look new.
    """
    known = [*(spec.columns or ()), *(field.name for field in fields)]
    for name in (*spec.rename, *spec.prefixes, *spec.strings):
        if name not in known:
            raise MisfitError(f"it renames or spells {name!r}, which it does not publish", nearest(name, known))
    published = _published(spec, {name: found[name] for name in spec.columns or ()}, fields)
    for name, times in Counter(column.field for column in published).items():
        if times > 1:
            raise MisfitError(f"it would publish {name!r} twice", "Rename one, or take it out of `columns`.")
    return published


def _published(spec: Spec | FieldSpec, found: Mapping[str, ColumnType], fields: Sequence[Column]) -> list[Column]:
    columns = [Column(name, spec.rename.get(name, name), found[name]) for name in found if spec.publishes(name)]
    # Where a renamed column and a field share a name, settings mean the column.
    taken = {column.name for column in columns}
    return [*(spelled(c, spec) for c in columns), *(f if f.name in taken else spelled(f, spec) for f in fields)]


def spelled(column: Column, spec: Spec | FieldSpec, name: str | None = None) -> Column:
    """The column as `prefixes` and `strings` would have it. They apply to each of a list of values."""
    name = name or column.name
    if name not in spec.prefixes and name not in spec.strings:
        return column
    if column.shape == "values":
        return replace(column, members=(spelled(column.members[0], spec, name),))
    if column.type == "json":
        raise MisfitError(f"{name!r} is in `prefixes` or `strings`, but is not one number or text")
    if column.spelling:
        raise MisfitError(f"{name!r} is in `prefixes` or `strings`, and has its own too", "Keep one of them.")
    return replace(column, type="text", spelling=Spelling(spec.prefixes.get(name, ""), column.type))


def allows(spec: Spec | FieldSpec, column: Column) -> bool:
    """Whether these settings publish all that a column holds, which may have been laid out under others."""
    if not column.origin:
        return spec.publishes(column.name)
    field = next((field for field in spec.fields if field.origin == column.origin and field.name == column.name), None)
    return field is not None and (column.shape == "values" or all(allows(field, member) for member in column.members))


def require_columns(table: str, names: Iterable[str], found: Iterable[str], also_suggest: Iterable[str] = ()) -> None:
    known = list(found)
    errors = [
        ConfigError(f"Table {table!r} has no column {name!r}.", hint=nearest(name, [*known, *sorted(also_suggest)]))
        for name in dict.fromkeys(names)
        if name not in known
    ]
    if errors:
        raise all_of(errors)


def _refuse_clashes(spec: Spec, columns: Iterable[Column]) -> None:
    if len(set(spec.reserved)) < len(spec.reserved):
        raise ConfigError(f"The changed_field of table {spec.table!r} is a field that its feeds already add.")
    taken = dict.fromkeys(spec.reserved, "a field that its feed adds")
    for column in columns:
        if column.field in taken and column.origin:
            raise ConfigError(
                f"Field {column.name!r} of table {spec.table!r} has a name that is {taken[column.field]}.",
                hint="Give it another, or hide or rename the column.",
            )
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
