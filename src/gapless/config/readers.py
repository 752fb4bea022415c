"""A row's readers: how the source gives them, and under which owners the store keeps the row.

Where a table has one rule, an owner is its bare value, in the source's answer and in the store. With several, the store
puts the owner's name first, as in `team_id=7`, so that team 7 and user 7 stay apart. A row is then stored once for each
of its owners. A row that everyone may see is stored only under `PUBLIC`, which every caller has.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

PUBLIC = b"*"

# With several rules, the source gives one part for each, between commas: the owner in hexadecimal, or this.
NOBODY = "-"

Owners = tuple[bytes | None, ...]  # under which a row is stored. A row that has none is stored under None.


class RuleSpec(Struct, frozen=True, omit_defaults=True):
    """A `Rule`, as the store keeps it."""

    name: str = ""  # of its owner
    path: tuple[str, ...] = ()  # foreign keys to follow, then the owner's column; empty for `everyone`
    when: str | None = None

    @property
    def is_public(self) -> bool:
        return not self.path


class Readers(NamedTuple):
    """The rules of one table."""

    rules: Sequence[RuleSpec]

    @property
    def names(self) -> list[str]:
        return sorted({rule.name for rule in self.rules if not rule.is_public})

    @property
    def are_named(self) -> bool:
        """Whether its owners need their names."""
        return len(self.rules) > 1 or self.may_be_public

    @property
    def may_be_public(self) -> bool:
        return any(rule.is_public for rule in self.rules)

    @property
    def may_overlap(self) -> bool:
        """Whether a row can be stored under more than one owner."""
        return sum(not rule.is_public for rule in self.rules) > 1

    @property
    def stores_by_owner(self) -> bool:
        """Whether each row is stored under its owner, always and only."""
        return not (self.are_named or any(rule.when for rule in self.rules))

    def stored(self, name: str, value: bytes) -> bytes:
        """What the store calls an owner."""
        return b"%s=%s" % (name.encode(), value) if self.are_named else value

    def by_rule(self, given: bytes | None) -> list[bytes | None]:
        """From what the source gives for a row, each rule's owner: None if it does not hold, and empty for everyone."""
        if not self.are_named:
            return [given] * len(self.rules)
        return [None if part == NOBODY else bytes.fromhex(part) for part in _parts(given)]

    def owners(self, given: bytes | None) -> set[tuple[str, bytes]]:
        """A row's owners, each as its name and its value. A public row has them too."""
        found = zip(self.rules, self.by_rule(given), strict=True)
        return {(rule.name, value) for rule, value in found if value is not None and not rule.is_public}

    def stored_under(self, rows: Sequence[bytes | None]) -> list[Owners]:
        """For each of some rows, from what the source gives for it."""
        if not self.are_named:
            return list(zip(rows))
        distinct = list(set(rows))
        by_rule = []  # a batch has far fewer owners than ways to combine them, so each is decoded once
        for rule, parts in zip(self.rules, zip(*map(_parts, distinct), strict=True), strict=True):
            owner_in = {
                part: PUBLIC if rule.is_public else self.stored(rule.name, bytes.fromhex(part))
                for part in set(parts) - {NOBODY}
            }
            by_rule.append(map(owner_in.get, parts))
        known = dict(zip(distinct, map(_kept_under, zip(*by_rule, strict=True)), strict=True))
        return [known[given] for given in rows]

    def group_of(self, owner: bytes) -> bytes:
        """No row is stored under two owners of the same group."""
        name = owner.partition(b"=")[0]
        return name if [rule.name.encode() for rule in self.rules].count(name) == 1 else owner


def _parts(given: bytes | None) -> list[str]:
    return (given or b"").decode().split(",")


def _kept_under(by_rule: Owners) -> Owners:
    if PUBLIC in by_rule:
        return (PUBLIC,)
    return tuple(dict.fromkeys(filter(None, by_rule))) or (None,)
