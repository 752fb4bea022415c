"""The links in a table's file."""

from collections.abc import Mapping, Sequence

import apsw


class SqliteLinks:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db

    def values(self, tap: int, after: bytes, limit: int) -> list[bytes]:
        query = "SELECT value FROM links WHERE tap = ? AND value > ? ORDER BY value LIMIT ?"
        return [value for (value,) in self._db.execute(query, (tap, after, limit))]

    def digests(self, tap: int, values: Sequence[bytes]) -> dict[bytes, int]:
        query = "SELECT value, digest FROM carray(?) CROSS JOIN links USING (value) WHERE tap = ?"
        return dict(self._db.execute(query, (apsw.carray(tuple(values)), tap)))

    def put(self, tap: int, digests: Mapping[bytes, int]) -> None:
        gone = ((tap, value) for value, digest in digests.items() if not digest)
        self._db.executemany("DELETE FROM links WHERE tap = ? AND value = ?", gone)
        others = ((tap, value, digest) for value, digest in digests.items() if digest)
        self._db.executemany("REPLACE INTO links VALUES (?, ?, ?)", others)

    def clear(self, *, keep: Sequence[int] = ()) -> None:
        self._db.execute(f"DELETE FROM links WHERE tap NOT IN ({', '.join(map(str, keep))})")
