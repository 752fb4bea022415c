"""Grows the tree of a plan: follows foreign keys, and notes which columns are read in each table on the way."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import count
from typing import TypeVar

from gapless.config.expressions import columns_in, objection, reads_whole_row, tokens, unqualified
from gapless.config.spec import ColumnType, Spec
from gapless.db import quote
from gapless.errors import nearest
from gapless.source.layout import MisfitError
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
        self.condition = ""  # ties it to the node before
        self._tree = tree
        self._selected: dict[str, str] = {}  # the SQL of each name that its alias must offer
        self._computes = False
        self._left_out: list[str] = []

    def column(self, name: str) -> Scalar:
        if name not in self.relation.columns:
            raise MisfitError(f"table {self.name!r} has no column {name!r}", nearest(name, self.relation.columns))
        self._use([name])
        self._selected[name] = quote(name)
        native = self._tree.catalog.native_type(self.relation, name)
        return Scalar(f"{self.alias}.{quote(name)}", self.relation.columns[name], native)

    def expression(self, sql: str, declared: ColumnType | None) -> Scalar:
        """An expression on one row. It is computed inside `rows`, where no other table's columns are in sight."""
        self._try(sql, f"SELECT 1 FROM {self.relation.sql} WHERE ({sql}\n) IS NULL LIMIT 0")  # so it is no aggregate
        if self._tree.spec.fixes_columns and reads_whole_row(sql, _bare_name(self.relation.sql), self.relation.columns):
            raise MisfitError(
                f"{sql!r} reads a whole row, so it could publish a column that is added later",
                'Name the columns that it needs, or set columns = "all" on the table.',
            )
        typed = self._typed(sql, declared)
        name = f"gapless_{len(self._selected)}"
        self._selected[name] = f"{typed.sql} AS {name}"
        self._computes = True
        return typed._replace(sql=f"{self.alias}.{name}")

    def aggregate(self, sql: str, declared: ColumnType | None) -> Scalar:
        """An expression on all the rows, to select from `rows`."""
        sql = unqualified(sql, _bare_name(self.relation.sql))  # there, the table goes by its alias
        over_no_rows = f"SELECT ({sql}\n) AS total FROM {self.relation.sql} AS {self.alias} WHERE 1 = 0"
        if self._try(sql, f"SELECT count(*) FROM ({over_no_rows}) AS totals") != 1:
            raise MisfitError(f"{sql!r} is not one value for all the children", "Use an aggregate, such as sum or max.")
        for name in self._columns_in(sql):
            self.column(name)
        return self._typed(sql, declared)

    def rows(self, deleted_when: str | None = None) -> str:
        """For FROM. Call it last, when all that is wanted of this node is known."""
        kept = [*self._left_out, *([] if deleted_when is None else [self._unless(deleted_when)])]
        if not (kept or self._computes):
            return f"{self.relation.sql} AS {self.alias}"
        where = f" WHERE {' AND '.join(dict.fromkeys(kept))}" if kept else ""
        return f"(SELECT {', '.join(self._selected.values())} FROM {self.relation.sql}{where}) AS {self.alias}"

    def leave_out(self, deleted_when: str) -> None:
        """From all later `rows`."""
        self._left_out.append(self._unless(deleted_when))

    def require(self, condition: str) -> None:
        """Of each row that is joined to the node before. It may name this node's alias, and any earlier one."""
        self.condition += f" AND {condition}"

    def _unless(self, deleted_when: str) -> str:
        condition = f"({deleted_when}\n) IS NOT TRUE"
        self._try(deleted_when, f"SELECT 1 FROM {self.relation.sql} WHERE {condition} LIMIT 0")
        self._use(self._columns_in(deleted_when))
        if not self._tree.spec.polled:
            try:
                if reason := objection(deleted_when):
                    raise BadSqlError(f"it {reason}")
                self._tree.catalog.require_steady(deleted_when)
            except BadSqlError as error:
                raise MisfitError(
                    f"no trigger would tell when a row of {self.name!r} comes to meet {deleted_when!r}: {error}",
                    f'Use only that table\'s own columns, or give {self._tree.spec.table!r} a poll = "1m".',
                ) from None
        return condition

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
        node.condition = join.on(self.alias, node.alias)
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
        trial = f"ORDER BY {either}" if types == {"text"} else f"WHERE {node.condition}"
        catalog.evaluate(f"SELECT 1 FROM {both} {trial} LIMIT 0")
        # A change is followed back by one column's collation, which would miss rows that the other's joins.
        is_followed_back = types == {"text"} and join.exact and not self._tree.spec.polled
        if is_followed_back and len({catalog.collation(*end) for end in ends}) > 1:
            raise BadSqlError("the two columns disagree on which values are equal")

    def _use(self, columns: Iterable[str]) -> None:
        self.tap.used += [column for column in columns if column not in self.tap.used]

    def _columns_in(self, sql: str) -> list[str]:
        return columns_in(sql, _bare_name(self.relation.sql), self.relation.columns)

    def _typed(self, sql: str, declared: ColumnType | None) -> Scalar:
        self._use(self._columns_in(sql))
        try:
            self._tree.catalog.require_steady(sql)
            return self._tree.catalog.expression(self.relation, sql, declared)
        except BadSqlError as error:
            raise MisfitError(f"{sql!r} cannot be used: {error}") from None

    def _try(self, sql: str, query: str) -> object:
        try:
            return self._tree.catalog.evaluate(query)
        except BadSqlError as error:
            # The name at fault is one that the database's message repeats.
            names = [token.value for token in tokens(sql) if token.kind in ("word", "quoted")]
            blamed = [token.value for token in tokens(str(error)) if token.value in names]
            hint = "Write it on the columns of its own table."
            if blamed and "column" in str(error):
                hint = nearest(blamed[-1], self.relation.columns)
                hint += " Text goes in single quotes." if f'"{blamed[-1]}"' in sql.lower() else ""
            raise MisfitError(f"{sql!r} cannot be evaluated on table {self.name!r}: {error}", hint) from None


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

    def target_of(self, table: str, relation: Relation, column: str) -> tuple[str, Relation, str]:
        """The table that a foreign key leads to, by name and described, and the column there."""
        if column not in relation.columns:
            raise MisfitError(f"table {table!r} has no column {column!r}", nearest(column, relation.columns))
        foreign_keys = dict(relation.references)
        for source, given in self.spec.references.items():
            if source.endswith(f".{column}") and any(self.names_for(relation, [source.removesuffix(f".{column}")])):
                parent_name, _, parent_column = given.rpartition(".")
                foreign_keys[column] = parent_name, parent_column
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
