"""Vacuums the store's busiest tables sooner than autovacuum would.

To prune one row is to write its whole chunk again, and a pass over a million rows leaves two million dead ones.
Autovacuum comes once a minute. By then there can be several dead copies of everything, and PostgreSQL would keep that
space for good.
"""

import logging
import threading
from collections.abc import Mapping

from gapless.errors import GaplessError
from gapless.store.postgres.database import ConnectionPool

log = logging.getLogger("gapless")

CHUNKS = "gapless_store.chunks"
_WORTHWHILE_CHUNKS, _WORTHWHILE_VERSIONS = 256, 50_000


class Vacuum:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._dead: dict[str, int] = {}  # rows in each table. It is an estimate, so it needs no lock.
        self._running = threading.Lock()

    def note(self, dead: Mapping[str, int]) -> None:
        """Call it after a commit. It does not wait for the work that it starts."""
        due = []
        for table, rows in dead.items():
            self._dead[table] = self._dead.get(table, 0) + rows
            if self._dead[table] >= (_WORTHWHILE_CHUNKS if table == CHUNKS else _WORTHWHILE_VERSIONS):
                due.append(table)
        if due and self._running.acquire(blocking=False):
            self._dead |= dict.fromkeys(due, 0)
            threading.Thread(target=self._vacuum, args=[due], name="gapless vacuum", daemon=True).start()

    def _vacuum(self, tables: list[str]) -> None:
        try:  # to truncate would take a lock that readers wait for
            self._pool.run_outside_transaction(f"VACUUM (SKIP_LOCKED, TRUNCATE false) {', '.join(tables)}")
        except GaplessError as error:
            log.debug("Left the store to autovacuum: %s", error)
        finally:
            self._running.release()
