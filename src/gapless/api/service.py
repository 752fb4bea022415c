"""What all requests of one worker share, and how they reach the blocking store from the event loop."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from gapless.api.seals import Seals
from gapless.sequencer import Sequencer
from gapless.store.interface import View

T = TypeVar("T")


class Service:
    def __init__(self, sequencer: Sequencer) -> None:
        self.sequencer = sequencer
        self.config = sequencer.config
        self.store = sequencer.store
        self.seals = Seals(self.store.id, self.store.secret)
        self.read_in: set[str] = set()  # tables known to have been, which they then stay
        # Apart, so that large pages cannot hold up keys and rate counts.
        self._threads = ThreadPoolExecutor(8, "gapless pages")
        self._brief_threads = ThreadPoolExecutor(8, "gapless lookups")

    async def in_thread(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    async def briefly(self, work: Callable[..., T], *args: Any) -> T:
        """For a look-up in the store. On this machine that takes less time than a change of threads."""
        if self.store.local:
            return work(*args)
        return await asyncio.get_running_loop().run_in_executor(self._brief_threads, work, *args)

    async def read(self, table: str, reader: Callable[[View], T], *, after: int = 0) -> T:
        """Read from one snapshot. Given the stamp that the reader starts after, an idle poll needs no thread."""
        if after and self.store.local:
            with self.store.read(table) as view:
                if view.state.changed <= after:
                    return reader(view)
        return await self.in_thread(self._read, table, reader)

    def _read(self, table: str, reader: Callable[[View], T]) -> T:
        with self.store.read(table) as view:
            return reader(view)

    async def freshen(self, tables: Iterable[str], *, rescan: bool = False) -> None:
        """Wait until the store has every write committed so far, or those tables' passes have had their time."""
        requests = [request for table in tables if (request := self.sequencer.followers[table].request(rescan=rescan))]
        if requests:
            passes = [asyncio.wrap_future(future) for future, _ in requests]
            await asyncio.wait(passes, timeout=max(patience for _, patience in requests))

    def close(self) -> None:
        for threads in (self._threads, self._brief_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        self.sequencer.close()
