"""One table's links."""

from collections.abc import Mapping, Sequence

from gapless.store.postgres.database import Transaction
from gapless.store.postgres.ranges import array_text


class PostgresLinks:
    def __init__(self, transaction: Transaction, number: int) -> None:
        self._execute, self._query = transaction.execute, transaction.query
        self._number = number
        self._ours = f"gapless_store.links WHERE number = {number}"

    def values(self, tap: int, after: bytes, limit: int) -> list[bytes]:
        query = f"SELECT value FROM {self._ours} AND tap = {tap:d} AND value > $1 ORDER BY value LIMIT $2"
        return [value for (value,) in self._query(query, after, limit)]

    def digests(self, tap: int, values: Sequence[bytes]) -> dict[bytes, int]:
        return dict(self._query(f"SELECT value, digest FROM {self._each(tap)}", [*values]))

    def put(self, tap: int, digests: Mapping[bytes, int]) -> None:
        if gone := [value for value, digest in digests.items() if not digest]:
            places = f"ARRAY(SELECT place FROM {self._each(tap)})"
            self._execute(f"DELETE FROM gapless_store.links WHERE ctid = ANY ({places})", gone)
        if others := {value: digest for value, digest in digests.items() if digest}:
            self._execute(
                f"INSERT INTO gapless_store.links SELECT {self._number}, {tap:d}, *"
                " FROM unnest($1::bytea[], $2::int8[])"
                " ON CONFLICT (number, tap, value) DO UPDATE SET digest = excluded.digest",
                [*others],
                array_text([*others.values()]),
            )

    def _each(self, tap: int) -> str:
        """For FROM: the values in $1. LIMIT makes the planner look each up, however out of date its statistics are."""
        one = f"SELECT ctid AS place, value, digest FROM {self._ours} AND tap = {tap:d} AND value = wanted LIMIT 1"
        return f"unnest($1::bytea[]) AS wanted, LATERAL ({one}) AS found"

    def clear(self, *, keep: Sequence[int] = ()) -> None:
        self._execute(f"DELETE FROM {self._ours} AND tap <> ALL ($1::int[])", array_text(keep))
