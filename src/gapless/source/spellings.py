"""Finds an owner that the database takes for one, and that is spelled in two ways: `North` and `north`, or 7 and 7.0.

The store compares owners byte for byte. A foreign key settles the spelling (see `visibility.owner_of`). With none, only
the rows can tell whether there is more than one, so this reads them all.
"""

from contextlib import suppress

from gapless.config.spec import Spec
from gapless.source.joins import Node, Tree
from gapless.source.plan import BadSqlError, Catalog
from gapless.source.visibility import owner_of

_SPELLED_FREELY = {"decimal", "any"}


def misspelled_owner(one: Spec, other: Spec, catalog: Catalog) -> bytes | None:
    """Between the columns at the ends of their `owner_path`, as the other spells it. Both specs must fit."""
    ends = [_holder(one, catalog), _holder(other, catalog)]
    types = {node.relation.columns[column] for node, column in ends}
    if len(types - _SPELLED_FREELY) == len(types) == 1 and not any(
        catalog.collation(node.relation, column) for node, column in ends
    ):
        return None
    ours, theirs = (
        f"(SELECT DISTINCT {node.column(column).sql} AS held, {catalog.owner_bytes(owner_of(node, [column])).sql}"
        f" AS spelled FROM {node.rows()})"
        for node, column in ends
    )
    with suppress(BadSqlError):  # a database that cannot join the two calls none of them equal
        found = catalog.evaluate(
            f"SELECT theirs.spelled FROM {ours} AS ours JOIN {theirs} AS theirs ON ours.held = theirs.held"
            " WHERE ours.spelled <> theirs.spelled LIMIT 1"
        )
        return found and bytes(found)
    return None


def _holder(spec: Spec, catalog: Catalog) -> tuple[Node, str]:
    """The table at the end of its owner's path, and the column there."""
    relation = catalog.describe(spec.relation)
    assert relation
    node = Tree(spec, catalog, relation).root
    for foreign_key in spec.owner_path[:-1]:
        node = node.parent(foreign_key)
    return node, spec.owner_path[-1]
