"""Facets: the values that filters compare, as the store indexes them.

A table has one for each filter, then its date, then its rank (see `ranks.py`).
"""

import hashlib
import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw

from gapless.clock import LAST_SECOND, in_utc
from gapless.config.spec import ColumnType

_LONGEST = 80

# The first facet of a key-only tombstone, which matches every filter. No text has this byte.
ANY_VALUE = b"\xfe"


def facet(value: Any) -> bytes | None:
    """A value's text. Null matches no filter."""
    if value is None:
        return None
    text = value.encode() if type(value) is str else msgspec.json.encode(value)
    if type(value) is Raw:
        text = _plain(text)
    return text if len(text) <= _LONGEST else b"\xff" + hashlib.sha256(text).digest()


def wanted_facet(text: str, type_: ColumnType) -> bytes:
    """The facet of the rows that match a filter given as text."""
    if type_ == "boolean":
        text = {"true": "true", "1": "true", "false": "false", "0": "false"}.get(text.lower(), text)
    elif type_ in ("integer", "float", "decimal"):
        text = _plain(text.encode()).decode()
    elif type_ in ("timestamp", "timestamptz") and (utc := in_utc(text)):
        text = utc if type_ == "timestamp" else f"{utc}Z"
    return facet(text) or b""


def _plain(number: bytes) -> bytes:
    """One spelling for 1.50, 1.5 and 15e-1."""
    if re.fullmatch(rb"-?\d+(\.\d+)?[eE][+-]?\d{1,3}", number):
        number = format(Decimal(number.decode()), "f").encode()
    return number.rstrip(b"0").rstrip(b".") if re.fullmatch(rb"-?\d+\.\d+", number) else number


def date_facet(value: Any) -> bytes | None:
    """YYYY-MM-DD, from an ISO 8601 date or timestamp, or from Unix seconds."""
    if type(value) is int and 0 <= value <= LAST_SECOND:
        return datetime.fromtimestamp(value, UTC).date().isoformat().encode()
    return value[:10].encode() if type(value) is str else None
