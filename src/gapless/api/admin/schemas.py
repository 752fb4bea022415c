"""The pieces of an OpenAPI description: schemas of rows, parameters and errors."""

from collections.abc import Iterable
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


def array(items: Json) -> Json:
    return {"type": "array", "items": items}


def row(columns: Iterable[Column], added: Json | None = None) -> Json:
    """The columns are not required: a tombstone may predate some of them."""
    properties = {column.field: _COLUMNS[column.type] for column in columns}
    return {"type": "object", "properties": {**properties, **(added or {})}, "required": list(added or ())}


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
