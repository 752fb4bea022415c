"""Which keys may see something that has changed. It reads the sync times that also wake long polls."""

from collections import defaultdict
from contextlib import suppress

from gapless.access.audiences import audiences
from gapless.access.grants import AccessReader, TooManyOwnersError, grant_of
from gapless.access.permissions import may_read
from gapless.config import Config
from gapless.store.interface import Store
from gapless.store.model import ApiKey

_ALL = 2**62


class News:
    """For one list of keys. It works out who listens to a table when that first changes, and remembers."""

    def __init__(self, store: Store, config: Config, keys: list[ApiKey]) -> None:
        self.keys = keys
        self._store = store
        self._config = config
        self._accesses = AccessReader(store)
        self._listeners: dict[str, dict[tuple[str, bytes], list[ApiKey]]] = {}  # by table, then by audience

    def after(self, time: int) -> dict[str, set[str]]:
        """By each key's id, the tables in which something has changed for it since a sync time."""
        changes = set(self._store.syncs.after(time, _ALL))
        tables = {table for table, _ in changes}
        if tables - self._config.tables.keys():  # memberships, which change who listens to any table
            tables, self._listeners = set(self._config.tables), {}
        heard = defaultdict(set)
        for table in tables:
            listeners = self._listeners_of(table)
            for audience in changes & listeners.keys():
                for key in listeners[audience]:
                    heard[key.id].add(table)
        return heard

    def _listeners_of(self, table: str) -> dict[tuple[str, bytes], list[ApiKey]]:
        if table not in self._listeners:
            listeners = defaultdict(list)
            for key in self.keys:
                if may_read(key, table, settings := self._config.tables[table]):
                    with suppress(TooManyOwnersError):  # it can read nothing
                        for audience in audiences(key, table, self._accesses.read(grant_of(key, settings))):
                            listeners[audience].append(key)
            self._listeners[table] = listeners
        return self._listeners[table]
