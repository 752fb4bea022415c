"""A row's readers: how the source gives them, and under which owners the store keeps the row.

Where a table has one rule, an owner is its bare value, in the source's answer and in the store. With several, the store
puts the owner's name first, as in `team_id=7`, so that team 7 and user 7 stay apart. A row is then stored once for each
of its owners. A row that everyone may see is stored only under `PUBLIC`, which every caller has.
"""

from binascii import unhexlify
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

PUBLIC = b"*"

# With several rules, the source gives one part for each, between commas: the owner in hexadecimal, or this.
NOBODY = "-"
_NOBODY = NOBODY.encode()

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
        return [None if part == _NOBODY else unhexlify(part) for part in _parts(given)]

    def owners(self, given: bytes | None) -> set[tuple[str, bytes]]:
        """A row's owners, each as its name and its value. A public row has them too."""
        found = zip(self.rules, self.by_rule(given), strict=True)
        return {(rule.name, value) for rule, value in found if value is not None and not rule.is_public}

    def without_conditions(self, given: bytes | None) -> bytes | None:
        """What the source would give for the same row if no rule's `when` held."""
        if not self.are_named:
            return None if any(rule.when for rule in self.rules) else given
        return b",".join(_NOBODY if rule.when else part for rule, part in zip(self.rules, _parts(given), strict=True))

    def stored_under(self, rows: Sequence[bytes | None]) -> list[Owners]:
        """For each of some rows, from what the source gives for it. It goes rule by rule, which is much faster."""
        if not (self.are_named and rows):
            return list(zip(rows))
        parts, step = _parts(b",".join([given or b"" for given in rows])), len(self.rules)
        owners, is_public = [], [False] * len(rows)
        for first, rule in enumerate(self.rules):
            its_parts = parts[first::step]
            if rule.is_public:
                is_public = [was or part != _NOBODY for was, part in zip(is_public, its_parts, strict=True)]
            else:
                prefix = self.stored(rule.name, b"")
                owners.append([None if part == _NOBODY else prefix + unhexlify(part) for part in its_parts])
        each: Iterable[Owners] = zip(*owners, strict=True) if owners else [(None,)] * len(rows)
        if len(owners) > len(self.names) or any(None in some for some in owners):
            each = (some if all(some) and len({*some}) == len(some) else _distinct(some) for some in each)
        return [(PUBLIC,) if public else some for public, some in zip(is_public, each, strict=True)]

    def groups(self, owners: Iterable[bytes]) -> list[list[bytes]]:
        """No row is stored under two owners of one group. The public owner, which shares no row at all, is in none."""
        names = [rule.name.encode() for rule in self.rules]
        with_one_rule = {name for name in names if names.count(name) == 1}
        groups: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for owner in owners:
            if owner != PUBLIC:
                name = owner.partition(b"=")[0]
                groups[name if name in with_one_rule else owner].append(owner)
        return list(groups.values())


def _parts(given: bytes | None) -> list[bytes]:
    return (given or b"").split(b",")


def _distinct(owners: Owners) -> Owners:
    return tuple(dict.fromkeys(filter(None, owners))) or (None,)
