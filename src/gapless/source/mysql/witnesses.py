"""Notices a TRUNCATE. It fires no trigger, and leaves no trace in the catalog that a plain user may read.

A pass remembers a few rows of each table that it reads, by their entries. If one of these witnesses is still there,
and the queue does not have it, then it was neither deleted nor inserted again: the table was not emptied.
"""

from collections.abc import Collection

import msgspec

from gapless.db import quote
from gapless.db.mysql import Connection
from gapless.source.mysql import queue
from gapless.source.mysql.catalog import native
from gapless.source.plan import Tap

_FROM_EACH_END = 6  # applications delete their oldest rows and update their newest, but seldom all of both at once


class Witnesses(msgspec.Struct, frozen=True, array_like=True):
    entries: list[bytes] = []
    are_all: bool = False  # whether the table had no other


class Part:
    """What can be truncated: a tap's table, or one of its partitions."""

    def __init__(self, db: Connection, tap: Tap, partition: str) -> None:
        self._db = db
        self._tap = tap
        self._rows = tap.relation.sql + (f" PARTITION ({quote(partition)})" if partition else "")
        self._columns = [f"t0.{quote(column)}" for column in queue.columns(tap)]
        self._entry = f"CAST({queue.entry(tap, 't0')} AS BINARY)"
        self.name = partition

    @classmethod
    def all_of(cls, db: Connection, tap: Tap) -> "list[Part]":
        return [cls(db, tap, partition) for partition in native(tap.relation).partitions or [""]]

    def choose(self, *, unique: bool) -> Witnesses:
        """`unique` says whether each row has an entry of its own."""
        if not self._columns:  # any write leads to a rescan, so all that matters is whether there are rows
            has_rows = self._db.query(f"SELECT 1 FROM {self._rows} LIMIT 1")
            return Witnesses([b""]) if has_rows else Witnesses(are_all=True)
        first, last = self._db.execute(f"{self._end('ASC', distinct=not unique)}; {self._end('DESC', distinct=False)}")
        found = {entry for (entry,) in first + last}
        usable = sorted(entry for entry in found if queue.is_usable(self._tap, entry))
        return Witnesses(usable, are_all=len(first) < _FROM_EACH_END and len(usable) == len(found))

    def _end(self, direction: str, *, distinct: bool) -> str:
        return (
            f"SELECT {self._entry} FROM ("
            f"SELECT {'DISTINCT ' if distinct else ''}{', '.join(self._columns)} FROM {self._rows} AS t0"
            f" WHERE {' AND '.join(f'{column} IS NOT NULL' for column in self._columns)}"
            f" ORDER BY {', '.join(f'{column} {direction}' for column in self._columns)} LIMIT {_FROM_EACH_END}"
            ") AS t0"
        )

    def has_any(self, entries: Collection[bytes]) -> bool:
        return bool(entries and self._db.query(f"SELECT {self._having(entries)}")[0][0])

    def is_intact(self, witnesses: Witnesses) -> str:
        """A condition that shows that it was not truncated, given that nothing is queued."""
        if witnesses.entries:
            return self._having(witnesses.entries)
        return f"NOT EXISTS (SELECT 1 FROM {self._rows})" if witnesses.are_all else "FALSE"

    def _having(self, entries: Collection[bytes]) -> str:
        """By their very bytes: a collation may take a new 'A' for the old 'a'."""
        condition = "TRUE"
        if self._columns:
            exactly = ", ".join(f"x'{entry.hex()}'" for entry in entries)
            condition = f"{queue.matching(self._tap, entries)} AND {self._entry} IN ({exactly})"
        return f"EXISTS (SELECT 1 FROM {self._rows} AS t0 WHERE {condition})"
