"""Whose rows a key sees in a table that it may use: what the key says, and what the ledger adds to that."""

import hashlib
import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple
from uuid import UUID

from msgspec.structs import replace

from gapless.access.rules.cache import Cache
from gapless.access.rules.memberships import Memberships, fixed, gathered
from gapless.access.rules.owners import MAX_OWNERS
from gapless.config import Table
from gapless.config.spec import Spec
from gapless.sequencer.ledger_writer import ledger_spec
from gapless.store.interface import Store
from gapless.store.ledger import Entry, entries_of, member_id
from gapless.store.model import ApiKey, State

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
    members: tuple[bytes, ...] = ()  # whose memberships count, as the ledger calls them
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
        ledger = ledger_spec(table.members)
        return grant._replace(ledger=ledger, follows=(ledger.table, *(one.name for one in table.members)))
    return grant


@lru_cache(maxsize=1024)
def _named(own: tuple[str, ...], memberships: tuple[tuple[str, str], ...]) -> Grant:
    owners = tuple(dict.fromkeys(spelling for value in own for spelling in spellings(value)))
    if len(own) == 1 and not memberships:
        return Grant(owners[0], own[0], owners, named=1)
    digest = hashlib.sha256(ascii((sorted(own), sorted(memberships))).encode()).hexdigest()
    label = ",".join([*sorted(own), *(f"{name}={value}" for name, value in memberships)])
    label = label if len(label) <= _LONGEST_LABEL else f"{len(own) + len(memberships)} owners, {digest[:16]}"
    ids = tuple(member_id(name, spelling) for name, value in memberships for spelling in spellings(value))
    identity = b"\xff" + digest.encode()  # no text starts with that byte
    return Grant(identity, label, owners, len(own) + len(memberships), several=True, members=ids)


def spellings(value: str) -> list[bytes]:
    """The value itself and, for a UUID, the other ways in which databases and logins write it."""
    found = [value]
    if _UUID.fullmatch(value):
        dashed = str(UUID(value))
        found += [spelling for plain in (dashed, dashed.replace("-", "")) for spelling in (plain, plain.upper())]
    return [spelling.encode() for spelling in dict.fromkeys(found)]


def _owners_in(entry: Entry) -> list[bytes]:
    return [bytes.fromhex(entry.owner[1:])] if entry.owner.startswith("\0") else spellings(entry.owner)


class Access(NamedTuple):
    """A grant, with the owners that it has come to by the time of a request."""

    grant: Grant
    memberships: Memberships | None = None  # None for one owner, or all
    ledger: State | None = None  # in which they were read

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
        return Access(self.grant, self.memberships.in_table(table, lag, ledger.opened.get(table, 0)), ledger)

    def complete_until(self, horizon: int) -> int | None:
        """See `Memberships.complete_until`."""
        return self.memberships.complete_until(horizon) if self.memberships else None


class TooManyOwnersError(Exception):
    pass


class AccessReader:
    """Reads the ledger for grants. While a caller's memberships stay the same, that is one look-up. Thread-safe."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._remembered = Cache[tuple[object, Memberships]](_REMEMBERED)

    def read(self, grant: Grant) -> Access:
        if grant.named > MAX_OWNERS:
            raise TooManyOwnersError
        if not grant.ledger:
            return Access(grant, fixed(grant.owners) if grant.several else None)
        caller = grant.ledger.table, grant.identity
        with self._store.read(grant.ledger.table) as view:
            if view.state.spec != grant.ledger or not view.state.bookmark:  # it is not yet made from these settings
                return Access(grant, fixed(grant.owners), State())
            tallies = view.owners.tallies(grant.members)
            if sum(tally.rows for tally in tallies.values()) > MAX_OWNERS:
                raise TooManyOwnersError
            version = view.state.floor, tallies
            known, memberships = self._remembered.get(caller) or (None, None)
            if memberships is None or known != version:
                entries = [entry for member in tallies for entry in entries_of(view, member)]
                memberships = gathered(entries, _owners_in, grant.owners)
                self._remembered.put(caller, (version, memberships), len(memberships.spans))
            return Access(grant, memberships, view.state)
