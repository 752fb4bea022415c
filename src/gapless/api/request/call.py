"""One authenticated request, with what its handler needs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gapless.access import permissions
from gapless.access.audiences import Audience, audiences
from gapless.access.grants import Access, Grant, TooManyOwnersError, grant_of
from gapless.access.merged_rows import seen_by_member
from gapless.access.owners import MAX_OWNERS
from gapless.api.auth.authenticate import Authenticator
from gapless.api.request.access_log import LogEntry
from gapless.api.request.errors import ApiError, unavailable
from gapless.api.request.long_poll import Listener, LongPolls
from gapless.api.request.query import Query
from gapless.api.request.service import Service
from gapless.clock import SECOND, micros, to_datetime
from gapless.sequencer.freshness import Instant
from gapless.store.model import ApiKey, State

STALE_HEADER = "Gapless-Stale-Since"
_LONGEST_UNRECORDED = 60 * SECOND  # for which members are served by the memberships last known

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
    _asked: float | None = None  # what `Service.freshen` last gave
    _admitted: list[str] = field(default_factory=list)
    _grants: dict[str, Grant] = field(default_factory=dict)
    _accesses: dict[str, Access] = field(default_factory=dict)  # by ledger, as read since the last `freshen`
    _members_asked: dict[str, float] = field(default_factory=dict)  # like `_asked`, for each hidden table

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
            reason = "it is not granted" if denial == "grant" else "it is not shared with keys that have an owner"
            if denial == "owner" and table.owner_name:
                reason = f"its rows belong to a {table.owner_name}, and the key has none"
                reason += "".join(sorted({f", nor a {one.member_name}" for one in table.members}))
            if denial == "ambiguous":
                reason = f"its {table.owner_name} could mean two things. The operator must name each table's owner"
            raise ApiError(403, code, f"This key may not use table '{table.api_name}': {reason}.")
        self._admitted.append(name)
        return self.grant(name)

    def grant(self, name: str) -> Grant:
        """For a table that the key may use. A key's owners never change."""
        if name not in self._grants:
            self._grants[name] = grant_of(self.key, self.service.config.tables[name])
        return self._grants[name]

    async def access(self, name: str) -> Access:
        """The owners that the caller has now in a table that it may use. It refuses a member if they are not known."""
        grant = self.grant(name)
        try:
            if not grant.ledger:
                return self.service.accesses.read(grant)
            if grant.ledger.table not in self._accesses:
                await self._require_memberships(name, grant)
                access = await self.service.lookup(self.service.accesses.read, grant)
                if not (access.ledger and access.ledger.spec):
                    raise memberships_unknown()
                self._accesses[grant.ledger.table] = access
            return self._accesses[grant.ledger.table]
        except TooManyOwnersError:
            raise ApiError(403, "not_permitted", f"A caller may have up to {MAX_OWNERS:,} owners.") from None

    async def _require_memberships(self, name: str, grant: Grant) -> None:
        if grant.follows[0] not in self._members_asked:  # a later page waits for no pass, but must see a leaving
            asked = await self.service.freshen(grant.follows, advance=False)
            self._members_asked |= dict.fromkeys(grant.follows, asked)
        behind = self.service.sequencer.scheduler.freshness.stale(grant.follows, self._members_asked[grant.follows[0]])
        for members in self.service.config.tables[name].members:
            longest = _LONGEST_UNRECORDED + micros(members.poll or 0)
            if members.name in behind and self.service.store.now() - behind[members.name] > longest:
                raise memberships_unknown()

    async def state(self, name: str) -> State:
        """A table's present state, with the horizon and the floor that hold for the caller."""
        access = await self.access(name)
        return _as_seen(await self.service.lookup(self.service.site.state, name), access)

    def _hidden_tables(self, tables: Sequence[str]) -> list[str]:
        """Those that hold the caller's memberships, for these tables."""
        if not self.service.config.members:
            return []
        return sorted({hidden for name in tables for hidden in self.grant(name).follows})

    async def freshen(self, tables: Sequence[str], *, advance: bool = True, rescan: bool = False) -> None:
        """As `Service.freshen`, with the caller's memberships. The answer will say so if a table stays behind."""
        hidden = self._hidden_tables(tables)
        if rescan and hidden:  # the memberships need none
            await self.service.freshen(tables, rescan=True)
            rescan = False
        self._asked = await self.service.freshen([*tables, *hidden], advance=advance, rescan=rescan)
        self._members_asked |= dict.fromkeys(hidden, self._asked)
        self._accesses.clear()
        self._note_stale(tables)

    def _note_stale(self, tables: Sequence[str]) -> None:
        """Call it before reading: afterwards, a table may be fresher than what was read."""
        stale = self.service.sequencer.scheduler.freshness.stale([*tables, *self._hidden_tables(tables)], self._asked)
        self.stale = self._stale_for_caller(tables, stale)

    def _stale_for_caller(self, tables: Sequence[str], stale: dict[str, int]) -> dict[str, int]:
        """For a member, a table is no fresher than the memberships that it shows."""
        held_back = self.service.sequencer.scheduler.ledgers.held_back
        if not (self.service.config.members and (stale or held_back)):
            return stale
        found = {}
        for name in tables:
            follows = self.grant(name).follows
            times = [stale[part] for part in (name, *follows) if part in stale]
            times += [held_back[name]] if follows and name in held_back else []
            if times:
                found[name] = min(times)
        return found

    async def instant(self, tables: Sequence[str]) -> Instant:
        """Where to read these tables, so that they show one instant of the source. Freshen them first."""
        if hidden := self._hidden_tables(tables):
            instant = await self._instant_of_member(tables, hidden)
        else:
            instant = await self.service.lookup(self.service.sequencer.instant, tables, self._asked)
        self.stale = dict.fromkeys(instant.stale, instant.stale_since or 0)
        return instant

    async def _instant_of_member(self, tables: Sequence[str], hidden: Sequence[str]) -> Instant:
        for _ in range(3):
            instant = await self.service.lookup(self.service.sequencer.instant, [*tables, *hidden], self._asked)
            self._accesses.clear()  # they must be no older than the instant
            accesses = {name: await self.access(name) for name in tables}
            states = {name: _as_seen(instant.states[name], accesses[name]) for name in tables}
            stale = self._stale_for_caller(tables, dict.fromkeys(instant.stale, instant.stale_since or 0))
            horizons = instant.horizons and {name: min(instant.horizons[name], states[name].horizon) for name in tables}
            # If a round has changed the caller's memberships since it asked, that cut's idle tables do not show it yet.
            short = {name: at for name, at in (horizons or {}).items() if at < accesses[name].last_change}
            if stale or not short:
                break
            await self.freshen(tables, advance=False)
        stale = stale or short
        return Instant(horizons, states, sorted(stale), min(filter(None, stale.values()), default=None))

    async def audiences(self, tables: Sequence[str]) -> set[Audience]:
        """Where the caller hears that something has changed for it."""
        return {audience for name in tables for audience in audiences(self.key, name, await self.access(name))}

    def stale_headers(self) -> dict[str, str]:
        if self._asked is None and not self.stale:  # a later page, which waits for no pass
            self._note_stale(self._admitted)
        since = min(filter(None, self.stale.values()), default=None)
        return {STALE_HEADER: stale_text(since)} if since else {}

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
        deadline = time.monotonic() + wait
        await self.freshen(tables, advance=advance)
        if wait:
            self.log_entry.long_poll = True
            with self.long_polls.register(self.key.id) as listener:
                response = await self._until_reported(tables, listener, deadline, read)
            if response:
                return response
            await self.freshen(tables, advance=advance)
        return (await read())[0]

    async def _until_reported(
        self, tables: Sequence[str], listener: Listener, deadline: float, read: Callable[[], Awaitable[Answer]]
    ) -> Response | None:
        news, is_member, has_read = listener.news, bool(self._hidden_tables(tables)), False
        leaving = asyncio.create_task(self._until_client_leaves())
        leaving.add_done_callback(lambda _: news.set())
        try:
            news.set()
            while (left := deadline - time.monotonic()) > 0 and not self.long_polls.released:
                if leaving.done():
                    raise ClientDisconnect
                before, self.key = self.key, await self.authenticator.identify(self.secret)
                # Nothing announces that a member may see what was announced while its memberships were behind.
                if news.is_set() or self.key != before or (is_member and self.stale):
                    news.clear()
                    if is_member and has_read:  # the news may be that its owners have changed
                        await self.freshen(tables, advance=False)
                    if is_member or not has_read:
                        listener.listen_to(await self.audiences(tables))
                    self._note_stale(tables)
                    (response, reported), has_read = await read(), True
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


def memberships_unknown() -> ApiError:
    return unavailable("This caller's memberships cannot be confirmed at present. Please retry.")


def _as_seen(state: State, access: Access) -> State:
    return seen_by_member(state, access.memberships, access.ledger) if access.memberships and access.ledger else state


def stale_text(time: int) -> str:
    return to_datetime(time).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
