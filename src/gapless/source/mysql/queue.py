"""The entries of a queue: how triggers write them, and how they are read and deleted.

Each tap has a queue of its own. LOCK TABLES also locks what a table's triggers write to, so one queue for all would
let a lock on one table stop the writes to every other.

An entry is the JSON array of a row's key or joining value, rendered as it is published. NULL stands for the whole
table. Ids say nothing about the order of commits, so a pass takes all that its snapshot shows, and deletes just those.
"""

from array import array
from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from tempfile import SpooledTemporaryFile

import msgspec
from msgspec import Raw

from gapless.config.spec import Column
from gapless.config.spelling import respell
from gapless.db import quote
from gapless.db.mysql import Row
from gapless.source.mysql.catalog import native
from gapless.source.mysql.rendering import json_of
from gapless.source.mysql.types import constant
from gapless.source.plan import Tap

# With more different entries than this, or more bytes of them, a pass rescans. That bounds its memory.
MOST_ENTRIES = 250_000
_MOST_BYTES = 2**24
_IDS_AT_ONCE = 2000

_decode = msgspec.json.Decoder(list[bool | int | float | str | None]).decode
_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode
_split = msgspec.json.Decoder(list[Raw]).decode


def columns(tap: Tap) -> list[str]:
    """Those that a tap's entries hold. There are none if rows cannot be looked up by them."""
    types = native(tap.relation).native
    return [] if any(types[column].kind in ("json", "json text", "geometry") for column in tap.columns) else tap.columns


def entry(tap: Tap, row: str) -> str:
    """The SQL for a row's entry. It gives the same whatever the session's time zone."""
    values = []
    for column in columns(tap):
        value, type_ = f"{row}.{quote(column)}", native(tap.relation).native[column]
        rendered = json_of(value, type_)
        if type_.kind == "timestamp":
            in_utc = f"(TIMESTAMP '1970-01-01 00:00:00' + INTERVAL UNIX_TIMESTAMP({value}) SECOND)"
            rendered = f"IF(UNIX_TIMESTAMP({value}), {json_of(in_utc, type_)}, {rendered})"  # else null, or zero
        values.append(rendered)
    separated = ", ',', ".join(values)
    return f"CONCAT('[', {separated}, ']')" if values else "NULL"


def is_usable(tap: Tap, entry: bytes | None) -> bool:
    """Whether rows can be looked up by it. One from an outdated trigger may have any shape."""
    try:
        return entry is not None and None not in _decode(entry) and bool(as_constant(tap, entry))
    except ValueError:
        return False


def as_constant(tap: Tap, entry: bytes) -> str:
    """SQL that equals the tap's columns, as a row."""
    types, values = native(tap.relation).native, []
    for column, value in zip(tap.columns, _decode_exactly(entry), strict=True):
        values.append(constant(b64decode(str(value)) if types[column].kind == "bytes" else value, types[column]))
    return f"({', '.join(values)})"


def as_body(key: Sequence[Column], entry: bytes) -> bytes:
    """A body that holds only the key's fields."""
    pairs = zip(key, _split(entry), strict=True)
    return msgspec.json.encode({c.field: Raw(respell(bytes(value), None, c.spelling)) for c, value in pairs})


class Taken:
    """The entries that a snapshot shows in one queue."""

    def __init__(self, name: str, rows: Iterable[Row]) -> None:
        self.name = name
        self.count = 0
        self.entries: set[bytes] = set()
        self.overflowed = False  # if so, `entries` has only some of them
        self._ids = SpooledTemporaryFile(2**20)  # noqa: SIM115
        size = 0
        for id_, entry in rows:
            self.count += 1
            self._ids.write(array("Q", [id_]))
            if not (self.overflowed or entry in self.entries):
                self.entries.add(entry)
                size += len(entry or b"")
                self.overflowed = len(self.entries) > MOST_ENTRIES or size > _MOST_BYTES

    def deletions(self) -> Iterator[str]:
        """Each looks its entries up by id. A scan or a range would wait for the application's open transactions."""
        self._ids.seek(0)
        while ids := array("Q", self._ids.read(8 * _IDS_AT_ONCE)):
            yield (
                f"DELETE entries FROM {quote(self.name)} AS entries FORCE INDEX (PRIMARY)"
                f" WHERE id IN ({','.join(map(str, ids))})"
            )

    def __del__(self) -> None:
        self._ids.close()
