"""Remembers what is costly to work out for a caller with many owners, within a bound on memory."""

import threading
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")

_OVERHEAD = 10  # of an entry, however few items it has


class Cache(Generic[T]):
    """Each value has some number of items, and all together have at most `capacity`. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._entries = LRUCache[Hashable, tuple[T, int]](capacity, getsizeof=lambda entry: entry[1] + _OVERHEAD)
        self._guard = threading.Lock()

    def get(self, name: Hashable) -> T | None:
        with self._guard:
            entry = self._entries.get(name)
        return entry[0] if entry else None

    def put(self, name: Hashable, value: T, items: int) -> None:
        with self._guard, suppress(ValueError):  # it is larger than the whole cache
            self._entries[name] = value, items
