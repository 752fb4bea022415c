"""A small pool of connections that opens them on demand."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

from gapless.errors import TryAgainError


class _Closeable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closeable)

_WAIT = 5  # seconds, for a connection to be free


class Pool(Generic[C]):
    """Lends at most `size` connections at once.

    A failure to connect reaches the caller at once and with its cause, which is what a fault report and a
    prompt 503 need. A connection goes back into the pool only if `reusable` says so.
    """

    def __init__(self, connect: Callable[[], C], reusable: Callable[[C], bool], size: int) -> None:
        self._connect = connect
        self._reusable = reusable
        self._slots = threading.BoundedSemaphore(size)
        self._idle: list[C] = []
        self._generation = 0  # how often the pool has been closed

    @property
    def idle(self) -> int:
        """How many connections are open and not lent."""
        return len(self._idle)

    @contextmanager
    def connection(self) -> Iterator[C]:
        if not self._slots.acquire(timeout=_WAIT):
            raise TryAgainError("Every database connection is in use.")
        try:
            generation = self._generation
            connection = self._take()
            try:
                yield connection
            finally:
                if generation == self._generation and self._reusable(connection):
                    self._idle.append(connection)
                else:
                    connection.close()
        finally:
            self._slots.release()

    def _take(self) -> C:
        while connection := self._pop():
            if self._reusable(connection):
                return connection
            connection.close()
        return self._connect()

    def _pop(self) -> C | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def close(self) -> None:
        """Close the idle connections now, and the lent ones when they return. The pool stays usable."""
        self._generation += 1
        while connection := self._pop():
            connection.close()
