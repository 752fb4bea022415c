"""Which keys may see something that has changed. It goes by the sync times that also wake long polls."""

from collections import defaultdict
from collections.abc import Set

from gapless.access.rules.audiences import Audience, audiences, ledger_audiences
from gapless.access.rules.grants import AccessReader, TooManyOwnersError, grant_of
from gapless.access.rules.permissions import may_read
from gapless.config import Config
from gapless.config.members import is_hidden
from gapless.store.interface import Store
from gapless.store.model import ApiKey


class NewsForKeys:
    """For one list of keys. It works out who listens to a table when that first changes, and remembers."""

    def __init__(self, store: Store, config: Config, keys: list[ApiKey]) -> None:
        self.keys = keys
        self._config = config
        self._accesses = AccessReader(store)
        self._listeners: dict[str, dict[Audience, list[ApiKey]]] = {}  # by table, then by audience

    def by_key(self, changes: Set[Audience]) -> dict[str, set[str]]:
        """By each key's id, the tables in which something has changed for it."""
        changed = {name for name, _ in changes}
        of_ledgers = {(name, group) for name, group in changes if is_hidden(name)}
        heard = defaultdict(set)
        for table, settings in self._config.tables.items():
            if not (table in changed or settings.ledger in changed):
                continue
            a_key_joined_or_left = any(audience in self._listeners.get(table, ()) for audience in of_ledgers)
            if a_key_joined_or_left:
                del self._listeners[table]
            listeners = self._listeners_of(table)
            for audience in changes & listeners.keys():
                for key in listeners[audience]:
                    heard[key.id].add(table)
        return heard

    def _listeners_of(self, table: str) -> dict[Audience, list[ApiKey]]:
        if table not in self._listeners:
            listeners = defaultdict(list)
            for key in self.keys:
                for audience in self._audiences(key, table):
                    listeners[audience].append(key)
            self._listeners[table] = listeners
        return self._listeners[table]

    def _audiences(self, key: ApiKey, table: str) -> list[Audience]:
        if not may_read(key, table, self._config.tables[table]):
            return []
        grant = grant_of(key, self._config.tables[table])
        try:
            return audiences(key, table, self._accesses.read(grant))
        except TooManyOwnersError as error:  # it can read nothing until it has left some
            return ledger_audiences(grant, error.members)
