"""The sequencer: moves changes from the source to the store, and stamps them after they have committed.

Since a stamp is given after the commit, nothing can land behind a checkpoint. Since rows are compared with what the
store holds, doing anything twice is harmless.
"""

import logging
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from gapless.config.members import followed
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.sequencer import restarts
from gapless.sequencer.passes import rescans
from gapless.sequencer.passes.table import Adopt, Passes
from gapless.sequencer.scheduling.runner import Scheduler
from gapless.site import Site
from gapless.source.interface import persistently, require_writable
from gapless.store.model import State

log = logging.getLogger("gapless")

COMMAND_WAIT = 600.0  # how long a command waits for a running pass to end
_BETWEEN_SLICES = 0.015  # seconds, in which a server can take the table's lock


class Sequencer:
    def __init__(self, site: Site, *, take_over: bool = False, serving: bool = True) -> None:
        """Takes over the site, and closes it with itself. Unless it is `serving`, it keeps the settings in force."""
        self.site = site
        config = site.config
        self._take_over = take_over
        # On one machine, to start with a configuration is to mean it. Among many, it may be an old server's restart.
        self._decides = take_over or self.site.store.local
        adopt = Adopt.NEVER if not serving else Adopt.ALWAYS if self._decides else Adopt.IF_NEWER
        self.passes = {name: Passes(site, spec, poll, adopt) for name, (spec, poll) in followed(config).items()}
        self.scheduler = Scheduler(site, self.passes.values(), adopt=adopt is Adopt.ALWAYS)
        if not serving:
            self._note_start()

    def _note_start(self) -> None:
        ledgers = {table.ledger for table in self.site.config.tables.values() if table.ledger}
        restarts.note_start(self.site.store, [*self.passes, *ledgers])

    def prepare(self) -> None:
        """Refuse a configuration that does not fit the source; then install or repair capture."""
        restarts.settle(self.site.store, take_over=self._take_over)
        self._note_start()
        states = {table: self.site.state(table) for table in self.passes}
        try:
            self.site.source.pulse()
        except TryAgainError as error:
            if not any(state.layout for state in states.values()):
                raise
            log.warning("%s Until then, each table is served as it last was.", error)
            return
        sound = [table for table, state in states.items() if self._check(table, state)]
        specs = {table: self.passes[table].spec_for(state) for table, state in states.items()}
        source, store_id = self.site.source, self.site.store.id
        persistently(lambda: source.claim([*specs.values()], store_id, take_over=self._take_over))
        for table in sound:
            with suppress(GaplessError):  # its passes try again, and report it
                source.install(specs[table], store_id)
        if self._decides:
            with suppress(GaplessError):
                source.keep_only([*specs.values()], [state.spec for state in states.values() if state.spec], store_id)

    def _check(self, table: str, state: State) -> bool:
        passes = self.passes[table]
        spec = passes.spec_for(state)
        if spec != passes.spec:
            log.warning(
                "Table %r is rendered by newer settings from another server. "
                "To go back to this configuration, start with --take-over.",
                table,
            )
        try:
            layout = self.site.source.describe(spec)
            for warning in self.site.source.index_warnings(spec) if spec.has_joins else ():
                log.warning("%s", warning)
        except ConfigError:
            if spec != state.spec:
                raise
            return False  # these settings have worked, so it is the table that changed: that must not stop the others
        except GaplessError:  # not there yet, or locked
            return False
        served = self.site.config.tables.get(table)  # a table of memberships is not
        if spec == passes.spec and served and (feed := served.watermark):
            require_writable(self.site.source, spec, layout, feed.writable)
        return True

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

    def start(self) -> None:
        self.scheduler.start()

    def known_states(self) -> dict[str, State]:
        """Of the tables that have been read in, as the scheduler last saw them."""
        return {name: table.state for name, table in self.scheduler.tables.all.items() if table.state.layout}

    def stale_tables(self) -> Collection[str]:
        """Those that have been behind for a while."""
        return self.scheduler.freshness.stale(self.passes, None)

    def close(self) -> None:
        self.scheduler.stop()
        self.site.close()
