"""How a first page is answered: from fresh tables and, in a long poll, once there is something to report."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from starlette.requests import ClientDisconnect
from starlette.responses import Response

from gapless.access.rules.audiences import all_audiences
from gapless.api.request.call import Call
from gapless.api.request.long_poll import PATROL, Listener

# A response, and whether it reports anything.
Answer = tuple[Response, bool]
Read = Callable[[], Awaitable[Answer]]


async def answer_or_wait(
    call: Call,
    tables: Sequence[str],
    wait: float,
    read: Read,
    *,
    move_horizons: bool = True,
    shows_sync_times: bool = False,
) -> Response:
    """Read from fresh tables. While that reports nothing, wait for news and read again.

    `read` must check access each time, since the key may change meanwhile.
    """
    long_polls = call.long_polls
    # The first deadline holds, if the request is answered again.
    deadline = call.request.scope.setdefault("gapless.deadline", long_polls.deadline(wait))
    tellings = long_polls.tellings
    await call.freshen(tables, move_horizons=move_horizons)
    if wait:
        call.log_entry.long_poll = True
        with long_polls.register(call.key.id, [*tables, *call.caller.hidden_tables(tables)], tellings) as listener:
            waiting = _Wait(call, tables, listener, read, shows_sync_times)
            if response := await waiting.until(deadline):
                return response
        if move_horizons or not await waiting.is_still_fresh():
            await call.freshen(tables, move_horizons=move_horizons)
    return (await read())[0]


class _Wait:
    """One long poll, whose tables have just been freshened. A read that reports nothing gives None."""

    def __init__(
        self, call: Call, tables: Sequence[str], listener: Listener, read: Read, shows_sync_times: bool
    ) -> None:
        self._call = call
        self._tables = tables
        self._hidden = call.caller.hidden_tables(tables)
        self._is_member = bool(self._hidden)
        self._listener = listener
        self._read = read
        self._shows_sync_times = shows_sync_times

    async def until(self, deadline: float) -> Response | None:
        leaving = asyncio.create_task(self._until_client_leaves())
        try:
            return await self._until_reported(deadline)
        finally:
            leaving.cancel()

    async def _until_reported(self, deadline: float) -> Response | None:
        call, listener = self._call, self._listener
        await self._check_key()  # the patrol may have come before we were registered
        response = await self._listen_and_read()
        while not response:
            await listener.sleep(self._longest_sleep(deadline))
            if listener.has_left:
                raise ClientDisconnect
            await self._check_key()
            has_news, listener.has_news = listener.has_news, False
            if time.monotonic() >= deadline or call.long_polls.released:
                break
            if self._must_keep_looking() or self._is_held_back():
                response = await self._freshen_and_read()
            elif has_news:
                response = await self._read_news()
        return response

    def _longest_sleep(self, deadline: float) -> float:
        call = self._call
        if call.long_polls.released:
            return 0
        left = min(deadline - time.monotonic(), call.authenticator.seconds_left(call.key))
        return min(left, PATROL) if self._must_keep_looking() else left

    async def _check_key(self) -> None:
        """Refuses the call if its key is no longer good. Any other change to that is news."""
        call = self._call
        before, call.key = call.key, await call.authenticator.identify(call.secret)
        self._listener.has_news |= call.key != before

    async def _listen_and_read(self) -> Response | None:
        call, listener = self._call, self._listener
        if self._is_member or not listener.audiences:
            call.long_polls.listen(listener, all_audiences(call.key, await call.caller.accesses(self._tables)))
        listener.may_be_stale = True
        response, reported = await self._read()
        listener.may_be_stale = bool(call.stale)
        return response if reported else None

    async def _freshen_and_read(self) -> Response | None:
        self._listener.tellings = self._call.long_polls.tellings
        await self._call.freshen(self._tables, move_horizons=False)
        return await self._listen_and_read()

    async def _read_news(self) -> Response | None:
        if not self._is_member:
            self._call.note_stale(self._tables)
            return await self._listen_and_read()
        # It may take a round to let a member read what was announced. Mostly, the round that did so was enough.
        if await self.is_still_fresh():
            response, reported = await self._read()
            if reported:
                return response
        return await self._freshen_and_read()

    async def is_still_fresh(self) -> bool:
        """Whether what the store has now will do, with no new look at the source. The request has had one."""
        call, service = self._call, self._call.service
        # Rows are read only as far as the memberships are known. A sync time may be from after an unrecorded leaving.
        if self._is_member and self._shows_sync_times:
            return False
        is_behind = service.freshness.is_any_behind([*self._tables, *self._hidden])
        if is_behind or call.stale or service.sequencer.scheduler.failure:
            return False
        call.caller.forget_memberships()
        await call.caller.note_bad_rows(self._tables)
        return call.reads_instants or not await call.caller.short_of_memberships(self._tables)  # `instant` sees to that

    def _must_keep_looking(self) -> bool:
        """Nothing announces that a member may see what was announced while its memberships were behind."""
        return self._is_member and bool(self._call.stale)

    def _is_held_back(self) -> bool:
        """Whether a table has fallen behind during a wait for an instant, which then shows no other's news either."""
        if not self._call.reads_instants:
            return False
        behind = self._call.service.freshness.holding_back(self._tables, None, self._hidden)
        return any(table not in self._call.stale for table in behind)

    async def _until_client_leaves(self) -> None:
        try:
            while (await self._call.request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._listener.has_left = True
            self._listener.wake()
