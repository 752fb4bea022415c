"""Picks the one worker, among all that share a store, that sends the webhooks."""

import secrets

import msgspec
from msgspec import Struct

from gapless.clock import SECOND
from gapless.store.interface import Store

_KIND = _NAME = "webhook sender"
_TERM = 6 * SECOND  # how long the calls pause when that worker is killed
_RENEW_AFTER = 2 * SECOND


class _Term(Struct):
    holder: str
    began: int


class Lease:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._id = secrets.token_hex(8)
        self._note: bytes | None = None  # as we last wrote it
        self._began = 0

    def renew(self) -> bool:
        """False if we do not hold it, or if another worker has held it since we last did."""
        if self._note and not 0 <= self._store.now() - self._began < _RENEW_AFTER:
            self._write(self._note)
        return self._note is not None

    def take(self) -> bool:
        stored = self._store.notes.get(_KIND).get(_NAME)
        # A term that seems to begin far ahead was written before the clock was set back.
        if stored is None or abs(self._store.now() - msgspec.json.decode(stored, type=_Term).began) >= _TERM:
            self._write(stored)
        return self._note is not None

    def release(self) -> None:
        if self._note:
            self._store.notes.swap(_KIND, _NAME, self._note, msgspec.json.encode(_Term("", 0)))
            self._note = None

    def _write(self, stored: bytes | None) -> None:
        now = self._store.now()
        note = msgspec.json.encode(_Term(self._id, now))
        self._note = note if self._store.notes.swap(_KIND, _NAME, stored, note) else None
        self._began = now
