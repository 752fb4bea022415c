"""One authenticated request, with what its handler needs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gapless.access.rules import permissions
from gapless.access.rules.audiences import all_audiences
from gapless.access.rules.grants import Access, Grant
from gapless.api.auth.authenticate import Authenticator
from gapless.api.request.access_log import LogEntry
from gapless.api.request.caller import Caller, as_seen
from gapless.api.request.errors import ApiError
from gapless.api.request.long_poll import PATROL, Listener, LongPolls
from gapless.api.request.query import Query
from gapless.api.request.service import Service
from gapless.clock import to_datetime
from gapless.sequencer.scheduling.freshness import Instant
from gapless.store.model import ApiKey, State

STALE_HEADER = "Gapless-Stale-Since"

# A response, and whether it reports anything.
Answer = tuple[Response, bool]


@dataclass(slots=True)
class Call:
    service: Service
    authenticator: Authenticator
    long_polls: LongPolls
    request: Request
    log_entry: LogEntry
    secret: str
    key: ApiKey
    rest: str  # of the path, below a route that takes all under it
    stale: dict[str, int] = field(default_factory=dict)  # tables that it found behind, and how far each is complete
    _needed: int | None = None  # what `Service.freshen` last gave
    _reads_instants: bool = False
    _admitted: list[str] = field(default_factory=list)
    caller: Caller = field(init=False)

    def __post_init__(self) -> None:
        self.caller = Caller(self.service, self.key)

    def query(self, known: Collection[str] = ()) -> Query:
        return Query(self.request.scope["query_string"], known)

    def admit(self, name: str, way: permissions.Way) -> Grant:
        """Refuse the call, or say whose rows it may see."""
        table = self.service.config.tables[name]
        denial = permissions.denial(self.key, name, table, way)
        if denial == "grant" and way != "tables":
            raise ApiError(403, "insufficient_scope", f"This key lacks the scope {permissions.scope_for(table, way)}.")
        if denial:
            code = table.position.not_permitted_code if table.position and way == "position" else "not_permitted"
            reason, more = permissions.explain(denial, self.key, table)
            raise ApiError(403, code, f"This key may not use table '{table.api_name}': {reason}.", reason=more)
        self._admitted.append(name)
        return self.grant(name)

    def grant(self, name: str) -> Grant:
        return self.caller.grant(name)

    async def access(self, name: str) -> Access:
        await self.caller.note_bad_rows([name])
        return await self.caller.access(name)

    async def state(self, name: str) -> State:
        """A table's present state, with the horizon and the floor that hold for the caller."""
        access = await self.access(name)
        return as_seen(await self.service.lookup(self.service.site.state, name), access)

    async def freshen(self, tables: Sequence[str], *, advance: bool = True, rescan: bool = False) -> None:
        """As `Service.freshen`, with the caller's memberships. The answer will say so if a table stays behind."""
        service, hidden = self.service, self.caller.hidden_tables(tables)
        if rescan and hidden:  # the memberships need none
            await service.freshen(tables, rescan=True)
            rescan = False
        for tries_left in reversed(range(4)):
            self._needed = await service.freshen([*tables, *hidden], advance=advance, rescan=rescan)
            self.caller.note_freshened(hidden, self._needed)
            self._note_stale(tables)
            await self.caller.note_bad_rows(tables)
            if not hidden:
                return
            short = await self.caller.short_of_memberships(tables)
            hopeful = short.keys() - self.stale.keys()
            if not (hopeful and tries_left):
                self.stale |= {table: min(since, self.stale.get(table, since)) for table, since in short.items()}
                return
            await self._poll_for_joinings(hopeful)

    async def _poll_for_joinings(self, tables: Collection[str]) -> None:
        """A joining awaits the next poll of its table, and of its chain's links. All else needs only another round."""
        polled, accesses = self.service.sequencer.scheduler.tables.polled, await self.caller.accesses(sorted(tables))
        links = {name for access in accesses.values() if access.awaited for name in access.awaited.polls}
        joined = {table for table, one in accesses.items() if one.memberships and one.memberships.awaits_joining}
        awaited = sorted(polled & (links | joined))
        if awaited:
            await self.service.freshen(awaited, rescan=True)

    def _note_stale(self, tables: Sequence[str]) -> None:
        """Call it before reading: afterwards, a table may be fresher than what was read."""
        self.stale = self.caller.stale(tables, self._needed)

    async def instant(self, tables: Sequence[str]) -> Instant:
        """Where to read these tables, so that they show one instant of the source. Freshen them first."""
        self._reads_instants, hidden = True, self.caller.hidden_tables(tables)
        for tries_left in reversed(range(3)):
            was_stale = bool(self.stale)
            instant = of_source = await self.service.lookup(
                self.service.freshness.instant, tables, self._needed, hidden
            )
            if hidden:
                instant = await self.caller.view_of(of_source, tables)
            if was_stale or of_source.stale or not instant.stale or not tries_left:
                break
            await self.freshen(tables, advance=False)  # the caller's memberships have changed since the last time
        self.stale = dict.fromkeys(instant.stale, instant.stale_since or 0)
        return instant

    def stale_headers(self) -> dict[str, str]:
        if self._needed is None and not self.stale:  # a later page, which waits for no pass
            self._note_stale(self._admitted)
        times = [*self.stale.values(), *self.caller.bad_since.values(), *self.caller.behind.values()]
        since = min(filter(None, times), default=None)
        return {STALE_HEADER: stale_text(since)} if since else {}

    def stale_since(self, table: str) -> int:
        """How far a table is complete for this caller. It is 0 if the table is fresh, or has never been."""
        return min(filter(None, [self.stale.get(table), self.caller.bad_since.get(table)]), default=0)

    async def answer(
        self,
        tables: Sequence[str],
        wait: float,
        read: Callable[[], Awaitable[Answer]],
        *,
        advance: bool = True,
    ) -> Response:
        """Read from fresh tables. While that reports nothing, wait for news and read again.

        `read` must check access each time, since the key may change meanwhile.
        """
        # The first deadline holds, if the request is answered again.
        deadline = self.request.scope.setdefault("gapless.deadline", self.long_polls.deadline(wait))
        tellings = self.long_polls.tellings
        await self.freshen(tables, advance=advance)
        if wait:
            self.log_entry.long_poll = True
            with self.long_polls.register(self.key.id, self._with_hidden(tables), tellings) as listener:
                leaving = asyncio.create_task(self._until_client_leaves(listener))
                try:
                    if response := await self._until_reported(tables, listener, deadline, read):
                        return response
                finally:
                    leaving.cancel()
            if advance or not await self._is_still_fresh(tables):
                await self.freshen(tables, advance=advance)
        return (await read())[0]

    async def _until_reported(
        self, tables: Sequence[str], listener: Listener, deadline: float, read: Callable[[], Awaitable[Answer]]
    ) -> Response | None:
        is_member = bool(self.caller.hidden_tables(tables))

        async def listen_and_read() -> Response | None:
            if is_member or not listener.audiences:
                self.long_polls.listen(listener, all_audiences(self.key, await self.caller.accesses(tables)))
            listener.may_be_stale = True
            response, reported = await read()
            listener.may_be_stale = bool(self.stale)
            return response if reported else None

        async def freshen_and_read() -> Response | None:
            listener.tellings = self.long_polls.tellings
            await self.freshen(tables, advance=False)
            return await listen_and_read()

        async def read_news() -> Response | None:
            if not is_member:
                self._note_stale(tables)
                return await listen_and_read()
            # It may take a round to let a member read what was announced. Mostly, the round that did so was enough.
            response, reported = await read() if await self._is_still_fresh(tables) else (None, False)
            return response if reported else await freshen_and_read()

        await self._key_has_changed()  # the patrol may have come before we were registered
        response = await listen_and_read()
        while not response:
            # Nothing announces that a member may see what was announced while its memberships were behind.
            must_look = is_member and bool(self.stale)
            left = min(deadline - time.monotonic(), self.authenticator.seconds_left(self.key))
            await listener.sleep(0 if self.long_polls.released else min(left, PATROL) if must_look else left)
            if listener.has_left:
                raise ClientDisconnect
            has_news, listener.has_news = listener.has_news, False
            has_news |= await self._key_has_changed()
            if time.monotonic() >= deadline or self.long_polls.released:
                break
            if must_look or self._is_held_back(tables):
                response = await freshen_and_read()
            elif has_news:
                response = await read_news()
        return response

    async def _key_has_changed(self) -> bool:
        """Refuses the call if it is no longer good."""
        before, self.key = self.key, await self.authenticator.identify(self.secret)
        return self.key != before

    def _with_hidden(self, tables: Sequence[str]) -> list[str]:
        return [*tables, *self.caller.hidden_tables(tables)]

    async def _is_still_fresh(self, tables: Sequence[str]) -> bool:
        """Whether what the store has now will do, with no new look at the source. The request has had one."""
        is_behind = self.service.freshness.is_any_behind(self._with_hidden(tables))
        if is_behind or self.stale or self.service.sequencer.scheduler.failure:
            return False
        self.caller.forget_memberships()
        await self.caller.note_bad_rows(tables)
        return self._reads_instants or not await self.caller.short_of_memberships(tables)  # `instant` sees to that

    def _is_held_back(self, tables: Sequence[str]) -> bool:
        """Whether a table has fallen behind during a wait for an instant, which then shows no other's news either."""
        hidden = self.caller.hidden_tables(tables)
        return self._reads_instants and not self.stale.keys() >= {
            *self.service.freshness.holding_back(tables, None, hidden)
        }

    async def _until_client_leaves(self, listener: Listener) -> None:
        try:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
        finally:
            listener.has_left = True
            listener.wake()


def stale_text(time: int) -> str:
    return to_datetime(time).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
