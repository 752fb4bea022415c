"""Long polls. A waiting request is an entry in a dict; one task per worker watches the sync times for all of them."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gapless.access.rules.audiences import Audience
from gapless.api.request import stop_signals
from gapless.api.request.errors import ApiError
from gapless.api.request.service import Service
from gapless.errors import GaplessError
from gapless.sequencer.sync_times import NEW_CUT

MAX_WAITING_PER_KEY = 2000  # in one worker
_MANY = 10_000  # news items past which it is cheaper to wake everyone


class Listener:
    """One waiting request."""

    def __init__(self, events: dict[Audience, set[asyncio.Event]]) -> None:
        self.news = asyncio.Event()  # set whenever there may be some
        self._events = events
        self._audiences: set[Audience] = set()

    def listen_to(self, audiences: set[Audience]) -> bool:
        """These replace the ones before. Returns whether any is new: its news from before now will not be heard."""
        for audience in (added := audiences - self._audiences):
            self._events.setdefault(audience, set()).add(self.news)
        for audience in self._audiences - audiences:
            self._events[audience].remove(self.news)
            if not self._events[audience]:
                del self._events[audience]
        self._audiences = audiences
        return bool(added)


class LongPolls:
    def __init__(self, service: Service) -> None:
        self._released = False
        self._service = service
        self._events: dict[Audience, set[asyncio.Event]] = {}
        self._per_key: Counter[str] = Counter()
        self._heard = service.store.syncs.latest()
        self._watcher: asyncio.Task[None] | None = None

    @property
    def released(self) -> bool:
        """Whether the server is stopping. Every wait then ends at once."""
        return self._released or stop_signals.is_stopping()

    def release(self) -> None:
        self._released = True

    @contextmanager
    def register(self, key_id: str) -> Iterator[Listener]:
        if self._per_key[key_id] >= MAX_WAITING_PER_KEY:
            message = f"This key has {MAX_WAITING_PER_KEY} requests waiting already."
            raise ApiError(429, "rate_limited", message, headers={"Retry-After": "1"})
        listener = Listener(self._events)
        scheduler = self._service.sequencer.scheduler
        self._per_key[key_id] += 1
        scheduler.listen(+1)
        if not self._watcher or self._watcher.done():
            stop_signals.overhear()
            self._watcher = asyncio.create_task(self._watch())
        try:
            yield listener
        finally:
            scheduler.listen(-1)
            listener.listen_to(set())
            self._per_key[key_id] -= 1
            if not self._per_key[key_id]:
                del self._per_key[key_id]

    def close(self) -> None:
        self.release()
        for event in set().union(*self._events.values()):
            event.set()
        if self._watcher:
            self._watcher.cancel()

    async def _watch(self) -> None:
        """Our own scheduler says when it has news. Other processes' news is found by looking."""
        loop, told = asyncio.get_running_loop(), asyncio.Event()

        def tell() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(told.set)

        scheduler = self._service.sequencer.scheduler
        scheduler.on_news = tell
        while self._per_key:
            interval = 0.01 if self._service.store.local else 0.02
            timer = loop.call_later(0.25 if scheduler.is_quiet else interval, told.set)
            await told.wait()
            told.clear()
            timer.cancel()
            with suppress(GaplessError):  # the waiting requests find out for themselves, when they check their keys
                for audience in await self._news():
                    for event in self._events.get(audience, ()):
                        event.set()

    async def _news(self) -> list[Audience]:
        syncs = self._service.store.syncs
        latest = await self._service.lookup(syncs.latest)
        if latest == self._heard and not self.released:
            return []
        news = await self._service.lookup(syncs.after, self._heard, _MANY)
        self._heard = latest
        is_for_all = not 0 < len(news) < _MANY or any(audience == NEW_CUT for _, audience in news)
        return list(self._events if is_for_all else news)
