"""Long polls. A waiting request is an entry in a few dicts, and costs nothing until something concerns it.

Two tasks in each worker look out for all of them. One watches the sync times, and tells the audiences that have news.
The other patrols once a second for what nobody announces: a change of keys, and a table that has fallen behind.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

from gapless.access.rules.audiences import Audience
from gapless.api.auth.authenticate import Authenticator
from gapless.api.request import stop_signals
from gapless.api.request.errors import ApiError
from gapless.api.request.service import Service
from gapless.errors import GaplessError
from gapless.sequencer.sync_times import NEW_CUT

K = TypeVar("K", bound=Hashable)

MAX_WAITING_PER_KEY = 2000  # in one worker
PATROL = 1.0  # seconds
_LONG_WAIT = 10  # seconds
_CROWD = 2000  # waiting requests. With each so many, those that end together are split further.
_MANY = 10_000  # news items past which it is cheaper to wake everyone
_RECENT, _RECENT_ITEMS = 32, 1000  # how many tellings are remembered, and how large they may be


class Listener:
    """One waiting request. When it is woken it checks its key and its tables, and if it `has_news` it reads again."""

    def __init__(self, tellings: int) -> None:
        self.tellings = tellings  # how many there had been, before its tables were last freshened
        self.audiences: set[Audience] = set()
        self.has_news = False
        # A fresh read shows all that was announced before it was asked for. So only these two can gain by a new cut.
        self.was_told = False
        self.may_be_stale = True
        self.has_left = False  # its client
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    def tell(self) -> None:
        self.has_news = self.was_told = True
        self.wake()

    async def sleep(self, seconds: float) -> None:
        """It returns at once if it has been woken since it last slept."""
        timer = asyncio.get_running_loop().call_later(seconds, self.wake)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()
        self._woken.clear()


class _Index(Generic[K]):
    """Listeners under some keys, in the order in which they came."""

    def __init__(self) -> None:
        self.keys: dict[K, dict[Listener, None]] = {}

    def add(self, listener: Listener, keys: Iterable[K]) -> None:
        for key in keys:
            self.keys.setdefault(key, {})[listener] = None

    def remove(self, listener: Listener, keys: Iterable[K]) -> None:
        for key in keys:
            del self.keys[key][listener]
            if not self.keys[key]:
                del self.keys[key]

    def under(self, keys: Iterable[K]) -> list[Listener]:
        return [listener for key in keys for listener in self.keys.get(key, ())]


class LongPolls:
    def __init__(self, service: Service, authenticator: Authenticator) -> None:
        self._released = False
        self._service = service
        self._authenticator = authenticator
        self._by_audience = _Index[Audience]()
        self._by_tables = _Index[tuple[str, ...]]()
        self._per_key: Counter[str] = Counter()
        self._heard = service.store.syncs.latest()
        self.tellings = 0  # how often the watcher has found news
        self._recent = deque[Collection[Audience] | None](maxlen=_RECENT)  # newest first. None may concern anyone.
        self._watcher: asyncio.Task[None] | None = None
        self._patroller: asyncio.Task[None] | None = None

    @property
    def released(self) -> bool:
        """Whether the server is stopping. Every wait then ends at once."""
        return self._released or stop_signals.is_stopping()

    def release(self) -> None:
        """Any thread may call it."""
        self._released = True
        self._service.sequencer.scheduler.on_news()

    def deadline(self, wait: float) -> float:
        """A long wait ends up to a second early, with a few others, so that their next requests share work."""
        end, step = time.monotonic() + wait, 1 / (1 + self._service.sequencer.scheduler.listeners // _CROWD)
        return end - end % step if wait >= _LONG_WAIT else end

    @contextmanager
    def register(self, key_id: str, tables: Sequence[str], tellings: int) -> Iterator[Listener]:
        """A member's `tables` include its hidden ones."""
        if self._per_key[key_id] >= MAX_WAITING_PER_KEY:
            message = f"This key has {MAX_WAITING_PER_KEY} requests waiting already."
            raise ApiError(429, "rate_limited", message, headers={"Retry-After": "1"})
        listener, names, scheduler = Listener(tellings), tuple(tables), self._service.sequencer.scheduler
        self._per_key[key_id] += 1
        self._by_tables.add(listener, [names])
        scheduler.listen(+1, names)
        if not self._watcher or self._watcher.done():
            stop_signals.overhear()
            self._watcher = asyncio.create_task(self._watch())
        if not self._patroller or self._patroller.done():
            self._patroller = asyncio.create_task(self._patrol())
        try:
            yield listener
        finally:
            scheduler.listen(-1, names)
            self._by_audience.remove(listener, listener.audiences)
            self._by_tables.remove(listener, [names])
            self._per_key[key_id] -= 1
            if not self._per_key[key_id]:
                del self._per_key[key_id]

    def listen(self, listener: Listener, audiences: set[Audience]) -> None:
        """These replace the ones before. It is told if a new one has had news since its tables were freshened."""
        self._by_audience.add(listener, added := audiences - listener.audiences)
        self._by_audience.remove(listener, listener.audiences - audiences)
        listener.audiences = audiences
        since = self.tellings - listener.tellings
        missed = (news is None or not added.isdisjoint(news) for news in islice(self._recent, since))
        if added and (since > _RECENT or any(missed)):
            listener.tell()

    def close(self) -> None:
        self.release()
        self._wake(self._everyone())
        for task in filter(None, (self._watcher, self._patroller)):
            task.cancel()

    def _everyone(self) -> list[Listener]:
        return self._by_tables.under(self._by_tables.keys)

    def _wake(self, listeners: list[Listener]) -> None:
        for listener in listeners:
            listener.wake()

    async def _watch(self) -> None:
        """Our own scheduler says when there may be news. What other processes announce is found by looking."""
        loop, told = asyncio.get_running_loop(), asyncio.Event()

        def from_any_thread(work: Callable[..., None], *args: object) -> None:
            if self._per_key:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(work, *args)

        scheduler, interval = self._service.sequencer.scheduler, 0.01 if self._service.store.local else 0.02
        scheduler.on_news, scheduler.tell = partial(from_any_thread, told.set), partial(from_any_thread, self._tell)
        while self._per_key:
            timer = loop.call_later(0.25 if scheduler.is_quiet else interval, told.set)
            await told.wait()
            told.clear()
            timer.cancel()
            if self.released:
                self._wake(self._everyone())
            else:
                with suppress(GaplessError):  # the patrol finds that out too
                    await self._tell_news()

    def _tell(self, table: str, audiences: Sequence[bytes]) -> None:
        """A short cut. The same news comes again with its sync time."""
        for listener in self._by_audience.under((table, audience) for audience in audiences):
            listener.tell()

    async def _tell_news(self) -> None:
        syncs, lookup = self._service.store.syncs, self._service.lookup
        if (latest := await lookup(syncs.latest)) == self._heard:
            return
        news = await lookup(syncs.after, self._heard, _MANY)
        self._heard = latest
        self.tellings += 1
        self._recent.appendleft(news if 0 < len(news) < _RECENT_ITEMS else None)
        for listener in self._by_audience.under(news) if 0 < len(news) < _MANY else self._everyone():
            listener.tell()
        if any(audience == NEW_CUT for _, audience in news):
            for listener in self._everyone():
                if listener.was_told or listener.may_be_stale:
                    listener.has_news = True
                    listener.wake()

    async def _patrol(self) -> None:
        freshness = self._service.freshness
        while True:
            await asyncio.sleep(PATROL)
            if not self._per_key:  # and the service may have been closed meanwhile
                return
            if await self._authenticator.may_have_changed():
                self._wake(self._everyone())
            elif freshness.is_any_behind():
                self._wake(self._by_tables.under(filter(freshness.is_any_behind, self._by_tables.keys)))
