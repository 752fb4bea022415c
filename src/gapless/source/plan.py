"""How one configured table is read and watched: a tree of joins, as data, in terms that hold for every engine.

The table is the root, and is always `t0` in SQL. Its owner, its `deleted_with` and its fields lead to other tables,
through foreign keys in either direction. `planner` builds the tree. An engine adds two things: triggers for the
`taps`, and the JSON of the `values`.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import msgspec

from gapless.config.references import Reference
from gapless.config.spec import Column, ColumnType, Layout, Spec
from gapless.db import literal, quote
from gapless.errors import GaplessError, nearest

ON_STANDBY = "the source is a read-only standby"  # an obstacle to triggers, and not to scans


class MissingTableError(GaplessError):
    def __init__(self, table: str, known: Iterable[str] = ()) -> None:
        hint = nearest(table, known, otherwise="It will be served once it exists.")
        super().__init__(f"The source has no table {table!r}.", hint)


class BadSqlError(Exception):
    """The database refused a query that holds a user's expression. The message is its reason."""


@dataclass(frozen=True)
class Relation:
    """A table or view, as the database describes it."""

    sql: str  # its quoted name
    columns: dict[str, ColumnType]
    primary_key: list[str]
    references: dict[str, Reference]  # its foreign keys, by the columns that they go by
    watchable: bool  # whether triggers on it would tell every change
    obstacle: str | None = field(default=None, kw_only=True)  # if not, why not
    not_null: Sequence[str] = field(default=(), kw_only=True, compare=False)  # as the database enforces it

    def compares_like(self, column: str, parent: "Relation", target: str) -> bool:
        """Whether a foreign key and its target agree on which values are equal."""
        return True

    def searchable(self, column: str) -> str:
        """A key's column, in a form that we can compare and sort."""
        return quote(column)


class ForeignKey(NamedTuple):
    """As a writer must know it."""

    columns: list[str]
    parent: str
    targets: list[str]  # the parent's columns
    acts_on_delete: bool  # whether deleting the parent deletes or changes this row


class Index(NamedTuple):
    columns: list[str]  # an expression has no name
    unique: bool


class Scalar(NamedTuple):
    """One value, before it is rendered."""

    sql: str
    type: ColumnType
    native: Any = None  # whatever more the engine needs to know of its type


class Nested(NamedTuple):
    """A parent, or a list of children. Its `Column` says which, and lists the members."""

    rows: str  # for FROM
    condition: str  # for WHERE: it ties those rows to the row above
    members: "dict[str, Value]"  # by field
    order: Sequence[tuple[str, str]] = ()  # each an expression, and ASC or DESC
    has_ties: bool = False  # if so, the rendered children must settle their order


Value = Scalar | Nested


class Catalog(Protocol):
    """What the planner asks of an engine."""

    no_bytes: str  # SQL for bytes of no length
    native_text: Any  # see `Scalar.native`

    def names(self) -> list[str]: ...

    def describe(self, name: str) -> Relation | None: ...

    def indexes(self, relation: Relation) -> list[Index]:
        """Those that hold every row that a join could look for."""

    def index_statement(self, relation: Relation, columns: Sequence[str]) -> str: ...

    def native_type(self, relation: Relation, column: str) -> Any: ...

    def collation(self, relation: Relation, column: str) -> str | None:
        """If values of this column can be equal and yet be spelled differently, a name for the rule."""

    def owner_bytes(self, owner: Scalar) -> Scalar:
        """A value as the store holds an owner."""

    def hexadecimal(self, sql: str) -> str:
        """Some bytes as text. A null stays one."""

    def require_steady(self, sql: str) -> None:
        """Raises BadSqlError if an expression calls a function that could give another value for the same row."""

    def expression(self, rows: str, sql: str, declared: ColumnType | None) -> Scalar:
        """A user's expression over these rows, with its type. Raises BadSqlError."""

    def evaluate(self, query: str) -> Any:
        """The first value of a query, or None. Raises BadSqlError, after which the catalog can still be used."""


class Join(NamedTuple):
    """A step away from the root: the rows of `relation` whose `columns` equal the `from_columns` of the row before."""

    name: str  # of the reference, in the child's table
    from_columns: tuple[str, ...]
    relation: Relation
    columns: tuple[str, ...]
    to_children: bool  # else to a parent
    exact: tuple[bool, ...]  # where not, two columns compare differently, and no index on the foreign key can be used
    when: str | None  # the child's. A change is followed back without these two, which only leads to more rows.
    matching: tuple[tuple[str, str | int | bool], ...]  # the parent's

    @classmethod
    def of(cls, name: str, reference: Reference, child: Relation, parent: Relation, *, to_children: bool) -> "Join":
        columns, targets = tuple(reference.columns), tuple(reference.targets)
        exact = tuple(child.compares_like(c, parent, target) for c, target in zip(columns, targets, strict=True))
        ends = (targets, child, columns) if to_children else (columns, parent, targets)
        return cls(name, *ends, to_children, exact, reference.when, tuple(reference.matching.items()))

    def condition(self, before: Callable[[str], str], after: Callable[[str], str]) -> str:
        """All but its `when`, given the SQL for a column at each end."""
        ends = [*map(before, self.from_columns)], [*map(after, self.columns)]
        targets, foreign_keys = ends if self.to_children else reversed(ends)
        terms = [*map("{} = {}".format, targets, self._plain(foreign_keys))]
        for column, value in self.matching:
            constant = literal(value) if isinstance(value, str) else value
            terms.append(f"{(before if self.to_children else after)(column)} = {constant}")
        return " AND ".join(terms)

    def on(self, before: str, after: str) -> str:
        """The same between two aliases."""
        return self.condition(lambda column: f"{before}.{quote(column)}", lambda column: f"{after}.{quote(column)}")

    def _plain(self, values: Sequence[str]) -> list[str]:
        """Unary + removes a column's type affinity, so that in SQLite the parent's type decides."""
        return [value if exact else f"+{value}" for value, exact in zip(values, self.exact, strict=True)]

    @property
    def finds_by_value(self) -> bool:
        """Whether the rows before can be found from the joining values alone."""
        return self.to_children or all(self.exact)

    def leads_to(self, before: str, after: str, condition: str) -> str:
        """Holds for the rows before this step that join a row which meets the condition."""
        ours, rows = _in_alias(before, self.from_columns), f"{self.relation.sql} AS {after}"
        if self.finds_by_value:
            theirs = ", ".join(self._plain(_in_alias(after, self.columns)))
            return _among(f"SELECT {theirs} FROM {rows} WHERE {condition}")(ours)
        # No index can find these children: ask each row's parent, and take every orphan too.
        unchanged = f"SELECT 1 FROM {rows} WHERE {self.on(before, after)} AND ({condition}) IS NOT TRUE"
        return " AND ".join([*(f"{column} IS NOT NULL" for column in ours), f"NOT EXISTS ({unchanged})"])


Among = Callable[[Sequence[str]], str]  # gives the condition under which some columns hold one of a tap's entries


def _among(query: str) -> Among:
    return lambda columns: f"({', '.join(columns)}) IN ({query})"


def _in_alias(alias: str, columns: Sequence[str]) -> list[str]:
    return [f"{alias}.{quote(column)}" for column in columns]


Route = tuple[Join, ...]  # from the root


@dataclass
class Tap:
    """A relation whose writes are queued, each with the old and new values of `columns`.

    The first tap is the table itself. It queues the key, and a null there stands for the whole table. Every other
    queues its joining columns, where a null joins nothing, and passes over an update that changes no `used` column.
    """

    relation: Relation
    columns: list[str]
    used: list[str] = field(default_factory=list)  # all the columns that are read
    routes: list[Route] = field(default_factory=list)  # the ways in which the root reaches it
    hiding: list[Route] = field(default_factory=list)  # those of them by which a write can delete the root's rows


@dataclass(frozen=True)
class Plan:
    spec: Spec
    layout: Layout
    taps: list[Tap]
    values: dict[str, Value]  # by field; they can be selected from each of the three below
    stored: str  # for FROM: the table, as t0
    live: str  # the same, without the rows that count as deleted
    joined: str  # and that with the parents on the way to its owners
    owner: str  # the row's readers, as `config.readers` has them. It selects from `joined`.
    owner_type: Any  # as in `Scalar.native`
    owner_at_most: str = "NULL"  # the same, as if every rule's `when` held
    bare_rows: str = ""  # as `stored`, with only what `owner_at_most` needs
    is_unsteady: bool = False  # whether a condition may read the clock, or tables that are no taps. It needs `poll`.

    @property
    def table(self) -> Relation:
        return self.taps[0].relation

    @property
    def key(self) -> list[str]:
        return [f"t0.{self.table.searchable(column)}" for column in self.taps[0].columns]

    def bare(self) -> "Plan":
        """For each stored row's key and readers, with none of the user's expressions."""
        return self._reading(self.bare_rows, content=False, owner=self.owner_at_most)

    def with_deleted(self, *, content: bool) -> "Plan":
        """With no row counted as deleted. Without `content`, it is for keys and readers alone."""
        return self._reading(self.stored, content=content, owner=self.owner)

    def _reading(self, rows: str, *, content: bool, owner: str) -> "Plan":
        layout = self.layout if content else Layout(self.layout.key, self.layout.key)
        joined = rows + self.joined.removeprefix(self.live)
        return replace(self, layout=layout, stored=rows, live=rows, joined=joined, owner=owner)

    def of_tap(self, n: int, native_types: Mapping[str, Any]) -> "Plan":
        """For a tap's own rows: the columns that are used, with the joining ones as the key."""
        tap, types = self.taps[n], self.taps[n].relation.columns
        columns = {name: Column(name, f"c{place}", types[name]) for place, name in enumerate(sorted(tap.used))}
        values: dict[str, Value] = {
            column.field: Scalar(f"t0.{quote(name)}", column.type, native_types.get(name))
            for name, column in columns.items()
        }
        layout, rows = Layout([*columns.values()], [columns[name] for name in tap.columns]), f"{tap.relation.sql} AS t0"
        spec = msgspec.structs.replace(self.spec, owner_path=[], rules=[])
        taps = [Tap(tap.relation, tap.columns)]
        return Plan(spec, layout, taps, values, rows, rows, rows, "NULL", None, bare_rows=rows)

    def signature(self, type_of: Callable[[Relation, str], tuple[object, object]]) -> str:
        """A digest of all that turns rows into objects, but for the settings. It is empty if there is no use for it.

        `type_of` gives a column's exact type, and then all of that which matters when its values stay the same.
        """
        if len(self.taps) == 1 or self.spec.polled or not self.layout.key:
            return ""
        parts = [
            (
                tap.relation.sql,
                tap.relation.primary_key,
                [(column, type_of(tap.relation, column)[0]) for column in tap.columns],
                [(column, type_of(tap.relation, column)[1]) for column in sorted(tap.used)],
                [[(j.on("a", "b"), j.relation.sql, j.to_children) for j in route] for route in tap.routes],
            )
            for tap in self.taps
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def changed(self, tap: int, entries: str) -> list[str]:
        """Conditions on t0, one for each query, that find the rows on which a tap's queued values may bear.

        `entries` is a subquery of those values. They are followed back through the rows as they are now. If a link on
        the way has changed too, then the change nearest to the root was queued, and that one leads back to the row.
        """
        among = _among(f"SELECT * FROM {entries} AS entries")
        return [among(self.key)] if tap == 0 else self.joining(tap, among)

    def hidden(self, tap: int, entries: str) -> list[str]:
        """Likewise, the rows of `stored` that may have come to count as deleted."""
        return self.hidden_by(tap, _among(f"SELECT * FROM {entries} AS entries"))

    def joining(self, tap: int, among: Among) -> list[str]:
        """As `changed` for any tap but the first, with entries in any form."""
        return [*dict.fromkeys(_back_to_root(route, among) for route in self.taps[tap].routes)]

    def hidden_by(self, tap: int, among: Among) -> list[str]:
        """As `hidden`, in the same way."""
        return [*dict.fromkeys(_back_to_root(route, among) for route in self.taps[tap].hiding)]


def _back_to_root(route: Route, among: Among) -> str:
    aliases = ["t0", *(f"step{n}" for n in range(len(route)))]
    *steps, last = route
    if last.finds_by_value:  # the row that was written may be gone, so it is not looked up
        condition = among(_in_alias(aliases[-2], last.from_columns))
    else:
        condition = last.leads_to(aliases[-2], aliases[-1], among(_in_alias(aliases[-1], last.columns)))
    for n, join in reversed(list(enumerate(steps))):
        condition = join.leads_to(aliases[n], aliases[n + 1], condition)
    return condition


@cache
def capture_name(table: str) -> str:
    """What a table's queue and triggers are named after: short, plain and its own."""
    return f"{re.sub(r'[^a-z0-9]+', '_', table.lower())[:24]}_{hashlib.sha256(table.encode()).hexdigest()[:8]}"
