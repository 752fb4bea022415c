"""Finds the joins of a plan that lack an index to be quick."""

from collections.abc import Sequence
from itertools import takewhile

from gapless.config.expressions import columns_in
from gapless.source.plan import Catalog, Index, Join, Plan, Relation


def index_warnings(plan: Plan, catalog: Catalog) -> list[str]:
    """A warning for each, with its remedy."""
    warnings = []
    for tap in plan.taps:
        for *earlier, join in tap.routes:
            before = earlier[-1].relation if earlier else plan.table
            warnings += _problems(before, join, catalog, both_ways=not plan.spec.polled)
    return [f"Table {plan.spec.table!r} {warning}" for warning in dict.fromkeys(warnings)]


def _problems(before: Relation, join: Join, catalog: Catalog, *, both_ways: bool) -> list[str]:
    """An object is read away from its table. A queued change is followed back the other way, by its values alone."""
    problems = []
    fixed = columns_in(join.when or "", "", join.relation.columns) if join.to_children else [*dict(join.matching)]
    searched = [(join.relation, join.columns, fixed)]
    if both_ways:
        searched.append((before, join.from_columns, []))
    for relation, columns, others in searched:
        # A view can have no index.
        if relation.watchable and not any(_finds(index, columns, others) for index in catalog.indexes(relation)):
            statement = catalog.index_statement(relation, columns)
            problems.append(f"joins on {_named(columns)} of {relation.sql}, which has no index. Add one: {statement};")
    if not all(join.exact) and (join.to_children or both_ways):
        problems.append(
            f"joins {_named(join.from_columns)} of {before.sql} to {_named(join.columns)} of {join.relation.sql}. They"
            " differ in type or collation, so no index on the foreign key can be used. Declare them alike."
        )
    return problems


def _finds(index: Index, columns: Sequence[str], others: Sequence[str]) -> bool:
    """Whether it narrows a search by these columns, where the others are known too. A tenant alone would not."""
    usable = [*takewhile({*columns, *others}.__contains__, index.columns)]
    return columns[-1] in usable or (index.unique and usable == index.columns)


def _named(columns: Sequence[str]) -> str:
    return ", ".join(map(repr, columns))
