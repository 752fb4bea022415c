"""Turns the messages of `pgoutput`, in version 1 of its protocol, into the keys that each transaction wrote."""

from collections.abc import Callable, Collection
from struct import Struct
from typing import NamedTuple

import msgspec

MOST_BYTES = 2**24  # for the keys of one transaction
_PER_VALUE = 48  # about how many more bytes Python needs to hold one

_UINT32, _UINT64 = Struct(">I").unpack_from, Struct(">Q").unpack_from
_BEGIN, _COMMIT, _RELATION, _TRUNCATE, _INSERT, _UPDATE, _DELETE = b"BCRTIUD"
_NEW_ROW, _TEXT, _UNCHANGED, _FULL_IDENTITY = b"Ntuf"


class Written(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The rows that one transaction inserted, updated or deleted in one table."""

    xid: int  # the low 32 bits
    table: int  # its oid
    columns: tuple[str, ...] = ()  # of the key. If there are none, the rows are not known.
    values: bytes = b""  # of each key in turn, as text, with a zero byte between any two


class _Table(NamedTuple):
    columns: tuple[str, ...]  # of the key
    is_key: list[bool]  # for each column
    up_to_key: list[bool]  # the same, without those that follow the key's last


class Decoder:
    """`primary_key` gives a table's. The log does not name it if the table has REPLICA IDENTITY FULL."""

    def __init__(self, primary_key: Callable[[int], Collection[str]]) -> None:
        self.position = 0  # the end of the last commit
        self.committed_at = 0  # when the newest transaction did, in the protocol's microseconds
        self._primary_key = primary_key
        self._tables: dict[int, _Table] = {}
        self._committed: list[Written] = []
        # Of the transaction that is arriving:
        self._xid = 0
        self._values: dict[int, list[bytes] | None] = {}  # None for a table whose rows are not known
        self._size = 0

    def take(self) -> list[Written]:
        """What has been committed since the last call."""
        committed, self._committed = self._committed, []
        return committed

    def feed(self, message: bytes) -> None:
        kind = message[0]
        if kind in (_UPDATE, _INSERT, _DELETE):
            self._row(kind, message)
        elif kind == _BEGIN:
            self.committed_at, self._xid = _UINT64(message, 9)[0], _UINT32(message, 17)[0]
        elif kind == _COMMIT:
            self._commit()
            self.position = _UINT64(message, 10)[0]
        elif kind == _RELATION:
            self._relation(message)
        elif kind == _TRUNCATE:
            for place in range(6, len(message), 4):
                self._values[_UINT32(message, place)[0]] = None

    def _row(self, kind: int, message: bytes) -> None:
        [oid] = _UINT32(message, 1)
        values = self._values.setdefault(oid, [])
        if values is None:
            return
        # The usual row has one key, in its first column. This takes half the time, and a pass waits for the last row.
        if len(self._tables[oid].up_to_key) == 1 and message[5] == _NEW_ROW and message[8] == _TEXT:
            [length] = _UINT32(message, 9)
            values.append(message[13 : 13 + length])
            self._size += length + _PER_VALUE
        else:
            self._any_row(kind, message, oid, values)
        if self._size > MOST_BYTES:
            self._forget_largest()

    def _any_row(self, kind: int, message: bytes, oid: int, values: list[bytes]) -> None:
        table = self._tables[oid]
        if kind == _UPDATE and message[5] != _NEW_ROW:  # the old key comes first, if it changed or is stored apart
            old, end = _key(message, 8, table.is_key)
            key, _ = _key(message, end + 3, table.up_to_key, old)
            key = key if key == old else old + key
        else:
            key, _ = _key(message, 8, table.up_to_key)
        if not key or None in key:
            self._values[oid] = None
            return
        for value in key:
            assert value is not None
            values.append(value)
            self._size += len(value) + _PER_VALUE

    def _forget_largest(self) -> None:
        sizes = {oid: sum(map(len, held)) + _PER_VALUE * len(held) for oid, held in self._values.items() if held}
        while sum(sizes.values()) > MOST_BYTES // 2:
            largest = max(sizes, key=sizes.__getitem__)
            self._values[largest] = None
            del sizes[largest]
        self._size = sum(sizes.values())

    def _commit(self) -> None:
        for oid, values in self._values.items():
            if values is None:
                self._committed.append(Written(self._xid, oid))
            else:
                self._committed.append(Written(self._xid, oid, self._tables[oid].columns, b"\0".join(values)))
        self._values, self._size = {}, 0

    def _relation(self, message: bytes) -> None:
        """It comes before a table's first row, and again after any change to its definition."""
        [oid] = _UINT32(message, 1)
        _schema, _name, rest = message[5:].split(b"\0", 2)
        flagged, place = {}, 3
        while place < len(rest):
            end = rest.index(0, place + 1)
            flagged[rest[place + 1 : end].decode()] = bool(rest[place] & 1)
            place = end + 9  # past its type
        key = self._primary_key(oid) if rest[0] == _FULL_IDENTITY else [name for name in flagged if flagged[name]]
        columns, is_key = tuple(name for name in flagged if name in key), [name in key for name in flagged]
        if self._values.get(oid) and self._tables[oid].columns != columns:
            self._values[oid] = None
        self._tables[oid] = _Table(columns, is_key, is_key[: [*flagged].index(columns[-1]) + 1] if columns else [])


def _key(
    message: bytes, place: int, is_key: list[bool], old: list[bytes | None] | None = None
) -> tuple[list[bytes | None], int]:
    """The key in the row whose first column is at this place, and the place after the last column that was read."""
    key: list[bytes | None] = []
    for is_wanted in is_key:
        kind = message[place]
        if kind == _TEXT:
            start = place + 5
            place = start + _UINT32(message, place + 1)[0]
            if is_wanted:
                key.append(message[start:place])
        else:
            place += 1
            if is_wanted:
                key.append(old[len(key)] if old and kind == _UNCHANGED else None)
    return key, place
