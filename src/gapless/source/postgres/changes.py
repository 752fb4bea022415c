"""Works out what may have changed in one table since its bookmark, from its fingerprint and the queue."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec
import psycopg
from msgspec.structs import replace

from gapless.db import quote
from gapless.db.postgres import Connection, constant, translating
from gapless.source.plan import Plan, Tap
from gapless.source.postgres import queue
from gapless.source.postgres.captures import Changes, Session
from gapless.source.postgres.catalog import native
from gapless.source.postgres.fingerprint import Families, fingerprint, members_of, oid_array, tap_fingerprint
from gapless.source.postgres.queue import Bookmark, Claim, Moment


class _Progress(NamedTuple):
    session: Session
    table: str
    after: Bookmark  # the next one, but for its token

    def bookmark(self, horizon: int) -> str:
        return msgspec.json.encode(replace(self.after, token=horizon)).decode()

    def acknowledge(self, horizon: int) -> None:
        """If this is late or lost, the bookmark skips these entries, and the next acknowledgement deletes them."""
        statements = queue.acknowledgement(self.table, self.session.store_id, replace(self.after, token=horizon))
        with translating("the source"), self.session.others.connection() as db:
            try:
                db.execute(statements)
            except psycopg.Error:
                with suppress(psycopg.Error):
                    db.execute("ROLLBACK")
                raise

    def after_rescan(self) -> "_Progress":
        """It also sweeps out what a restore has left."""
        return self._replace(after=replace(self.after, emptied=queue.START))


def roots(plan: Plan) -> tuple[int, ...]:
    return tuple(dict.fromkeys(native(tap.relation).oid for tap in plan.taps))


def summary_query(plan: Plan, before: Bookmark, now: Moment) -> str:
    """Its one row has the newest receipt, the taps that have new entries, and those with one for all their rows."""
    table = plan.spec.table
    return (
        f"SELECT {queue.newest_receipt(constant(table))}, array_agg(DISTINCT tap),"
        " array_agg(DISTINCT tap) FILTER (WHERE keys IS NULL)"
        f" FROM {queue.entries_since(table, before.read_up_to(now))}"
    )


def find_changes(
    session: Session, plan: Plan, before: Bookmark, found: Families, claim: Claim, summary: Sequence[Any]
) -> Changes:
    db, now = session.db, session.now
    table, members, read_up_to = plan.spec.table, members_of(roots(plan), found), before.read_up_to(now)
    receipt, taps, keyless_taps = summary
    acknowledged = receipt == before.token
    bookmark = Bookmark(
        fingerprint=fingerprint(table, members, claim.identity),
        previous=receipt,
        server=now.server,
        snapshot=now.snapshot,
        emptied=read_up_to if acknowledged or read_up_to == queue.START else before.emptied,
        roots=roots(plan),
        newest_partition=max((member.oid for member in members if member.is_partition), default=0),
        taps=_tap_fingerprints(plan, found, claim) if len(plan.taps) > 1 else (),
    )
    after = _Progress(session, table, bookmark)
    added = {member.oid for member in members if member.is_partition and member.oid > before.newest_partition}
    older = [member for member in members if member.oid not in added or not member.is_partition]
    if reason := before.mismatch(now, receipt):
        return Changes(after, reason, {}, ahead=receipt if receipt > before.token else 0)
    rescan_reason, unwatched = None, set(keyless_taps or ())
    if fingerprint(table, older, claim.identity) != before.fingerprint:
        rescan_reason = "it was truncated, restored or altered, or its triggers were"
        oids = {member.oid for member in older}
        known = {root: [member for member in found[root] if member.oid in oids] for root in roots(plan)}
        pairs = zip_longest(before.taps, _tap_fingerprints(plan, known, claim))
        unwatched.update(n for n, (old, new) in enumerate(pairs) if old != new)
    elif unwatched:
        rescan_reason = "a write was too large to queue by key, or had no key"
    if 0 in unwatched:
        return Changes(after, rescan_reason, {})

    entries = {}
    for n, tap in enumerate(plan.taps):
        if n in unwatched:
            continue
        queries = [queue.values_since(table, read_up_to, n, tap)] if n in (taps or ()) else []
        if partitions := [m.oid for m in found[native(tap.relation).oid] if m.is_partition and m.oid in added]:
            if not (rows := _rows_of_partitions(db, plan, tap, partitions)):
                return Changes(after, "a new partition's rows cannot be looked up by key", {})
            queries.append(rows)
        if queries:
            entries[n] = f"(({') UNION ALL ('.join(queries)}))"
    # A pass with nothing to publish still makes up for an acknowledgement that was lost.
    queued = bool(entries or rescan_reason) or not acknowledged
    return Changes(after, rescan_reason, entries, queued, unwatched=sorted(unwatched) if rescan_reason else None)


def _tap_fingerprints(plan: Plan, found: Families, claim: Claim) -> tuple[str, ...]:
    return tuple(
        tap_fingerprint(plan.spec.table, n, found[native(tap.relation).oid], claim.identity)
        for n, tap in enumerate(plan.taps)
    )


def _rows_of_partitions(db: Connection, plan: Plan, tap: Tap, partitions: list[int]) -> str | None:
    """A query that treats all rows of new partitions as queued, since they may be older than their triggers.

    It reads them through the parent, because a grant on that does not extend to its partitions.
    """
    if not plan.layout.key:
        return None
    [(inside,)] = db.execute(
        "SELECT string_agg(coalesce(pg_get_partition_constraintdef(oid), 'true'), ') OR (')"
        f" FROM unnest({oid_array(partitions)}) AS oid"
    )
    columns, rows = ", ".join(map(quote, tap.columns)), f"FROM {tap.relation.sql} WHERE (({inside}))"
    has_no_key = f"num_nulls({columns}) > 0" if tap is plan.taps[0] else "false"
    try:
        with db.transaction():
            keyless = db.execute(f"SELECT {rows} AND {has_no_key} LIMIT 1").rowcount
    except psycopg.errors.InsufficientPrivilege:  # on the column that the table is partitioned by
        return None
    return None if keyless else f"SELECT {columns} {rows}"
