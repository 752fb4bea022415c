"""Whose rows the caller of one request sees, and for a member, how fresh that knowledge is."""

from collections.abc import Sequence

from gapless.access.grants import Access, Grant, TooManyOwnersError, grant_of
from gapless.access.merged_rows import seen_by_member
from gapless.access.owners import MAX_OWNERS
from gapless.api.request.errors import ApiError, unavailable
from gapless.api.request.service import Service
from gapless.clock import SECOND, micros
from gapless.sequencer.freshness import Instant
from gapless.store.model import ApiKey, State

_LONGEST_UNRECORDED = 60 * SECOND  # for which members are served by the memberships last known


class Caller:
    """Its methods take tables that the key may use. A key's owners never change, so any version of the key will do."""

    def __init__(self, service: Service, key: ApiKey) -> None:
        self._service = service
        self._key = key
        self._grants: dict[str, Grant] = {}
        self._accesses: dict[str, Access] = {}  # by ledger, as read since the memberships were last freshened
        self._asked: dict[str, float] = {}  # for each hidden table, what `Service.freshen` last gave
        self.behind: dict[str, int] = {}  # the hidden tables that were last found stale, and how far each is complete

    def grant(self, table: str) -> Grant:
        if table not in self._grants:
            self._grants[table] = grant_of(self._key, self._service.config.tables[table])
        return self._grants[table]

    def hidden_tables(self, tables: Sequence[str]) -> list[str]:
        """Those that hold its memberships, for these tables."""
        if not self._service.config.members:
            return []
        return sorted({hidden for table in tables for hidden in self.grant(table).follows})

    def note_freshened(self, hidden: Sequence[str], asked: float) -> None:
        self._asked |= dict.fromkeys(hidden, asked)
        self._accesses.clear()

    async def access(self, table: str) -> Access:
        """The owners that it has now. A member is refused if they are not known."""
        grant, service = self.grant(table), self._service
        try:
            if not grant.ledger:
                return service.accesses.read(grant)
            if not (access := self._accesses.get(grant.ledger.table)):
                await self._require_recent_memberships(table, grant.follows)
                access = await service.lookup(service.accesses.read, grant)
        except TooManyOwnersError:
            raise ApiError(403, "not_permitted", f"A caller may have up to {MAX_OWNERS:,} owners.") from None
        if not (access.ledger and access.ledger.spec):
            raise memberships_unknown()
        self._accesses[grant.ledger.table] = access
        return access

    async def accesses(self, tables: Sequence[str]) -> dict[str, Access]:
        return {table: await self.access(table) for table in tables}

    async def _require_recent_memberships(self, table: str, hidden: Sequence[str]) -> None:
        service = self._service
        if hidden[0] not in self._asked:  # a later page waits for no pass over its table, but must see a leaving
            self._asked |= dict.fromkeys(hidden, await service.freshen(hidden, advance=False))
        behind = service.sequencer.scheduler.freshness.stale(hidden, self._asked[hidden[0]])
        self.behind = {name: since for name, since in self.behind.items() if name not in hidden} | behind
        for members in service.config.tables[table].members:
            longest = _LONGEST_UNRECORDED + micros(members.poll or 0)
            if members.name in behind and service.store.now() - behind[members.name] > longest:
                raise memberships_unknown()

    def stale(self, tables: Sequence[str], behind: dict[str, int]) -> dict[str, int]:
        """A table is no fresher than the memberships that it shows. `behind` has hidden tables too; this has none."""
        held_back = self._service.sequencer.scheduler.ledgers.held_back
        if not (self._service.config.members and (behind or held_back)):
            return behind
        stale = {}
        for table in tables:
            hidden = self.grant(table).follows
            times = [behind[name] for name in (table, *hidden) if name in behind]
            times += [held_back[table]] if hidden and table in held_back else []
            if times:
                stale[table] = min(times)
        return stale

    async def view_of(self, instant: Instant, tables: Sequence[str]) -> Instant:
        """A member's part of an instant of these tables and its hidden ones."""
        self._accesses.clear()  # they must be no older than the instant
        accesses = await self.accesses(tables)
        states = {table: as_seen(instant.states[table], accesses[table]) for table in tables}
        stale = self.stale(tables, dict.fromkeys(instant.stale, instant.stale_since or 0))
        horizons = instant.horizons and {table: min(instant.horizons[table], states[table].horizon) for table in tables}
        # If a round has changed its memberships since it asked, the idle tables of that round's cut do not show it.
        stale = stale or {table: at for table, at in (horizons or {}).items() if at < accesses[table].last_change}
        return Instant(horizons, states, sorted(stale), min(filter(None, stale.values()), default=None))


def as_seen(state: State, access: Access) -> State:
    """A table's state, with the horizon and the floor that hold for a caller."""
    return seen_by_member(state, access.memberships, access.ledger) if access.memberships and access.ledger else state


def memberships_unknown() -> ApiError:
    return unavailable("This caller's memberships cannot be confirmed at present. Please retry.")
