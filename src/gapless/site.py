"""One installation of Gapless: its configuration, its source and its store."""

from gapless.clock import Clock
from gapless.config import Config
from gapless.source import open_source
from gapless.store import open_store
from gapless.store.model import State


class Site:
    """What the commands, the sequencer and the API are given.

    `guest` says that this process is another program's. `clock` replaces the store's own.
    """

    def __init__(self, config: Config, *, guest: bool = False, clock: Clock | None = None) -> None:
        self.config = config
        self.source = open_source(config.source, guest=guest)
        self.store = open_store(config.store, clock)

    def state(self, table: str) -> State:
        with self.store.read(table) as view:
            return view.state

    def close(self) -> None:
        self.source.close()
        self.store.close()
