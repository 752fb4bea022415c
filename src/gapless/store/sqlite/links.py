"""The links in a table's file."""

from collections.abc import Mapping, Sequence

import apsw

from gapless.store.links import Link


class SqliteLinks:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db

    def keys(self, tap: int, after: bytes, limit: int) -> list[bytes]:
        query = "SELECT key FROM links WHERE tap = ? AND key > ? ORDER BY key LIMIT ?"
        return [key for (key,) in self._db.execute(query, (tap, after, limit))]

    def count(self, tap: int) -> int:
        return int(self._db.execute("SELECT count(*) FROM links WHERE tap = ?", (tap,)).get)

    def get(self, tap: int, keys: Sequence[bytes]) -> dict[bytes, Link]:
        query = "SELECT key, digest, joins FROM carray(?) CROSS JOIN links ON key = value WHERE tap = ?"
        return {key: Link(*link) for key, *link in self._db.execute(query, (apsw.carray(tuple(keys)), tap))}

    def put(self, tap: int, links: Mapping[bytes, Link]) -> None:
        gone = ((tap, key) for key, link in links.items() if not link.digest)
        self._db.executemany("DELETE FROM links WHERE tap = ? AND key = ?", gone)
        others = ((tap, key, *link) for key, link in links.items() if link.digest)
        self._db.executemany("REPLACE INTO links VALUES (?, ?, ?, ?)", others)

    def clear(self, *, keep: Sequence[int] = ()) -> None:
        self._db.execute(f"DELETE FROM links WHERE tap NOT IN ({', '.join(map(str, keep))})")
