"""Counters that are summed over all workers and servers, and never go down.

A note has one writer: each worker keeps its counts for each hour in a note of their own. Once nobody can be writing an
hour's notes any more, they are folded into one, so restarts leave nothing behind.
"""

import secrets
from collections import Counter
from collections.abc import Iterable

import msgspec

from gapless.clock import HOUR
from gapless.store.interface import Store

Series = tuple[str, str, int]  # what is counted, the route, and a status or a bucket

_KIND, _FOLDED = "counters", "0"  # as if of the first hour

_decode = msgspec.json.Decoder(list[tuple[Series, int]]).decode


class Counters:
    def __init__(self, store: Store) -> None:
        self.counts: Counter[Series] = Counter()  # since the worker started; only requests change it
        self._store = store
        self._hour, self._name = 0, ""
        self._before: Counter[Series] = Counter()  # what this worker's earlier notes hold
        self._flushed: Counter[Series] = Counter()

    def flush(self) -> None:
        counts = Counter(dict.copy(self.counts))  # in one step, since requests go on counting
        if counts == self._flushed:
            return
        if (hour := self._store.now() // HOUR) != self._hour:
            self._hour, self._name, self._before = hour, f"{hour} {secrets.token_hex(8)}", self._flushed
        self._store.notes.put(_KIND, {self._name: _encode(counts - self._before)})
        self._flushed = counts


def totals(store: Store) -> Counter[Series]:
    return _sum(store.notes.get(_KIND).values())


def fold(store: Store) -> None:
    """Only one worker may do this at a time."""
    last_hour = store.now() // HOUR - 1
    old = {name: note for name, note in store.notes.get(_KIND).items() if int(name.split()[0]) < last_hour}
    if spent := [name for name in old if name != _FOLDED]:
        # One write moves the counts, so that no reader sees them twice or not at all.
        store.notes.put(_KIND, {**dict.fromkeys(spent, b"[]"), _FOLDED: _encode(_sum(old.values()))})
        store.notes.remove(_KIND, spent)


def _sum(notes: Iterable[bytes]) -> Counter[Series]:
    total: Counter[Series] = Counter()
    for note in notes:
        total.update(dict(_decode(note)))
    return total


def _encode(counts: Counter[Series]) -> bytes:
    return msgspec.json.encode(list(counts.items()))
