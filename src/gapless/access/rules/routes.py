"""Shows people the chains that `chains` follows: a shortest route between a caller and an owner, as of now."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gapless.access.rules.chains import Named, owners_in
from gapless.access.rules.grants import spellings
from gapless.config import Table
from gapless.config.members import usual_owner
from gapless.store.interface import Store
from gapless.store.ledger import entries_of, member_id

_BATCH = 1000  # members


class ChainLink(NamedTuple):
    member: Named
    owner: Named
    inherit: bool


class ShortestRoutes:
    """In the ledger of one table."""

    def __init__(self, store: Store, table: Table) -> None:
        self._store = store
        self._table = table

    def of_caller(self, caller: Collection[Named]) -> dict[Named, ChainLink | None]:
        """Each owner that it has, with the last link of the way there."""
        last: dict[Named, ChainLink | None] = dict.fromkeys(caller)
        members = [(who, inherit) for who in caller for inherit in (False, True)]
        while members:
            links, members = list(self._links(members)), []
            for link in links:
                if link.owner not in last:
                    last[link.owner] = link
                    members.append((link.owner, True))
        return last

    def to_owners(self, owners: Iterable[Named]) -> dict[Named, dict[Named, ChainLink]]:
        """For each owner, all that are its members, with the first link of their way there. It reads every link."""
        leading_to = defaultdict(list)
        for link in self._links(self._all_members()):
            leading_to[link.owner].append(link)
        found: dict[Named, dict[Named, ChainLink]] = {}
        for owner in owners:
            first = found[owner] = {}
            reached, waiting = {owner}, deque([owner])
            while waiting:
                for link in leading_to[waiting.popleft()]:
                    if link.member in reached:
                        continue
                    if link.inherit:
                        first[link.member] = link
                        reached.add(link.member)
                        waiting.append(link.member)
                    else:
                        first.setdefault(link.member, link)
        return found

    def _all_members(self) -> list[tuple[Named, bool]]:
        """The ledger has only their digests."""
        found = set()
        for members in self._table.members:
            with self._store.read(members.name) as view:
                found |= {((members.member_name, value), members.inherit) for value in view.owners_changed(0)}
        return sorted(found)

    def _links(self, members: list[tuple[Named, bool]]) -> Iterator[ChainLink]:
        for start in range(0, len(members) if self._table.ledger else 0, _BATCH):
            ids = {member_id(*who, inherit=inherit): (who, inherit) for who, inherit in members[start : start + _BATCH]}
            with self._store.read(self._table.ledger) as view:
                entries = [(ids[member], entry) for member, entry in entries_of(view, list(ids)) if entry.is_open]
            for (who, inherit), entry in entries:
                for owner in owners_in(entry, usual_owner(self._table.ledger), spellings):
                    yield ChainLink(who, owner, inherit)
