"""Remembers what is costly to work out for a caller with many owners, within a bound on memory."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_OVERHEAD = 10  # of an entry, however few items it has


class Cache(Generic[T]):
    """Each value has some number of items, and all together have at most `capacity`. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: dict[Hashable, tuple[T, int]] = {}  # the oldest first
        self._guard = threading.Lock()

    def get(self, name: Hashable) -> T | None:
        entry = self._entries.get(name)
        return entry[0] if entry else None

    def put(self, name: Hashable, value: T, items: int) -> None:
        with self._guard:
            if name in self._entries:
                self._room += self._entries.pop(name)[1]
            self._entries[name] = value, items + _OVERHEAD
            self._room -= items + _OVERHEAD
            while self._room < 0:
                self._room += self._entries.pop(next(iter(self._entries)))[1]
