"""Writes one row of a PostgreSQL table, for PATCH."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from gapless.db import quote
from gapless.db.postgres import Connection
from gapless.source.plan import Plan
from gapless.source.postgres import rendering
from gapless.source.postgres.catalog import native

_encode = msgspec.json.Encoder(decimal_format="number").encode


def update_row(
    db: Connection, plan: Plan, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any]
) -> bytes | None:
    key_values = dict(zip(plan.taps[0].columns, key, strict=True))
    where = f"WHERE ({', '.join(plan.taps[0].finds)}) = ({_typed(plan, key_values, '$1')})"
    parameters = [_json(key_values)]
    owners = db.execute(
        f"SELECT convert_to({plan.owner}::text, 'UTF8') FROM {plan.joined} {where} FOR NO KEY UPDATE OF t0", parameters
    ).fetchall()
    if len(owners) != 1 or owner not in (None, owners[0][0]):
        return None
    table = f"{plan.table.sql} AS t0"
    if values:
        assignment = f"({', '.join(map(quote, values))}) = ({_typed(plan, values, '$2')})"
        db.execute(f"UPDATE {table} SET {assignment} {where}", [*parameters, _json(values)])
    written = db.execute(f"{rendering.select(plan, plan.layout.columns, 'NULL', table)} {where}", parameters).fetchone()
    return written[0] if written else None


def _typed(plan: Plan, values: Mapping[str, Any], parameter: str) -> str:
    """A query for one row of these values, which PostgreSQL reads from JSON as it would read their columns."""
    types = native(plan.table).native
    columns = ", ".join(f"{quote(column)} {types[column].declared}" for column in values)
    return f"SELECT * FROM json_to_record({parameter}::json) AS given ({columns})"


def _json(values: Mapping[str, Any]) -> str:
    def readable(value: Any) -> Any:
        if isinstance(value, bytes):
            return f"\\x{value.hex()}"
        return str(value) if isinstance(value, Decimal) and not value.is_finite() else value

    return _encode({column: readable(value) for column, value in values.items()}).decode()
