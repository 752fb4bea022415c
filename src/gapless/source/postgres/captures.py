"""What the kinds of capture on PostgreSQL have in common: what each is given, and what it must say of a table."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import psycopg

from gapless.config.spec import Spec
from gapless.db.pool import Pool
from gapless.db.postgres import IF_FROZEN, Connection, connect, is_idle, results, translate, translating, unhurried
from gapless.db.shares import Shares
from gapless.errors import GaplessError
from gapless.source.capturing import Capture
from gapless.source.interface import SnapshotTooOldError, Watched
from gapless.source.plan import Plan
from gapless.source.postgres import catalog, planning, rendering, row_security
from gapless.source.postgres.fingerprint import changed_since_snapshot
from gapless.source.postgres.queue import Moment
from gapless.source.watchdog import GaveWayError, Watchdog

BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;" + unhurried(
    **rendering.SETTINGS, **IF_FROZEN, lock_timeout="100ms"
)
MISSING = (psycopg.errors.UndefinedTable, psycopg.errors.InvalidSchemaName)


class Connections:
    def __init__(self, url: str, shares: Shares) -> None:
        self.url = url
        self.readers = Pool(partial(connect, url), is_idle, shares.passes)  # hold snapshots
        self.others = Pool(partial(connect, url), is_idle, shares.source_queries)  # never wait for a rescan

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        with translating("the source"), self.others.connection() as db:
            yield db

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self.connection() as db:
            try:
                db.execute(BEGIN)
                yield db
            finally:
                with suppress(psycopg.Error):  # the pool drops a connection that is lost
                    db.execute("ROLLBACK")

    def close(self) -> None:
        self.readers.close()
        self.others.close()


@dataclass
class Session:
    """The connection that holds a snapshot, and whom it reads for."""

    db: Connection
    backend: int
    others: Pool[Connection]  # for what cannot be done inside the snapshot
    store_id: str
    now: Moment
    standby: bool
    found: dict[object, Any] = field(default_factory=dict)  # what a capture need find out only once in a snapshot

    def once(self, *queries: str) -> list[list[tuple[Any, ...]]]:
        """The rows of each. Those that this snapshot has not run yet share a round trip."""
        if new := [query for query in queries if query not in self.found]:
            self.found.update(zip(new, results(self.db, ";".join(new)), strict=True))
        return [self.found[query] for query in queries]

    def reset(self) -> None:
        """Let go of every lock and setting, and of a failure, but keep the snapshot."""
        with suppress(psycopg.Error):  # the next statement reports a lost connection
            self.db.execute("ROLLBACK TO opened")

    def lock(self, plan: Plan, *then: str) -> list[list[tuple[Any, ...]]]:
        """Keep DDL off the plan's tables, and run more statements in the same round trip. Returns their rows."""
        names = {catalog.native(tap.relation).oid: tap.relation.sql for tap in plan.taps}
        statements = [
            selecting_nothing(plan),
            planning.finding_operators(plan),
            changed_since_snapshot(names, views=plan.spec.polled),
        ]
        try:
            _, _, changed, *rest = results(self.db, ";".join([*statements, *then]))
        except MISSING:
            raise SnapshotTooOldError(plan.spec.table) from None
        if changed:
            raise SnapshotTooOldError(plan.spec.table)
        return rest

    def watchdog(self) -> closing[Watchdog]:
        """Cancels our statements once someone waits for one of our locks."""

        def is_waited_for(other: Connection) -> bool:
            blocked = "SELECT FROM pg_locks WHERE NOT granted AND $1 = ANY (pg_blocking_pids(pid)) LIMIT 1"
            return other.execute(blocked, (self.backend,)).rowcount > 0

        def cancel(_: Connection) -> None:
            self.db.cancel_safe(timeout=2)

        # It repeats, since PostgreSQL ignores a cancellation that arrives before its statement.
        return closing(Watchdog(self.others, psycopg.Error, check=is_waited_for, action=cancel, repeats=True))


class Progress(Protocol):
    """How far a pass will have got."""

    def bookmark(self, horizon: int) -> str: ...

    def acknowledge(self, horizon: int) -> None: ...

    def after_rescan(self) -> "Progress":
        """The same, if the pass reads every row."""


class Changes(NamedTuple):
    """What may have changed in one table since its bookmark."""

    progress: Progress
    rescan_reason: str | None  # why only a rescan can tell, if that is so
    entries: dict[int, str]  # for each tap that has any, a subquery of its queued values
    queued: bool = False
    ahead: int = 0
    unwatched: list[int] | None = None  # see `Taps`
    by_row: Sequence[int] = ()  # the taps whose entries are primary keys, and not joining values
    counts: Mapping[int, int] = {}  # how many rows each tap has, if some may have gone and left no entry
    sizes: Mapping[str, int] = {}  # how many keys each of the entries' subqueries has, where that is known


class PostgresCapture(Capture, Protocol):
    def script(self, plans: Sequence[Plan]) -> list[str]:
        """Statements that install it for these tables and no others."""

    def grants(self, role: str, plans: Sequence[Plan]) -> list[str]:
        """Statements that give a role what it needs for these, besides reading their columns."""

    def with_work(self, session: Session, tables: Sequence[Watched]) -> set[str]: ...

    def open(self, session: Session, spec: Spec, bookmark: str) -> tuple[Plan, Changes]:
        """It locks the plan's tables."""

    def close(self) -> None:
        return


@contextmanager
def giving_way(watchdog: Watchdog, table: str) -> Iterator[None]:
    """Wrap each statement that may take long, or that comes after slow work in the store."""
    try:
        if not watchdog.has_fired:
            yield
            return
    except psycopg.Error as error:
        if not watchdog.has_fired:
            raise read_error(error) from error
    raise GaveWayError(table)


def selecting_nothing(plan: Plan) -> str:
    """A query that locks the plan's tables, and fails unless we see all their rows.

    LOCK TABLE would need a grant on every column.
    """
    names = dict.fromkeys(tap.relation.sql for tap in plan.taps)
    tables = ", ".join(f"{name} AS t{n}" for n, name in enumerate(names))
    return f"{row_security.allowing(plan)} SELECT FROM {tables} LIMIT 0"


def read_error(error: psycopg.Error) -> GaplessError:
    """Our error for one in reading the application's tables."""
    ours = translate(error, "the source")
    if not isinstance(error, psycopg.errors.InsufficientPrivilege):
        return ours
    return GaplessError(
        ours.message,
        hint="Gapless must see every row: it needs SELECT, which `gapless install --role` grants, "
        "and where row security applies to it, BYPASSRLS or a policy FOR SELECT with USING (true).",
    )
