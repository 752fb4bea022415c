"""Lets a role read tables with row-level security, where a policy plainly gives it every row.

Rows that a policy hid would pass for deleted. So every read starts with `row_security` off, under which PostgreSQL
raises an error in the place of applying a policy. It is turned on only once PostgreSQL's own planner has found nothing
to filter by. That takes in every policy and role as it is now, where the catalog would show them as of our snapshot.
"""

from gapless.db.postgres import constant
from gapless.source.plan import Plan
from gapless.source.postgres.catalog import native
from gapless.source.postgres.triggers import block

STRICT = "SET LOCAL row_security = off"
FOR_TRIALS = "SET LOCAL row_security = on"  # the planner's queries, which read no rows

# EXPLAIN locks each table, so no policy can change before the reads end.
_ALLOWING = """
DECLARE
    name text;
    planned text;
BEGIN
    SET LOCAL row_security = on;
    FOREACH name IN ARRAY ARRAY[{tables}] LOOP
        EXECUTE 'EXPLAIN (FORMAT JSON) SELECT FROM ' || name INTO planned;
        IF planned ~ '(Filter|Cond)":' THEN
            SET LOCAL row_security = off;
            RETURN;
        END IF;
    END LOOP;
END
"""


def allowing(plan: Plan) -> str:
    """Statements to put before a query on the plan's tables. It will then see all their rows, or fail."""
    if plan.is_unsteady or not any(native(tap.relation).has_row_security for tap in plan.taps):
        return ""  # an unsteady condition may read tables that we know nothing of
    tables = dict.fromkeys(constant(tap.relation.sql) for tap in plan.taps)
    return f"{block(_ALLOWING.format(tables=', '.join(tables)))};"
