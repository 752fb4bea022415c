"""Vacuums the table of chunks sooner than autovacuum would.

To prune one row is to write its whole chunk again. Autovacuum comes once a minute, and by then scattered updates can
have left several dead copies of every chunk. PostgreSQL would keep that space for good.
"""

import logging
import threading

from gapless.errors import GaplessError
from gapless.store.postgres.database import ConnectionPool

log = logging.getLogger("gapless")

_WORTHWHILE = 256  # dead chunks
# Truncating would take a lock that readers wait for.
_VACUUM = "VACUUM (SKIP_LOCKED, TRUNCATE false) gapless_store.chunks"


class ChunkVacuum:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._dead = 0  # an estimate, so it needs no lock
        self._running = threading.Lock()

    def note(self, dead_chunks: int) -> None:
        """Call it after a commit. It does not wait for the work that it starts."""
        self._dead += dead_chunks
        if self._dead >= _WORTHWHILE and self._running.acquire(blocking=False):
            self._dead = 0
            threading.Thread(target=self._vacuum, name="gapless vacuum", daemon=True).start()

    def _vacuum(self) -> None:
        try:
            self._pool.run_outside_transaction(_VACUUM)
        except GaplessError as error:
            log.debug("Left the store's chunks to autovacuum: %s", error)
        finally:
            self._running.release()
