"""What a pass must remember of every row. SQLite keeps it in memory while it is small, then in a temporary file."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apsw
import msgspec

from gapless.db.sqlite import translating
from gapless.store.links import Link

MODULUS = 2**62  # two numbers below it add up within 64 bits


class Scratch:
    def __init__(self) -> None:
        self._db: apsw.Connection | None = None
        self._highest = 0  # of the stamps seen. A rescan mostly meets them in order, which spares it looking them up.

    def _run(self, sql: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [value for (value,) in self._rows(sql, rows)]

    def _rows(self, sql: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
        with translating("the temporary folder"):
            if not self._db:
                self._db = apsw.Connection("")
                self._db.pragma("journal_mode", "OFF")
                self._db.execute(
                    "BEGIN; CREATE TABLE seen (stamp INTEGER PRIMARY KEY);"
                    "CREATE TABLE contents (digest BLOB PRIMARY KEY, occurrences INTEGER) WITHOUT ROWID;"
                    "CREATE TABLE links (key BLOB PRIMARY KEY, digest INTEGER, joins BLOB) WITHOUT ROWID;"
                    "CREATE TABLE lists (items BLOB)"
                )
            return list(self._db.executemany(sql, rows))

    def _with_stamps(self, sql: str, stamps: list[int]) -> list[int]:
        return self._run(sql, [(msgspec.json.encode(stamps).decode(),)]) if stamps else []

    def see(self, stamps: list[int]) -> None:
        """Remember that these versions' rows are still in the source."""
        self._with_stamps("INSERT OR IGNORE INTO seen SELECT value FROM json_each(?)", stamps)
        self._highest = max(self._highest, max(stamps, default=0))

    def seen(self, stamps: list[int]) -> list[int]:
        doubtful = [stamp for stamp in stamps if stamp <= self._highest]
        return self._with_stamps("SELECT value FROM json_each(?) WHERE value IN seen", doubtful)

    def unseen(self, stamps: list[int]) -> list[int]:
        query = "SELECT value FROM json_each(?) WHERE value NOT IN seen"
        return self._with_stamps(query, stamps) if self._db else stamps

    def content_keys(self, bodies: list[bytes], owners: Sequence[bytes | None]) -> list[bytes]:
        """Keys for the rows of a keyless table: a row is its content, and which occurrence of that it is."""
        digests = [hashlib.blake2b(b"%r%s" % row, digest_size=16).digest() for row in zip(owners, bodies, strict=True)]
        occurrences = self._run(
            "INSERT INTO contents VALUES (?, 1) ON CONFLICT DO UPDATE SET occurrences = occurrences + 1"
            " RETURNING occurrences",
            [(digest,) for digest in digests],
        )
        return [b"%s%d" % pair for pair in zip(digests, occurrences, strict=True)]

    def set_aside(self, lists: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
        """Takes them all, and then gives them back. MySQL runs no other query until a result has been read."""
        insert = "INSERT INTO lists VALUES (?) RETURNING rowid"
        numbers = [number for items in lists for number in self._run(insert, [(msgspec.msgpack.encode(items),)])]
        for number in numbers:
            yield msgspec.msgpack.decode(self._run("SELECT items FROM lists WHERE rowid = ?", [(number,)])[0])

    def add_up(self, links: Iterable[tuple[bytes, int, bytes | None]]) -> None:
        """Each is a key and a `Link`. The digests under one key are added up, modulo MODULUS."""
        merged = f"digest = (digest + ?2) % {MODULUS}, joins = coalesce(?3, joins)"
        self._run(f"INSERT INTO links VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET {merged}", [*links])

    def take_links(self, count: int) -> dict[bytes, Link]:
        """Removes the first few, and returns them."""
        first = "SELECT key FROM links ORDER BY key LIMIT ?"
        taken = self._rows(f"DELETE FROM links WHERE key IN ({first}) RETURNING key, digest, joins", [(count,)])
        return {key: Link(*link) for key, *link in taken}

    def without_links(self, keys: list[bytes]) -> list[bytes]:
        query = "SELECT value FROM carray(?) WHERE value NOT IN (SELECT key FROM links)"
        return self._run(query, [(apsw.carray(tuple(keys)),)])

    def forget_links(self) -> None:
        self._run("DELETE FROM links", [()])

    def close(self) -> None:
        if self._db:
            self._db.close()
