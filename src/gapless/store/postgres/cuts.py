"""The PostgreSQL store's cuts. A round holds a lock like a table's, in the transaction that records its cut."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import msgspec

from gapless.store.interface import PassRunningError, RoundRunningError
from gapless.store.model import Cut
from gapless.store.postgres.database import NOT_DURABLE, ConnectionPool, Transaction
from gapless.store.postgres.locks import PassLocks
from gapless.store.postgres.writer import LINEAGE

_decode = msgspec.json.Decoder(Cut).decode

_ROUNDS = ""  # the lock's name, which no table can have


def _select_after(number: int) -> str:
    return f"SELECT cut FROM gapless_store.cuts WHERE number > {number:d} ORDER BY number"


class PostgresCuts:
    def __init__(self, pool: ConnectionPool, locks: PassLocks) -> None:
        self._pool = pool
        self._locks = locks

    def after(self, number: int) -> list[Cut]:
        return [_decode(cut) for (cut,) in self._pool.run(_select_after(number))]

    @contextmanager
    def lock(self, wait: float, *, after: int) -> Iterator["PostgresCutWriter"]:
        with ExitStack() as stack:
            try:
                transaction, (_, newer, [(lineage,)]) = stack.enter_context(
                    self._locks.hold(_ROUNDS, wait, then=[NOT_DURABLE, _select_after(after), LINEAGE])
                )
            except PassRunningError:
                raise RoundRunningError from None
            yield PostgresCutWriter(transaction, [_decode(cut) for (cut,) in newer], lineage)


class PostgresCutWriter:
    def __init__(self, transaction: Transaction, newer: list[Cut], lineage: str) -> None:
        self._transaction = transaction
        self.newer = newer
        self.lineage = lineage

    def add(self, cut: Cut, keep: Collection[int]) -> None:
        self._transaction.execute(
            "WITH forgotten AS (DELETE FROM gapless_store.cuts WHERE number <> ALL ($3::bigint[]))"
            " INSERT INTO gapless_store.cuts VALUES ($1, $2)",
            cut.number,
            msgspec.json.encode(cut),
            [*keep],
        )
