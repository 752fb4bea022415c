"""Whose rows a key sees in a table that it may use: what the key says, and what the ledger adds to that."""

import hashlib
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple
from uuid import UUID

from msgspec.structs import replace

from gapless.access.rules.cache import Cache
from gapless.access.rules.chains import Named, Reach, follow
from gapless.access.rules.memberships import ALWAYS, Memberships, fixed, gathered
from gapless.access.rules.owners import MAX_OWNERS
from gapless.config import Table
from gapless.config.spec import Spec
from gapless.sequencer.ledger_writer import ledger_spec
from gapless.store.interface import Store, View
from gapless.store.ledger import Awaited
from gapless.store.model import ApiKey, State, Tally

_UUID = re.compile(r"[0-9a-f]{8}(-?)(?:[0-9a-f]{4}\1){3}[0-9a-f]{12}", re.IGNORECASE)
_LONGEST_LABEL = 200
_REMEMBERED = 200_000  # memberships in one worker, over all the callers that it has seen lately


class Grant(NamedTuple):
    """What a key says about one table. With no `identity`, it sees the rows of all owners."""

    identity: bytes | None = None  # cursors and checkpoints are good only for the same
    label: str | None = None  # the same for people, and for a mirror, which starts again when it changes
    owners: tuple[bytes, ...] = ()  # that the key names itself, in each of their spellings
    named: int = 0  # how many owners and members that is
    several: bool = False  # if not, `owners` are the spellings of one
    members: tuple[Named, ...] = ()  # whose memberships count, in each of their spellings
    owner_name: str = ""  # the table's. Owners of other names are only on the way.
    ledger: Spec | None = None
    follows: tuple[str, ...] = ()  # the ledger's name, and then the hidden tables that it is made from
    listed: bool = False  # whether a token lists its owners, so that its next one may list others


ALL = Grant()


def grant_of(key: ApiKey, table: Table) -> Grant:
    """For a key that `permissions.denial` lets in."""
    if key.raw or not table.owner_name:
        return ALL
    own = tuple(key.values_of(table.owner_name))
    member_names = sorted({one.member_name for one in table.members} & key.owners.keys())
    grant = _named(own, tuple((name, value) for name in member_names for value in key.values_of(name)))
    if key.is_token and any(isinstance(key.owners.get(name), list) for name in (table.owner_name, *member_names)):
        grant = grant._replace(listed=True)
    if grant.members:
        ledger = ledger_spec(table)
        follows = (ledger.table, *(one.name for one in table.members))
        return grant._replace(ledger=ledger, follows=follows, owner_name=table.owner_name)
    return grant


@lru_cache(maxsize=1024)
def _named(own: tuple[str, ...], memberships: tuple[tuple[str, str], ...]) -> Grant:
    owners = tuple(dict.fromkeys(spelling for value in own for spelling in spellings(value)))
    if len(own) == 1 and not memberships:
        return Grant(owners[0], own[0], owners, named=1)
    digest = hashlib.sha256(ascii((sorted(own), sorted(memberships))).encode()).hexdigest()
    label = ",".join([*sorted(own), *(f"{name}={value}" for name, value in memberships)])
    label = label if len(label) <= _LONGEST_LABEL else f"{len(own) + len(memberships)} owners, {digest[:16]}"
    members = tuple((name, spelling) for name, value in memberships for spelling in spellings(value))
    identity = b"\xff" + digest.encode()  # no text starts with that byte
    return Grant(identity, label, owners, len(own) + len(memberships), several=True, members=members)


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
        self._remembered = Cache[_Known](_REMEMBERED)

    def read(self, grant: Grant) -> Access:
        if grant.named > MAX_OWNERS:
            raise TooManyOwnersError
        if not grant.ledger:
            return Access(grant, fixed(grant.owners) if grant.several else None)
        caller = grant.ledger.table, grant.identity, grant.owner_name
        with self._store.read(grant.ledger.table) as view:
            if view.state.spec != grant.ledger or not view.state.bookmark:  # it is not yet made from these settings
                return Access(grant, fixed(grant.owners), State())
            known = self._remembered.get(caller)
            if not (known and known.still_holds(view)):
                reach = follow(view, grant.members, spellings)
                size = len(reach.spans) + len(reach.members)
                known = _Known(_access(grant, reach), list(reach.members), reach.tallies, size)
            access = known.access._replace(grant=grant, ledger=view.state)
        self._remembered.put(caller, known._replace(access=access), known.size)
        if not access.memberships:
            raise TooManyOwnersError(access.members)
        return access


def _access(grant: Grant, reach: Reach) -> Access:
    if reach.is_too_large:
        return Access(grant, members=reach.present_members)
    spans = [(owner, [ALWAYS]) for owner in grant.owners]
    spans += [(value, some) for (name, value), some in reach.spans.items() if name == grant.owner_name]
    entries = [entry for some in reach.entries.values() for _, entry in some]
    return Access(grant, gathered(spans, entries), None, reach.present_members, reach.awaited())
