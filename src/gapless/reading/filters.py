"""Whether a filter's value can be one of its column's, as rows spell them."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from decimal import Decimal

from gapless.clock import parse_timestamp
from gapless.config.spec import Column, ColumnType

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_TIME = re.compile(r"-?[0-9]{2,3}:[0-5][0-9]:[0-5][0-9](\.[0-9]+)?([+-][0-9:]+)?")
_BASE64 = re.compile(r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")
# What databases hold beyond Python's calendar: no end, a year before 1 or after 9999, and MySQL's zeros.
_ODD_DATE = re.compile(r"-?infinity|[0-9]{4}-.* BC|([0-9]{5,}-..-..|0000-..-..|[0-9]{4}-(00-..|..-00))(T.*)?")


def _is_integer(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) and Decimal(text) == Decimal(text).to_integral_value()


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) or text in ("NaN", "Infinity", "-Infinity")


def _is_date(text: str) -> bool:
    with suppress(ValueError):
        return date.fromisoformat(text).isoformat() == text
    return bool(_ODD_DATE.fullmatch(text))


def _is_timestamp(text: str) -> bool:
    return parse_timestamp(text) is not None or bool(_ODD_DATE.fullmatch(text))


# Any text can be a value of the other types.
_FORMS: dict[ColumnType, tuple[Callable[[str], object], str]] = {
    "integer": (_is_integer, "one integer"),
    "float": (_is_number, "one number"),
    "decimal": (_is_number, "one number"),
    "boolean": (lambda text: text.lower() in ("true", "false", "1", "0"), "true or false"),
    "bytes": (_BASE64.fullmatch, "base64"),
    "date": (_is_date, "a date like 2030-01-31"),
    "time": (_TIME.fullmatch, "a time like 12:00:00"),
    "timestamp": (_is_timestamp, "a timestamp like 2030-01-31T12:00:00"),
    "timestamptz": (_is_timestamp, "a timestamp like 2030-01-31T12:00:00Z"),
}


def objection(text: str, column: Column, *, booleans_are_integers: bool) -> str | None:
    """What the value should have been, if no row can have it. In MySQL and SQLite, a boolean column may hold a 2."""
    if booleans_are_integers and column.type == "boolean" and _is_integer(text):
        return None
    prefix = column.spelling.prefix if column.spelling else ""
    fits, form = _FORMS.get(column.source_type, (None, "its value"))
    if text.startswith(prefix) and (not fits or fits(text.removeprefix(prefix))):
        return None
    return f"Must be {prefix!r} and then {form}." if prefix else f"Must be {form}."
