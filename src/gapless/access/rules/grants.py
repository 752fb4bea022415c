"""Whose rows a key sees in a table that it may use: what the key says, and what the ledger adds to that."""

import hashlib
import re
from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple
from uuid import UUID

from msgspec.structs import replace

from gapless.access.rules.cache import Cache
from gapless.access.rules.chains import Chains, Named, Reach
from gapless.access.rules.memberships import ALWAYS, Memberships, fixed, gathered
from gapless.access.rules.owners import MAX_OWNERS
from gapless.config import Table
from gapless.config.readers import PUBLIC, Readers
from gapless.config.spec import Spec, rules_of
from gapless.sequencer.ledger_writer import ledger_spec
from gapless.store.interface import Store, View
from gapless.store.ledger import Awaited
from gapless.store.model import ApiKey, State, Tally

_UUID = re.compile(r"[0-9a-f]{8}(-?)(?:[0-9a-f]{4}\1){3}[0-9a-f]{12}", re.IGNORECASE)
_LONGEST_LABEL = 200
_REMEMBERED = 200_000  # memberships in one worker, over all the callers that it has seen lately

_Values = tuple[tuple[str, str], ...]  # those that a key has, each after its name


class Grant(NamedTuple):
    """What a key says about one table. With no `identity`, it sees the rows of all owners."""

    identity: bytes | None = None  # cursors and checkpoints are good only for the same
    label: str | None = None  # the same for people, and for a mirror, which starts again when it changes
    owners: tuple[bytes, ...] = ()  # that the key names itself, in each of their spellings
    named: int = 0  # how many owners and members that is
    several: bool = False  # if not, `owners` are the spellings of one
    members: tuple[Named, ...] = ()  # whose memberships count, in each of their spellings
    # The names of the table's owners, each with what the store puts before its values. Others are only on the way.
    prefixes: tuple[tuple[str, bytes], ...] = ()
    ledger: Spec | None = None
    follows: tuple[str, ...] = ()  # the ledger's name, and then the hidden tables that it is made from
    listed: bool = False  # whether a token lists its owners, so that its next one may list others

    @property
    def question(self) -> Hashable:
        """Grants that have the same one come to the same owners."""
        return self.ledger and self.ledger.table, self.identity, self.prefixes


ALL = Grant()


def grant_of(key: ApiKey, table: Table) -> Grant:
    """For a key that `permissions.denial` lets in."""
    if key.raw or not table.rules:
        return ALL
    names, member_names = table.owner_names, sorted({one.member_name for one in table.members} & key.owners.keys())
    grant = _named(Readers(tuple(rules_of(table))), _values(key, names), _values(key, member_names))
    if key.is_token and any(isinstance(key.owners.get(name), list) for name in (*names, *member_names)):
        grant = grant._replace(listed=True)
    if grant.members:
        ledger = ledger_spec(table)
        return grant._replace(ledger=ledger, follows=(ledger.table, *(one.name for one in table.members)))
    return grant


def _values(key: ApiKey, names: Sequence[str]) -> _Values:
    return tuple((name, value) for name in names for value in key.values_of(name))


@lru_cache(maxsize=1024)
def _named(readers: Readers, own: _Values, memberships: _Values) -> Grant:
    owners = [readers.stored(name, spelling) for name, value in own for spelling in spellings(value)]
    owners = list(dict.fromkeys([*owners, PUBLIC] if readers.may_be_public else owners))
    if len(own) == 1 and not (memberships or readers.are_named):
        return Grant(owners[0], own[0][1], tuple(owners), named=1)
    texts = sorted(f"{name}={value}" if readers.are_named else value for name, value in own)
    texts += [PUBLIC.decode()] if readers.may_be_public else []
    digest = hashlib.sha256(ascii((texts, sorted(memberships))).encode()).hexdigest()
    named = len(own) + len(memberships)
    label = _label(readers, own, memberships)
    return Grant(
        identity=b"\xff" + digest.encode(),  # no text starts with that byte
        label=label if len(label) <= _LONGEST_LABEL else f"{named} owners, {digest[:16]}",
        owners=tuple(owners),
        named=named,
        several=True,
        members=tuple((name, spelling) for name, value in memberships for spelling in spellings(value)),
        prefixes=tuple((name, readers.stored(name, b"")) for name in readers.names),
    )


def _label(readers: Readers, own: _Values, memberships: _Values) -> str:
    """The first rule's owners go without their name, so that a mirror still knows its key when rules are added."""
    first = next((rule.name for rule in readers.rules if not rule.is_public), None)
    parts = sorted(value if name == first else f"{name}={value}" for name, value in {*own} - {*memberships})
    return ",".join([*parts, *(f"{name}={value}" for name, value in memberships)]) or "everyone"


def spellings(value: str) -> list[bytes]:
    """The value itself and, for a UUID, the other ways in which databases and logins write it."""
    found = [value]
    if _UUID.fullmatch(value):
        dashed = str(UUID(value))
        found += [spelling for plain in (dashed, dashed.replace("-", "")) for spelling in (plain, plain.upper())]
    return [spelling.encode() for spelling in dict.fromkeys(found)]


class Access(NamedTuple):
    """A grant, with the owners that it has come to by the time of a request."""

    grant: Grant
    memberships: Memberships | None = None  # None for one owner, or all
    ledger: State | None = None  # in which they were read
    members: Sequence[bytes] = ()  # whose links are the caller's now, as the ledger calls them
    awaited: Awaited | None = None  # stands for all its links that do not count yet

    @property
    def owners(self) -> Collection[bytes]:
        return self.memberships.present if self.memberships else self.grant.owners

    @property
    def last_change(self) -> int:
        """The stamp of the caller's last joining or leaving."""
        return self.memberships.changed if self.memberships else 0

    def in_table(self, table: str) -> "Access":
        """With the memberships as they have taken effect there, and the ledger's horizon as it holds there."""
        if not (self.memberships and self.ledger):
            return self
        lag = self.ledger.lags.get(table)
        ledger = replace(self.ledger, horizon=lag.horizon) if lag else self.ledger
        memberships = self.memberships.in_table(table, lag, ledger.opened.get(table, 0))
        return self._replace(memberships=memberships, ledger=ledger)

    def complete_until(self, horizon: int) -> int | None:
        """See `Memberships.complete_until`."""
        time = self.memberships.complete_until(horizon) if self.memberships else None
        return min(self.awaited.unseen, time or self.awaited.unseen) if self.awaited else time


class TooManyOwnersError(Exception):
    def __init__(self, members: Sequence[bytes] = ()) -> None:
        self.members = members  # it stays so until the links of one of these change


class _Known(NamedTuple):
    """What a caller's links came to, when the ledger last had this state."""

    access: Access  # with no memberships if it has too many
    asked: list[bytes]  # the members that were looked up
    tallies: dict[bytes, Tally]
    size: int

    def still_holds(self, ledger: View) -> bool:
        then, now = self.access.ledger, ledger.state
        if not then or (then.floor, then.inherited) != (now.floor, now.inherited):
            return False
        is_idle = (then.changed, then.changes) == (now.changed, now.changes)
        return is_idle or ledger.owners.tallies(self.asked) == self.tallies


class AccessReader:
    """Reads the ledger for grants. While a caller's memberships stay the same, that is one look-up. Thread-safe."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._chains = Chains(spellings)
        self._remembered = Cache[_Known](_REMEMBERED)

    def read(self, grant: Grant) -> Access:
        if grant.ledger:
            with self._store.read(grant.ledger.table) as view:
                return self._in_ledger(view, grant)
        if grant.named > MAX_OWNERS:
            raise TooManyOwnersError
        return Access(grant, fixed(grant.owners) if grant.several else None)

    def read_together(self, ledger: str, grants: Sequence[Grant]) -> list[Access | TooManyOwnersError]:
        """For grants that have the same ledger, from one snapshot of it. A refusal is returned, and not raised."""
        outcomes: list[Access | TooManyOwnersError] = []
        with self._store.read(ledger) as view:
            for grant in grants:
                try:
                    outcomes.append(self._in_ledger(view, grant))
                except TooManyOwnersError as refusal:
                    outcomes.append(refusal)
        return outcomes

    def _in_ledger(self, view: View, grant: Grant) -> Access:
        if grant.named > MAX_OWNERS:
            raise TooManyOwnersError
        if view.state.spec != grant.ledger or not view.state.bookmark:  # it is not yet made from these settings
            return Access(grant, fixed(grant.owners), State())
        known = self._remembered.get(grant.question)
        if not (known and known.still_holds(view)):
            reach = self._chains.follow(view, grant.members)
            size = len(reach.spans) + len(reach.members)
            known = _Known(_access(grant, reach), list(reach.members), reach.tallies, size)
        access = known.access._replace(grant=grant, ledger=view.state)
        self._remembered.put(grant.question, known._replace(access=access), known.size)
        if not access.memberships:
            raise TooManyOwnersError(access.members)
        return access


def _access(grant: Grant, reach: Reach) -> Access:
    if reach.is_too_large:
        return Access(grant, members=reach.present_members)
    spans = [(owner, [ALWAYS]) for owner in grant.owners]
    prefixes = dict(grant.prefixes)
    spans += [(prefixes[name] + value, some) for (name, value), some in reach.spans.items() if name in prefixes]
    return Access(grant, gathered(spans, reach.used), None, reach.present_members, reach.awaited())
