"""What a feed may know of its table in the copy: the checkpoint, and which rows were last changed when."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from msgspec.json import Decoder

from gapless.db import quote
from gapless.errors import GaplessError, nearest
from gapless.mirroring.copies import Copy

_KEY = Decoder(float_hook=Decimal)


@dataclass(frozen=True)
class Held:
    checkpoint: Any  # that this run starts from
    _copy: Copy
    _begin: Callable[[], None]  # a transaction, unless one is open

    @property
    def is_filtered(self) -> bool:
        """Whether the user's filters leave rows out, so that the copy's counts cannot be the server's."""
        return bool(self._copy.offer.recipe.filters)

    def by_time(self, field: str, per_second: int = 1) -> "ByTime":
        """`field` holds times in ISO 8601, or numbers that count `per_second` from 1970."""
        return ByTime(self._copy, self._begin, field, per_second)


@dataclass(frozen=True)
class ByTime:
    """The committed rows whose time is from `low` to `high`, both included, in Unix seconds.

    Unless a run reads every row, each page that has a checkpoint is committed before the feed goes on.
    """

    _copy: Copy
    _begin: Callable[[], None]
    _field: str
    _per_second: int

    def count(self, low: float, high: float) -> int:
        counted = self._select("count(*)", low, high)
        return int(counted[0][0]) if counted else 0

    def time_at(self, place: int, low: float, high: float) -> float | None:
        """The time of the row that has `place` others before it."""
        found = self._select("_gapless_time", low, high, f"ORDER BY 1 LIMIT 1 OFFSET {place}")
        return float(found[0][0]) if found else None

    def keys(self, low: float, high: float) -> list[Any]:
        """As a page's `deleted` takes them. A key of several fields is a tuple."""
        copy = self._copy
        key = ", ".join(copy.destination.as_json(column, quote(column.name)) for column in copy.held.key_columns)
        rows = (tuple(map(_KEY.decode, row)) for row in self._select(key, low, high))
        return [row[0] if len(row) == 1 else row for row in rows]

    def _select(self, what: str, low: float, high: float, order: str = "") -> list[tuple[Any, ...]]:
        copy, columns = self._copy, self._copy.held.by_field
        self._begin()
        if copy.is_new or not copy.destination.query(f"SELECT 1 FROM {copy.rows} AS t LIMIT 1"):
            return []
        if (column := columns.get(self._field)) is None:
            raise GaplessError(f"The rows have no field {self._field!r}.", nearest(self._field, columns))
        if column.kind in ("integer", "float", "decimal"):
            seconds = f"CAST({quote(column.name)} AS double precision) / {self._per_second}"
        elif column.kind in ("text", "unknown"):
            seconds = copy.destination.unix_seconds(quote(column.name))
        else:
            raise GaplessError(f"The field {self._field!r} holds neither times nor numbers alone.")
        timed = f"(SELECT t.*, {seconds} AS _gapless_time FROM {copy.rows} AS t) AS timed"
        within = "_gapless_time BETWEEN CAST($1 AS double precision) AND CAST($2 AS double precision)"
        return copy.destination.query(f"SELECT {what} FROM {timed} WHERE {within} {order}", float(low), float(high))
