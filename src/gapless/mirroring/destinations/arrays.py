"""Rows on their way into DuckDB, as one JSON array for each column. It parses those far faster than it takes lists."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.json import encode

from gapless.mirroring.columns import CopyColumn


class Arrays:
    def __init__(self, columns: Sequence[CopyColumn], types: Iterable[str]) -> None:
        self._columns = columns
        self._types = list(types)
        self._parts: list[list[bytes]] = [[] for _ in columns]
        self.rows = self.size = 0

    def add(self, values: Sequence[list[Any]]) -> None:
        self.rows += len(values[0])
        for column, parts, items in zip(self._columns, self._parts, values, strict=True):
            if column.kind == "float" and (math.inf in items or -math.inf in items):  # which JSON has no number for
                items = [None if item is None else str(item) for item in items]
            parts.append(encode(items)[1:-1])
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
