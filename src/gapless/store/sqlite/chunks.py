"""The chunks in a table's file."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import apsw


class SqliteChunkTable:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db

    def get(self, numbers: Sequence[int]) -> dict[int, bytes]:
        query = "SELECT number, data FROM carray(?) CROSS JOIN chunks WHERE number = value"
        return dict(self._db.execute(query, (integers(numbers),)))

    def last_number(self) -> int:
        return self._db.execute("SELECT max(number) FROM chunks").get or 0

    def put(self, chunks: Mapping[int, bytes]) -> None:
        self._db.executemany("REPLACE INTO chunks VALUES (?, ?)", chunks.items())

    def remove(self, numbers: Sequence[int]) -> None:
        self._db.execute("DELETE FROM chunks WHERE number IN carray(?)", (integers(numbers),))

    def damaged(self, reason: str) -> Exception:
        return apsw.CorruptError(reason)


def integers(numbers: Iterable[int]) -> Any:
    """As a parameter of carray(). There must be at least one."""
    return apsw.carray(array("q", numbers))
