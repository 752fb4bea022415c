"""The pieces of an OpenAPI description: schemas of rows, parameters and errors."""

import re
from collections.abc import Collection
from itertools import count
from typing import Any

from gapless.config.spec import Column, ColumnType, Layout

Json = dict[str, Any]

STRING: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
BOOLEAN: Json = {"type": "boolean"}
STRING_OR_NULL: Json = {"type": ["string", "null"]}

_NUMBER: Json = {"anyOf": [{"type": "number"}, {"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]}]}
# No `format` on dates and times: PostgreSQL's run from 4713 BC to "infinity".
_COLUMNS: dict[ColumnType, Json] = {
    "integer": INTEGER,
    "float": _NUMBER,
    "decimal": _NUMBER,
    "boolean": BOOLEAN,
    "text": STRING,
    "bytes": {**STRING, "contentEncoding": "base64"},
    "date": {**STRING, "description": "An ISO 8601 date."},
    "time": {**STRING, "description": "An ISO 8601 time."},
    "timestamp": {**STRING, "description": "An ISO 8601 date and time, with no zone."},
    "timestamptz": {**STRING, "description": "An ISO 8601 date and time in UTC."},
    "json": {},
    "any": {"type": ["string", "number"]},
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


class RowSchemas:
    """The forms that one table's rows take. They share what is nested. `not_null` names columns of the source."""

    def __init__(self, table: str, layout: Layout | None, not_null: Collection[str]) -> None:
        self._table = table
        self._columns = layout.columns if layout else []
        # No row is published with a null in its key, even where the database would allow that.
        self._key = {column.field: _column(table, column, nullable=False) for column in layout.key} if layout else {}
        self._live = {
            column.field: _column(table, column, nullable=bool(column.origin) or column.name not in not_null)
            for column in self._columns
        } | self._key

    def live(self, form: str = "", added: Json | None = None) -> Json:
        """`form` tells apart the schemas to which the styles have `added` their own fields."""
        return Named(f"{self._table} {form}", record(**self._live, **(added or {})))

    def partial(self, form: str, added: Json) -> Json:
        """It has the key, and perhaps no more."""
        return Named(f"{self._table} {form}", {**record(**self._live, **added), "required": [*self._key]})

    def tombstone(self, added: Json, *, whole: bool) -> Json:
        """A whole one may be older than a column, or than its NOT NULL. After an erasure it has only the key."""
        name = f"{self._table} tombstone"
        content = {column.field: _column(name, column, complete=False) for column in self._columns} if whole else {}
        schema = {**record(**self._key, **added), "properties": content | self._key | added}
        return Named(name, schema)

    def patch(self, writable: Collection[str]) -> Json:
        fields = [column.field for column in self._columns if column.name in writable and not column.origin]
        return Named(f"{self._table} patch", {**closed(), "properties": {field: self._live[field] for field in fields}})

    def bare_key(self) -> Json:
        """A composite key is an array."""
        first, *more = [*self._key.values()] or [{}]
        return array({}) if more else first


def _column(holder: str, column: Column, *, nullable: bool = True, complete: bool = True) -> Json:
    """`complete` says that nested objects have all their fields."""
    if column.shape == "values":
        return array(_column(holder, column.members[0]))
    if column.shape != "value":
        name = f"{holder} {column.field}"
        members = {member.field: _column(name, member, complete=complete) for member in column.members}
        nested = Named(name, record(**members) if complete else {"type": "object", "properties": members})
        return array(nested) if column.shape == "objects" else {"anyOf": [nested, {"type": "null"}]}
    schema = _COLUMNS[column.type]
    if column.spelling and column.spelling.prefix:
        # Not re.escape(), some of whose escapes are errors in the regular expressions of JSON Schema.
        schema = {**STRING, "pattern": "^" + re.sub(r"[][\\^$.*+?(){}|]", r"\\\g<0>", column.spelling.prefix)}
    return _or_null(schema) if nullable and schema else schema


def _or_null(schema: Json) -> Json:
    if "anyOf" in schema:
        return {"anyOf": [*schema["anyOf"], {"type": "null"}]}
    types = schema["type"]
    return {**schema, "type": [*([types] if isinstance(types, str) else types), "null"]}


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
