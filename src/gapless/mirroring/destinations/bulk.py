"""Rows as the text that DuckDB and PostgreSQL take in bulk. A JSON encoder writes it far faster than their drivers."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.json import Encoder, decode, encode

from gapless.mirroring.columns import CopyColumn

CSV = r"FORMAT csv, NULL 'null', ESCAPE '\'"  # the options with which PostgreSQL's COPY reads `as_csv`
_RARE_ESCAPE = re.compile(rb"\\(?:[bf]|u00..)")


def as_csv(columns: Sequence[CopyColumn], values: Sequence[list[Any]]) -> bytes:
    """A JSON array without its brackets is a line of CSV, once only quotes and backslashes are escaped."""
    spelled = (
        [None if item is None else rf"\x{item.hex()}" for item in items]
        if column.kind == "bytes"
        else _with_infinities(column, items)
        for column, items in zip(columns, values, strict=True)
    )
    lines = Encoder().encode_lines(zip(*spelled, strict=True))[1:-2]
    lines = lines.replace(b"]\n[", b"\n")  # no string has a bare line break yet
    if b"\\" in lines:
        lines = lines.replace(rb"\\", b"\xff")  # which is never in UTF-8. Each backslash that is left starts an escape.
        for escape, character in ((rb"\n", b"\n"), (rb"\r", b"\r"), (rb"\t", b"\t")):
            lines = lines.replace(escape, character)
        lines = _RARE_ESCAPE.sub(lambda found: decode(b'"%b"' % found[0], type=str).encode(), lines)
        lines = lines.replace(b"\xff", rb"\\")
    return lines + b"\n"


def _with_infinities(column: CopyColumn, values: list[Any]) -> list[Any]:
    """JSON has no number for them, so a column that has any goes as text."""
    if column.kind == "float" and (math.inf in values or -math.inf in values):
        return [None if value is None else str(value) for value in values]
    return values


class Arrays:
    """For DuckDB: a JSON array for each column."""

    def __init__(self, columns: Sequence[CopyColumn], types: Iterable[str]) -> None:
        self._columns = columns
        self._types = list(types)
        self._parts: list[list[bytes]] = [[] for _ in columns]
        self.rows = self.size = 0

    def add(self, values: Sequence[list[Any]]) -> None:
        self.rows += len(values[0])
        for column, parts, items in zip(self._columns, self._parts, values, strict=True):
            parts.append(encode(_with_infinities(column, items))[1:-1])
            self.size += len(parts[-1])

    @property
    def parameters(self) -> list[str]:
        return [f"[{b','.join(parts).decode()}]" for parts in self._parts]

    @property
    def query(self) -> str:
        """Gives the rows back from the parameters."""
        selected = []
        for number, (column, type_) in enumerate(zip(self._columns, self._types, strict=True), 1):
            element = type_ if column.kind in ("integer", "float", "boolean") else "VARCHAR"
            value = f"unnest(from_json_strict(a{number}, '[\"{element}\"]'))"
            selected.append(f"from_base64({value})" if column.kind == "bytes" else value)
        # From a row and not as constants, which the planner would parse into values one by one.
        row = ", ".join(f"${number} AS a{number}" for number in range(1, len(selected) + 1))
        return f"SELECT {', '.join(selected)} FROM (SELECT {row})"
