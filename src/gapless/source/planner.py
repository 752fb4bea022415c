"""Fits a table's settings to the database, and makes the plan by which it is read and watched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gapless.config.field_checks import bad_field
from gapless.config.members import OWNER_FIELD
from gapless.config.spec import Column, FieldSpec, Spec
from gapless.errors import ConfigError, all_of
from gapless.source.joins import Node, Tree
from gapless.source.layout import MisfitError, lay_out, lay_out_object, spelled
from gapless.source.plan import BadSqlError, Catalog, MissingTableError, Nested, Plan, Scalar, Value
from gapless.source.references import NoSuchTableError
from gapless.source.visibility import Visibility, owner_of, readers_value


def make_plan(spec: Spec, catalog: Catalog) -> Plan:
    table = catalog.describe(spec.relation)
    if table is None:
        raise MissingTableError(spec.relation, catalog.names())
    tree = Tree(spec, catalog, table)
    root, visibility = tree.root, Visibility(tree, spec)
    readers = _plan_readers(tree, spec)
    with _blaming(spec, "deleted_with"), tree.deleting():
        parent_lives = spec.deleted_with and visibility.parent_lives(root, spec.deleted_with)

    if spec.is_memberships:
        fields = _membership_fields(root, spec, catalog)
    else:
        fields = _Fields(spec.table, catalog, visibility).all(root, spec.fields)
    layout = lay_out(spec, table.columns, table.primary_key, list(fields))
    values = _values(root, layout.columns, fields)
    root.tap.columns = [column.name for column in layout.key]
    with _blaming(spec, "deleted_when"), tree.deleting():
        live = root.rows(spec.deleted_when)
    if parent_lives:
        live = f"(SELECT * FROM {live} WHERE {parent_lives}) AS t0"

    for tap in tree.taps:
        if not (spec.polled or tap.relation.watchable):
            raise ConfigError(
                f"Gapless cannot watch {tap.relation.sql} with triggers: "
                f"{tap.relation.obstacle or 'it is a view or a virtual table'}.",
                hint=f'Rescan {spec.table!r} on a schedule instead, with poll = "5m".',
            )
    return Plan(
        spec,
        layout,
        tree.taps,
        values,
        stored=root.rows(),
        live=live,
        joined=live + "".join(f" LEFT JOIN {node.rows()} ON {node.condition}" for node in readers.parents),
        owner=readers.value.sql,
        owner_type=readers.value.native,
        owner_at_most=readers.at_most.sql,
        bare_rows=root.bare_rows(),
        is_unsteady=tree.is_unsteady,
    )


@contextmanager
def _blaming(spec: Spec, setting: str) -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        if isinstance(error, NoSuchTableError) and not spec.references:  # the database's own foreign key leads there
            raise MissingTableError(error.table) from None
        raise ConfigError(f"The {setting} of table {spec.table!r} does not fit: {error.message}.", error.hint) from None


class _Readers(NamedTuple):
    value: Scalar  # see `config.readers`
    at_most: Scalar  # the same if every `when` held
    parents: list[Node]  # that must be joined for them


def _plan_readers(tree: Tree, spec: Spec) -> _Readers:
    """It comes first, so all that the tree has read by the end is what the rules read."""
    owners, conditions = list[Scalar | None](), list[str | None]()
    reached: dict[tuple[str, ...], Node] = {}  # by path, so that rules share their joins
    for number, rule in enumerate(spec.readers.rules, 1):
        place = f" in rule {number} of `visible_to`" if spec.rules else ""
        with _blaming(spec, f"owner_column{place}"):
            node = tree.root
            for steps, foreign_key in enumerate(rule.path[:-1], 1):
                node = reached[rule.path[:steps]] = reached.get(rule.path[:steps]) or node.parent(foreign_key)
            owners.append(None if rule.is_public else owner_of(node, [rule.path[-1]]))
        with _blaming(spec, f"`when`{place}"):
            conditions.append(rule.when and tree.root.holds(rule.when))
        _refuse_writable(tree, spec, f"rule {number} in the `visible_to`" if spec.rules else "the owner_column")
    value = readers_value(spec.readers, owners, conditions, tree.catalog)
    return _Readers(value, readers_value(spec.readers, owners, [None] * len(owners), tree.catalog), [*reached.values()])


def _refuse_writable(tree: Tree, spec: Spec, rule: str) -> None:
    """A caller could otherwise give a row to others, or take it from them."""
    for tap in tree.taps:
        for name in (name for name in spec.writable if tree.resolver.means(name, tap.relation)):
            for column in sorted(set(spec.writable[name]).intersection(tap.used)):
                raise ConfigError(
                    f"Column {column!r} of {name!r} cannot be writable, since {rule} of table {spec.table!r} reads it.",
                    hint="Take it out of `writable`, and let your application change who may see a row.",
                )


def _membership_fields(root: Node, spec: Spec, catalog: Catalog) -> dict[Column, Value]:
    """An integer is published as it is stored as an owner. Another type may be padded, encoded or spelled otherwise."""
    assert spec.columns
    [column] = spec.columns
    if root.relation.columns.get(column, "integer") == "integer":
        return {}
    with _blaming(spec, "owner_column"):
        return {Column(OWNER_FIELD, OWNER_FIELD, "bytes", origin=column): catalog.owner_bytes(owner_of(root, [column]))}


def _values(node: Node, columns: list[Column], fields: dict[Column, Value]) -> dict[str, Value]:
    by_name = {column.name: value for column, value in fields.items()}
    return {column.field: by_name[column.name] if column.origin else node.column(column.name) for column in columns}


class _Fields:
    """Plans the fields of one table. Each is known by its path, such as lines.account."""

    def __init__(self, table: str, catalog: Catalog, visibility: Visibility) -> None:
        self._table = table
        self._catalog = catalog
        self._visibility = visibility

    def all(self, node: Node, specs: list[FieldSpec], above: str = "") -> dict[Column, Value]:
        fields = {}
        errors = []
        for spec in specs:
            try:
                column, value = self._one(node, spec, above + spec.name)
                fields[column] = value
            except MisfitError as error:
                errors.append(bad_field(self._table, above + spec.name, f"does not fit: {error.message}", error.hint))
            except ConfigError as error:  # of a field within it
                errors.append(error)
        if errors:
            raise all_of(errors)
        return fields

    def _one(self, above: Node, spec: FieldSpec, path: str) -> tuple[Column, Value]:
        rules: list[object] = []

        def restrict(node: Node) -> None:
            rules.extend([] if spec.all_rows else self._visibility.restrict(node))

        node = above.children(spec.children) if spec.children else above.parent(spec.parent) if spec.parent else above
        if node is not above:
            restrict(node)
        column = Column(spec.name, spec.name, "json")
        value: Value
        if spec.columns is not None:
            column, value = self._object(node, spec, column, path)
        elif spec.children and spec.sql is None:
            own_rules, each = len(rules), node.follow(spec.value or "", restrict)
            if rules[own_rules:]:  # a link to a row that is left out is left out too, and is no null in the list
                node.require(f"({each.sql} IS NOT NULL OR {node.follow(spec.value or '').sql} IS NULL)")
            one = spelled(Column(spec.value or "", "value", each.type), spec)
            column = replace(column, shape="values", members=(one,))
            value = _nested(node, spec, {one.field: each}, [] if each.type == "json" else [each], self._catalog)
        else:
            evaluate = node.aggregate if spec.children else node.expression
            value = (
                node.follow(spec.value or "", restrict) if spec.sql is None else evaluate(spec.sql, spec.type, restrict)
            )
            one = spelled(Column(spec.value or "", "value", value.type), spec)
            column = replace(column, type=one.type, spelling=one.spelling)
            value = value if node is above else node.look_up(value, spec.deleted_when)
        # Under other rules it is another field, whose old values may be ones to hide.
        return replace(column, origin=spec.origin + (msgspec.json.encode(rules).decode() if rules else "")), value

    def _object(self, node: Node, spec: FieldSpec, column: Column, path: str) -> tuple[Column, Nested]:
        fields = self.all(node, spec.fields, f"{path}.")
        for name in spec.columns or ():
            node.column(name)
        members = lay_out_object(spec, node.relation.columns, list(fields))
        column = replace(column, shape="objects" if spec.children else "object", members=tuple(members))
        return column, _nested(node, spec, _values(node, members, fields), [], self._catalog)


def _nested(
    node: Node, spec: FieldSpec, members: dict[str, Value], usual_order: list[Scalar], catalog: Catalog
) -> Nested:
    """The order of children is total, so that an object renders the same for as long as its rows are the same."""
    if not spec.children:
        return Nested(node.rows(spec.deleted_when), node.condition, members)
    order = [(node.follow(by.removeprefix("-")).sql, "DESC" if by.startswith("-") else "ASC") for by in spec.order]
    order = order or [(value.sql, "ASC") for value in usual_order]
    chosen = ", ".join(by for by, _ in order)
    for name in node.relation.primary_key:
        node.column(name)
        order.append((f"{node.alias}.{node.relation.searchable(name)}", "ASC"))
    rows = node.rows(spec.deleted_when)
    try:
        if chosen:
            catalog.evaluate(f"SELECT 1 FROM {rows} ORDER BY {chosen} LIMIT 0")
    except BadSqlError as error:
        raise MisfitError(f"its children cannot be put in order: {error}", "Name other columns in `order`.") from None
    return Nested(rows, node.condition, members, order, has_ties=not node.relation.primary_key)
