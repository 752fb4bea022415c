"""The entries of the queues: how triggers write them, and how they are read and deleted.

An entry is the JSON array of a row's key or joining values, rendered as it is published, beside the number of its tap.
NULL stands for the whole table. Ids say nothing about the order of commits, so a pass takes all the entries that its
snapshot shows, and deletes just those.
"""

import struct
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from tempfile import SpooledTemporaryFile

import msgspec
from msgspec import Raw

from gapless.config.spec import Column
from gapless.config.spelling import respell
from gapless.db import quote
from gapless.db.mysql import Connection, backticked
from gapless.source.mysql import cap
from gapless.source.mysql.catalog import native
from gapless.source.mysql.rendering import json_of
from gapless.source.mysql.types import constant
from gapless.source.plan import Tap

# With more different entries than this, or more bytes of them, a pass rescans. That bounds its memory.
MOST_ENTRIES = 250_000
_MOST_BYTES = 2**24
_IDS_AT_ONCE = 2000
_PLACE = struct.Struct("HQ")  # of an entry: the number of its queue, and its id

_decode = msgspec.json.Decoder(list[bool | int | float | str | None]).decode
_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode
_split = msgspec.json.Decoder(list[Raw]).decode


def entries_in(queue: str) -> str:
    """For FROM. It leaves out the row that keeps a queue from being empty."""
    return f"{quote(queue)} WHERE id > 0"


def columns(tap: Tap) -> list[str]:
    """Those that a tap's entries hold. There are none if rows cannot be looked up by them."""
    types = native(tap.relation).native
    return [] if any(types[column].kind in ("json", "json text", "geometry") for column in tap.columns) else tap.columns


def entry(tap: Tap, row: str) -> str:
    """The SQL for a row's entry. It gives the same whatever the session's time zone."""
    values = []
    for column in columns(tap):
        value, type_ = f"{row}.{backticked(column)}", native(tap.relation).native[column]
        rendered = json_of(value, type_)
        if type_.kind == "timestamp":
            in_utc = f"(TIMESTAMP '1970-01-01 00:00:00' + INTERVAL UNIX_TIMESTAMP({value}) SECOND)"
            rendered = f"IF(UNIX_TIMESTAMP({value}), {json_of(in_utc, type_)}, {rendered})"  # else null, or zero
        if type_.may_have_twins:  # its text would find only one of them, so the other stands for the whole table
            found = f"CONVERT(CONVERT({value} USING utf8mb4) USING {type_.charset})"
            rendered = f"IF(CAST({found} AS BINARY) <=> CAST({value} AS BINARY), {rendered}, NULL)"
        values.append(rendered)
    separated = ", ',', ".join(values)
    return f"CONCAT('[', {separated}, ']')" if values else "NULL"


def has_null(entry: bytes) -> bool:
    try:
        return b"null" in entry and None in _decode(entry)
    except ValueError:
        return False


def is_usable(tap: Tap, entry: bytes | None) -> bool:
    """Whether rows can be looked up by it. One from an outdated trigger may have any shape."""
    try:
        return entry is not None and None not in _decode(entry) and bool(constants(tap, entry))
    except ValueError:
        return False


def constants(tap: Tap, entry: bytes) -> list[str]:
    types, values = native(tap.relation).native, []
    for column, value in zip(tap.columns, _decode_exactly(entry), strict=True):
        type_ = types[column]
        if type_.may_lose_characters and "?" in str(value):
            raise ValueError("it may stand for a byte that is no character, and would not find its row")
        if type_.kind in ("date", "datetime") and "-00" not in str(value):
            date.fromisoformat(str(value)[:10])  # MySQL can store 31 February, but refuses to look it up
        values.append(constant(b64decode(str(value)) if type_.kind == "bytes" else value, type_))
    return values


def matching(tap: Tap, entries: Iterable[bytes], names: Sequence[str] = ()) -> str:
    """The condition under which these columns, or else the tap's own in t0, hold one of these entries."""
    names = names or [f"t0.{quote(column)}" for column in tap.columns]
    if len(names) == 1:
        return f"{names[0]} IN ({', '.join(constants(tap, entry)[0] for entry in entries)})"
    # Not (a, b) IN (…), in which both servers compare some types wrongly, and miss rows.
    rows = (" AND ".join(map("{} = {}".format, names, constants(tap, entry))) for entry in entries)
    return f"({' OR '.join(rows)})"


def as_body(key: Sequence[Column], entry: bytes) -> bytes:
    """A body that holds only the key's fields."""
    pairs = zip(key, _split(entry), strict=True)
    return msgspec.json.encode({c.field: Raw(respell(bytes(value), None, c.spelling)) for c, value in pairs})


class Taken:
    """The entries that a snapshot shows in one table's queues."""

    def __init__(self, queues: Sequence[str], taps: int) -> None:
        self.entries: list[set[bytes]] = [set() for _ in range(taps)]
        self.count = 0
        self.has_whole_table = False
        self.overflowed = False  # if so, `entries` has only some of them
        self._queues = queues
        self._marks = defaultdict[str, dict[int, str]](dict)  # of each queue that was full: see `cap`
        self._places = SpooledTemporaryFile(2**20)  # noqa: SIM115

    def read(self, db: Connection) -> None:
        parts = (f"SELECT {n}, id, tap, entry FROM {entries_in(name)}" for n, name in enumerate(self._queues))
        different = size = 0
        for n, id_, tap, entry in db.stream(" UNION ALL ".join(parts)):
            self.count += 1
            if id_ <= cap.MARKS:
                self._marks[self._queues[n]][id_] = entry.decode()
                self.has_whole_table = True
                continue
            self._places.write(_PLACE.pack(n, id_))
            if entry is None or tap >= len(self.entries):
                self.has_whole_table = True
            elif not (self.overflowed or entry in self.entries[tap]):
                self.entries[tap].add(entry)
                different, size = different + 1, size + len(entry)
                self.overflowed = different > MOST_ENTRIES or size > _MOST_BYTES

    def deletions(self) -> Iterator[str]:
        """They look each entry up by a join. With IN, the server may scan, and wait for an open transaction's entry."""
        self._places.seek(0)
        while places := self._places.read(_PLACE.size * _IDS_AT_ONCE):
            by_queue = defaultdict(list)
            for n, id_ in _PLACE.iter_unpack(places):
                by_queue[self._queues[n]].append(id_)
            yield "; ".join(
                f"DELETE entries FROM JSON_TABLE('{ids}', '$[*]' COLUMNS (id bigint unsigned PATH '$')) AS taken"
                f" STRAIGHT_JOIN {quote(name)} AS entries FORCE INDEX (PRIMARY) ON entries.id = taken.id"
                for name, ids in by_queue.items()
            )
        yield from (cap.unmarking(name, marks) for name, marks in self._marks.items())

    def __del__(self) -> None:
        self._places.close()
