"""Capture that only reads. Each row carries `xmin`, the id of the transaction that wrote it.

Every transaction that the last snapshot did not see has an id no lower than that snapshot's own `xmin`, and so have its
subtransactions. So a scan for those rows misses no insert or update. A deletion leaves no row, but it shows in the
count. All else is DDL, which shows in the catalog.
"""

import hashlib
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import msgspec
import psycopg

from gapless.config.spec import Spec
from gapless.db import quote
from gapless.db.postgres import Connection, constant
from gapless.errors import ConfigError, GaplessError
from gapless.source.interface import Review, Watched
from gapless.source.plan import ON_STANDBY, Plan, Relation, Tap
from gapless.source.planner import make_plan
from gapless.source.postgres import planning
from gapless.source.postgres.captures import Changes, Connections, PostgresCapture, Session, giving_way
from gapless.source.postgres.catalog import native
from gapless.source.postgres.changes import roots
from gapless.source.postgres.fingerprint import CATALOG_VERSION, families, families_query
from gapless.source.postgres.grants import selecting
from gapless.source.postgres.queue import START, Moment, as_column, has_plain_values

MOST_KEYS = 20_000  # that are written into a query. For more, each query scans again.
FARTHEST = 2**30  # transactions. A row's id has 32 bits, so it can be compared only with those near it.
# Finding work holds up the scheduler. So it scans only small tables, for a short time, and leaves the rest to passes.
_SMALL, _SURVEY_SECONDS = 20_000, 0.1
_UNKNOWN = -1  # for a count

Keys = Collection[tuple[str, ...]]  # as text


class Mark(msgspec.Struct, frozen=True):
    """The bookmark of a table that is scanned."""

    token: int = 0  # from when it had triggers. Without it, a queue that is still there would call the store restored.
    server: str = ""
    snapshot: str = START  # the store has all that this saw
    roots: tuple[int, ...] = ()  # the tapped tables
    definitions: tuple[str, ...] = ()  # a digest for each tap
    counts: tuple[int, ...] = ()  # of each tap's rows
    note: str = ""  # for `by_log`

    @classmethod
    def parse(cls, text: str) -> "Mark":
        return msgspec.json.decode(text or "{}", type=cls)

    def bookmark(self, horizon: int) -> str:
        return msgspec.json.encode(self).decode()

    def acknowledge(self, horizon: int) -> None:
        """There is no queue to let go."""

    def after_rescan(self) -> "Mark":
        return self


# The primary keys of all rows of a table that were written or deleted since a mark, or None if they are not known.
Told = Callable[[Relation, Mark], Keys | None]
# Whether a table, by its oid, is known to have had no write since a mark.
Unwritten = Callable[[int, Mark], bool]


class _Known(NamedTuple):
    """How to read a table, for as long as the catalog has one version."""

    spec: Spec
    version: str
    plan: Plan
    obstacle: str | None = None  # why a scan could miss a change
    definitions: tuple[str, ...] = ()
    by_row: Sequence[int] = ()  # the joined taps whose rows can be told apart
    scannable: Sequence[int] = ()  # the taps whose `xmin` we may read


class _Finding(NamedTuple):
    """What is new in one tap."""

    rows: int
    entries: str = ""  # a subquery for the keys of its rows that were written
    is_counted: bool = False  # whether only the count can tell that rows are gone
    rescan_reason: str | None = None
    listed: int = 0  # how many keys the entries have, if that is known


class Scans(PostgresCapture):
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        # These two only save work.
        self._known: dict[str, _Known] = {}
        self._idle: dict[str, tuple[Mark, Moment]] = {}  # when a scan from this mark last found nothing

    def review(self, specs: Collection[Spec]) -> Review:
        """Names the tables that cost far more than a scan."""
        warnings = []
        for spec in specs:
            with self._connections.reading() as db:
                known = _learn(db, spec, version="")
            if known.obstacle and spec.together:
                warnings.append(
                    f"Table {spec.table!r} is read whole at each poll, because {known.obstacle}. "
                    "If that is slow, give it a longer `poll` of its own, so that the others need not wait."
                )
            taps = [] if known.obstacle else known.plan.taps
            if names := sorted({tap.relation.sql for n, tap in enumerate(taps) if n not in known.scannable}):
                warnings.append(
                    f"Table {spec.table!r} is read whole in place of each scan, because this role may not read "
                    f"the column xmin of {', '.join(names)}. `gapless install --role` grants that."
                )
        return Review([], warnings)

    def script(self, plans: Sequence[Plan]) -> list[str]:
        return []

    def grants(self, role: str, plans: Sequence[Plan]) -> list[str]:
        """A grant on columns does not cover `xmin`. A joined table's rows are known by their primary key."""
        wanted: dict[str, set[str]] = {}
        for plan in plans:
            for tap in plan.taps:
                if native(tap.relation).kind == "table":
                    key = () if tap is plan.taps[0] else tap.relation.primary_key
                    wanted.setdefault(tap.relation.sql, {"xmin"}).update(key)
        return [selecting(table, columns, role) for table, columns in wanted.items()]

    def with_work(self, session: Session, tables: Sequence[Watched], unwritten: Unwritten | None = None) -> set[str]:
        work, deadline = {table.spec.table for table in tables}, time.monotonic() + _SURVEY_SECONDS
        for spec, bookmark in tables:
            known, mark = self._recall(session, spec), Mark.parse(bookmark)
            if not known or known.obstacle:
                continue
            if self._is_untouched(session, known, mark, unwritten):
                work.remove(spec.table)
            elif not unwritten and sum(mark.counts) < _SMALL and time.monotonic() < deadline:
                with suppress(psycopg.Error, GaplessError):  # its pass will say what is wrong
                    session.db.execute(f"SET LOCAL statement_timeout = {1000 * _SURVEY_SECONDS:.0f}")
                    if not self.open(session, spec, bookmark)[1].queued:
                        work.remove(spec.table)
                session.reset()
        return work

    def _is_untouched(self, session: Session, known: _Known, mark: Mark, unwritten: Unwritten | None = None) -> bool:
        """As far as can be said without a scan."""
        if (mark.server, mark.definitions) != (session.now.server, known.definitions):
            return False
        if unwritten:
            return all(unwritten(root, mark) for root in roots(known.plan))
        oldest, unborn = _bounds(session.now.snapshot)
        if session.standby and oldest != unborn:  # its snapshots do not list what is open, so a commit need not show
            return False
        return mark.snapshot == session.now.snapshot or self._idle.get(known.spec.table) == (mark, session.now)

    def open(self, session: Session, spec: Spec, bookmark: str, told: Told | None = None) -> tuple[Plan, Changes]:
        """What is `told` needs no scan."""
        known = self._recall(session, spec) or _learn(session.db, spec, catalog_version(session))
        self._known.pop(spec.table, None)  # if this fails, the planner too may have seen some of the present
        session.lock(known.plan)
        before = Mark.parse(bookmark)
        if known.obstacle:
            changes = Changes(Mark(before.token), known.obstacle, {}, queued=True)
        elif not told and self._is_untouched(session, known, before):
            changes = Changes(before, None, {}, by_row=known.by_row)
        else:
            changes = _changes(session, known, before, told)
        self._known[spec.table] = known
        if not changes.queued:
            self._idle[spec.table] = before, session.now
        return known.plan, changes

    def _recall(self, session: Session, spec: Spec) -> _Known | None:
        known = self._known.get(spec.table)
        return known if known and (known.spec, known.version) == (spec, catalog_version(session)) else None


def catalog_version(session: Session) -> str:
    [[(version,)]] = session.once(CATALOG_VERSION)
    return f"{session.now.server} {version}"


def _bounds(snapshot: str) -> tuple[int, int]:
    """The oldest transaction that it may not have seen, and the first that had not begun."""
    oldest, unborn, _ = snapshot.split(":")
    return int(oldest), int(unborn)


class _EvenOnStandby(planning.PostgresCatalog):
    """A standby's rows have the same `xmin` as its primary's."""

    def describe(self, name: str) -> Relation | None:
        found = super().describe(name)
        return replace(found, watchable=True) if found and found.obstacle == ON_STANDBY else found


def _learn(db: Connection, spec: Spec, version: str) -> _Known:
    """A scan sees the writes that triggers would. So it can follow exactly those tables that they could."""
    plan = planning.plan(db, spec)
    if spec.polled:
        try:
            strict = make_plan(msgspec.structs.replace(spec, polled=False), _EvenOnStandby(db))
        except ConfigError:
            return _Known(spec, version, plan, "it reads a view or the clock, or can change in another unseen way")
        if len(strict.taps) != len(plan.taps):  # it would do without a view that spells its owners
            return _Known(spec, version, plan, "its owners are spelled by a view")
        plan = strict
    found = families(db.execute(families_query(roots(plan))))
    members = [[(member.oid, member.own_digest) for member in found[native(tap.relation).oid]] for tap in plan.taps]
    # The joins count as part of the table itself, since another foreign key can change any of its rows.
    joins = [[join.on("a", "b") for join in route] for tap in plan.taps for route in tap.routes]
    parts = [(members[0], joins), *members[1:]]
    definitions = tuple(hashlib.sha256(repr(part).encode()).hexdigest()[:16] for part in parts)
    scannable = [n for n, tap in enumerate(plan.taps) if _may_read(db, tap.relation, ["xmin"])]
    by_row = [n for n, tap in enumerate(plan.taps) if n and _has_row_key(db, tap.relation)]
    taps = [
        replace(tap, used=[*dict.fromkeys([*tap.used, *tap.relation.primary_key])]) if n in by_row else tap
        for n, tap in enumerate(plan.taps)
    ]
    return _Known(spec, version, replace(plan, taps=taps), None, definitions, by_row, scannable)


def _has_row_key(db: Connection, relation: Relation) -> bool:
    """A primary key does not reach into the tables that inherit."""
    return bool(
        relation.primary_key and not native(relation).children and _may_read(db, relation, relation.primary_key)
    )


def _may_read(db: Connection, relation: Relation, columns: list[str]) -> bool:
    query = "SELECT bool_and(has_column_privilege($1::oid, name, 'SELECT')) FROM unnest($2::text[]) AS name"
    [(may,)] = db.execute(query, (native(relation).oid, columns))
    return bool(may)


def _changes(session: Session, known: _Known, before: Mark, told: Told | None) -> Changes:
    plan, now, taps = known.plan, session.now, range(len(known.plan.taps))
    given = [_as_told(known, n, before, told) if told and before.server == now.server else None for n in taps]
    if len(findings := [finding for finding in given if finding]) < len(taps):
        with session.watchdog() as watchdog, giving_way(watchdog, plan.spec.table):
            findings = [given[n] or _find(session, known, n, before) for n in taps]
    counts = tuple(finding.rows for finding in findings)
    after = Mark(before.token, now.server, now.snapshot, roots(plan), known.definitions, counts)
    unwatched = [n for n, finding in enumerate(findings) if finding.rescan_reason]
    rescan_reason = findings[unwatched[0]].rescan_reason if unwatched else None
    entries = {n: finding.entries for n, finding in enumerate(findings) if finding.entries}
    counted = {n: finding.rows for n, finding in enumerate(findings) if finding.is_counted}
    # Whoever tells us of changes can only do so from a recent mark, so that moves on even if nothing was found.
    queued = bool(entries or rescan_reason or told)
    only_joined = unwatched if rescan_reason and 0 not in unwatched else None
    sizes = {finding.entries: finding.listed for finding in findings if finding.listed}
    return Changes(
        after, rescan_reason, entries, queued, 0, only_joined, by_row=known.by_row, counts=counted, sizes=sizes
    )


def _key(known: _Known, n: int) -> list[str]:
    """The columns that tell a tap's rows apart, if any do."""
    tap = known.plan.taps[n]
    return tap.columns if n == 0 else tap.relation.primary_key if n in known.by_row else []


def _is_altered(known: _Known, n: int, before: Mark) -> bool:
    return len(before.definitions) != len(known.definitions) or before.definitions[n] != known.definitions[n]


def _as_told(known: _Known, n: int, before: Mark, told: Told) -> _Finding | None:
    """None if the source must be asked."""
    tap, key = known.plan.taps[n], _key(known, n)
    if _is_altered(known, n, before) or (keys := told(tap.relation, before)) is None:
        return None
    if not keys:
        return _Finding(before.counts[n])
    primary = tap.relation.primary_key
    if not key or set(key) != set(primary):
        return None
    if key != primary:
        places = [primary.index(column) for column in key]
        keys = [tuple(one[place] for place in places) for one in keys]
    return _Finding(_UNKNOWN, _given(tap, key, keys), listed=len(keys))


def _find(session: Session, known: _Known, n: int, before: Mark) -> _Finding:
    tap, key, now = known.plan.taps[n], _key(known, n), session.now
    if before.server != now.server:
        return _Finding(_count(session, tap), rescan_reason="the source was restarted, restored or replaced")
    if _is_altered(known, n, before):
        return _Finding(_count(session, tap), rescan_reason="it was truncated or altered")
    if n not in known.scannable:
        return _Finding(_UNKNOWN, rescan_reason=f"this role may not read the column xmin of {tap.relation.sql}")
    oldest = _bounds(before.snapshot)[0]
    if not 0 <= _bounds(now.snapshot)[1] - oldest < FARTHEST:
        return _Finding(_count(session, tap), rescan_reason="too many transactions have passed since it was last read")
    return _scan(session, tap, key, oldest, before.counts[n])


def _scan(session: Session, tap: Tap, key: list[str], oldest: int, count_before: int) -> _Finding:
    # A frozen row keeps its id, whose age may have wrapped round to below zero.
    recent = f"FROM {tap.relation.sql} WHERE age(xmin) BETWEEN 0 AND (SELECT age('{oldest % 2**32}'::xid))"
    listing = f"SELECT {', '.join(f'{quote(column)}::text' for column in key)} {recent} LIMIT {MOST_KEYS + 1}"
    [keys], count = session.once(listing), _count(session, tap)  # several tables may be made from this one
    if not keys and count == count_before:
        return _Finding(count)
    if not key:
        return _Finding(count, rescan_reason=f"{tap.relation.sql} changed, and has no key that this role may read")
    columns = ", ".join(map(quote, key))
    has_null = f"SELECT {recent} AND num_nulls({columns}) > 0 LIMIT 1"
    is_listed = len(keys) <= MOST_KEYS
    if any(None in one for one in keys) or (not is_listed and session.db.execute(has_null).rowcount):
        return _Finding(count, rescan_reason="a row with no key was written")
    return _Finding(count, _given(tap, key, {*keys}) if is_listed else f"(SELECT {columns} {recent})", is_counted=True)


def _count(session: Session, tap: Tap) -> int:
    [[(count,)]] = session.once(f"SELECT count(*) FROM {tap.relation.sql}")
    return int(count)


def _given(tap: Tap, key: list[str], keys: Keys) -> str:
    """A subquery for these keys, under their columns' names and types."""
    places = range(len(key))
    typed = ", ".join(f"{as_column(f'k{place}', tap, column)} AS {quote(column)}" for place, column in enumerate(key))
    arrays = ", ".join(_text_array([one[place] for one in keys]) for place in places)
    given = f"{typed} FROM unnest({arrays}) AS given ({', '.join(f'k{place}' for place in places)})"
    if not has_plain_values(replace(tap, columns=key)):
        return f"(SELECT {given})"
    # In order, neighbouring rows are read together, both here and in the store. Without DISTINCT, a join shuffles them.
    return f"(SELECT DISTINCT {given} ORDER BY {', '.join(str(place + 1) for place in places)})"


def _text_array(values: list[str]) -> str:
    """As one constant, which is far quicker to write and to parse than one for each. No text holds a zero."""
    inside = "\0".join(values).replace("\\", "\\\\").replace('"', '\\"').replace("\0", '","')
    return constant(f'{{"{inside}"}}' if values else "{}") + "::text[]"
