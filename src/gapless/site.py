"""One installation of Gapless: its configuration, its source and its store."""

import copy

from gapless.clock import Clock
from gapless.config import Config
from gapless.db import is_server
from gapless.db.shares import share_out
from gapless.source import open_source
from gapless.source.interface import Source
from gapless.source.without_ddl import SourceWithoutDdl
from gapless.store import open_store
from gapless.store.model import State


class Site:
    """What the commands, the sequencer and the API are given.

    `guest` says that this process is another program's. `clock` replaces the store's own. Without `install`, no
    DDL is run on the source. `workers` is the number of processes that share `max_connections`.
    """

    def __init__(
        self, config: Config, *, guest: bool = False, install: bool = True, clock: Clock | None = None, workers: int = 1
    ) -> None:
        self.config = config
        self.shares = share_out(
            config.max_connections, workers, to_source=is_server(config.source), to_store=is_server(config.store)
        )
        self._guest, self._install = guest, install
        self.source = self._open_source()
        self.store = open_store(config.store, clock, self.shares)

    def _open_source(self) -> Source:
        source = open_source(self.config.source, guest=self._guest, shares=self.shares)
        return source if self._install else SourceWithoutDdl(source)

    def under(self, config: Config) -> "Site":
        """With other settings, and a source of its own. The store is shared: a closed one connects again."""
        site = copy.copy(self)
        site.config = config
        site.source = site._open_source()
        return site

    def state(self, table: str) -> State:
        with self.store.read(table) as view:
            return view.state

    def close(self) -> None:
        self.source.close()
        self.store.close()
