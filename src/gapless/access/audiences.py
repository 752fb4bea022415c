"""Which sync times a key hears of: for `last_sync_at`, long polls and webhooks."""

from gapless.access.grants import Access
from gapless.sequencer.syncs import EVERYONE, audience, key_audience
from gapless.store.model import ApiKey

Audience = tuple[str, bytes]  # the name of a table in the store, and an audience there


def audiences(key: ApiKey, table: str, access: Access) -> list[Audience]:
    """For a table that the key may read."""
    grant = access.grant
    owners = [None] if grant.identity is None else access.owners
    found = [(table, group) for group in (EVERYONE, key_audience(key.id), *map(audience, owners))]
    if grant.ledger:  # where a member hears of its own joining and leaving
        found += [(grant.ledger.table, group) for group in (EVERYONE, *map(audience, grant.members))]
    return found
