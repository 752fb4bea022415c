"""The keys that one unbroken stream has brought, kept in memory until every table's bookmark is past them.

Each has its transaction's id, so two snapshots say exactly which were committed between them. The order of the log does
not: a commit is streamed a moment before snapshots see it.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from gapless.source.postgres.log.decoding import Written
from gapless.source.postgres.log.stream import News

MOST_BYTES = 2**25
_PER_ENTRY = 160  # about how many bytes Python needs to hold one, besides its values


class Seen(NamedTuple):
    """The transactions that a snapshot sees."""

    first_unseen: int  # it sees none from this on
    still_open: frozenset[int] = frozenset()

    @classmethod
    def parse(cls, snapshot: str) -> Self:
        _, first_unseen, still_open = snapshot.split(":")
        return cls(int(first_unseen), frozenset(int(xid) for xid in still_open.split(",") if xid))

    def sees(self, xid: int) -> bool:
        return xid < self.first_unseen and xid not in self.still_open

    def includes(self, other: "Seen") -> bool:
        return self.first_unseen >= other.first_unseen and not any(map(other.sees, self.still_open))

    def widen(self, xid: int) -> int:
        """The log has only an id's low 32 bits. This is the nearest whole id that ends in them."""
        return self.first_unseen + (xid - self.first_unseen + 2**31) % 2**32 - 2**31


@dataclass
class _Record:
    """Of one table or partition."""

    publication: str  # see `Published.identity`
    floor: Seen | None = None  # the entries have every commit that this does not see
    entries: list[Written] = field(default_factory=list)
    size: int = 0


class Journal:
    def __init__(self, server: str) -> None:
        self.server = server
        self._changed = threading.Condition()
        self._position = 0
        self._is_closed = False
        self._records: dict[int, _Record] = {}
        self._size = 0
        self._unseen: list[int] = []  # the newest commits, until a snapshot has seen them

    def add(self, news: News) -> None:
        with self._changed:
            for entry in news.written:
                if record := self._records.get(entry.table):
                    record.entries.append(entry)
                    record.size += _size(entry)
                    self._size += _size(entry)
            while self._size > MOST_BYTES:
                self._forget(max(self._records, key=lambda oid: self._records[oid].size))
            self._unseen = [*self._unseen, *(entry.xid for entry in news.written)][-100:]
            self._position = news.position
            self._changed.notify_all()

    def _forget(self, oid: int) -> None:
        if record := self._records.pop(oid, None):
            self._size -= record.size

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def reaches(self, position: int, wait: float) -> bool:
        """Whether it has every commit up to this position in the log, or gets them within so many seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self._position >= position or self._is_closed, wait)
            return self._position >= position

    def is_ahead_of(self, now: Seen) -> bool:
        """Whether it has a commit that this snapshot does not see."""
        with self._changed:
            self._unseen = [xid for xid in self._unseen if not now.sees(now.widen(xid))]
            return bool(self._unseen)

    def keep(self, tables: Mapping[int, str], new_xid: Callable[[], int]) -> None:
        """Keep the keys of these tables from now on. Each is given by its oid, with the identity of its publication.

        A transaction that began earlier may have written before the slot was made, or before the table was published.
        So the journal vouches only for those with a higher id than a new one.
        """
        with self._changed:
            for oid, publication in tables.items():
                if oid not in self._records or self._records[oid].publication != publication:
                    self._forget(oid)
                    self._records[oid] = _Record(publication)
            new = [self._records[oid] for oid in tables if not self._records[oid].floor]
        if new:
            floor = Seen(new_xid() + 1)
            with self._changed:
                for record in new:
                    record.floor = record.floor or floor

    def covers(self, tables: Mapping[int, str], before: Seen) -> bool:
        """Whether it gets every commit to these tables that a snapshot did not see."""
        with self._changed:
            for oid, publication in tables.items():
                record = self._records.get(oid)
                if not (
                    record and record.publication == publication and record.floor and before.includes(record.floor)
                ):
                    return False
            return True

    def between(self, tables: Mapping[int, str], before: Seen, now: Seen) -> list[Written] | None:
        """The commits that only the second snapshot sees, or None if it may lack some. It must have reached that."""
        with self._changed:
            if not self.covers(tables, before):
                return None
            entries = [entry for oid in tables for entry in self._records[oid].entries]
        return [entry for entry in entries if not before.sees(xid := now.widen(entry.xid)) and now.sees(xid)]

    def trim(self, bookmarks: Iterable[tuple[int, Seen]], now: Seen) -> None:
        """Drop what no reader needs. Each is given as a table's oid and the snapshot up to which it has read that."""
        with self._changed:
            oldest: dict[int, Seen] = {}
            for oid, seen in bookmarks:
                record = self._records.get(oid)
                is_reader = record and record.entries and record.floor and seen.includes(record.floor)
                if is_reader and oldest.get(oid, seen).includes(seen):
                    oldest[oid] = seen
            for oid, floor in oldest.items():
                record = self._records[oid]
                record.floor = floor
                record.entries = [entry for entry in record.entries if not floor.sees(now.widen(entry.xid))]
                self._size -= record.size
                record.size = sum(map(_size, record.entries))
                self._size += record.size


def _size(entry: Written) -> int:
    return len(entry.values) + _PER_ENTRY
