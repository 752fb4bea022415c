"""Grows the tree of a plan: follows foreign keys, and notes which columns are read in each table on the way."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import count
from typing import TypeVar

from gapless.config.expressions import columns_in, dotted_names, objection, reads_whole_row, tokens, unqualified
from gapless.config.spec import ColumnType, Spec
from gapless.db import quote
from gapless.errors import nearest
from gapless.source.layout import MisfitError
from gapless.source.paths import Compiled, Paths, Restrict
from gapless.source.plan import BadSqlError, Catalog, Join, Relation, Route, Scalar, Tap

T = TypeVar("T")

MAX_STEPS = 12


class NoSuchTableError(MisfitError):
    def __init__(self, table: str, known: Iterable[str]) -> None:
        super().__init__(f"the source has no table {table!r}", nearest(table, known))
        self.table = table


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
        self._paths = Paths(self)
        self._selected: dict[str, str] = {}  # the SQL of each name that its alias must offer
        self._computes = False
        self._kept: list[str] = []  # conditions on its own rows

    @property
    def condition(self) -> str:
        return " AND ".join([self.link, *self.required])

    @cached_property
    def bare_name(self) -> str:
        return _bare_name(self.relation.sql)

    @cached_property
    def references(self) -> dict[str, tuple[str, str | None]]:
        return self._tree.references_of(self.relation)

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

    def expression(self, sql: str, declared: ColumnType | None, restrict: Restrict | None = None) -> Scalar:
        """An expression on one row. It is null if one of its paths reaches a parent that the reader must not see."""
        compiled = self._restricted(sql, restrict)
        self._try(sql, f"SELECT 1 FROM {self._from} WHERE ({compiled.sql}\n) IS NULL LIMIT 0")  # so it is no aggregate
        if self._tree.spec.fixes_columns and reads_whole_row(compiled.sql, self.bare_name, self.relation.columns):
            raise MisfitError(
                f"{sql!r} reads a whole row, so it could publish a column that is added later",
                'Name the columns that it needs, or set columns = "all" on the table.',
            )
        typed = self._typed(sql, compiled.sql, declared)
        value = self._computed(typed.sql)
        return typed._replace(sql=f"CASE WHEN NOT ({compiled.hidden}) THEN {value} END" if compiled.hidden else value)

    def aggregate(self, sql: str, declared: ColumnType | None, restrict: Restrict | None = None) -> Scalar:
        """An expression on all the rows, to select from `rows`. It leaves out those for which the above is null."""
        compiled = self._restricted(sql, restrict)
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
        return self._computed(f"({self._checked(condition).sql}\n) IS TRUE")

    def rows(self, deleted_when: str | None = None) -> str:
        """For FROM. Call it last, when all that is wanted of this node is known."""
        kept = [*self._kept, *([] if deleted_when is None else [self._unless(deleted_when)])]
        if not (kept or self._computes):
            return f"{self.relation.sql} AS {self.alias}"
        where = f" WHERE {' AND '.join(dict.fromkeys(kept))}" if kept else ""
        return f"(SELECT {', '.join(self._selected.values())} FROM {self._from}{where}) AS {self.alias}"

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

    def _restricted(self, sql: str, restrict: Restrict | None) -> Compiled:
        compiled = self._paths.compile(sql, restrict)
        if compiled.names and not restrict:
            raise MisfitError(f"{sql!r} follows a foreign key", "Use `parent`.")
        return compiled

    def _computed(self, sql: str) -> str:
        name = f"gapless_{len(self._selected)}"
        self._selected[name], self._computes = f"{sql} AS {name}", True
        return f"{self.alias}.{name}"

    def _unless(self, deleted_when: str) -> str:
        compiled = self._checked(deleted_when)
        if not self.route or self.route in self.tap.hiding:  # then a write on the way can delete the root's rows
            for parent in compiled.parents:
                parent.tap.hiding += [] if parent.route in parent.tap.hiding else [parent.route]
        return f"({compiled.sql}\n) IS NOT TRUE"

    def _checked(self, condition: str) -> Compiled:
        """Its paths see every parent, also one that counts as deleted."""
        compiled = self._paths.compile(condition)
        self._try(condition, f"SELECT 1 FROM {self._from} WHERE ({compiled.sql}\n) IS NOT TRUE LIMIT 0")
        self._use(self._columns_in(compiled.sql))
        if not self._tree.spec.polled:
            try:
                if reason := objection(compiled.sql):
                    raise BadSqlError(f"it {reason}")
                self._tree.catalog.require_steady(compiled.sql)
            except BadSqlError as error:
                raise MisfitError(
                    f"no trigger would tell when a row of {self.name!r} comes to meet {condition!r}: {error}",
                    "Use only that table's own columns, and paths from them like `repo_id.is_private`. "
                    f'Or give {self._tree.spec.table!r} a poll = "1m".',
                ) from None
        return compiled

    def has_other_spellings(self, column: str) -> bool:
        """Whether it is a foreign key that could be followed, to a value that is equal and yet spelled otherwise."""
        tree = self._tree
        if self.relation.columns[column] == "integer":  # as most are, and it saves describing the parent
            return False
        try:
            _, parent, target = tree.target_of(self.name, self.relation, column)
        except MisfitError:
            return False
        is_new = (parent.sql, target) not in ((j.relation.sql, j.column) for j in self.route if not j.to_children)
        return is_new and bool(tree.catalog.collation(parent, target)) and (parent.watchable or tree.spec.polled)

    def parent(self, column: str) -> "Node":
        name, relation, target = self._tree.target_of(self.name, self.relation, column)
        return self._step(
            name, Join(column, relation, target, False, self.relation.compares_like(column, relation, target))
        )

    def children(self, foreign_key: str) -> "Node":
        name, _, column = foreign_key.rpartition(".")
        relation = self._tree.relation(name)
        parent_name, parent, target = self._tree.target_of(name, relation, column)
        if parent.sql != self.relation.sql:
            raise MisfitError(
                f"{foreign_key!r} leads to {parent_name!r}, not to {self.name!r}",
                f"Name a foreign key to {self.name!r}.",
            )
        return self._step(name, Join(target, relation, column, True, relation.compares_like(column, parent, target)))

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
        node.link = join.on(self.alias, node.alias)
        self.column(join.from_column)
        node.column(join.column)
        try:
            self._try_join(node, join)
        except BadSqlError as error:
            raise MisfitError(
                f"{join.from_column!r} cannot be joined to table {name!r}: {error}",
                "Give both columns the same type and collation, or serve a view that joins them, with `poll`.",
            ) from None
        return node

    def _try_join(self, node: "Node", join: Join) -> None:
        catalog, ends = self._tree.catalog, [(self.relation, join.from_column), (join.relation, join.column)]
        types = {relation.columns[column] for relation, column in ends}
        if len(types) == 1 and types != {"text"}:
            return
        both = f"{self.relation.sql} AS {self.alias}, {join.relation.sql} AS {node.alias}"
        # PostgreSQL minds a clash of collations in a comparison only once it has rows, but in an order at once.
        either = f"COALESCE({self.column(join.from_column).sql}, {node.column(join.column).sql})"
        trial = f"ORDER BY {either}" if types == {"text"} else f"WHERE {node.link}"
        catalog.evaluate(f"SELECT 1 FROM {both} {trial} LIMIT 0")
        # A change is followed back by one column's collation, which would miss rows that the other's joins.
        is_followed_back = types == {"text"} and join.exact and not self._tree.spec.polled
        if is_followed_back and len({catalog.collation(*end) for end in ends}) > 1:
            raise BadSqlError("the two columns disagree on which values are equal")

    def _use(self, columns: Iterable[str]) -> None:
        self.tap.used += [column for column in columns if column not in self.tap.used]

    def _columns_in(self, sql: str) -> list[str]:
        return columns_in(sql, self.bare_name, self.relation.columns)

    def _typed(self, as_typed: str, sql: str, declared: ColumnType | None) -> Scalar:
        self._use(self._columns_in(sql))
        try:
            self._tree.catalog.require_steady(sql)
            return self._tree.catalog.expression(replace(self.relation, sql=self._from), sql, declared)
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
        self.root = Node(self, spec.relation, table, "t0", (), self.taps[0])
        self._describe = cache(catalog.describe)
        self._numbers = count(1)

    def add(self, name: str, route: Route) -> Node:
        """Routes that end at the same column share a tap, so that the application's write is queued once."""
        relation, columns = route[-1].relation, [route[-1].column]
        tap = next((tap for tap in self.taps[1:] if (tap.relation.sql, tap.columns) == (relation.sql, columns)), None)
        if tap is None:
            self.taps.append(tap := Tap(relation, columns))
        if route not in tap.routes:
            tap.routes.append(route)
        return Node(self, name, relation, f"t{next(self._numbers)}", route, tap)

    def relation(self, name: str) -> Relation:
        if relation := self._describe(name):
            return relation
        raise NoSuchTableError(name, self.catalog.names())

    def names_for(self, relation: Relation, names: Iterable[str]) -> Iterator[str]:
        """Those of a configuration's table names that mean this relation: `orders` may be `public.orders`."""
        for name in names:
            if name.lower().endswith(_bare_name(relation.sql)):
                found = self._describe(name)
                if found and found.sql == relation.sql:
                    yield name

    def setting(self, relation: Relation, by_table: Mapping[str, T]) -> T | None:
        """What the tables that are served from a relation say. If only some of them hide rows, those are obeyed.

        If they hide different rows, nothing tells which is meant. But a table that is joined to itself means itself.
        """
        spec = self.spec
        if spec.source_tables and relation.sql == self.root.relation.sql:
            return by_table.get(spec.table)
        shapes = [name for name in by_table if any(self.names_for(relation, [spec.source_tables.get(name, name)]))]
        if other := next((name for name in shapes if by_table[name] != by_table[shapes[0]]), None):
            raise MisfitError(
                f"{relation.sql} is served as both {shapes[0]!r} and {other!r}, which show different rows",
                "Say which rows are meant in a `deleted_when` of its own, which may follow foreign keys. "
                "It takes the place of `deleted_with`, and in a field it goes with all_rows = true.",
            )
        return by_table[shapes[0]] if shapes else None

    def references_of(self, relation: Relation) -> dict[str, tuple[str, str | None]]:
        foreign_keys = dict(relation.references)
        for source, given in self.spec.references.items():
            for column in relation.columns:
                if source.endswith(f".{column}") and any(self.names_for(relation, [source.removesuffix(f".{column}")])):
                    parent_name, _, parent_column = given.rpartition(".")
                    foreign_keys[column] = parent_name, parent_column
        return foreign_keys

    def target_of(self, table: str, relation: Relation, column: str) -> tuple[str, Relation, str]:
        """The table that a foreign key leads to, by name and described, and the column there."""
        if column not in relation.columns:
            raise MisfitError(f"table {table!r} has no column {column!r}", nearest(column, relation.columns))
        foreign_keys = self.references_of(relation)
        if column not in foreign_keys:
            declare = f'Name its target under [references], like "{table}.{column}" = "TABLE.id".'
            raise MisfitError(
                f"it goes through {column!r} of {table!r}, which is no foreign key",
                f"{nearest(column, foreign_keys)} {declare}" if foreign_keys else declare,
            )
        name, target = foreign_keys[column]
        parent = self.relation(name)
        target = target or next(iter(parent.primary_key), "")
        if target not in parent.columns:  # SQLite keeps a foreign key's target as it was typed
            target = next((known for known in parent.columns if known.lower() == target.lower()), target)
        if target not in parent.columns:
            raise MisfitError(f"table {name!r} has no column {target!r}", nearest(target, parent.columns))
        if not self._is_unique(parent, target):
            raise MisfitError(
                f"{column!r} of {table!r} leads to {target!r} of {name!r}, which is not known to be unique, "
                "so it could join another owner's rows",
                f'If it is unique, add a unique index, or serve {name!r} with pk = ["{target}"]. '
                "If it takes several columns to name a row, serve a view that joins on them all, with `poll`.",
            )
        return name, parent, target

    def _is_unique(self, relation: Relation, column: str) -> bool:
        declared = [self.spec.unique[name] for name in self.names_for(relation, self.spec.unique)]
        if relation.primary_key == [column] or column in declared:
            return True
        return self.catalog.indexed(relation).get(column, False)


def _bare_name(quoted: str) -> str:
    """A table's name without its schema, in lower case."""
    return tokens(quoted)[-1].value
