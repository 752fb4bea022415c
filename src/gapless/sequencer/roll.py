"""The roll of the servers that share a store. The settings in force are the newest that any of them has.

Settings are as new as their first start, so an old server that restarts is still old. Each worker has an entry among
the store's notes, and reads them all every second. While their settings differ, it also *beats* every second. One that
misses some beats is struck off, and signs again if it was only frozen.

Silence is counted in the listener's own beats. So no clock matters, and nobody is blamed for a store that was down.
"""

import secrets
import threading
import time
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gapless import processes
from gapless.clock import HOUR
from gapless.config.shared import Shared
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.store.interface import Store

LOOK = 1.0  # seconds between two readings
TRUST = 1.5  # seconds for which answers rely on one. So after that long, every server knows of a newcomer.
_MISSED = 8  # beats
_QUIET = 60  # looks between two beats while all have the same settings. Then they only keep the roll short.
_OVERSLEPT = HOUR
_SETTINGS_KEPT = 20

_SERVERS, _RANKS, _SETTINGS = "servers", "ranks of settings", "settings"  # kinds of notes


class _Entry(Struct):
    rank: int
    digest: str
    process: processes.Process
    beats: int = 0
    asleep_since: int = 0
    has_stopped: bool = False

    @property
    def order(self) -> tuple[int, str]:
        return self.rank, self.digest


_decode_entry = msgspec.json.Decoder(_Entry).decode


class Roll:
    """One worker's view of it, and its own entry."""

    def __init__(self, store: Store, own: Shared) -> None:
        self._store = store
        self._notes = store.notes
        self._id = secrets.token_hex(8)
        self._started = store.now()
        self._settings = {own.digest: own}
        self._own = _Entry(self._rank_of(own.digest), own.digest, processes.this_server())

        self._reading = threading.Lock()  # guards these:
        self._others: dict[str, _Entry] = {}
        self._newest = self._own
        self._read_at = self._steady_until = float("-inf")
        self._is_signed = False

        self._writing = threading.Lock()  # and this one those:
        self.is_present = False  # it has joined, and has neither fallen asleep nor left
        self._silence: dict[str, tuple[int, int]] = {}  # for each other entry, its beats, and ours since they changed
        self._looks = 0

    def _rank_of(self, digest: str) -> int:
        ranks = {name: int(rank) for name, rank in self._notes.get(_RANKS).items()}
        return ranks.get(digest) or max(self._started, max(ranks.values(), default=0) + 1)

    @property
    def in_force(self) -> str:
        """The digest of those settings, by the last reading."""
        return self._newest.digest

    def is_known_at(self, ticks: float) -> bool:
        return self.is_present and self._read_at >= ticks - TRUST

    def read(self) -> str:
        """Returns `in_force`."""
        began = time.monotonic()
        entries = {name: _decode_entry(note) for name, note in self._notes.get(_SERVERS).items()}
        with self._reading:
            if began >= self._read_at:
                was_signed, self._is_signed = self._is_signed, entries.pop(self._id, None) is not None
                if was_signed and not self._is_signed:  # if the notes were lost, the others must sign again too
                    self._steady_until = began + 3 * LOOK
                candidates = [self._own, *entries.values(), *([self._newest] if began < self._steady_until else [])]
                self._others, self._read_at = entries, began
                self._newest = max(candidates, key=lambda entry: entry.order)
            return self.in_force

    def settings(self, digest: str) -> Shared:
        if digest not in self._settings:
            if not (note := self._notes.get(_SETTINGS, [digest]).get(digest)):
                raise TryAgainError("Another server's settings are not in the store.")
            try:
                self._settings[digest] = msgspec.json.decode(note, type=Shared)
            except msgspec.ValidationError:
                raise ConfigError("They are those of a later release of Gapless.") from None
        return self._settings[digest]

    def digests(self) -> list[str]:
        """Of every server's settings."""
        return sorted({self.in_force, self._own.digest, *(entry.digest for entry in self._others.values())})

    def is_outranked(self) -> bool:
        """Whether a server with newer settings seems to be alive. It writes nothing."""
        return any(entry.order > self._own.order for entry in self._living())

    def outranks_all(self) -> bool:
        """Whether other servers seem to be alive, which would all take up our settings. It writes nothing."""
        living = self._living()
        return bool(living) and all(entry.order < self._own.order for entry in living)

    def _living(self) -> list[_Entry]:
        self.read()
        return [entry for entry in self._others.values() if not self._is_gone(entry)]

    def join(self) -> None:
        """Returns once it is clear which settings are in force, and every server that is awake has heard of ours."""
        with self._writing:
            self._own = replace(self._own, asleep_since=0)
            self.read()
            with suppress(GaplessError):  # a store that is full must still be served
                self._sign()
                # The others give a server that has ended some time to be started again. We may be what replaces it.
                self._notes.remove(_SERVERS, [name for name, entry in self._others.items() if self._is_gone(entry)])
            signed = time.monotonic()
            self.read()
            first_heard = dict(self._others)
            with suppress(GaplessError):
                while self._is_unclear(first_heard, time.monotonic() - signed):
                    time.sleep(LOOK)
                    self._look()
            self.is_present = True

    def _is_unclear(self, first_heard: dict[str, _Entry], waited: float) -> bool:
        rivals = {name: one for name, one in self._others.items() if one.digest != self._own.digest}
        if waited < TRUST and not all(entry.asleep_since for entry in rivals.values()):
            return True
        newest = {name: entry for name, entry in rivals.items() if entry.digest == self.in_force}
        return bool(newest) and all(
            entry == first_heard.get(name) and not entry.asleep_since for name, entry in newest.items()
        )

    def _sign(self) -> None:
        digest = self._own.digest
        self._notes.swap(_RANKS, digest, None, b"%d" % self._own.rank)
        ranks = {name: int(rank) for name, rank in self._notes.get(_RANKS).items()}
        self._own = replace(self._own, rank=ranks.get(digest, self._own.rank))  # another worker may have been first
        self._notes.put(_SETTINGS, {digest: msgspec.json.encode(self._settings[digest])})
        self._write()
        if unwanted := set(sorted(ranks, key=ranks.__getitem__)[:-_SETTINGS_KEPT]).difference(self.digests()):
            self._notes.remove(_SETTINGS, sorted(unwanted))

    def _write(self) -> None:
        self._own = replace(self._own, beats=self._own.beats + 1)
        self._notes.put(_SERVERS, {self._id: msgspec.json.encode(self._own)})

    def look(self) -> None:
        """Call it every `LOOK` seconds."""
        with self._writing:
            if self.is_present:
                self._look()

    def _look(self) -> None:
        self.read()
        others, self._looks = self._others, self._looks + 1
        if not self._is_signed:
            self._sign()
        elif self._looks % _QUIET == 0 or any(entry.digest != self._own.digest for entry in others.values()):
            self._write()
        else:
            return
        before, self._silence = self._silence, {}
        for name, entry in others.items():
            if not entry.asleep_since or self._is_gone(entry):
                beats, missed = before.get(name, (None, 0))
                self._silence[name] = entry.beats, (missed + 1 if beats == entry.beats else 0)
        if silent := [name for name, (_, missed) in self._silence.items() if missed >= _MISSED]:
            self._notes.remove(_SERVERS, silent)
            self.read()

    def _is_gone(self, entry: _Entry) -> bool:
        """A sleeper counts as alive. But one elsewhere may have been killed, and must not bar a rollback for ever."""
        if entry.has_stopped or processes.has_ended(entry.process):
            return True
        has_overslept = 0 < entry.asleep_since < min(self._started, self._store.now() - _OVERSLEPT)
        return has_overslept and not processes.is_running(entry.process)

    def sleep(self) -> None:
        """Nothing more is read or written until the next `join`."""
        with self._writing:
            awake, self._own = self._own, replace(self._own, asleep_since=self._store.now())
            try:
                self._write()
            except GaplessError:
                self._own = awake
                raise
            self.is_present = False

    def leave(self) -> None:
        with self._writing, suppress(GaplessError):  # the others will notice its silence
            self.is_present = False
            self._own = replace(self._own, asleep_since=0, has_stopped=True)
            self._write()


def clear(store: Store) -> None:
    """For a copy of a store, whose servers stayed with the original."""
    store.notes.remove(_SERVERS, sorted(store.notes.get(_SERVERS)))
