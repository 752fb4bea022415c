"""The ledger: who has been a member of which owner, and when. Each name of an owner has one.

It is a table of the store like any other. Its "owners" are the members, and it has one row for each member and owner,
so a change of membership writes the same few bytes however many rows the owner has. Its stamps and those of the rows
are on one scale: `sequencer.ledger_writer` sees to that.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gapless.store.interface import View
from gapless.store.model import Frame, Selection
from gapless.store.owners import FOR_EVER

_PAGE = 10_000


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


class Entry(Struct, omit_defaults=True):
    owner: str  # see `owner_text`
    spans: list[Span]  # oldest first
    delays: list[Delay] = []
    times: dict[int, int] = {}  # for the stamp of each joining and leaving, a time before it was committed


decode_entry = msgspec.json.Decoder(Entry).decode
_decode_entries = msgspec.json.Decoder(list[Entry]).decode


def member_id(name: str, value: bytes) -> bytes:
    """What the ledger calls the member with `user_id=5`, say. It has a fixed length, and names no person."""
    return _short(name.encode() + b"=" + value)


def owner_text(owner: bytes) -> str:
    """SQLite's blobs need not be text. Such an owner is written in hexadecimal, after a mark that begins no other."""
    with suppress(UnicodeDecodeError):
        if not owner.startswith(b"\0"):
            return owner.decode()
    return f"\0{owner.hex()}"


def entry_key(member: bytes, owner: str) -> bytes:
    return member + _short(owner.encode())


def entries_of(ledger: View, member: bytes) -> Iterator[Entry]:
    after, more = b"", True
    while more:
        page = ledger.by_key(Selection(owner=member), Frame(), after=after, limit=_PAGE)
        yield from _decode_entries(b"[%s]" % page.rows)
        after, more = page.last_key, page.more


def _short(text: bytes) -> bytes:
    return hashlib.sha256(text).digest()[:16]
