"""Gives up a read that someone is waiting for.

Our read lock blocks only DDL, but the application's every query would queue behind that waiting statement.
"""

import threading
from contextlib import suppress

import psycopg

from gapless.db.pool import Pool
from gapless.db.postgres import Connection
from gapless.errors import GaplessError

_INTERVAL = 0.1


class LockWatchdog:
    def __init__(self, reader: Connection, backend: int, lookouts: Pool[Connection]) -> None:
        self.gave_way = False
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(reader, backend, lookouts), daemon=True)
        self._thread.start()

    def _watch(self, reader: Connection, backend: int, lookouts: Pool[Connection]) -> None:
        while not self._done.wait(_INTERVAL):
            with suppress(psycopg.Error, GaplessError), lookouts.connection() as db:
                blocked = "SELECT FROM pg_locks WHERE NOT granted AND $1 = ANY (pg_blocking_pids(pid)) LIMIT 1"
                if db.execute(blocked, (backend,)).rowcount:
                    self.gave_way = True
                    reader.cancel_safe(timeout=2)

    def close(self) -> None:
        self._done.set()
        self._thread.join()
