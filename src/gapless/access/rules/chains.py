"""Follows a ledger's links from a caller to its owners, through any number of owners on the way.

The ledger holds each link once, so a team that gains a repository writes one entry, whatever its size. A caller has had
an owner whenever all the links of some route to it held together.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from gapless.access.rules.memberships import ALWAYS, united
from gapless.access.rules.owners import MAX_OWNERS
from gapless.config.members import usual_owner
from gapless.store.interface import View
from gapless.store.ledger import Awaited, Entry, Span, entries_of, member_id
from gapless.store.model import Tally

Named = tuple[str, bytes]  # a member or an owner, such as ("team_id", b"7")


@dataclass
class Reach:
    """Where a caller's links lead, and have led. Members go by their ids in the ledger."""

    spans: dict[Named, list[Span]] = field(default_factory=dict)  # of each owner
    members: dict[bytes, list[Span]] = field(default_factory=dict)  # when each one's links were the caller's
    entries: dict[bytes, list[tuple[list[Named], Entry]]] = field(default_factory=dict)  # with the owner's spellings
    tallies: dict[bytes, Tally] = field(default_factory=dict)  # while these stay the same, so does all the rest
    is_too_large: bool = False  # then the rest is incomplete

    @property
    def present_members(self) -> list[bytes]:
        return [member for member, spans in self.members.items() if spans[-1].is_open]

    def has(self, owner: Named) -> bool:
        return owner in self.spans and self.spans[owner][-1].is_open

    def awaited(self) -> Awaited | None:
        """One that stands for all the links that may give it another owner, once polls have confirmed their chains."""
        entries = (pair for member in self.present_members for pair in self.entries.get(member, ()))
        found = [entry.awaited for owners, entry in entries if entry.awaited and not self.has(owners[0])]
        polls = tuple(sorted({name for one in found for name in one.polls}))
        return min(found, key=lambda one: one.unseen)._replace(polls=polls) if found else None


def follow(ledger: View, caller: Collection[Named], spellings: Callable[[str], list[bytes]]) -> Reach:
    """Each turn reads one more step of every route, and goes on from the members that the caller has gained time in."""
    assert ledger.state.spec
    reach, usual, inherited = Reach(), usual_owner(ledger.state.spec.table), ledger.state.inherited
    owners_now = Counter[str]()  # by name
    gained = {member_id(*who): [ALWAYS] for who in caller}
    gained |= {member_id(*who, inherit=True): [ALWAYS] for who in caller if who[0] in inherited}
    while gained:
        tallies = ledger.owners.tallies(gained.keys() - reach.members.keys())
        reach.tallies |= tallies
        for member, spans in gained.items():
            reach.members[member] = united([*reach.members.get(member, ()), *spans])
        if any(tally.rows > MAX_OWNERS and gained[member][-1].is_open for member, tally in tallies.items()):
            reach.is_too_large = True
            break
        for member, entry in entries_of(ledger, list(tallies)):
            reach.entries.setdefault(member, []).append((owners_in(entry, usual, spellings), entry))

        further: defaultdict[bytes, list[Span]] = defaultdict(list)
        for member, while_member in gained.items():
            for owners, entry in reach.entries.get(member, ()):
                spans, had = _overlaps(while_member, entry.spans), reach.has(owners[0])
                for owner in _extend(reach.spans, owners, spans):
                    if owner[0] in inherited:
                        further[member_id(*owner, inherit=True)] += spans
                owners_now[owners[0][0]] += reach.has(owners[0]) - had
        reach.is_too_large = max(owners_now.values(), default=0) > MAX_OWNERS
        gained = {} if reach.is_too_large else {member: united(spans) for member, spans in further.items()}
    return reach


def owners_in(entry: Entry, usual_name: str, spellings: Callable[[str], list[bytes]]) -> list[Named]:
    """Its owner, in each spelling."""
    values = [bytes.fromhex(entry.owner[1:])] if entry.owner.startswith("\0") else spellings(entry.owner)
    return [(entry.name or usual_name, value) for value in values]


def _extend(known: dict[Named, list[Span]], owners: Iterable[Named], spans: list[Span]) -> Iterator[Named]:
    """Add these spans to each owner's. Yields those to which that is news, so a cycle is walked only once."""
    for owner in owners if spans else ():
        before = known.get(owner)
        known[owner] = united([*before, *spans]) if before else spans
        if known[owner] != before:
            yield owner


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
