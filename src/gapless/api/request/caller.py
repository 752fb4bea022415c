"""Whose rows the caller of one request sees, and for a member, how fresh that knowledge is."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

from gapless.access.rules.grants import Access, Grant, TooManyOwnersError, grant_of
from gapless.access.rules.owners import MAX_OWNERS
from gapless.api.request.errors import ApiError, unavailable
from gapless.api.request.service import Service
from gapless.clock import SECOND, micros
from gapless.reading.merged_rows import seen_by_member
from gapless.sequencer.scheduling.freshness import Instant
from gapless.store.model import OWNER_BYTES, ApiKey, Cut, State

_LONGEST_UNRECORDED = 60 * SECOND  # for which members are served by the memberships last known


class Caller:
    """Its methods take tables that the key may use. A key's owners never change, so any version of the key will do."""

    def __init__(self, service: Service, key: ApiKey) -> None:
        self._service = service
        self._key = key
        self._grants: dict[str, Grant] = {}
        self._accesses: dict[Hashable, Access] = {}  # as read since the memberships were last freshened
        self._last_cut: Cut | None = None  # that was known by then, so that they are no older
        self._needed: dict[str, int] = {}  # for each ledger, what `Service.freshen` last gave
        self.stale_ledgers: dict[str, int] = {}  # the ledgers that were last found stale, and how far each is complete
        self.bad_since: dict[str, int] = {}  # the tables in which it may see a row that cannot be published

    def grant(self, table: str) -> Grant:
        if table not in self._grants:
            self._grants[table] = grant_of(self._key, self._service.config.tables[table])
        return self._grants[table]

    def hidden_tables(self, tables: Sequence[str]) -> list[str]:
        """Those that hold its memberships, for these tables."""
        if not self._service.config.members:
            return []
        return sorted({hidden for table in tables for hidden in self.grant(table).follows})

    def note_freshened(self, hidden: Sequence[str], needed: int) -> None:
        self._needed |= dict.fromkeys(hidden, needed)
        self.forget_memberships()

    def forget_memberships(self) -> None:
        self._accesses.clear()
        self._last_cut = self._service.freshness.last_cut

    async def access(self, table: str) -> Access:
        """The owners that it has now in a table. A member is refused if they are not known."""
        grant, service = self.grant(table), self._service
        try:
            if not grant.ledger:
                return service.accesses.read(grant)
            if not (access := self._accesses.get(grant.question)):
                await self._require_recent_memberships(table, grant.follows)
                access = await service.access(grant.ledger.table, grant)
        except TooManyOwnersError:
            raise ApiError(403, "not_permitted", f"A caller may have up to {MAX_OWNERS:,} owners.") from None
        if not (access.ledger and access.ledger.spec):
            raise memberships_unknown()
        self._accesses[grant.question], ledger = access, grant.ledger.table
        if ledger in self.stale_ledgers and (lag := access.ledger.lags.get(table)) and lag.polled:
            self.stale_ledgers[ledger] = min(self.stale_ledgers[ledger], lag.polled)  # it reads no later poll
        return access.in_table(table)

    async def accesses(self, tables: Sequence[str]) -> dict[str, Access]:
        return {table: await self.access(table) for table in tables}

    async def _require_recent_memberships(self, table: str, hidden: Sequence[str]) -> None:
        service, ledger = self._service, hidden[0]
        if ledger not in self._needed:  # a later page waits for no pass over its table, but must see a leaving
            self._needed[ledger] = await service.freshen(hidden, move_horizons=False)
        stale = service.freshness.stale(hidden[1:], self._needed[ledger], beside=[ledger])
        self.stale_ledgers.pop(ledger, None)
        if stale:
            self.stale_ledgers[ledger] = min(stale.values())
        for members in service.config.tables[table].members:
            longest = _LONGEST_UNRECORDED + micros(members.poll or service.config.poll or 0)
            if members.name in stale and service.store.now() - stale[members.name] > longest:
                raise memberships_unknown()

    def stale(self, tables: Sequence[str], needed: int | None) -> dict[str, int]:
        """As `Freshness.stale`. A table is no fresher than the memberships that it shows."""
        if not self._service.config.members:
            return self._service.freshness.stale(tables, needed)
        stale: dict[str, int] = {}
        for hidden in {self.grant(table).follows for table in tables}:
            alike = [table for table in tables if self.grant(table).follows == hidden]
            stale |= self._service.freshness.stale(alike, needed, beside=hidden)
        return stale

    async def note_bad_rows(self, tables: Sequence[str]) -> None:
        """Call it before reading. A row that cannot be published makes a table stale only for those who may see it."""
        known = self._service.sequencer.scheduler.tables.all
        for table in tables:
            self.bad_since.pop(table, None)
            if not (rows := known[table].state.bad_rows):
                continue
            if self.grant(table).identity is not None:
                owners = set[bytes]()
                with suppress(ApiError):  # a read will be refused anyway, and for that reason alone
                    owners = {owner[:OWNER_BYTES] for owner in (await self.access(table)).owners}
                rows = [row for row in rows if not owners.isdisjoint(row.owners)]
            if rows:
                self.bad_since[table] = min(row.since for row in rows)

    async def short_of_memberships(self, tables: Sequence[str]) -> dict[str, int]:
        """The tables that do not show the caller's last joining or leaving yet, each with how far it is complete."""
        known = self._service.sequencer.scheduler.tables.all
        accesses = await self.accesses([table for table in tables if self.grant(table).ledger])
        states = {table: as_seen(known[table].state, access) for table, access in accesses.items()}
        return _short(accesses, {table: state.horizon for table, state in states.items() if state.layout})

    @property
    def last_leaving(self) -> int:
        """Its stamp, among the memberships that have been read for this request."""
        return max((one.memberships.last_left for one in self._accesses.values() if one.memberships), default=0)

    async def view_of(self, instant: Instant, tables: Sequence[str]) -> Instant:
        """A member's part of an instant of these tables and its hidden ones."""
        if self._last_cut is not self._service.freshness.last_cut:  # they must be no older than the instant
            self.forget_memberships()
        accesses = await self.accesses(tables)
        states = {table: as_seen(instant.states[table], accesses[table]) for table in tables}
        horizons = instant.horizons and {table: min(instant.horizons[table], states[table].horizon) for table in tables}
        short = _short(accesses, horizons or {})
        # A late pass ends after later leavings, so it shows those too. Then it is not the cut's instant either.
        known = instant.cut.horizons if instant.cut else {}
        for table in tables:
            grant = self.grant(table)
            at = known.get(grant.ledger.table) if grant.ledger else None
            if at and (time := self._accesses[grant.question].complete_until(at)):
                short.setdefault(table, time)
        since = min(filter(None, [instant.stale_since, *short.values()]), default=None)
        return Instant(horizons, states, instant.stale or sorted(short), since)


def _short(accesses: Mapping[str, Access], horizons: Mapping[str, int]) -> dict[str, int]:
    times = {table: accesses[table].complete_until(horizon) for table, horizon in horizons.items()}
    return {table: time for table, time in times.items() if time is not None}


def as_seen(state: State, access: Access) -> State:
    """A table's state, with the horizon and the floor that hold for a caller."""
    return seen_by_member(state, access.memberships, access.ledger) if access.memberships and access.ledger else state


def memberships_unknown() -> ApiError:
    return unavailable("This caller's memberships cannot be confirmed at present. Please retry.")
