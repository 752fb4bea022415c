"""A row's rank: bytes that sort as a feed's `list_order` does, and then as the key. It is the row's last facet."""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec import Raw

from gapless.config.spec import Column
from gapless.config.spelling import to_source
from gapless.store.row_keys import encode_key, encode_part

LONGEST = 200  # bytes of a value that count, since PostgreSQL limits the size of an index entry

_VALUE, _NULL = b"\x01", b"\x02"  # so nulls come last in both directions
_LEAST = b"\x01"  # below the first byte of every encoded value
_END = b"\x01"  # below whatever makes a value longer. Without it, inverting would not put "ab" before "a".
_INVERTED = bytes(range(255, -1, -1))
_DATED = re.compile(r"(\d+)(-.*?)Z?( BC)?")


class RankScope(NamedTuple):
    """The rows that one index puts in order. There is one for each way to list, so no page skips over many rows."""

    owned: bool  # whether it is within one owner
    filter: int | None  # the facet that it is within, if any

    @property
    def name(self) -> str:
        return f"ranks{'_owner' if self.owned else ''}{'' if self.filter is None else f'_f{self.filter}'}"


def rank_scopes(filters: int | None) -> list[RankScope]:
    """For a table with so many filters, or None if it has no rank."""
    return [] if filters is None else [RankScope(owned, n) for owned in (False, True) for n in (None, *range(filters))]


def rank(value: Any, key: bytes, column: Column, *, descending: bool) -> bytes:
    """The value is as `decode_json` gives it."""
    if value is None:
        return _NULL + key
    ordered = (_in_order(value, column) + _END)[:LONGEST]
    return _VALUE + (ordered.translate(_INVERTED) if descending else ordered) + key


def _in_order(value: Any, column: Column) -> bytes:
    with suppress(ValueError):  # a tombstone's key keeps the spelling that it had
        value = to_source(column, value)  # so that "txn_9" comes before "txn_10"
    if isinstance(value, Raw | Decimal):
        number = Decimal(bytes(value).decode()) if isinstance(value, Raw) else value
        whole, _, fraction = format(number, "f").partition(".")
        fraction = fraction.rstrip("0")  # 1.50 and 1.5 are a tie
        return encode_part(Raw(f"{whole}.{fraction}") if fraction else int(number))
    if column.source_type != "text" and value in ("-Infinity", "-infinity"):
        return _LEAST
    if column.source_type in ("date", "timestamp", "timestamptz") and (parts := _DATED.fullmatch(str(value))):
        # Without the Z, which would put a whole second after its own fractions.
        return encode_key([-int(parts[1]) if parts[3] else int(parts[1]), parts[2]])
    return encode_part(value)
