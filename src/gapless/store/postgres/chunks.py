"""The chunks of one table. As in `ranges.py`, each query is written to have one possible plan."""

from collections.abc import Mapping, Sequence

from gapless.errors import GaplessError
from gapless.store.postgres.database import Transaction
from gapless.store.postgres.ranges import array_text

_CHUNKS = "gapless_store.chunks"
_WANTED = f"""
    unnest($2::bigint[]) AS wanted,
    LATERAL (SELECT ctid, chunk, data FROM {_CHUNKS} WHERE number = $1 AND chunk = wanted LIMIT 1) AS found
"""


class PostgresChunkTable:
    def __init__(self, transaction: Transaction, number: int) -> None:
        self._execute, self._query = transaction.execute, transaction.query
        self._number = number

    def get(self, numbers: Sequence[int]) -> dict[int, bytes]:
        return dict(self._query(f"SELECT chunk, data FROM {_WANTED}", self._number, array_text(numbers)))

    def last_number(self) -> int:
        last = self._query(f"SELECT chunk FROM {_CHUNKS} WHERE number = $1 ORDER BY chunk DESC LIMIT 1", self._number)
        return int(last[0][0]) if last else 0

    def put(self, chunks: Mapping[int, bytes]) -> None:
        self._execute(
            f"INSERT INTO {_CHUNKS} (number, chunk, data) SELECT $1, * FROM unnest($2::bigint[], $3::bytea[])"
            " ON CONFLICT (number, chunk) DO UPDATE SET data = excluded.data",
            self._number,
            array_text([*chunks]),
            [*chunks.values()],
        )

    def remove(self, numbers: Sequence[int]) -> None:
        found = f"ARRAY(SELECT found.ctid FROM {_WANTED})"
        self._execute(f"DELETE FROM {_CHUNKS} WHERE ctid = ANY ({found})", self._number, array_text(numbers))

    def clear(self) -> None:
        self._execute(f"DELETE FROM {_CHUNKS} WHERE number = $1", self._number)

    def damaged(self, reason: str) -> Exception:
        return GaplessError(f"The store is damaged: {reason}.", hint="Restore it from a backup, or start a new one.")
