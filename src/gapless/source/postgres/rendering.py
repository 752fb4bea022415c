"""The SQL that turns PostgreSQL rows into JSON. The server renders, so no value passes through a driver's types."""

from collections.abc import Mapping, Sequence

from gapless.config.spec import MAX_CHILDREN, Column
from gapless.db import literal, quote
from gapless.source.plan import Nested, Plan, Scalar, Value
from gapless.source.postgres.catalog import NativeType

# Neither the role's nor the database's defaults may change how a value prints, or silently hide rows.
SETTINGS = {
    "TimeZone": "UTC",
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "extra_float_digits": "1",
    "standard_conforming_strings": "on",
    "row_security": "off",
    "bytea_output": "hex",
    "jit": "off",
    "cursor_tuple_fraction": "1",
}

_AS_THEY_ARE = {"int2", "int4", "int8", "float4", "float8", "numeric", "bool", "json", "jsonb", "text", "varchar"}
_AS_THEY_ARE |= {"date", "time", "timestamp", "bpchar"}
_REWRITTEN = {
    "timestamptz": "replace(to_json({}) #>> '{{}}', '+00:00', 'Z')",
    "timetz": "replace(({} AT TIME ZONE 'UTC')::text, '+00', 'Z')",
    "bytea": "translate(encode({}, 'base64'), chr(10), '')",
}


def _value(value: str, type_: NativeType) -> str:
    if type_.base in _AS_THEY_ARE:
        return value
    if type_.base == "timestamptz" and type_.is_array:  # of any shape, and arrays of a domain over arrays too
        return f"replace(to_json({value})::text, '+00:00', 'Z')::json"
    if type_.base not in _REWRITTEN or type_.arrays > 1:
        # format() prints as psql does, where a cast to text may not (an inet gains its mask).
        text = f"CASE WHEN num_nonnulls({value}) = 1 THEN format('%s', {value}) END"
        return f"({text})::text[]" if type_.is_array and type_.base != "box" else text
    if not type_.is_array:
        return _REWRITTEN[type_.base].format(value)
    # unnest() flattens, so the rewritten elements are poured back into a mould of the array's shape.
    mould = f"""regexp_replace(to_json({value})::text, '"[^"]*"|null', '%s', 'g')"""
    element = f"coalesce(to_json({_REWRITTEN[type_.base].format('element')})::text, 'null')"
    return f"format({mould}, VARIADIC ARRAY(SELECT {element} FROM unnest({value}) AS element))::json"


def select(plan: Plan, columns: Sequence[Column], owner: str, relation: str) -> str:
    """A query for the body and the owner of each row in `relation`, which has these columns under t0."""
    return (
        f"SELECT convert_to(row_to_json(rendered.*)::text, 'UTF8'), {owner_bytes(owner)}"
        f" FROM {relation} {_rendered(columns, plan.values)}"
    )


def owner_bytes(owner: str) -> str:
    return f"convert_to({owner}::text, 'UTF8')"


def _rendered(columns: Sequence[Column], values: Mapping[str, Value]) -> str:
    """Joins a row named `rendered`, whose columns are the published fields."""
    fields = []
    for column in columns:
        value = values[column.field]
        sql = _spelled(column, value) if isinstance(value, Scalar) else _nested(column, value)
        fields.append(f"{sql} AS {quote(column.field)}")
    return f"CROSS JOIN LATERAL (SELECT {', '.join(fields)}) AS rendered"


def _spelled(column: Column, scalar: Scalar) -> str:
    value = _value(scalar.sql, scalar.native)
    if not column.spelling:
        return value
    text = f"{value}::text" if column.spelling.type == "integer" else f"(to_json({value}) #>> '{{}}')"
    return f"{literal(column.spelling.prefix)}::text || {text}"


def _nested(column: Column, nested: Nested) -> str:
    """A subquery for the JSON of a parent, or of a list of children."""
    item = "to_json(rendered.value)" if column.shape == "values" else "row_to_json(rendered.*)"
    query = f"SELECT {item} FROM {nested.rows} {_rendered(column.members, nested.members)} WHERE {nested.condition}"
    if column.shape == "object":
        return f"({query})"
    order = [f"{by} {direction}" for by, direction in nested.order]
    if nested.has_ties:
        order.append(f'{item}::text COLLATE "C"')
    # Not json_agg(), which puts spaces between the items.
    return f"array_to_json(ARRAY({query} ORDER BY {', '.join(order)} LIMIT {MAX_CHILDREN + 1}))"
