"""One authenticated request, with what its handler needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from starlette.requests import Request

from gapless.access.rules import permissions
from gapless.access.rules.grants import Access, Grant
from gapless.api.auth.authenticate import Authenticator
from gapless.api.request.access_log import LogEntry
from gapless.api.request.caller import Caller, as_seen
from gapless.api.request.errors import ApiError
from gapless.api.request.long_poll import LongPolls
from gapless.api.request.query import Query
from gapless.api.request.service import Service
from gapless.clock import to_datetime
from gapless.sequencer.scheduling.freshness import Instant
from gapless.store.model import ApiKey, State

STALE_HEADER = "Gapless-Stale-Since"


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
    reads_instants: bool = False
    _needed: int | None = None  # what `Service.freshen` last gave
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

    async def freshen(
        self, tables: Sequence[str], *, move_horizons: bool = True, rescan: bool = False, new_round: bool = False
    ) -> None:
        """As `Service.freshen`, with the caller's memberships. The answer will say so if a table stays behind."""
        service, hidden = self.service, self.caller.hidden_tables(tables)
        if rescan and hidden:  # the memberships need none
            await service.freshen(tables, rescan=True)
            rescan = False
        for tries_left in reversed(range(4)):
            self._needed = await service.freshen(
                [*tables, *hidden], move_horizons=move_horizons, rescan=rescan, new_round=new_round
            )
            self.caller.note_freshened(hidden, self._needed)
            self.note_stale(tables)
            await self.caller.note_bad_rows(tables)
            if not hidden:
                return
            short = await self.caller.short_of_memberships(tables)
            hopeful = short.keys() - self.stale.keys()
            if not (hopeful and tries_left):
                self.stale |= {table: min(since, self.stale.get(table, since)) for table, since in short.items()}
                return
            await self._poll_for_joinings(hopeful)
            new_round = True

    async def _poll_for_joinings(self, tables: Collection[str]) -> None:
        """A joining awaits the next poll of its table, and of its chain's links. All else needs only another round."""
        polled, accesses = self.service.sequencer.scheduler.tables.polled, await self.caller.accesses(sorted(tables))
        links = {name for access in accesses.values() if access.awaited for name in access.awaited.polls}
        joined = {table for table, one in accesses.items() if one.memberships and one.memberships.awaits_joining}
        awaited = sorted(polled & (links | joined))
        if awaited:
            await self.service.freshen(awaited, rescan=True)

    def note_stale(self, tables: Sequence[str]) -> None:
        """Call it before reading: afterwards, a table may be fresher than what was read."""
        self.stale = self.caller.stale(tables, self._needed)

    async def instant(self, tables: Sequence[str]) -> Instant:
        """Where to read these tables, so that they show one instant of the source. Freshen them first."""
        self.reads_instants, hidden = True, self.caller.hidden_tables(tables)
        for tries_left in reversed(range(3)):
            was_stale = bool(self.stale)
            instant = of_source = await self.service.instant(tables, self._needed, hidden)
            if hidden:
                instant = await self.caller.view_of(of_source, tables)
            if was_stale or of_source.stale or not instant.stale or not tries_left:
                break
            await self.freshen(tables, move_horizons=False, new_round=True)  # the caller's memberships have changed
        self.stale = dict.fromkeys(instant.stale, instant.stale_since or 0)
        return instant

    def stale_headers(self) -> dict[str, str]:
        if self._needed is None and not self.stale:  # a later page, which waits for no pass
            self.note_stale(self._admitted)
        times = [*self.stale.values(), *self.caller.bad_since.values(), *self.caller.stale_ledgers.values()]
        since = min(filter(None, times), default=None)
        return {STALE_HEADER: stale_text(since)} if since else {}

    def stale_since(self, table: str) -> int:
        """How far a table is complete for this caller. It is 0 if the table is fresh, or has never been."""
        return min(filter(None, [self.stale.get(table), self.caller.bad_since.get(table)]), default=0)


def stale_text(time: int) -> str:
    return to_datetime(time).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
