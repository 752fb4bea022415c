"""Requests that wait for their tables to be brought up to date."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from concurrent.futures import Future
from dataclasses import dataclass, field

from gapless.sequencer.ledger_writer import Ledger
from gapless.sequencer.pools import Lane
from gapless.sequencer.scheduling import decide, freshness
from gapless.sequencer.scheduling.freshness import NO_ROUND, Freshness
from gapless.sequencer.scheduling.state import Moment, ScheduledTable, ScheduledTables

_FEW = 4  # tables


@dataclass
class Request:
    """A wish that these tables have every write committed so far. A member's names its ledger too."""

    tables: frozenset[str]
    move_horizons: bool  # whether it also needs their horizons in the present second, for a checkpoint that is a time
    rescan: bool = False
    # Wait for a round even if nothing calls for one, as between two polls. Any worker's that is under way ends first.
    new_round: bool = False
    asked: float = field(default_factory=lambda: time.monotonic())
    needed: int = NO_ROUND  # see `freshness`
    done: Future[None] = field(default_factory=Future)


class Requests:
    def __init__(self, tables: ScheduledTables, ledgers: Sequence[Ledger], known: Freshness) -> None:
        self._tables = tables
        self._ledgers = ledgers
        self._known = known
        self.waiting: list[Request] = []
        self.listeners: Counter[str] = Counter()  # long polls, for each table and ledger. Other threads change it.

    def urgency(self, name: str) -> float:
        """Lowest for a table that some request needs alone, and infinite for one that none needs."""
        return min((len(request.tables) for request in self.waiting if name in request.tables), default=math.inf)

    def is_ready(self, table: ScheduledTable) -> bool:
        """Whether to try a table now. One that nobody waits for is tried less often."""
        now, is_wanted = time.monotonic(), self.urgency(table.name) < math.inf
        if table.failure:
            return now >= table.retry_at and (is_wanted or now >= table.tried_at + 1)
        return is_wanted or now >= table.retry_at

    def ledgers_of(self, request: Request) -> list[Ledger]:
        return [ledger for ledger in self._ledgers if ledger.name in request.tables]

    def short_of_members(self, requests: Iterable[Request]) -> dict[str, int]:
        """The tables that members ask for and cannot yet read as far as they need, each with the horizon to reach.

        Only those are moved there: otherwise each change of membership would write to every table with that owner.
        """
        return {
            table.name: ledger.last_change
            for request in requests
            for ledger in self.ledgers_of(request)
            for table in self._tables.among(ledger.served & request.tables)
            if ledger.is_out_of_step(table.name, table.state)
        }

    def short_of_listeners(self) -> dict[str, int]:
        """The same for long polls, if that is cheap. One that is woken then need not ask for another round."""
        short = {
            table.name: ledger.last_change
            for ledger in self._ledgers
            if self.listeners[ledger.name]
            for table in self._tables.among(ledger.served - self._tables.polled)
            if self.listeners[table.name] and ledger.is_out_of_step(table.name, table.state)
        }
        return short if len(short) <= _FEW else {}

    def horizons_lag(self, request: Request, left_out: Set[str], now: int) -> bool:
        """Whether a round could do more for it, though nothing was committed."""
        if request.move_horizons and any(table.lags(now) for table in self._tables.among(request.tables - left_out)):
            return True
        has_memberships = left_out.isdisjoint(ledger.name for ledger in self.ledgers_of(request))
        return has_memberships and not self.short_of_members([request]).keys() <= left_out

    def release(self, look: Moment | None) -> None:
        """Let each request go on, unless some of its tables may yet be ready for it. With no `look`, let all go."""
        requests, self.waiting = self.waiting, []
        for request in requests:
            if look and self._is_worth_waiting(request, look.time):
                self.waiting.append(request)
            else:
                request.done.set_result(None)

    def _is_worth_waiting(self, request: Request, clock: int) -> bool:
        now, patience = time.monotonic(), freshness.PATIENCE
        if now >= request.asked + 2 * patience:
            return False
        due = list(self._tables.among(request.tables & self._tables.due.keys()))
        for table in due:  # a pass alone, or another try after a failure, is about to end
            has_had_its_turn = table.tried_at >= request.asked and (table.failure or table.polled)
            if table.busy_since:
                is_near = now - table.busy_since < patience
            else:
                is_near = bool(table.failure) and table.retry_at < now + patience / 2
            if is_near and not has_had_its_turn:
                return True
            attempt = self._tables.attempts.get(table.name) if self._tables.due[table.name].is_routine else None
            if (
                request.move_horizons
                and attempt
                and now - (attempt.began or request.asked) < patience
                and table.lags(clock)
            ):
                return True  # a routine rescan has the lock that it takes to move the horizon
        if self._known.is_recorded(request.tables, request.needed):
            # A slice of another process's rescan may have had the lock that it takes to reach a change of membership.
            return now < request.asked + decide.QUICK and not self._tables.polled >= {*self.short_of_members([request])}
        failed = {table.name for table in due if table.failure}
        failed |= {ledger.name for ledger in self._ledgers if failed & ledger.sources}
        recent = self._known.round_at(now - patience)
        hopeful = [name for name in request.tables - failed if self._known.is_recorded([name], recent)]
        if now < request.asked + patience:
            hopeful += filter(self._is_held_up, request.tables - failed)
        return not self._known.is_recorded(hopeful, request.needed)

    def _is_held_up(self, name: str) -> bool:
        """Whether a quick table has had to stand behind a slow one in a late round, and is about to have its turn."""
        attempt, table = self._tables.attempts.get(name), self._tables.all.get(name)
        if not (attempt and table and attempt.lane is Lane.ROUND) or table.slowness:
            return False
        return not attempt.began or time.monotonic() < attempt.began + decide.QUICK
