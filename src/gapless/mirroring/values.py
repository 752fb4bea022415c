"""Which kind of column holds some JSON values exactly, and what they are in Python.

Each reader takes one page's worth of a column, both as a JSON array and value by value, and raises ValueError if
a value does not fit. Most do their work in a few calls into C.

    integer, boolean, text, bytes   int, bool, str, bytes
    float                           float, but the string "NaN"
    decimal                         its digits, as a string
    date, time, timestamp(tz)       the string
    any, json                       its JSON text; `any` holds only numbers and strings
"""

import datetime as dt
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw
from msgspec.json import decode, encode
from msgspec.structs import replace

from gapless.mirroring.columns import CopyColumn
from gapless.mirroring.nesting import unfolded

# The kinds that msgspec reads exactly by itself, with no check of ours.
PLAIN: dict[str, Any] = {"integer": Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)], "boolean": bool, "text": str}
NULL = Raw(b"null")

_DIGITS_OF_AN_INTEGER = 19  # of 64 bits
_BOOLEANS = {b"true", b"false", b"null"}
_AS_NUMBER = {b"true": Raw(b"1"), b"false": Raw(b"0")}
_NOT_FINITE = re.compile(rb'"(?:NaN|-?Infinity)"')
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')


def _plain(kind: Any, array: bytes, values: list[Raw]) -> list[Any]:
    return decode(array, type=list[kind | None])


def is_float(digits: str) -> bool:
    """Whether a number survives the trip to a float and back."""
    number, nearest = Decimal(digits), float(digits)
    if Decimal(repr(nearest)) == number:
        return True
    # Not every program prints a float in its fewest digits: PostgreSQL prints 1e23 as 9.999999999999999e+22.
    length = len(number.as_tuple().digits)
    return "e" in digits.lower() and length <= 17 and Decimal(f"{nearest:.{length - 1}e}") == number


def _floats(array: bytes, values: list[Raw]) -> list[Any]:
    """To check each number is slow, so that is done only if some are long and do not print again as they came."""
    floats = decode(array, type=list[float | Literal["NaN", "Infinity", "-Infinity"] | None])
    short = max(map(len, values)) <= 15 and b"e" not in array and b"E" not in array  # a float keeps any 15 digits
    if not short and encode(floats) != array:
        numbers = (str(raw, "ascii") for raw, value in zip(values, floats, strict=True) if type(value) is float)
        if not all(map(is_float, numbers)):
            raise ValueError
    if b"Infinity" in array:
        return [float(value) if value in ("Infinity", "-Infinity") else value for value in floats]
    return floats


def _decimals(array: bytes, values: list[Raw]) -> list[Any]:
    if _NOT_FINITE.sub(b"", array).translate(None, b"0123456789+-.eE,nul") != b"[]":
        raise ValueError
    numbers = array[1:-1].replace(b'"', b"").decode().split(",")
    if b"e" in array or b"E" in array:
        if re.search(rb"[eE][+-]?0*[1-9]\d{3}", array):  # written out, it would run to thousands of digits
            raise ValueError
        numbers = [number if number == "null" else f"{Decimal(number):f}" for number in numbers]
    return [None if number == "null" else number for number in numbers]


def _digits(column: CopyColumn, numbers: list[str | None]) -> tuple[int, int]:
    """The most digits before the point and after it, in these numbers and in those that the column holds."""
    text = ",".join(filter(None, numbers))
    whole = max(map(len, re.findall(r"(?<![.\d])\d+", text)), default=0)
    scale = max(map(len, re.findall(r"\.(\d+)", text)), default=0)
    if "N" in text or "I" in text:
        whole = 1000  # no fixed-point type holds NaN or an infinity
    held = (_DIGITS_OF_AN_INTEGER, 0) if column.used and column.kind == "integer" else column.digits
    return max(whole, held[0]), max(scale, held[1])


def _bytes(array: bytes, values: list[Raw]) -> list[Any]:
    blobs = decode(array, type=list[bytes | None])
    if encode(blobs) != encode(decode(array)):  # the text is not the usual base64 of these bytes, so it would be lost
        raise ValueError
    return blobs


def _temporal(kind: Any, allows_infinity: bool, array: bytes, values: list[Raw]) -> list[Any]:
    finite = re.sub(rb'"-?infinity"', b"null", array) if allows_infinity else array
    decode(finite, type=list[kind | None])
    if re.search(rb"\.\d{7}|[tz]|[+-](?:1[6-9]|2\d):\d\d\"", finite):  # fine by RFC 3339, but not by the engines
        raise ValueError
    return decode(array, type=list[str | None])


def _json(array: bytes, values: list[Raw]) -> list[Any]:
    return [None if value == NULL else unfolded(str(value, "utf-8")) for value in values]


def _scalars(array: bytes, values: list[Raw]) -> list[Any]:
    # Outside strings, these characters can only belong to an array, an object, true or false.
    if re.search(rb"[][{tf]", _STRING.sub(b"", array)[1:-1]):
        raise ValueError
    return _json(array, values)


_READERS: dict[str, Callable[[bytes, list[Raw]], list[Any]]] = {
    **{name: partial(_plain, kind) for name, kind in PLAIN.items()},
    "float": _floats,
    "decimal": _decimals,
    "bytes": _bytes,
    "date": partial(_temporal, dt.date, True),
    "time": partial(_temporal, Annotated[dt.time, Meta(tz=False)], False),
    "timestamp": partial(_temporal, Annotated[dt.datetime, Meta(tz=False)], True),
    "timestamptz": partial(_temporal, Annotated[dt.datetime, Meta(tz=True)], True),
    "any": _scalars,
    "json": _json,
}
# The kinds to try, in order: for a column that has held no value, and for one that has. "json" holds anything.
_FIRST_GUESSES = ("integer", "boolean", "text", "float", "decimal", "any")
_WIDER = {
    "integer": ("decimal", "any"),
    "float": ("decimal", "any"),
    "decimal": ("any",),
    "boolean": (),
    "any": (),
    "json": (),
}


def fit(column: CopyColumn, values: list[Raw]) -> tuple[CopyColumn, list[Any]]:
    """The column, widened as little as these values need, and the values. Raises ValueError if none can hold them."""
    if all(map(NULL.__eq__, values)):
        return column, [None] * len(values)
    others = _WIDER.get(column.kind, ("text", "any")) if column.used else _FIRST_GUESSES
    if column.declared == "boolean" and (column.kind != "boolean" or not _BOOLEANS.issuperset(map(bytes, values))):
        # MySQL and SQLite let such a column hold any number, and there true is 1. So it is in the copy.
        values = [_AS_NUMBER.get(bytes(value), value) for value in values]
        others = ("integer", *_WIDER["integer"]) if column.kind == "boolean" else others
    array = encode(values)
    for kind in filter(_READERS.__contains__, (column.kind, *others)):
        with suppress(ValueError, ArithmeticError, msgspec.DecodeError):
            read = _READERS[kind](array, values)
            digits = _digits(column, read) if kind == "decimal" else (0, 0)
            return replace(column, kind=kind, used=True, digits=digits), read
    return replace(column, kind="json", used=True, digits=(0, 0)), _json(array, values)
