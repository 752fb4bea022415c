"""Follows a ledger's links from a caller to its owners, through any number of owners on the way.

The ledger holds each link once, so a team that gains a repository writes one entry, whatever its size. A caller has had
an owner whenever all the links of some route to it held together.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gapless.access.rules.cache import Cache
from gapless.access.rules.memberships import ALWAYS, united
from gapless.access.rules.owners import MAX_OWNERS
from gapless.config.members import usual_owner
from gapless.store.interface import View
from gapless.store.ledger import Awaited, Entry, Span, entries_of, member_id
from gapless.store.model import Tally

Named = tuple[str, bytes]  # a member or an owner, such as ("team_id", b"7")
Links = list[tuple[list[Named], Entry]]  # one member's entries, each with its owner in every spelling

_SHARED = 150_000  # links in one worker


@dataclass
class Reach:
    """Where a caller's links lead, and have led. Members go by their ids in the ledger."""

    spans: dict[Named, list[Span]] = field(default_factory=dict)  # of each owner
    members: dict[bytes, list[Span]] = field(default_factory=dict)  # when each one's links were the caller's
    links: dict[bytes, Links] = field(default_factory=dict)  # of each member
    used: list[Entry] = field(default_factory=list)  # those that `spans` are made of
    tallies: dict[bytes, Tally] = field(default_factory=dict)  # while these stay the same, so does all the rest
    is_too_large: bool = False  # then the rest is incomplete

    @property
    def present_members(self) -> list[bytes]:
        return [member for member, spans in self.members.items() if spans[-1].is_open]

    def has(self, owner: Named) -> bool:
        return owner in self.spans and self.spans[owner][-1].is_open

    def extend(self, member: bytes, while_member: list[Span]) -> Iterator[tuple[Named, list[Span], bool]]:
        """Add what a member's links give in these spans. Yields only what is news, so a cycle is walked just once.

        That is each owner with its added spans, and whether the caller now has one owner more.
        """
        for owners, entry in self.links.get(member, ()):
            for owner in owners if entry.spans else ():
                before = self.spans.get(owner, [])
                had = bool(before) and before[-1].is_open
                if had and before[-1].joined <= max(while_member[0].joined, entry.spans[0].joined):
                    continue  # as are most links of a caller with many routes to each owner
                spans = _overlaps(while_member, entry.spans)
                if (after := united([*before, *spans]) if before else spans) != before:
                    self.spans[owner] = after
                    self.used.append(entry)
                    yield owner, spans, after[-1].is_open and not had and owner == owners[0]

    def awaited(self) -> Awaited | None:
        """One that stands for all the links that may give it another owner, once polls have confirmed their chains."""
        entries = (pair for member in self.present_members for pair in self.links.get(member, ()))
        found = [entry.awaited for owners, entry in entries if entry.awaited and not self.has(owners[0])]
        polls = tuple(sorted({name for one in found for name in one.polls}))
        return min(found, key=lambda one: one.unseen)._replace(polls=polls) if found else None


class Chains:
    """It remembers each member's links, since a team's are all its users' too. Thread-safe."""

    def __init__(self, spellings: Callable[[str], list[bytes]]) -> None:
        self._spellings = spellings
        self._links = Cache[tuple[object, Links]](_SHARED)

    def follow(self, ledger: View, caller: Collection[Named]) -> Reach:
        """Each turn takes one more step on every route, from the members that the caller has gained time in."""
        reach, inherited = Reach(), ledger.state.inherited
        named = {member_id(*who): [ALWAYS] for who in caller}
        gained = named | {member_id(*who, inherit=True): [ALWAYS] for who in caller if who[0] in inherited}
        owners_now = Counter[str]()  # by name
        while gained and not reach.is_too_large:
            tallies = ledger.owners.tallies(gained.keys() - reach.members.keys())
            reach.tallies |= tallies
            for member, spans in gained.items():
                reach.members[member] = united([*reach.members.get(member, ()), *spans])
            if any(tally.rows > MAX_OWNERS and gained[member][-1].is_open for member, tally in tallies.items()):
                reach.is_too_large = True
                break
            reach.links |= self._read(ledger, tallies, unshared=named)
            further: defaultdict[bytes, list[Span]] = defaultdict(list)
            for member, while_member in gained.items():
                for (name, value), spans, is_new in reach.extend(member, while_member):
                    owners_now[name] += is_new
                    if name in inherited:
                        further[member_id(name, value, inherit=True)] += spans
            reach.is_too_large = max(owners_now.values(), default=0) > MAX_OWNERS
            gained = {member: united(spans) for member, spans in further.items()}
        return reach

    def _read(self, ledger: View, tallies: Mapping[bytes, Tally], unshared: Collection[bytes]) -> dict[bytes, Links]:
        assert ledger.state.spec
        name, floor, found = ledger.state.spec.table, ledger.state.floor, dict[bytes, Links]()
        for member, tally in tallies.items():
            if (known := self._links.get((name, member))) and known[0] == (floor, tally):
                found[member] = known[1]
        read: dict[bytes, Links] = {member: [] for member in tallies if member not in found}
        for member, entry in entries_of(ledger, list(read)):
            read[member].append((owners_in(entry, usual_owner(name), self._spellings), entry))
        for member, links in read.items():
            if member not in unshared:
                self._links.put((name, member), ((floor, tallies[member]), links), len(links))
        return found | read


def owners_in(entry: Entry, usual_name: str, spellings: Callable[[str], list[bytes]]) -> list[Named]:
    """Its owner, in each spelling."""
    values = [bytes.fromhex(entry.owner[1:])] if entry.owner.startswith("\0") else spellings(entry.owner)
    return [(entry.name or usual_name, value) for value in values]


def _overlaps(ones: Sequence[Span], others: list[Span]) -> list[Span]:
    """When two links held together. If one ended in the round in which the other began, they never did."""
    if ones == [ALWAYS]:
        return others
    found, i, j = [], 0, 0
    while i < len(ones) and j < len(others):
        one, other = ones[i], others[j]
        first_to_end = one if one.left <= other.left else other
        if (joined := max(one.joined, other.joined)) < first_to_end.left:
            found.append(Span(joined, first_to_end.until, first_to_end.left))
        i, j = (i + 1, j) if first_to_end is one else (i, j + 1)
    return found
