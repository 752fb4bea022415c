"""Finds rows of a PostgreSQL table by their published keys."""

from gapless.db import quote
from gapless.db.postgres import Connection, constant
from gapless.source.interface import OddKeyError
from gapless.source.plan import Plan
from gapless.source.postgres.catalog import native
from gapless.source.postgres.queue import as_column

# The leading columns of each index that can give rows in their plain order.
_INDEXES = """
    SELECT array_agg(attname::text ORDER BY place) FROM pg_index
    CROSS JOIN unnest(indkey::int2[], indclass::oid[], indcollation::oid[], indoption::int2[])
        WITH ORDINALITY AS part (number, class, collation_, options, place)
    JOIN pg_attribute ON attrelid = indrelid AND attnum = number AND attcollation = collation_
    JOIN pg_opclass AS c ON c.oid = class AND opcdefault JOIN pg_am AS am ON am.oid = opcmethod AND amname = 'btree'
    WHERE indrelid = $1 AND indisvalid AND indpred IS NULL AND options = 0 AND place <= $2
    GROUP BY indexrelid ORDER BY indexrelid
"""


def can_look_up(plan: Plan) -> bool:
    """A timetz is published in UTC, where it no longer equals itself."""
    types = [native(plan.table).native[column.name] for column in plan.layout.key]
    return bool(types) and not any(type_.published == "json" or type_.base == "timetz" for type_ in types)


def index_order(db: Connection, plan: Plan) -> list[str]:
    """The key's columns in the order of an index that starts with them. It is empty if there is none."""
    table, key = native(plan.table), plan.taps[0].columns
    if table.children or not can_look_up(plan):  # a table does not inherit indexes
        return []
    return next((columns for (columns,) in db.execute(_INDEXES, (table.oid, len(key))) if {*columns} == {*key}), [])


def key_values(plan: Plan, keys: list[bytes], order: list[str]) -> str:
    """A subquery for the values that these key-only bodies stand for."""
    if not can_look_up(plan):
        raise OddKeyError(plan.spec.table)
    typed = {}
    for column in plan.layout.key:
        text, type_ = quote(column.field), native(plan.table).native[column.name]
        if column.spelling:
            text = f"substr({text}, length({constant(column.spelling.prefix)}) + 1)"
        text = f"decode({text}, 'base64')" if type_.base == "bytea" else text
        typed[column.name] = as_column(text, plan.taps[0], column.name)
    array = constant(f"[{b','.join(keys).decode()}]")
    fields = ", ".join(f"{quote(column.field)} text" for column in plan.layout.key)
    return f"(SELECT {', '.join(typed[name] for name in order)} FROM json_to_recordset({array}) AS given ({fields}))"


def matching(plan: Plan, keys: list[bytes]) -> str:
    """The condition under which t0 has one of these keys."""
    # With =, the key is tested before `deleted_when` is, which may fail on another row.
    return f"({', '.join(plan.key)}) {'=' if len(keys) == 1 else 'IN'} {key_values(plan, keys, plan.taps[0].columns)}"


def following(plan: Plan, order: list[str], last: str, count: int) -> str:
    """The end of a query on t0, for the rows that follow a key-only body, or else for the first."""
    columns = ", ".join(f"t0.{quote(name)}" for name in order)
    after = f"({columns}) > {key_values(plan, [last.encode()], order)}" if last else "true"
    return f"WHERE {after} AND num_nulls({columns}) = 0 ORDER BY {columns} LIMIT {count:d}"
