"""Requests that wait for their tables to be brought up to date."""

import math
import time
from collections.abc import Iterator, Set
from concurrent.futures import Future
from typing import NamedTuple

from gapless.config.members import is_hidden
from gapless.sequencer.tables import Table, Tables

PATIENCE = 2.0  # seconds that a request waits for a pass, before it is answered from the last good state


class Request(NamedTuple):
    tables: frozenset[str]
    asked: float  # by the monotonic clock
    advance: bool  # whether it needs their horizons in the present second
    rescan: bool
    done: Future[None]


class Requests:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.waiting: list[Request] = []

    def urgency(self, name: str) -> float:
        """Lowest for a table that some request needs alone, and infinite for one that none needs."""
        return min((len(request.tables) for request in self.waiting if name in request.tables), default=math.inf)

    def to_advance(self) -> Iterator[str]:
        return (name for request in self.waiting if request.advance for name in request.tables)

    def release(self, troubled: Set[str] = frozenset()) -> None:
        """Let each request go on, unless one of these tables may yet be ready for it."""
        now, still_waiting = time.monotonic(), []
        for request in self.waiting:
            tables = (self._tables.all[name] for name in troubled & request.tables)
            if now < request.asked + 2 * PATIENCE and any(_worth_waiting(table, request, now) for table in tables):
                still_waiting.append(request)
            else:
                request.done.set_result(None)
        self.waiting = still_waiting


def _worth_waiting(table: Table, request: Request, now: float) -> bool:
    needs_round = not request.advance or any(map(is_hidden, request.tables))  # a sync's does, and a member's
    if max(table.completed.ticks, table.failed_at) >= request.asked and (table.failure or not needs_round):
        return False  # it has had its pass
    if table.busy_since:
        return now - table.busy_since < PATIENCE
    if table.failure:
        return table.retry_at < now + PATIENCE / 2
    # A routine rescan holds the lock that it takes to move the horizon.
    return bool(request.advance and table.attempt and now - table.attempt.began.ticks < PATIENCE)
