"""Writes the stays in a table's file. Many are written in their own order, so that each page is visited once."""

import apsw


class SqliteStays:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db

    def begin(self) -> None:
        self._db.execute(
            "INSERT INTO stays SELECT owner, key, 0, iif(deleted, stamp, NULL) FROM versions"
            " WHERE owner IS NOT NULL AND replaced IS NULL ORDER BY owner, key"
        )

    def note(self, after: int) -> None:
        # Without a LIMIT, SQLite would ignore the order.
        new = (
            "(SELECT owner, key, stamp FROM versions NOT INDEXED"
            " WHERE stamp > ? AND {} ORDER BY owner, key, stamp LIMIT -1) AS new"
        )
        gone, live = new.format("deleted"), new.format("owner IS NOT NULL AND replaced IS NULL AND NOT deleted")
        its_stay = "stays AS stay WHERE (stay.owner, stay.key) = (new.owner, new.key) AND went IS NULL"
        self._db.execute(
            f"REPLACE INTO stays SELECT stay.owner, stay.key, came, stamp FROM {gone} CROSS JOIN {its_stay}", (after,)
        )
        self._db.execute(
            f"INSERT INTO stays SELECT owner, key, stamp, NULL FROM {live} WHERE NOT EXISTS (SELECT 1 FROM {its_stay})",
            (after,),
        )

    def prune(self, upto: int, limit: int) -> None:
        # As one statement with IN, it would read every stay.
        ended = self._db.execute("SELECT owner, key, came FROM stays WHERE went <= ? LIMIT ?", (upto, limit))
        self._db.executemany("DELETE FROM stays WHERE owner = ? AND key = ? AND came = ?", sorted(ended))

    def clear(self) -> None:
        self._db.execute("DELETE FROM stays")
