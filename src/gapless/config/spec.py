"""What the store keeps beside a table: the settings that decide its rows, and the layout of their columns."""

import hashlib
from collections.abc import Mapping
from itertools import chain
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from gapless.clock import micros
from gapless.config.expressions import may_follow_paths
from gapless.config.model import ColumnType as ColumnType
from gapless.config.model import Config, Field, Table
from gapless.config.readers import Readers, RuleSpec
from gapless.config.references import Reference

MAX_CHILDREN = 100_000  # in one list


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
    all_rows: bool = False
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


def rules_of(table: Table) -> list[RuleSpec]:
    return [RuleSpec(rule.owner_name, tuple(rule.path), rule.when) for rule in table.rules]


class Owner(Struct, array_like=True, omit_defaults=True):
    """Whose a table's rows are: one owner's, on no condition, or else as its `rules` say."""

    name: str
    path: list[str]
    rules: list[RuleSpec] = []

    @classmethod
    def of(cls, table: Table) -> "Owner":
        rules = rules_of(table)
        if rules and Readers(rules).stores_by_owner:
            return cls(rules[0].name, [*rules[0].path])
        return cls("", [], rules)

    @classmethod
    def of_all(cls, config: Config) -> "dict[str, Owner]":
        return {name: cls.of(table) for name, table in config.tables.items() if table.rules}

    @property
    def as_rules(self) -> list[RuleSpec]:
        return [RuleSpec(self.name, tuple(self.path))] if self.path else self.rules


def writable_beside(config: Config, name: str) -> dict[str, list[str]]:
    """By source table, the columns that a PATCH may change, and that this table's rules therefore must not read.

    An `owner_column` is held only to its table's other variants here. For its own PATCH, see `require_writable`.
    """
    own, found = config.tables[name], dict[str, list[str]]()
    variants = config.variants_of(own.source_table) if own.rules and renamed(config) else []
    for other, table in config.tables.items():
        if table.watermark and table.watermark.writable and (own.visible_to or (other != name and other in variants)):
            found[table.source_table] = sorted({*found.get(table.source_table, ()), *table.watermark.writable})
    return found


def may_join(config: Config, table: str, owner_column: str | None) -> bool:
    """Whether it is a path, or a column that `[references]` may give a parent. A table can go by several names."""
    if owner_column is None or "." in owner_column:
        return owner_column is not None
    ending = f".{table.rpartition('.')[2]}.{owner_column}".lower()
    return any(f".{source.lower()}".endswith(ending) for source in config.references)


def renamed(config: Config) -> dict[str, str]:
    """The source's name for each table that is served under another."""
    return {name: table.source_table for name, table in config.tables.items() if table.source_table != name}


def declared_keys(config: Config) -> dict[str, str | list[str]]:
    """By source table, what its `pk` says is unique. Several columns matter only to a whole reference."""
    keys = {members.table: members.pk for members in config.members}
    for name, table in config.tables.items():
        if name == table.source_table:
            keys[name] = table.pk
        elif not (table.deleted_when or table.deleted_with):  # issue 7 and pull request 7 may be rows of one table
            keys[table.source_table] = keys.get(table.source_table) or table.pk
    has_whole = any(isinstance(reference, Reference) for reference in config.references.values())
    return {name: pk if len({*pk}) > 1 else pk[0] for name, pk in keys.items() if pk and (has_whole or len({*pk}) == 1)}


class Spec(Struct, kw_only=True, omit_defaults=True):
    """The store keeps this beside the rows, so every server can tell which settings they were rendered under.

    `known` is no setting. It takes no part in a spec's equality, or in its digest.
    """

    table: str
    source_table: str = ""  # if the source knows it by another name
    pk: list[str] | None = None
    columns: list[str] | None = None
    hidden: list[str] = []
    fixes_columns: bool = False  # whether it publishes only those that are `known` or `asked_for`
    known: list[str] | None = None  # the columns that are not later ones; None until the table has been read
    asked_for: list[str] = []  # the columns that a setting names, and that are of no use unless they are published
    rename: dict[str, str] = {}
    owner_path: list[str] = []  # of its one owner, if it has no other rule and no condition
    rules: list[RuleSpec] = []  # otherwise. `readers` has either.
    writable: dict[str, list[str]] = {}  # what its rules must not read, by source table
    deleted_when: str | None = None
    deleted_with: str | None = None
    # These five are about the tables that it may be joined to. Only the source knows which those are.
    source_tables: dict[str, str] = {}  # of those that have a `from`
    deletions: dict[str, Deletion] = {}
    owners: dict[str, Owner] = {}
    unique: dict[str, str | list[str]] = {}
    references: dict[str, str | Reference] = {}
    prefixes: dict[str, str] = {}
    strings: list[str] = []
    fields: list[FieldSpec] = []
    filters: list[str] = []
    date_column: str | None = None
    list_order: str | None = None
    polled: bool = False
    together: bool = False  # whether that is by the top-level `poll`, in one snapshot with the others
    logged: bool = False  # whether its changes come from the source's log, in place of triggers
    retention: float | None = None  # seconds; None for ever; 0 if nothing sets it (see State.retention)
    needs_key: bool = False
    whole_tombstones: bool = False
    complete_since: int | None = None
    withholds: bool = False  # new tombstones have only a key, but earlier ones keep their content, which nobody is sent
    reserved: list[str] = []  # fields that the feeds add to each row
    ledger: str = ""  # if its owners have members, the table of the store that records them
    address: str = ""  # where, and to whom, the tables style serves it

    @classmethod
    def of(cls, config: Config, name: str) -> "Spec":
        table = config.tables[name]
        feed, owner = table.watermark, Owner.of(table)
        joins = (
            table.fields
            or table.deleted_with
            or any(may_join(config, table.source_table, r.owner_column) for r in table.rules)
        )
        joins = joins or any(
            may_follow_paths(sql, table.source_table) for sql in (table.deleted_when, *(r.when for r in table.rules))
        )
        default_retention = None if feed else 0.0
        named = set(chain(*table.must_publish.values(), table.prefixes, table.strings)) - table.fields.keys()
        return cls(
            table=name,
            source_table=renamed(config).get(name, ""),
            pk=table.pk,
            columns=sorted(set(table.columns)) if isinstance(table.columns, list) else None,
            hidden=sorted(set(table.hidden)),
            fixes_columns=table.fixes_columns,
            asked_for=sorted({*named, *table.rename, *(table.pk or ())}) if table.fixes_columns else [],
            rename=table.rename,
            owner_path=owner.path,
            rules=owner.rules,
            writable=writable_beside(config, name),
            deleted_when=table.deleted_when,
            deleted_with=table.deleted_with,
            source_tables=renamed(config) if table.deleted_with or table.fields else {},
            deletions=Deletion.of_all(config) if table.deleted_with or table.fields else {},
            owners=Owner.of_all(config) if table.fields else {},
            unique=declared_keys(config) if joins else {},
            references=config.references if joins else {},
            prefixes=table.prefixes,
            strings=sorted(set(table.strings)),
            fields=FieldSpec.of_all(table.fields),
            filters=list(dict.fromkeys(table.filters)),
            date_column=feed.date_column if feed else None,
            list_order=table.position.list_order if table.position else None,
            polled=bool(table.poll or config.poll),
            together=bool(config.poll and not table.poll),
            logged=config.capture == "log" and not table.poll,
            retention=float(table.retention) if table.retention else default_retention,
            needs_key=bool(feed or table.position),
            whole_tombstones=bool(feed) and table.tombstones == "row",
            complete_since=max(1, micros(table.complete_since.timestamp())) if table.complete_since else None,
            withholds=bool(feed) and table.tombstones is None,
            ledger=table.ledger,
            reserved=[*(["deleted", feed.changed_field] if feed else []), *(["object"] if table.position else [])],
            address=config.table_path(name) + (" shared" if table.shared else ""),
        )

    @property
    def relation(self) -> str:
        """The table's name in the source."""
        return self.source_table or self.table

    @property
    def is_memberships(self) -> bool:
        """Whether it is the hidden table of a `[[members]]` section."""
        return self.table.startswith("[[members]] ")

    @property
    def capture(self) -> str:
        """How the source learns which rows may have changed."""
        return "scans" if self.polled else "log" if self.logged else "triggers"

    @property
    def apart(self) -> bool:
        """Whether it has a `poll` of its own, and so takes no part in the instant that the other tables show."""
        return self.polled and not self.together

    @property
    def readers(self) -> Readers:
        return Readers(Owner("", self.owner_path, self.rules).as_rules)

    def has_rules_of(self, other: "Spec") -> bool:
        """Whether the two store each row under the same owners."""
        return {*self.readers.rules} == {*other.readers.rules}

    @property
    def has_joins(self) -> bool:
        """Whether its rows may be made from other tables too."""
        return bool(self.fields or self.deleted_with or self.readers.rules or self.deleted_when)

    @property
    def ordered_by(self) -> str | None:
        return self.list_order and self.list_order.removeprefix("-")

    @property
    def rank_facet(self) -> int:
        """The number of the facet that `list_order` adds."""
        return len(self.filters) + bool(self.date_column)

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(replace(self, known=None), order="sorted")).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and astuple(replace(self, known=other.known)) == astuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def after(self, before: "Spec | None", layout: "Layout | None") -> "Spec":
        """These settings, for a table that was last read under those `before`, and then had this layout.

        A column that was hidden is known, so that to take it out of `hidden` publishes it. One that has been dropped
        stays known, since a migration may replace it in several steps. To remove a list of `columns` starts anew.
        """
        if not (self.fixes_columns and before and layout and before.columns is None):
            return self
        published = (column.name for column in layout.columns if not column.origin)
        return replace(self, known=sorted({*(before.known or ()), *before.hidden, *published}))

    def publishes(self, column: str) -> bool:
        listed = self.columns is None or column in self.columns
        return listed and column not in self.hidden and not self.is_later(column)

    def is_later(self, column: str) -> bool:
        """Whether it came after the columns were fixed, and no setting says what to do with it."""
        return self.known is not None and not any(
            column in names for names in (self.known, self.asked_for, self.hidden)
        )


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
    origin: str = ""  # for one of `fields`, its `origin` and then the other tables' rules that it obeys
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


def allows(spec: Spec | FieldSpec, column: Column) -> bool:
    """Whether these settings publish all that a column holds, which may have been laid out under others."""
    if not column.origin:
        return spec.publishes(column.name)
    field = next((f for f in spec.fields if f.name == column.name and column.origin.startswith(f.origin)), None)
    return field is not None and (column.shape == "values" or all(allows(field, member) for member in column.members))
