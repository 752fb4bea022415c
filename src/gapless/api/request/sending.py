"""Keeps the memory that answers take within a budget, however many clients ask for large pages and stop reading.

A large answer goes out piece by piece, and is dropped if its client stops taking them. While many bytes are in flight,
new pages end early, which every style allows. So the clients that do read are served in smaller steps, and only a key
that already has several answers unread is ever refused.
"""

import asyncio
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gapless.store.model import PAGE_BYTES, page_bytes

log = logging.getLogger("gapless")

PIECE = 2**18  # bytes; an answer no larger than this is left to the web server
SEND_TIMEOUT = 30.0  # seconds that a client has to take each piece
BUDGET = 2 * PAGE_BYTES
SMALL_PAGE = 2**22  # bytes that a page may always have
UNREAD_PER_KEY = 4  # large answers that a key may have in flight, once the budget is spent


class _InFlight:
    """What this process holds: the pages being read, and the answers being sent."""

    def __init__(self) -> None:
        self.bytes = 0
        self.answers: Counter[str] = Counter()  # by key; only the event loop touches it
        self.lock = threading.RLock()  # re-entrant, since the garbage collector may release an answer at any point

    def add(self, size: int) -> None:
        with self.lock:
            self.bytes += size


in_flight = _InFlight()


@contextmanager
def room_for_a_page(most: int = PAGE_BYTES) -> Iterator[int]:
    """A page that is read in this block takes at most half of what is left of the budget. Gives its size in bytes."""
    with in_flight.lock:
        room = min(most, max(SMALL_PAGE, (BUDGET - in_flight.bytes) // 2))
        in_flight.add(room)
    outer = page_bytes.set(room)
    try:
        yield room
    finally:
        page_bytes.reset(outer)
        in_flight.add(-room)


class LargeResponse(Response):
    """It counts against the budget from when it is made until it is sent, or else is garbage."""

    def __init__(self, parts: Sequence[bytes], status: int, headers: Mapping[str, str] | None, media_type: str) -> None:
        size = sum(map(len, parts))
        super().__init__(None, status, {**(headers or {}), "Content-Length": str(size)}, media_type)
        self.parts = parts  # in place of `body`
        self._key_id = ""
        in_flight.add(size)
        self._release = weakref.finalize(self, in_flight.add, -size)

    def admit(self, key_id: str) -> bool:
        """Say whose it is. If that key must first read the answers that it has, this one is dropped."""
        self._key_id = key_id
        admitted = in_flight.bytes <= BUDGET or in_flight.answers[key_id] < UNREAD_PER_KEY
        if not admitted:
            self._drop()
        return admitted

    def _drop(self) -> None:
        self.parts = ()
        self._release()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parts = () if scope["method"] == "HEAD" else self.parts
        size = left = sum(map(len, parts))
        in_flight.answers[self._key_id] += 1
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            for piece in _pieces(parts) if size else [b""]:
                left -= len(piece)
                async with asyncio.timeout(SEND_TIMEOUT):
                    await send({"type": "http.response.body", "body": piece, "more_body": left > 0})
        except TimeoutError:
            log.info("Dropped an answer of %d bytes, since its client stopped reading.", size)
        finally:
            in_flight.answers -= Counter([self._key_id])
            self._drop()


def _pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in pieces of at most PIECE."""
    gathered, size = list[bytes](), 0
    for part in parts:
        for start in range(0, len(part), PIECE):
            more = part[start : start + PIECE]
            if size + len(more) > PIECE:
                yield b"".join(gathered)
                gathered, size = [], 0
            gathered.append(more)
            size += len(more)
    yield b"".join(gathered)
