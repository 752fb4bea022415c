"""Every table gets a turn now and then, even if it is idle: its horizon moves, and it is pruned."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from gapless.errors import GaplessError
from gapless.sequencer.cuts import CutHistory
from gapless.sequencer.pruning import prune
from gapless.sequencer.tables import Table, Tables
from gapless.site import Site
from gapless.store.interface import PassRunningError, RoundRunningError

log = logging.getLogger("gapless")

_MOST_AT_ONCE = 25  # tables


class Upkeep:
    def __init__(self, site: Site, tables: Tables, history: CutHistory) -> None:
        self._site = site
        self._tables = tables
        self._history = history
        self._failures: dict[str, str] = {}

    def due(self, now: float) -> list[str]:
        """The tables that have waited longest for their turn."""
        waiting = [table for table in self._tables.all.values() if table.upkeep_at <= now]
        return [table.name for table in sorted(waiting, key=lambda table: table.upkeep_at)[:_MOST_AT_ONCE]]

    def prune(self, names: Sequence[str], seconds: float) -> None:
        """Prune each table a little, and go on for so many seconds. A table with more to prune stays due."""
        deadline = time.monotonic() + seconds
        # With the lock on rounds, no other worker's round finds a table locked and leaves it out.
        with suppress(RoundRunningError), self._site.store.cuts.lock(0.1, after=self._history.newest.number) as cuts:
            self._history.add(cuts.newer)
            for table in (self._tables.all[name] for name in names):
                while (more := self._prune(table)) and time.monotonic() < deadline:
                    pass
                if not more:
                    table.upkeep_at = time.monotonic() + self._tables.upkeep_period(table)

    def _prune(self, table: Table) -> bool:
        try:
            more = prune(self._site, table.name, keep=self._history.newest.horizons.get(table.name))
        except PassRunningError:
            return False
        except Exception as error:  # the feeds go on, and its next turn tries again
            if self._failures.get(table.name) != str(error):
                self._failures[table.name] = str(error)
                log.warning(
                    "Cannot prune table %r: %s", table.name, error, exc_info=not isinstance(error, GaplessError)
                )
            return False
        self._failures.pop(table.name, None)
        return more
