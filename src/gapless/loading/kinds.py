"""The types of column that a load tells apart, and a table as a load sees it."""

import unicodedata
from dataclasses import dataclass
from enum import StrEnum

from gapless.source.plan import ForeignKey


class Kind(StrEnum):
    """In order of width: a column that holds values of two kinds takes the later one."""

    BOOLEAN = "boolean"
    INTEGER = "integer"
    DECIMAL = "decimal"
    FLOAT = "float"
    DATE = "date"
    TIMESTAMP = "timestamp"
    TIMESTAMPTZ = "timestamptz"
    JSON = "json"
    BYTES = "bytes"
    TEXT = "text"


NUMBERS = (Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT)
MOMENTS = (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
INT64 = range(-(2**63), 2**63)


@dataclass(frozen=True)
class TargetColumn:
    name: str
    declared: str  # its type in the source's own SQL
    kind: Kind | None  # None if it takes any value
    required: bool = False
    generated: bool = False
    places: int | None = None  # past these decimal places, the source would round
    is_single: bool = False  # a float of 32 bits
    makes_numbers: bool = False  # the source stores text that looks like a number as that number


@dataclass(frozen=True)
class TargetTable:
    columns: tuple[TargetColumn, ...]
    key: tuple[str, ...]
    references: tuple[ForeignKey, ...] = ()  # each names its parent as SQL
    strict: bool = False  # SQLite's STRICT, which allows few types


def fold(name: str) -> str:
    """What is left of a column's name when case, spacing and the encoding of accents are set aside."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())
