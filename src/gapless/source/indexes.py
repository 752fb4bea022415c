"""Finds the joins of a plan that lack an index to be quick."""

from gapless.source.plan import Catalog, Join, Plan, Relation


def index_warnings(plan: Plan, catalog: Catalog) -> list[str]:
    """A warning for each, with its remedy."""
    warnings = []
    for tap in plan.taps:
        for *earlier, join in tap.routes:
            before = earlier[-1].relation if earlier else plan.table
            warnings += _problems(before, join, catalog, both_ways=not plan.spec.polled)
    return [f"Table {plan.spec.table!r} {warning}" for warning in dict.fromkeys(warnings)]


def _problems(before: Relation, join: Join, catalog: Catalog, *, both_ways: bool) -> list[str]:
    """An object is read away from its table. A queued change is followed back the other way."""
    problems = []
    searched = [(join.relation, join.column)]
    if both_ways:
        searched.append((before, join.from_column))
    for relation, column in searched:
        if relation.watchable and column not in catalog.indexed(relation):  # a view can have no index
            statement = catalog.index_statement(relation, column)
            problems.append(f"joins on {column!r} of {relation.sql}, which has no index. Add one: {statement};")
    if not join.exact and (join.to_children or both_ways):
        problems.append(
            f"joins {join.from_column!r} of {before.sql} to {join.column!r} of {join.relation.sql}. They differ in"
            " type or collation, so no index on the foreign key can be used. Declare them alike."
        )
    return problems
