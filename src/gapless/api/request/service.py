"""What all requests of one worker share, and how they reach the blocking store from the event loop."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from gapless.access.rules.audiences import SyncTimes
from gapless.access.rules.grants import Access, AccessReader, Grant
from gapless.access.rules.owners import find_lookalikes
from gapless.api.request.batching import Batcher
from gapless.api.request.errors import ApiError
from gapless.api.request.sending import room_for_a_page
from gapless.api.styles.cursors import Cursors
from gapless.api.styles.served import Served
from gapless.config.spec import Spec
from gapless.errors import GaplessError
from gapless.sequencer import Sequencer
from gapless.sequencer.maintenance.open_runs import OpenRuns
from gapless.sequencer.scheduling import freshness
from gapless.sequencer.scheduling.freshness import Instant
from gapless.sequencer.scheduling.requests import Request
from gapless.status.recorder import Recorder
from gapless.store.interface import View
from gapless.webhooks.sender import Sender

T = TypeVar("T")

log = logging.getLogger("gapless")

_LITTLE_ROWS, _LITTLE_BYTES = 16, 2**16
_WAKING = 30.0  # seconds for which requests wait for what was written while the server slept


class Opening(NamedTuple):
    """How a service comes to be opened. See `api.keeper`."""

    was_healthy: bool  # the one before it
    is_waking: bool
    lacks_secret: bool  # the settings in force check tokens with a secret that this server does not have


class _Fresh(NamedTuple):
    tables: frozenset[str]
    move_horizons: bool
    rescan: bool
    new_round: bool


class _Poll(NamedTuple):
    reader: Callable[[View], Any]
    after: int
    limit: int

    def outcome(self, view: View) -> Any:
        """A refusal is this request's alone. Any other failure is the snapshot's, and so the whole batch's."""
        try:
            return self.reader(view)
        except ApiError as refusal:
            return refusal


def _have_little(view: View, polls: list[_Poll]) -> bool:
    """Whether their changes take less time to read than a change of threads.

    They must fit on one page too, since to open a run is to write to the store.
    """
    state, after = view.state, min(poll.after for poll in polls)
    if state.changed <= after:
        return True
    most = min(_LITTLE_ROWS, _LITTLE_BYTES // (state.widest or 1), *(poll.limit for poll in polls))
    return after > 0 and view.owners.recent(after, most + 1) is not None


class Service:
    def __init__(self, sequencer: Sequencer, tables: list[Served], opening: Opening) -> None:
        self.sequencer = sequencer
        self.tables = tables
        self.opening = opening
        self._waking_until = time.monotonic() + _WAKING if opening.is_waking else 0
        self.freshness = sequencer.scheduler.freshness
        self.site = sequencer.site
        self.config = sequencer.site.config
        self.store = sequencer.site.store
        for message in find_lookalikes(self.config, self.site.source):
            log.warning("%s", message)
        self.cursors = Cursors(self.store.id, self.store.secret)
        self.accesses = AccessReader(self.store)
        self.open_runs = OpenRuns(self.store, self.config.snapshot_ttl)
        self.recorder = Recorder(sequencer)
        self.sync_times = SyncTimes(self.store.syncs)
        self._webhooks = Sender(self.store, self.config)
        self.read_in: set[str] = set()  # tables known to have been, which they then stay
        # Apart, so that large pages cannot hold up keys and rate counts.
        self._threads = ThreadPoolExecutor(8, "gapless pages")
        self._lookup_threads = ThreadPoolExecutor(8, "gapless lookups")
        # Writes may wait for the application's locks. They are few, to leave the passes some of the connections.
        self._write_threads = ThreadPoolExecutor(3, "gapless writes")
        self._token_threads = ThreadPoolExecutor(8, "gapless tokens")  # a key server that hangs holds up no page
        self._passes = Batcher(self._freshen_together)
        self._polls = Batcher(self._poll_together)
        self._accesses = Batcher(partial(self.slow_lookup, self.accesses.read_together))
        self._instants = Batcher(self._instants_together)
        self._announcements = Batcher(self._announce_together)

    async def in_thread(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    async def writing(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._write_threads, work, *args)

    async def checking_token(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._token_threads, work, *args)

    async def lookup(self, work: Callable[..., T], *args: Any) -> T:
        """For a look-up in the store. On this machine that takes less time than a change of threads."""
        if self.store.local:
            return work(*args)
        return await self.slow_lookup(work, *args)

    async def slow_lookup(self, work: Callable[..., T], *args: Any) -> T:
        """For one that may have to wait."""
        return await asyncio.get_running_loop().run_in_executor(self._lookup_threads, work, *args)

    async def access(self, ledger: str, grant: Grant) -> Access:
        """A member's owners. Long polls end and begin in groups, and each group shares its trips to a distant store."""
        if self.store.local:
            return self.accesses.read(grant)
        access: Access = await self._accesses.join(ledger, grant)
        return access

    async def instant(self, tables: Sequence[str], needed: int | None, hidden: Sequence[str]) -> Instant:
        """As `Freshness.instant`, and shared in the same way."""
        if self.store.local:
            return self.freshness.instant(tables, needed, hidden)
        instant: Instant = await self._instants.join(None, (tables, needed, hidden))
        return instant

    async def _instants_together(self, _: None, wanted: list[freshness.InstantWanted]) -> list[Instant | GaplessError]:
        return await self.slow_lookup(self.freshness.instants, wanted)

    async def complete_sync_times(self, tables: Iterable[str]) -> set[str]:
        """Give sync times to all that these tables' cuts show, if the scheduler has yet to. Returns those that fail."""
        if not (doubtful := set(self.freshness.perhaps_unannounced(tables))):
            return doubtful
        failed: set[str] = await self._announcements.join(None, doubtful)
        return failed & doubtful

    async def _announce_together(self, _: None, wanted: list[set[str]]) -> list[set[str]]:
        return [await self.slow_lookup(self.sequencer.announce, sorted(set().union(*wanted)))] * len(wanted)

    async def read(self, table: str, reader: Callable[[View], T]) -> T:
        """Read from one snapshot."""
        return await self.in_thread(self._read, table, reader)

    def _read(self, table: str, reader: Callable[[View], T]) -> T:
        with self.store.read(table) as view, room_for_a_page():
            return reader(view)

    def poll(self, table: str, reader: Callable[[View], T], *, after: int, limit: int) -> Awaitable[T]:
        """Read the changes after a stamp, which are usually few or none. Polls that come together share a snapshot."""
        return self._polls.join(table, _Poll(reader, after, limit))

    async def _poll_together(self, table: str, polls: list[_Poll]) -> list[Any]:
        def read() -> list[Any]:
            outcomes = []
            with self.store.read(table) as view:
                for poll in polls:
                    with room_for_a_page():
                        outcomes.append(poll.outcome(view))
            return outcomes

        if self.store.local:
            with self.store.read(table) as view:
                if _have_little(view, polls):
                    return [poll.outcome(view) for poll in polls]
        return await self.in_thread(read)

    def freshen(
        self, tables: Iterable[str], *, move_horizons: bool = True, rescan: bool = False, new_round: bool = False
    ) -> Awaitable[int]:
        """Wait until the store has every write committed so far, or those tables' passes have had their time.

        To `move_horizons` is to bring them into the present second too, which costs a commit for each idle table.
        A `new_round` is for a caller who has seen the writes of a round that has yet to record its cut.
        The result is the round that `Freshness` needs to judge whether the wait succeeded.
        """
        return self._passes.join(_Fresh(frozenset(tables), move_horizons, rescan, new_round), None)

    async def _freshen_together(self, wanted: _Fresh, callers: list[None]) -> list[int]:
        sequencer, scheduler = self.sequencer, self.sequencer.scheduler
        while time.monotonic() < self._waking_until and sequencer.is_reading_in(wanted.tables):
            if scheduler.is_stopped:  # newer settings have come into force
                break
            await asyncio.sleep(0.02)
        scheduler.ask(request := Request(*wanted))
        if not request.done.done():
            await asyncio.wait([asyncio.wrap_future(request.done)], timeout=2 * freshness.PATIENCE)
        return [request.needed] * len(callers)

    @property
    def has_started(self) -> bool:
        return self.opening.was_healthy or not self.sequencer.is_reading_in(self.sequencer.passes)

    def last_served(self) -> dict[str, Spec]:
        """For each table, the settings of the stored rows that it last knew to be fit to serve."""
        known = self.sequencer.known_states()
        specs = {table.name: table.last_served(known.get(table.name)) for table in self.tables}
        return {name: spec for name, spec in specs.items() if spec}

    def has_duties(self) -> bool:
        """Whether it must stay awake though no request comes."""
        return self.sequencer.is_busy() or self._webhooks.has_receivers()

    def close(self) -> None:
        for threads in (self._threads, self._lookup_threads, self._write_threads, self._token_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        self._webhooks.close()
        self.recorder.close()
        self.open_runs.close()
        self.sequencer.close()
