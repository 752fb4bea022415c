"""The body of a PATCH: its limits, and whether its values suit their columns."""

import re
from base64 import b64decode
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate
from typing import Any

import msgspec
from starlette.requests import Request

from gapless.api.request.body import read_body
from gapless.api.request.errors import ApiError, bad_parameter
from gapless.clock import in_utc
from gapless.config import Table
from gapless.config.spec import ColumnType, Layout
from gapless.config.spelling import to_source

MAX_BODY = 2**20
MAX_DEPTH = 64

decode = msgspec.json.Decoder(float_hook=Decimal).decode

_TOKENS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([][{}])', re.DOTALL)  # a string, or a bracket outside of one

_NUMBER = (int, Decimal), "a number"
_ACCEPTED: dict[ColumnType, tuple[tuple[type, ...], str]] = {
    "integer": ((int,), "an integer"),
    "float": _NUMBER,
    "decimal": _NUMBER,
    "boolean": ((bool,), "true or false"),
    "json": ((dict, list, str, int, Decimal, bool), "JSON"),
    "any": ((str, int, Decimal), "a string or a number"),
}


async def read_document(request: Request) -> dict[str, Any]:
    body = await read_body(request, MAX_BODY)
    brackets = b"".join(_TOKENS.findall(body))
    if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_DEPTH:
        raise ApiError(400, "invalid_request", f"The body is nested more than {MAX_DEPTH} levels deep.")
    with suppress(ValueError, ArithmeticError):
        if isinstance(document := decode(body), dict):
            return document
    raise ApiError(400, "invalid_request", "The body must be a JSON object of the columns to change.")


def values_for(document: dict[str, Any], table: Table, layout: Layout) -> dict[str, Any]:
    """The new values, under the source's names for their columns."""
    allowed = table.watermark.writable if table.watermark else []
    writable = {c.field: c for c in layout.columns if c.name in allowed and not c.origin and c not in layout.key}
    values = {}
    for field, value in document.items():
        if field not in writable:
            raise bad_parameter(field, f"Not a writable field. These are: {', '.join(writable) or 'none'}.")
        column = writable[field]
        try:
            value = to_source(column, value)
        except ValueError as error:
            raise bad_parameter(field, str(error)) from None
        values[column.name] = _value(field, value, column.source_type)
    return values


def _value(field: str, value: Any, type_: ColumnType) -> Any:
    if type_ in ("float", "decimal") and value in ("NaN", "Infinity", "-Infinity"):
        return Decimal(value)
    kinds, description = _ACCEPTED.get(type_, ((str,), "a string"))
    if value is not None and type(value) not in kinds:
        raise bad_parameter(field, f"Must be {description}.")
    if type_ == "timestamp" and value is not None:  # the database would drop an offset, not convert it
        return in_utc(value) or value
    try:
        return b64decode(value, validate=True) if type_ == "bytes" and value is not None else value
    except ValueError:
        raise bad_parameter(field, "Must be base64.") from None
