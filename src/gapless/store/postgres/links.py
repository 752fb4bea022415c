"""One table's links."""

from collections.abc import Mapping, Sequence

from gapless.store.links import Link
from gapless.store.postgres.database import Transaction
from gapless.store.postgres.ranges import array_text


class PostgresLinks:
    def __init__(self, transaction: Transaction, number: int) -> None:
        self._execute, self._query = transaction.execute, transaction.query
        self._number = number
        self._ours = f"gapless_store.links WHERE number = {number}"

    def keys(self, tap: int, after: bytes, limit: int) -> list[bytes]:
        query = f"SELECT key FROM {self._ours} AND tap = {tap:d} AND key > $1 ORDER BY key LIMIT $2"
        return [key for (key,) in self._query(query, after, limit)]

    def count(self, tap: int) -> int:
        [(links,)] = self._query(f"SELECT count(*) FROM {self._ours} AND tap = {tap:d}")
        return int(links)

    def get(self, tap: int, keys: Sequence[bytes]) -> dict[bytes, Link]:
        found = self._query(f"SELECT key, digest, joins FROM {self._each(tap)}", [*keys])
        return {key: Link(*link) for key, *link in found}

    def put(self, tap: int, links: Mapping[bytes, Link]) -> None:
        if gone := [key for key, link in links.items() if not link.digest]:
            places = f"ARRAY(SELECT place FROM {self._each(tap)})"
            self._execute(f"DELETE FROM gapless_store.links WHERE ctid = ANY ({places})", gone)
        if others := {key: link for key, link in links.items() if link.digest}:
            self._execute(
                f"INSERT INTO gapless_store.links SELECT {self._number}, {tap:d}, *"
                " FROM unnest($1::bytea[], $2::int8[], $3::bytea[])"
                " ON CONFLICT (number, tap, key) DO UPDATE SET digest = excluded.digest, joins = excluded.joins",
                [*others],
                array_text([link.digest for link in others.values()]),
                [link.joins for link in others.values()],
            )

    def _each(self, tap: int) -> str:
        """For FROM: the keys in $1. LIMIT makes the planner look each up, however out of date its statistics are."""
        one = f"SELECT ctid AS place, * FROM {self._ours} AND tap = {tap:d} AND key = wanted LIMIT 1"
        return f"unnest($1::bytea[]) AS wanted, LATERAL ({one}) AS found"

    def clear(self, *, keep: Sequence[int] = ()) -> None:
        self._execute(f"DELETE FROM {self._ours} AND tap <> ALL ($1::int[])", array_text(keep))
