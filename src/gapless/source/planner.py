"""Fits a table's settings to the database, and makes the plan by which it is read and watched."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from gapless.config.expressions import OTHER_TABLE, objection
from gapless.config.field_checks import bad_field
from gapless.config.spec import Column, FieldSpec, Spec
from gapless.errors import ConfigError, all_of
from gapless.source.joins import Node, NoSuchTableError, Tree
from gapless.source.layout import MisfitError, lay_out, lay_out_object, spelled
from gapless.source.plan import BadSqlError, Catalog, MissingTableError, Nested, Plan, Scalar, Value


def make_plan(spec: Spec, catalog: Catalog) -> Plan:
    table = catalog.describe(spec.relation)
    if table is None:
        raise MissingTableError(spec.relation)
    tree = Tree(spec, catalog, table)
    root = tree.root
    with _blaming(spec, "owner_column"):
        owner, owner_joins = _owner(root, spec.owner_path)
    with _blaming(spec, "deleted_with"):
        parent_lives = _parent_lives(tree, root, spec, spec.deleted_with)

    fields = _fields(root, spec.fields, spec.table, catalog)
    layout = lay_out(spec, table.columns, table.primary_key, list(fields))
    values = _values(root, layout.columns, fields)
    root.tap.columns = [column.name for column in layout.key]
    with _blaming(spec, "deleted_when"):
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
    return Plan(spec, layout, tree.taps, values, root.rows(), live, live + owner_joins, owner.sql, owner.native)


@contextmanager
def _blaming(spec: Spec, setting: str) -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        if isinstance(error, NoSuchTableError) and not spec.references:  # the database's own foreign key leads there
            raise MissingTableError(error.table) from None
        raise ConfigError(f"The {setting} of table {spec.table!r} does not fit: {error.message}.", error.hint) from None


def _owner(root: Node, path: list[str]) -> tuple[Scalar, str]:
    """The owner, and the joins that it needs."""
    if not path:
        return Scalar("NULL", "any"), ""
    node, joins = root, ""
    for foreign_key in path[:-1]:
        node = node.parent(foreign_key)
        joins += f" LEFT JOIN {node.rows()} ON {node.condition}"
    return node.column(path[-1]), joins


def _parent_lives(tree: Tree, node: Node, spec: Spec, foreign_key: str | None) -> str | None:
    """The condition under which a row is not deleted with its parent. A row with a null foreign key has none."""
    if foreign_key is None:
        return None
    parent = node.parent(foreign_key)
    parent.tap.hiding.append(parent.route)
    if parent.relation.sql in (tree.root.relation.sql, *(join.relation.sql for join in node.route)):
        raise MisfitError(f"it leads back to {parent.name!r}, and such a chain has no end")
    name = next(tree.names_for(parent.relation, spec.deletions), None)
    if name is None:
        raise MisfitError(
            f"{foreign_key!r} leads to {parent.name!r}, which has no deleted_when",
            "Configure that table with one, or remove `deleted_with`.",
        )
    deletion = spec.deletions[name]
    if deletion.when is not None and objection(deletion.when) == OTHER_TABLE:
        raise MisfitError(f"the deleted_when of {name!r} {OTHER_TABLE}")
    conditions = filter(None, [parent.condition, _parent_lives(tree, parent, spec, deletion.with_parent)])
    exists = f"EXISTS (SELECT 1 FROM {parent.rows(deletion.when)} WHERE {' AND '.join(conditions)})"
    return f"({node.column(foreign_key).sql} IS NULL OR {exists})"


def _values(node: Node, columns: list[Column], fields: dict[Column, Value]) -> dict[str, Value]:
    by_name = {column.name: value for column, value in fields.items()}
    return {column.field: by_name[column.name] if column.origin else node.column(column.name) for column in columns}


def _fields(node: Node, specs: list[FieldSpec], table: str, catalog: Catalog, above: str = "") -> dict[Column, Value]:
    fields = {}
    errors = []
    for spec in specs:
        try:
            column, value = _field(node, spec, table, catalog, f"{above}{spec.name}")
            fields[column] = value
        except MisfitError as error:
            errors.append(bad_field(table, above + spec.name, f"does not fit: {error.message}", error.hint))
        except ConfigError as error:  # of a field within it
            errors.append(error)
    if errors:
        raise all_of(errors)
    return fields


def _field(above: Node, spec: FieldSpec, table: str, catalog: Catalog, path: str) -> tuple[Column, Value]:
    node = above.children(spec.children) if spec.children else above.parent(spec.parent) if spec.parent else above
    column = Column(spec.name, spec.name, "json", origin=spec.origin)

    if spec.columns is not None:
        fields = _fields(node, spec.fields, table, catalog, f"{path}.")
        for name in spec.columns:
            node.column(name)
        members = lay_out_object(spec, node.relation.columns, list(fields))
        column = replace(column, shape="objects" if spec.children else "object", members=tuple(members))
        return column, _nested(node, spec, _values(node, members, fields), [], catalog)

    if spec.sql is None:
        value = node.follow(spec.value or "")
    else:
        value = node.aggregate(spec.sql, spec.type) if spec.children else node.expression(spec.sql, spec.type)
    one = spelled(Column(spec.value or "", "value", value.type), spec)
    if spec.children and spec.sql is None:
        column = replace(column, shape="values", members=(one,))
        return column, _nested(node, spec, {one.field: value}, [] if value.type == "json" else [value], catalog)
    column = replace(column, type=one.type, spelling=one.spelling)
    return column, value if node is above else node.look_up(value, spec.deleted_when)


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
