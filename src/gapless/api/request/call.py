"""One authenticated request, with what its handler needs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gapless.access import permissions
from gapless.api.auth.authenticate import Authenticator
from gapless.api.request.access_log import LogEntry
from gapless.api.request.errors import ApiError
from gapless.api.request.long_poll import Interest, LongPolls
from gapless.api.request.query import Query
from gapless.api.request.service import Service
from gapless.store.model import ApiKey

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

    def query(self, known: Collection[str] = ()) -> Query:
        return Query(self.request.scope["query_string"], known)

    def admit(self, name: str, way: permissions.Way) -> bytes | None:
        """Refuse the call, or return the owner whose rows it may see: None for all."""
        table = self.service.config.tables[name]
        denial = permissions.denial(self.key, name, table, way)
        if denial == "grant" and way != "tables":
            raise ApiError(403, "insufficient_scope", f"This key lacks the scope {permissions.scope_for(table, way)}.")
        if denial:
            code = table.position.not_permitted_code if table.position and way == "position" else "not_permitted"
            reason = "it is not granted" if denial == "grant" else "it is not shared with keys that have an owner"
            if denial == "owner" and table.owner_name:
                reason = f"its rows belong to a {table.owner_name}, and the key has none"
            if denial == "ambiguous":
                reason = f"its {table.owner_name} could mean two things. The operator must name each table's owner"
            raise ApiError(403, code, f"This key may not use table '{table.api_name}': {reason}.")
        return permissions.owner_of(self.key, table)

    async def answer(
        self, tables: Sequence[str], interests: Sequence[Interest], wait: float, read: Callable[[], Awaitable[Answer]]
    ) -> Response:
        """Read from fresh tables. While that reports nothing, wait for news and read again.

        `read` must check access each time, since the key may change meanwhile.
        """
        deadline = time.monotonic() + wait
        await self.service.freshen(tables)
        if wait:
            self.log_entry.long_poll = True
            with self.long_polls.register(self.key.id, interests) as news:
                response = await self._until_reported(news, deadline, read)
            if response:
                return response
            await self.service.freshen(tables)
        return (await read())[0]

    async def _until_reported(
        self, news: asyncio.Event, deadline: float, read: Callable[[], Awaitable[Answer]]
    ) -> Response | None:
        leaving = asyncio.create_task(self._until_client_leaves())
        leaving.add_done_callback(lambda _: news.set())
        try:
            news.set()
            while (left := deadline - time.monotonic()) > 0 and not self.long_polls.released:
                if leaving.done():
                    raise ClientDisconnect
                before, self.key = self.key, await self.authenticator.identify(self.secret)
                if news.is_set() or self.key != before:
                    news.clear()
                    response, reported = await read()
                    if reported:
                        return response
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(1, left)):
                        await news.wait()
            self.key = await self.authenticator.identify(self.secret)
            return None
        finally:
            leaving.cancel()

    async def _until_client_leaves(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
