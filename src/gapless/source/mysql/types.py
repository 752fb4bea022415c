"""MySQL's types: what each is published as, and how a published value is written in SQL."""

import sys
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from gapless.clock import in_utc
from gapless.config.spec import ColumnType
from gapless.db import literal

_KINDS = {
    **dict.fromkeys(("tinyint", "smallint", "mediumint", "int", "bigint", "year"), "integer"),
    **dict.fromkeys(("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob", "vector"), "bytes"),
    **dict.fromkeys(("geometry", "point", "linestring", "polygon", "geometrycollection"), "geometry"),
    **dict.fromkeys(("multipoint", "multilinestring", "multipolygon", "geomcollection"), "geometry"),
    **{name: name for name in ("bit", "decimal", "float", "double", "date", "time", "datetime", "timestamp", "json")},
}
_PUBLISHED: dict[str, ColumnType] = {
    "integer": "integer",
    "bit": "integer",
    "boolean": "boolean",
    "decimal": "decimal",
    "float": "float",
    "double": "float",
    "text": "text",
    "geometry": "text",
    "bytes": "bytes",
    "date": "date",
    "time": "time",
    "datetime": "timestamp",
    "timestamp": "timestamptz",
    "json": "json",
    "json text": "json",  # which the server has not checked, or not strictly. MariaDB has no other JSON.
}
# As in MariaDB, GeoJSON and PostGIS. MySQL would go by the reference system, where latitude often comes first.
LONGITUDE_FIRST = "/*!80000 , 'axis-order=long-lat' */"
_LARGEST_FLOAT = 3.4028234663852886e38
_MOST_DIGITS = 100  # more than a DECIMAL has

_encode = msgspec.json.Encoder(decimal_format="number").encode


class NativeType(NamedTuple):
    kind: str  # a key of _PUBLISHED
    has_fraction: bool = False  # of a second
    declared: str = ""  # all that shapes a column's values
    generated: bool = False
    charset: str = ""

    @property
    def published(self) -> ColumnType:
        return _PUBLISHED[self.kind]

    @property
    def is_number(self) -> bool:
        return self.published in ("integer", "boolean", "decimal", "float")

    @property
    def may_lose_characters(self) -> bool:
        """Whether its character set has bytes that are published as "?"."""
        return not (self.charset or "utf").startswith(("utf", "ucs", "latin1"))

    @property
    def may_have_twins(self) -> bool:
        """Whether two values may be published as one text. In cp932, for one, some characters have two codes."""
        return self.may_lose_characters and self.charset != "ascii"


def column_type(name: str, declared: str, collation: str | None, expression: str, *, holds_json: bool) -> NativeType:
    kind = "boolean" if declared == "tinyint(1)" else _KINDS.get(name, "text")
    return NativeType(
        "json text" if holds_json and kind == "text" else kind,
        has_fraction=kind in ("time", "datetime", "timestamp") and "(" in declared,
        declared=f"{declared} {collation} {expression}",
        generated=bool(expression),
        charset=(collation or "").partition("_")[0],
    )


def constant(value: Any, type_: NativeType) -> str:
    """SQL for a value as JSON gives it, with fractions as Decimal and bytes decoded. Raises ValueError for a misfit.

    It always has the column's own kind of type. MySQL would compare text with a number by reading it as one.
    """
    if value is None:
        return "NULL"
    if type_.is_number:
        return _number(value, type_)
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    text = _encode(value).decode() if type_.published == "json" else str(value)
    if type_.kind in ("datetime", "timestamp"):
        text = in_utc(text) or text
    return geometry(text) if type_.kind == "geometry" else literal(text)


def geometry(text: str, srid: str = "0") -> str:
    return f"ST_GeomFromText({literal(text)}, {srid} {LONGITUDE_FIRST})"


def _number(value: Any, type_: NativeType) -> str:
    try:
        number = Decimal(value)
    except (ArithmeticError, TypeError):
        raise ValueError("not a number") from None
    if not number.is_finite():
        raise ValueError("MySQL has no such number")
    if type_.published == "float":
        if number.copy_abs() > (_LARGEST_FLOAT if type_.kind == "float" else sys.float_info.max):
            raise ValueError("too large")
        return f"CAST({number:e} AS FLOAT)" if type_.kind == "float" else f"{number:e}"
    if abs(number.adjusted()) > _MOST_DIGITS:
        raise ValueError("too many digits")
    return f"{number:f}"
