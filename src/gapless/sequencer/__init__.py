"""The sequencer: moves changes from the source to the store, and stamps them after they have committed.

Since a stamp is given after the commit, nothing can land behind a checkpoint. Since rows are compared with what the
store holds, doing anything twice is harmless.
"""

import logging
import threading
from contextlib import closing, suppress

from gapless.config import Config
from gapless.config.spec import Layout, require_columns
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.sequencer.follower import Follower
from gapless.sequencer.passes import Passes
from gapless.sequencer.syncs import EVERYONE
from gapless.site import Site
from gapless.source.interface import persistently
from gapless.store.model import State

log = logging.getLogger("gapless")

COMMAND_WAIT = 600.0  # how long a command waits for a running pass to end
_RESCANS = 3  # at once in a process, which bounds its memory and leaves connections for quick passes


class Sequencer:
    def __init__(self, site: Site, *, take_over: bool = False) -> None:
        """Takes over the site, and closes it with itself."""
        self.site = site
        config = site.config
        self._take_over = take_over
        # On one machine, to start with a configuration is to mean it. Among many, it may be an old server's restart.
        self._decides = take_over or self.site.store.local
        rescans = threading.Semaphore(_RESCANS)
        self.passes = {
            table: Passes(config, table, self.site.source, self.site.store, rescans, adopt=self._decides)
            for table in config.tables
        }
        self.followers: dict[str, Follower] = {}

    def prepare(self) -> None:
        """Refuse a configuration that does not fit the source; then install or repair capture."""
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
        watched = [table for table, spec in specs.items() if not spec.polled]
        if watched:
            persistently(lambda: self.site.source.claim(self.site.store.id, take_over=self._take_over))
        # All before the first pass, since each change to a SQLite schema rescans every table.
        for table in watched:
            if table in sound:
                with suppress(GaplessError):  # its passes try again, and report it
                    self.site.source.install(specs[table], self.site.store.id)
        # A store that has only ever polled leaves the source alone: any capture there is another store's.
        if self._decides and (watched or any(state.spec and not state.spec.polled for state in states.values())):
            with suppress(GaplessError):
                self.site.source.claim(self.site.store.id, take_over=False)  # not ours once another has taken over
                self.site.source.uninstall(keep=watched)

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
        except ConfigError:
            if spec != state.spec:
                raise
            return False  # these settings have worked, so it is the table that changed: that must not stop the others
        except GaplessError:  # not there yet, or locked
            return False
        if spec == passes.spec:
            self._check_writable(table, layout)
        return True

    def _check_writable(self, table: str, layout: Layout) -> None:
        feed = self.site.config.tables[table].watermark
        require_columns(table, feed.writable if feed else (), (column.name for column in layout.columns))
        for column in layout.key:
            if feed and column.name in feed.writable:
                raise ConfigError(f"Column {column.name!r} of table {table!r} is its key, so it cannot be writable.")
        if feed and feed.writable:
            with suppress(TryAgainError):
                self.site.source.check_writable(self.passes[table].spec, feed.writable)

    def rescan(self, table: str) -> tuple[int, int]:
        """Returns how many rows the table has, and how many changes were published meanwhile."""
        before = self.site.state(table)
        after = persistently(lambda: self.passes[table].run(wait=COMMAND_WAIT, rescan=True))
        return after.rows, after.changes - before.changes

    def start(self) -> None:
        for table, passes in self.passes.items():
            self.followers[table] = Follower(self.site.config, passes, self.site.source, self.site.store)
            self.followers[table].start()

    def close(self) -> None:
        for follower in self.followers.values():
            follower.stop()
        for follower in self.followers.values():
            follower.join(timeout=2)
        self.site.close()


def note_load(config: Config, table: str) -> None:
    """A load has committed. That moves `last_sync_at` even if no row changed."""
    with closing(Sequencer(Site(config))) as sequencer:
        if config.tables[table].poll:
            sequencer.rescan(table)
        sequencer.site.store.syncs.record(table, [EVERYONE])
