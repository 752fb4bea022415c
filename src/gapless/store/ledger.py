"""A ledger: who has been a member of which owner, and when. Tables whose owners have the same names share one.

It is a table of the store like any other. Its "owners" are the members, and it has one row for each member and owner,
so a change of membership writes the same few bytes however many rows the owner has, or callers inherit it.
Its stamps and those of the rows are on one scale: `sequencer.ledger_writer` sees to that.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gapless.store.interface import View
from gapless.store.model import Selection
from gapless.store.owners import FOR_EVER, StampRange


class Span(NamedTuple):
    """One membership, from joining to leaving."""

    joined: int
    until: int = FOR_EVER  # no row that is stamped later was shown to the member
    left: int = FOR_EVER  # the stamp of the deletions that leaving brings

    @property
    def is_open(self) -> bool:
        return self.left == FOR_EVER


class Delay(NamedTuple):
    """A joining or leaving that took effect in one table at another stamp than its own."""

    table: str
    stamp: int
    joining: bool
    at: int
    until: int  # no row of that table with a later stamp had been shown to any member


class Awaited(NamedTuple):
    """A new link that does not count yet. Others of its chain are polled, and may have ended since their last poll."""

    polls: tuple[str, ...]  # the hidden tables that must be read again
    seen: int  # by this time it had been committed
    unseen: int  # and by this time it had not
    stamp: int  # when this was written


class Entry(Struct, omit_defaults=True):
    """One link, from the member that it is stored under to an owner."""

    owner: str  # see `owner_text`
    spans: list[Span]  # oldest first
    delays: list[Delay] = []
    times: dict[int, int] = {}  # for the stamp of each joining and leaving, a time before it was committed
    name: str = ""  # of the owner, unless the ledger is called after it
    awaited: Awaited | None = None

    @property
    def is_open(self) -> bool:
        return bool(self.spans and self.spans[-1].is_open)


class Row(NamedTuple):
    stamp: int
    owner: bytes  # in the store's sense: a member
    body: bytes


decode_entry = msgspec.json.Decoder(Entry).decode


def member_id(name: str, value: bytes, *, inherit: bool = False) -> bytes:
    """What the ledger calls the member with `user_id=5`, say. It has a fixed length, and names no person.

    The links that its own members inherit are kept apart, under a second id.
    """
    return _short(b"\xff" * inherit + name.encode() + b"=" + value)  # no name starts with that byte


def owner_text(owner: bytes) -> str:
    """SQLite's blobs need not be text. Such an owner is written in hexadecimal, after a mark that begins no other."""
    with suppress(UnicodeDecodeError):
        if not owner.startswith(b"\0"):
            return owner.decode()
    return f"\0{owner.hex()}"


def entry_key(member: bytes, entry: Entry) -> bytes:
    return member + _short(entry.owner.encode() + (b"\xff" + entry.name.encode() if entry.name else b""))


def live_rows(view: View, members: Sequence[bytes], at: int = FOR_EVER) -> Iterator[Row]:
    """Of a ledger, or of a membership table at a horizon."""
    found = view.owners.stamps([StampRange(member, 0, at, FOR_EVER) for member in members]) if members else []
    for stamp, _, owner, deleted, _, body in view.owners.fetch([s for some in found for s in some], Selection(), at):
        if not deleted:
            yield Row(stamp, owner or b"", body)


def entries_of(ledger: View, members: Sequence[bytes]) -> Iterator[tuple[bytes, Entry]]:
    return ((row.owner, decode_entry(row.body)) for row in live_rows(ledger, members))


def _short(text: bytes) -> bytes:
    return hashlib.sha256(text).digest()[:16]
