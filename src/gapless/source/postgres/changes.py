"""Works out what may have changed in one table since its bookmark, from its fingerprint and the queue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import psycopg

from gapless.db import quote
from gapless.db.postgres import Connection, constant
from gapless.source.plan import Plan, Tap
from gapless.source.postgres import queue
from gapless.source.postgres.catalog import native
from gapless.source.postgres.fingerprint import Families, fingerprint, members_of, oid_array
from gapless.source.postgres.queue import Bookmark, Claim, Moment


class Changes(NamedTuple):
    bookmark: Bookmark  # the next one, but for its token
    whole: str | None  # why only a rescan can tell, if that is so
    entries: dict[int, str]  # for each tap that has any, a subquery of its queued values
    queued: bool = False
    ahead: int = 0


def roots(plan: Plan) -> tuple[int, ...]:
    return tuple(dict.fromkeys(native(tap.relation).oid for tap in plan.taps))


def summary_query(plan: Plan, before: Bookmark, now: Moment) -> str:
    """Its one row has the newest receipt, the taps that have new entries, and whether one of those is for all rows."""
    table = plan.spec.table
    return (
        f"SELECT {queue.newest_receipt(constant(table))}, array_agg(DISTINCT tap), bool_or(keys IS NULL)"
        f" FROM {queue.entries_since(table, before.read_up_to(now))}"
    )


def find_changes(
    db: Connection, plan: Plan, before: Bookmark, now: Moment, found: Families, claim: Claim, summary: Sequence[Any]
) -> Changes:
    table, members, read_up_to = plan.spec.table, members_of(roots(plan), found), before.read_up_to(now)
    receipt, taps, keyless_entry = summary
    acknowledged = receipt == before.token
    after = Bookmark(
        fingerprint=fingerprint(table, members, claim.identity),
        previous=receipt,
        server=now.server,
        snapshot=now.snapshot,
        emptied=read_up_to if acknowledged or read_up_to == queue.START else before.emptied,
        roots=roots(plan),
        newest_partition=max((member.oid for member in members if member.is_partition), default=0),
    )
    added = {member.oid for member in members if member.is_partition and member.oid > before.newest_partition}
    older = [member for member in members if member.oid not in added or not member.is_partition]
    if reason := before.mismatch(now, receipt):
        return Changes(after, reason, {}, ahead=receipt if receipt > before.token else 0)
    if fingerprint(table, older, claim.identity) != before.fingerprint:
        return Changes(after, "it was truncated, restored or altered, or its triggers were", {})
    if keyless_entry:
        return Changes(after, "a write was too large to queue by key, or had no key", {})

    entries = {}
    for n, tap in enumerate(plan.taps):
        queries = [queue.values_since(table, read_up_to, n, tap)] if n in (taps or ()) else []
        if partitions := [m.oid for m in found[native(tap.relation).oid] if m.is_partition and m.oid in added]:
            if not (rows := _rows_of_partitions(db, plan, tap, partitions)):
                return Changes(after, "a new partition's rows cannot be looked up by key", {})
            queries.append(rows)
        if queries:
            entries[n] = f"(({') UNION ALL ('.join(queries)}))"
    # A pass with nothing to publish still makes up for an acknowledgement that was lost.
    return Changes(after, None, entries, queued=bool(entries) or not acknowledged)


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
