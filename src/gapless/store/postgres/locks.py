"""The lock on a table's passes.

It is an advisory lock of the very transaction that writes, so a writer that has lost it has nothing to commit.

A dead process frees its locks as its connections close. A frozen or cut-off one does not, and no timeout of
PostgreSQL's ends a session that stalls within a COPY or a result. So a process shows a heartbeat for the locks that it
has held a while, and whoever wants a lock disconnects a holder whose heartbeat has stopped (`take_lock` in the
schema). A mistake there costs one pass, and never a row.
"""

import hashlib
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from gapless.errors import GaplessError
from gapless.store.interface import PassRunningError
from gapless.store.postgres.database import DURABLE, ConnectionPool, Rows, Transaction
from gapless.store.postgres.ranges import PLAIN_PLANS

BEAT = 1.0  # seconds between heartbeats
LONGEST_SILENCE = 5.0  # seconds of silence after which a holder loses its lock

# Read committed, so that the statements after the lock see what its last holder wrote.
# It may stay idle, since a pass may wait minutes for the source.
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = 0;
    SET LOCAL lock_timeout = 0;
    {DURABLE};
    {PLAIN_PLANS}
"""
_TAKE = "SELECT gapless_store.take_lock(%(lock)s, %(wait)s, make_interval(secs => %(patience)s))"
_BEAT = """
    INSERT INTO gapless_store.heartbeats SELECT unnest(%(locks)s::bigint[]), now()
    ON CONFLICT (lock) DO UPDATE SET time = excluded.time
"""


class PassLocks:
    def __init__(self, passes: ConnectionPool, heartbeats: ConnectionPool) -> None:
        self._passes = passes
        self._heartbeats = heartbeats
        self._guard = threading.Lock()
        self._held: dict[Transaction, tuple[int, float]] = {}  # each holder's lock, and since when
        self._beating = False

    @contextmanager
    def hold(self, table: str, wait: float, then: Sequence[str]) -> Iterator[tuple[Transaction, list[Rows]]]:
        """A transaction that holds the table's lock, and the rows of the queries `then`, from the same round trip."""
        lock = int.from_bytes(hashlib.sha256(b"gapless pass " + table.encode()).digest()[:8]) >> 1
        deadline = time.monotonic() + wait
        while True:
            # A long wait is many short ones: each looks at the holder's heartbeat, and starts our own patience anew.
            turn = round(1000 * min(max(deadline - time.monotonic(), 0), BEAT))
            values = {"table": table, "lock": lock, "wait": turn, "patience": LONGEST_SILENCE}
            with self._passes.transaction() as transaction:
                [(taken,)], *results = transaction.begin(_BEGIN, [_TAKE, *then], values)
                if taken:
                    with self._heartbeat(transaction, lock):
                        yield transaction, results
                        transaction.commit()  # it may wait for a standby, so it needs the heartbeat too
                    return
            if time.monotonic() >= deadline:
                raise PassRunningError(table)

    @contextmanager
    def _heartbeat(self, holder: Transaction, lock: int) -> Iterator[None]:
        with self._guard:
            if not self._beating:
                threading.Thread(target=self._beat, name="gapless-heartbeat", daemon=True).start()
                self._beating = True
            self._held[holder] = lock, time.monotonic()
        try:
            yield
        finally:
            with self._guard:
                del self._held[holder]

    def _beat(self) -> None:
        """Runs for as long as there are locks to show a heartbeat for."""
        while True:
            time.sleep(BEAT)
            with self._guard:
                if not self._held:
                    self._beating = False
                    return
                locks = {lock for lock, since in self._held.values() if time.monotonic() - since > BEAT / 2}
            if locks:
                with suppress(GaplessError):  # a pass that loses its lock finds out by itself
                    self._heartbeats.run(_BEAT, durable=False, locks=sorted(locks))

    def close(self) -> None:
        self._passes.close()
        self._heartbeats.close()
