"""Which sync times a key hears of: for `last_sync_at`, long polls and webhooks."""

from gapless.access import permissions
from gapless.config import Config
from gapless.sequencer.syncs import EVERYONE, audience, key_audience
from gapless.store.interface import Store
from gapless.store.model import ApiKey


def audiences(store: Store, config: Config, key: ApiKey, table: str) -> list[tuple[str, bytes]]:
    """For a table that the key may read. Each is the name of a table in the store, and an audience there."""
    own = audience(permissions.owner_of(key, config.tables[table]))
    return [(table, group) for group in (EVERYONE, own, key_audience(key.id))]
