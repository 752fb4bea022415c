"""Grows the tree of a plan: follows foreign keys, and notes which columns are read in each table on the way."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from typing import TypeVar

from gapless.config.expressions import columns_in, dotted_names, objection, reads_whole_row, tokens, unqualified
from gapless.config.references import Reference
from gapless.config.spec import ColumnType, Spec
from gapless.db import quote
from gapless.errors import nearest
from gapless.source.layout import MisfitError
from gapless.source.paths import Paths, Restrict
from gapless.source.plan import BadSqlError, Catalog, Join, Relation, Route, Scalar, Tap
from gapless.source.references import Resolver, bare_name

T = TypeVar("T")

MAX_STEPS = 12


class Node:
    """One use of a table. A table that is reached by two routes is two nodes."""

    def __init__(self, tree: "Tree", name: str, relation: Relation, alias: str, route: Route, tap: Tap) -> None:
        self.name = name
        self.relation = relation
        self.alias = alias
        self.route = route
        self.tap = tap
        self.link = ""  # ties it to the node before
        self.required: list[str] = []  # what else must hold for a row to be joined
        self._tree = tree
        self._paths = Paths(self, tree)
        self._selected: dict[str, str] = {}  # the SQL of each name that its alias must offer
        self._computes = False
        self._kept: list[str] = []  # conditions on its own rows
        self._conditions: dict[tuple[str, bool], str] = {}  # what `holds` has given
        self._for_links: list[str] = []  # those of them that say which parent a row refers to
        self._following: set[str] = set()  # the references whose `when` is being planned

    @property
    def condition(self) -> str:
        return " AND ".join([self.link, *self.required])

    @cached_property
    def bare_name(self) -> str:
        return bare_name(self.relation)

    @cached_property
    def references(self) -> dict[str, Reference]:
        return self._tree.resolver.references_of(self.relation)

    @property
    def names(self) -> list[str]:
        """Of its columns and its references."""
        return [*{**self.relation.columns, **self.references}]

    def column(self, name: str) -> Scalar:
        if name not in self.relation.columns:
            raise MisfitError(f"table {self.name!r} has no column {name!r}", nearest(name, self.relation.columns))
        self._use([name])
        self._selected[name] = quote(name)
        native = self._tree.catalog.native_type(self.relation, name)
        return Scalar(f"{self.alias}.{quote(name)}", self.relation.columns[name], native)

    def expression(self, sql: str, declared: ColumnType | None, restrict: Restrict) -> Scalar:
        """An expression on one row. It is null if one of its paths reaches a parent that the reader must not see."""
        compiled = self._paths.compile(sql, restrict)
        self._try(sql, f"SELECT 1 FROM {self._from} WHERE ({compiled.sql}\n) IS NULL LIMIT 0")  # so it is no aggregate
        if self._tree.spec.fixes_columns and reads_whole_row(compiled.sql, self.bare_name, self.relation.columns):
            raise MisfitError(
                f"{sql!r} reads a whole row, so it could publish a column that is added later",
                'Name the columns that it needs, or set columns = "all" on the table.',
            )
        typed = self._typed(sql, compiled.sql, declared)
        value = self._computed(typed.sql)
        return typed._replace(sql=f"CASE WHEN NOT ({compiled.hidden}) THEN {value} END" if compiled.hidden else value)

    def aggregate(self, sql: str, declared: ColumnType | None, restrict: Restrict) -> Scalar:
        """An expression on all the rows, to select from `rows`. It leaves out those for which the above is null."""
        compiled = self._paths.compile(sql, restrict)
        total = unqualified(compiled.sql, self.bare_name)  # there, the table goes by its alias
        for name in self._columns_in(total):
            self.column(name)
        for name in compiled.names:
            self._selected[name], self._computes = name, True
        over_no_rows = f"SELECT ({total}\n) AS total FROM {self.rows()} WHERE 1 = 0"
        if self._try(sql, f"SELECT count(*) FROM ({over_no_rows}) AS totals") != 1:
            raise MisfitError(f"{sql!r} is not one value for all the children", "Use an aggregate, such as sum or max.")
        if compiled.hidden:
            self.require(f"NOT ({compiled.hidden})")
        return self._typed(sql, total, declared)

    def holds(self, condition: str) -> str:
        """Whether a user's condition is true of a row, to select from `rows`. It is never null."""
        key = condition, self._tree.is_deleting
        if key not in self._conditions:
            self._conditions[key] = self._computed(f"({self._checked(condition)}\n) IS TRUE")
        return self._conditions[key]

    def rows(self, deleted_when: str | None = None) -> str:
        """For FROM. Call it last, when all that is wanted of this node is known."""
        kept = [*self._kept, *([] if deleted_when is None else [self._unless(deleted_when)])]
        if not (kept or self._computes):
            return f"{self.relation.sql} AS {self.alias}"
        where = f" WHERE {' AND '.join(dict.fromkeys(kept))}" if kept else ""
        return f"(SELECT {', '.join(self._selected.values())} FROM {self._from}{where}) AS {self.alias}"

    def bare_rows(self) -> str:
        """The same with no row left out, and with no expression that its joins can do without."""
        if not self._for_links:
            return f"{self.relation.sql} AS {self.alias}"
        needed = (
            sql
            for name, sql in self._selected.items()
            if name in self.relation.columns or f"{self.alias}.{name}" in self._for_links
        )
        return f"(SELECT {', '.join(needed)} FROM {self._from}) AS {self.alias}"

    def leave_out(self, deleted_when: str) -> None:
        """From all later `rows`."""
        self._kept.append(self._unless(deleted_when))

    def require(self, condition: str) -> None:
        """Of each row that is joined to the node before. It may name this node's alias, and any earlier one."""
        self.required.append(condition)

    @property
    def _from(self) -> str:
        """Where its expressions are evaluated. No other table's columns are in sight there."""
        return self.relation.sql + self._paths.joins()

    def _computed(self, sql: str) -> str:
        name = f"gapless_{len(self._selected)}"
        self._selected[name], self._computes = f"{sql} AS {name}", True
        return f"{self.alias}.{name}"

    def _unless(self, deleted_when: str) -> str:
        return f"({self._checked(deleted_when)}\n) IS NOT TRUE"

    def _checked(self, condition: str) -> str:
        """As it can be evaluated. Its paths see every parent, also one that counts as deleted."""
        sql = self._paths.compile(condition).sql
        self._try(condition, f"SELECT 1 FROM {self._from} WHERE ({sql}\n) IS NOT TRUE LIMIT 0")
        self._use(self._columns_in(sql))
        try:
            if reason := objection(sql):
                raise BadSqlError(f"it {reason}")
            self._tree.catalog.require_steady(sql)
        except BadSqlError as error:
            self._tree.is_unsteady = True
            if not self._tree.spec.polled:
                raise MisfitError(
                    f"no trigger would tell when a row of {self.name!r} comes to meet {condition!r}: {error}",
                    "Use only that table's own columns, and paths from them like `repo_id.is_private`. "
                    f'Or give {self._tree.spec.table!r} a poll = "1m".',
                ) from None
        return sql

    def has_other_spellings(self, column: str) -> bool:
        """Whether it is a foreign key that could be followed, to a value that is equal and yet spelled otherwise."""
        tree = self._tree
        if self.relation.columns[column] == "integer":  # as most are, and it saves describing the parent
            return False
        try:
            reference, parent = tree.resolver.target_of(self.name, self.relation, column)
        except MisfitError:
            return False
        if reference.columns != [column] or reference.when:
            return False
        [target] = reference.targets
        is_new = (parent.sql, (target,)) not in ((j.relation.sql, j.columns) for j in self.route if not j.to_children)
        return is_new and bool(tree.catalog.collation(parent, target)) and (parent.watchable or tree.spec.polled)

    def parent(self, name: str) -> "Node":
        reference, relation = self._tree.resolver.target_of(self.name, self.relation, name)
        node = self._step(reference.to, Join.of(name, reference, self.relation, relation, to_children=False))
        if reference.when:
            if name in self._following:
                raise MisfitError(f"the `when` of the reference {name!r} goes through that very reference")
            self._following.add(name)
            self._for_links.append(self.holds(reference.when))
            self._following.remove(name)
            node.link += f" AND {self._for_links[-1]}"
        return node

    def refers_to_nothing(self, parent: "Node") -> str:
        """Holds for a row that names no parent by that node's reference, as opposed to one that is missing."""
        join = parent.route[-1]
        nulls = [f"{self.column(column).sql} IS NULL" for column in join.from_columns]
        return " OR ".join([*nulls, *([f"NOT {self.holds(join.when)}"] if join.when else [])])

    def children(self, foreign_key: str) -> "Node":
        table, _, name = foreign_key.rpartition(".")
        relation = self._tree.resolver.relation(table)
        reference, parent = self._tree.resolver.target_of(table, relation, name)
        if parent.sql != self.relation.sql:
            raise MisfitError(
                f"{foreign_key!r} leads to {reference.to!r}, not to {self.name!r}",
                f"Name a foreign key to {self.name!r}.",
            )
        node = self._step(table, Join.of(name, reference, relation, parent, to_children=True))
        if reference.when:  # as it was typed, so that an index can serve it
            node._kept.append(f"({node._checked(reference.when)}\n)")
        return node

    def follow(self, path: str, each_step: "Callable[[Node], object]" = lambda _: None) -> Scalar:
        """A column, or foreign keys to follow and then a column. It is null if any step is."""
        if path in self.relation.columns or "." not in path:
            return self.column(path)
        foreign_key, _, rest = path.partition(".")
        parent = self.parent(foreign_key)
        each_step(parent)
        return parent.look_up(parent.follow(rest, each_step))

    def look_up(self, value: Scalar, deleted_when: str | None = None) -> Scalar:
        """A value of this node, as the node before it can select it."""
        return value._replace(sql=f"(SELECT {value.sql} FROM {self.rows(deleted_when)} WHERE {self.condition})")

    def _step(self, name: str, join: Join) -> "Node":
        if len(self.route) >= MAX_STEPS:
            raise MisfitError(f"it goes through more than {MAX_STEPS} foreign keys")
        node = self._tree.add(name, (*self.route, join))
        node.link = join.condition(lambda column: self.column(column).sql, lambda column: node.column(column).sql)
        try:
            self._try_join(node, join)
        except BadSqlError as error:
            raise MisfitError(
                f"{', '.join(map(repr, join.from_columns))} cannot be joined to table {name!r}: {error}",
                "Give both columns the same type and collation, or serve a view that joins them, with `poll`.",
            ) from None
        return node

    def _try_join(self, node: "Node", join: Join) -> None:
        catalog = self._tree.catalog
        both = f"SELECT 1 FROM {self.relation.sql} AS {self.alias}, {join.relation.sql} AS {node.alias}"
        is_plain = not join.matching
        for ours, theirs, exact in zip(join.from_columns, join.columns, join.exact, strict=True):
            ends = [(self.relation, ours), (join.relation, theirs)]
            types = {relation.columns[column] for relation, column in ends}
            is_plain &= len(types) == 1
            if types != {"text"}:
                continue
            # PostgreSQL minds a clash of collations in a comparison only once it has rows, but in an order at once.
            catalog.evaluate(f"{both} ORDER BY COALESCE({self.column(ours).sql}, {node.column(theirs).sql}) LIMIT 0")
            # A change is followed back by one column's collation, which would miss rows that the other's joins.
            if exact and not self._tree.spec.polled and len({catalog.collation(*end) for end in ends}) > 1:
                raise BadSqlError("the two columns disagree on which values are equal")
        if not is_plain:
            catalog.evaluate(f"{both} WHERE {node.link} LIMIT 0")

    def _use(self, columns: Iterable[str]) -> None:
        self.tap.used += [column for column in columns if column not in self.tap.used]

    def _columns_in(self, sql: str) -> list[str]:
        return columns_in(sql, self.bare_name, self.relation.columns)

    def _typed(self, as_typed: str, sql: str, declared: ColumnType | None) -> Scalar:
        self._use(self._columns_in(sql))
        try:
            self._tree.catalog.require_steady(sql)
            return self._tree.catalog.expression(self._from, sql, declared)
        except BadSqlError as error:
            raise MisfitError(f"{as_typed!r} cannot be used: {error}") from None

    def _try(self, sql: str, query: str) -> object:
        try:
            return self._tree.catalog.evaluate(query)
        except BadSqlError as error:
            hint = self._hint(sql, str(error))
            raise MisfitError(f"{sql!r} cannot be evaluated on table {self.name!r}: {error}", hint) from None

    def _hint(self, sql: str, error: str) -> str:
        """The name at fault is one that the database's message repeats."""
        said = [part for token in tokens(error) for part in token.value.split(".")]
        known = {self.bare_name, *map(str.lower, self.names)}
        for first, *_ in dotted_names(sql):
            if first.value in said and first.value not in known:
                return f"A path starts with a foreign key. {nearest(first.value, self.references)}"
        names = [token.value for token in tokens(sql) if token.is_name]
        blamed = [name for name in said if name in names]
        if not blamed or "column" not in error:
            return "Write it on the columns of its own table, and paths from them like `repo_id.is_private`."
        hint = nearest(blamed[-1], self.relation.columns)
        return hint + (" Text goes in single quotes." if f'"{blamed[-1]}"' in sql.lower() else "")


class Tree:
    def __init__(self, spec: Spec, catalog: Catalog, table: Relation) -> None:
        self.spec = spec
        self.catalog = catalog
        self.taps = [Tap(table, [])]
        self.resolver = Resolver(spec, catalog)
        self.root = Node(self, spec.relation, table, "t0", (), self.taps[0])
        self._numbers = count(1)
        self.is_deleting = False
        self.is_unsteady = False  # see `Plan`

    @contextmanager
    def deleting(self) -> Iterator[None]:
        """Wrap the planning of when the root's rows count as deleted. A write on any route it takes may delete some."""
        self.is_deleting = True
        yield
        self.is_deleting = False

    def add(self, name: str, route: Route) -> Node:
        """Routes that end at the same columns share a tap, so that the application's write is queued once."""
        relation, columns = route[-1].relation, [*route[-1].columns]
        tap = next((tap for tap in self.taps[1:] if (tap.relation.sql, tap.columns) == (relation.sql, columns)), None)
        if tap is None:
            self.taps.append(tap := Tap(relation, columns))
        if route not in tap.routes:
            tap.routes.append(route)
        if self.is_deleting and route not in tap.hiding:
            tap.hiding.append(route)
        return Node(self, name, relation, f"t{next(self._numbers)}", route, tap)

    def setting(self, relation: Relation, by_table: Mapping[str, T]) -> T | None:
        """What the tables that are served from a relation say. If only some of them hide rows, those are obeyed.

        If they hide different rows, nothing tells which is meant. But a table that is joined to itself means itself.
        """
        spec = self.spec
        if spec.source_tables and relation.sql == self.root.relation.sql:
            return by_table.get(spec.table)
        served = [name for name in by_table if self.resolver.means(spec.source_tables.get(name, name), relation)]
        if other := next((name for name in served if by_table[name] != by_table[served[0]]), None):
            raise MisfitError(
                f"{relation.sql} is served as both {served[0]!r} and {other!r}, which show different rows",
                "Say which rows are meant in a `deleted_when` of its own, which may follow foreign keys. "
                "It takes the place of `deleted_with`, and in a field it goes with all_rows = true.",
            )
        return by_table[served[0]] if served else None
