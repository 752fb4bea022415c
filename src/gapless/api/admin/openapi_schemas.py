"""The pieces of an OpenAPI description: schemas of rows, parameters and errors."""

import re
from collections.abc import Iterable
from itertools import count
from typing import Any

from gapless.config.spec import Column, ColumnType

Json = dict[str, Any]

STRING: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
BOOLEAN: Json = {"type": "boolean"}
STRING_OR_NULL: Json = {"type": ["string", "null"]}

_NUMBER: Json = {"anyOf": [{"type": ["number", "null"]}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}
# No `format` on dates and times: PostgreSQL's run from 4713 BC to "infinity".
_COLUMNS: dict[ColumnType, Json] = {
    "integer": {"type": ["integer", "null"]},
    "float": _NUMBER,
    "decimal": _NUMBER,
    "boolean": {"type": ["boolean", "null"]},
    "text": STRING_OR_NULL,
    "bytes": {**STRING_OR_NULL, "contentEncoding": "base64"},
    "date": {**STRING_OR_NULL, "description": "An ISO 8601 date."},
    "time": {**STRING_OR_NULL, "description": "An ISO 8601 time."},
    "timestamp": {**STRING_OR_NULL, "description": "An ISO 8601 date and time, with no zone."},
    "timestamptz": {**STRING_OR_NULL, "description": "An ISO 8601 date and time in UTC."},
    "json": {},
    "any": {"type": ["string", "number", "null"]},
}


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def closed(*required: str, **properties: Json) -> Json:
    """For a request's body, which may have no other fields."""
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def array(items: Json) -> Json:
    return {"type": "array", "items": items}


class Named(dict[str, Any]):
    """A schema that `name_schemas` will move into the components. A generated client makes a class of each."""

    def __init__(self, name: str, schema: Json) -> None:
        super().__init__(schema)
        words = re.findall(r"[A-Za-z0-9]+", name)
        self.name = "".join(word[0].upper() + word[1:] for word in words) or "Row"


def row(table: str, columns: Iterable[Column], added: Json | None = None, *, form: str = "") -> Json:
    """The columns are not required: a tombstone may predate some of them.

    `form` tells apart the schemas of one table, to which each style adds its own fields. They share what is nested.
    """
    properties = {column.field: _column(table, column) for column in columns}
    schema = {"type": "object", "properties": {**properties, **(added or {})}, "required": list(added or ())}
    return Named(f"{table} {form}", schema)


def patch(table: str, writable: Iterable[Column]) -> Json:
    return Named(f"{table} patch", {**row(table, writable), "additionalProperties": False})


def _column(holder: str, column: Column) -> Json:
    if column.shape == "values":
        return array(_column(holder, column.members[0]))
    if column.shape != "value":
        nested = row(f"{holder} {column.field}", column.members)
        return array(nested) if column.shape == "objects" else {"anyOf": [nested, {"type": "null"}]}
    if column.spelling and column.spelling.prefix:
        # Not re.escape(), some of whose escapes are errors in the regular expressions of JSON Schema.
        return {**STRING_OR_NULL, "pattern": "^" + re.sub(r"[][\\^$.*+?(){}|]", r"\\\g<0>", column.spelling.prefix)}
    return _COLUMNS[column.type]


def name_schemas(paths: Json) -> tuple[Json, Json]:
    """The paths with a reference in the place of each row and nested object, and the schemas that those refer to."""
    schemas = {name: schema for name, (_, schema) in ERRORS.items()}

    def refer(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return list(map(refer, part))
        if not isinstance(part, dict):
            return part
        schema = {key: refer(value) for key, value in part.items()}
        if not isinstance(part, Named):
            return schema
        names = (f"{part.name}{n if n > 1 else ''}" for n in count(1))  # order_lines and orders.lines are two things
        name = next(name for name in names if schemas.setdefault(name, schema) == schema)
        return {"$ref": f"#/components/schemas/{name}"}

    return refer(paths), schemas


def parameter(name: str, description: str, schema: Json = STRING, *, required: bool = False) -> Json:
    return {"name": name, "in": "query", "description": description, "schema": schema, "required": required}


def limit(default: int, most: int | None) -> Json:
    schema = {"type": "integer", "minimum": 1, "default": default, **({"maximum": most} if most else {})}
    return parameter("limit", "The most rows on a page.", schema)


def _error(**more: Json) -> Json:
    return {**record(code=STRING, message=STRING), "properties": {"code": STRING, "message": STRING, **more}}


META = record(request_id=STRING)

# For each way of wording errors: the media type and the schema.
ERRORS: dict[str, tuple[str, Json]] = {
    "Problem": (
        "application/problem+json",
        record(type=STRING, title=STRING, status=INTEGER, detail=STRING, instance=STRING),
    ),
    "WatermarkError": ("application/json", record(error=_error(param=STRING))),
    "PositionError": ("application/json", record(error=_error(), meta=META)),
}
