"""The sequencer: moves changes from the source to the store, and stamps them after they have committed.

Since a stamp is given after the commit, nothing can land behind a checkpoint. Since rows are compared with what the
store holds, doing anything twice is harmless.
"""

import time
from collections.abc import Callable, Collection, Iterable
from functools import partial

from gapless.config.members import followed
from gapless.errors import GaplessError
from gapless.sequencer import restarts, sync_times
from gapless.sequencer.ledger_writer import Ledger
from gapless.sequencer.passes import rescans
from gapless.sequencer.passes.table import Passes
from gapless.sequencer.scheduling.runner import Scheduler
from gapless.site import Site
from gapless.source.interface import persistently
from gapless.store.model import State

COMMAND_WAIT = 600.0  # how long a command waits for a running pass to end
_BETWEEN_SLICES = 0.015  # seconds, in which a server can take the table's lock


class Sequencer:
    def __init__(self, site: Site, *, is_in_force: Callable[[], bool] = lambda: True, serving: bool = True) -> None:
        """Takes over the site, and closes it with itself. Unless it is `serving`, it keeps the stored settings."""
        self.site = site
        self.passes = {
            name: Passes(site, spec, poll, is_in_force if serving else None)
            for name, (spec, poll) in followed(site.config).items()
        }
        self._ledgers = Ledger.all(site.config, site.store, is_in_force)
        self.scheduler = Scheduler(site, self.passes.values(), self._ledgers)
        if not serving:
            self.note_start()

    def note_start(self) -> None:
        restarts.note_start(self.site.store, [*self.passes, *(ledger.name for ledger in self._ledgers)])

    def rescan(self, table: str) -> tuple[int, int]:
        """Returns how many rows the table has, and how many changes were published meanwhile."""
        before, run = self.site.state(table), partial(self.passes[table].run, wait=COMMAND_WAIT)
        after = persistently(partial(run, forced=rescans.REQUESTED))
        pause = _BETWEEN_SLICES
        while after.sweep or not after.rescanned:
            time.sleep(pause)
            ours, after = after, self.site.state(table)
            if after.sweep == ours.sweep:
                after, pause = persistently(run), _BETWEEN_SLICES
            else:  # a server has taken it up
                pause = 0.5
        return after.rows, after.changes - before.changes

    def announce(self, tables: Iterable[str]) -> set[str]:
        """Give sync times to these tables' stored changes, unless they have them. Returns the tables that fail."""
        failed = set()
        for table in tables:
            try:
                sync_times.announce(self.site.store, table, self.site.state(table))
            except GaplessError:
                failed.add(table)
        return failed

    def start(self) -> None:
        self.scheduler.start()

    def known_states(self) -> dict[str, State]:
        """Of the tables that have been read in, as the scheduler last saw them."""
        return {name: table.state for name, table in self.scheduler.tables.all.items() if table.state.layout}

    def stale_tables(self) -> Collection[str]:
        """Those that have been behind for a while."""
        return self.scheduler.freshness.stale(self.passes, None)

    def is_reading_in(self, tables: Iterable[str]) -> bool:
        """Whether any of these has yet to be brought up to date, or found at fault, since the start."""
        return not (self.scheduler.failure or self.scheduler.tables.unreported.isdisjoint(tables))

    def is_busy(self) -> bool:
        """Whether it has work that a stop would cut short, such as a rescan. Polls and faults never end."""
        due = self.scheduler.tables.among([*self.scheduler.tables.due])
        has_work = not self.scheduler.failure and any(not (table.polled or table.failure) for table in due)
        return has_work or self.is_reading_in(self.passes)

    def close(self) -> None:
        self.scheduler.stop()
        self.site.close()
