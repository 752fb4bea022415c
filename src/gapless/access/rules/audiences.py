"""Which sync times a key hears of: for `last_sync_at`, long polls and webhooks."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gapless.access.rules.cache import Cache
from gapless.access.rules.grants import Access, Grant
from gapless.sequencer.sync_times import audience, key_audience
from gapless.store.interface import Syncs
from gapless.store.model import EVERYONE, ApiKey

Audience = tuple[str, bytes]  # the name of a table in the store, and an audience there

_FEW_OWNERS = 16  # whose times are cheaper to read again than to remember
_REMEMBERED = 200_000  # audiences in one worker


def audiences(key: ApiKey, table: str, access: Access) -> list[Audience]:
    """For a table that the key may read."""
    owners = [None] if access.grant.identity is None else access.owners
    groups = (EVERYONE, key_audience(key.id), *map(audience, owners))
    return [*((table, group) for group in groups), *ledger_audiences(access.grant, access.members)]


def ledger_audiences(grant: Grant, members: Iterable[bytes]) -> list[Audience]:
    """Where a member hears of a change to its own links, or to those that it inherits."""
    return [(grant.ledger.table, group) for group in (EVERYONE, *map(audience, members))] if grant.ledger else []


def all_audiences(key: ApiKey, accesses: Mapping[str, Access]) -> set[Audience]:
    return {found for table, access in accesses.items() for found in audiences(key, table, access)}


class _Known(NamedTuple):
    memberships: list[object]  # for which these were the audiences
    audiences: set[Audience]
    latest: int  # the times were read after this one was given
    times: dict[str, int]


class SyncTimes:
    """Reads callers' `last_sync_at`. For one with many owners, it looks only at the times given since it last asked."""

    def __init__(self, syncs: Syncs) -> None:
        self._syncs = syncs
        self._known = Cache[_Known](_REMEMBERED)

    def of(self, key: ApiKey, accesses: Mapping[str, Access]) -> dict[str, int]:
        """For each of these tables that has a time, all from one snapshot."""
        if any(len(access.owners) + len(access.members) > _FEW_OWNERS for access in accesses.values()):
            times = self._remembered(key, accesses)
        else:
            times = self._syncs.times(list(all_audiences(key, accesses)))
        # Joining or leaving an owner is a change to every table that has that owner.
        return {
            table: max(times[table], times.get(access.grant.ledger.table, 0) if access.grant.ledger else 0)
            for table, access in accesses.items()
            if table in times
        }

    def _remembered(self, key: ApiKey, accesses: Mapping[str, Access]) -> dict[str, int]:
        name, memberships = (key.id, *accesses), list[object](access.memberships for access in accesses.values())
        known, latest = self._known.get(name), self._syncs.latest()
        if not known or known.memberships != memberships or self._has_news(known, latest):
            wanted = all_audiences(key, accesses)
            known = _Known(memberships, wanted, latest, self._syncs.times(list(wanted)))
        self._known.put(name, known._replace(latest=latest), len(known.audiences))
        return known.times

    def _has_news(self, known: _Known, latest: int) -> bool:
        if latest == known.latest:
            return False
        most = len(known.audiences)
        news = self._syncs.after(known.latest, most)
        return not 0 < len(news) < most or not known.audiences.isdisjoint(news)
