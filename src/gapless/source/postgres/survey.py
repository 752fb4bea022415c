"""Finds the tables that have work, in a few statements however many tables there are.

It runs at every commit to any table. So it remembers which tables were idle at the last survey, and asks only what
has happened since then.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gapless.db.postgres import Connection, results
from gapless.source.interface import Watched
from gapless.source.postgres import queue
from gapless.source.postgres.fingerprint import (
    CATALOG_VERSION,
    Member,
    families,
    families_query,
    fingerprint,
    members_of,
)
from gapless.source.postgres.queue import Bookmark, Claim, Moment

_PROGRESS = f"""
    SELECT wanted, {queue.newest_receipt("wanted")}, EXISTS (
        SELECT FROM gapless.queue_entries WHERE name = wanted AND xid BETWEEN first AND last OFFSET 0
    ) FROM unnest($1::text[], $2::xid8[], $3::xid8[]) AS ranges (wanted, first, last)
"""


class Survey(NamedTuple):
    """What was true at one moment. It is never changed, so threads can share it."""

    moment: Moment
    version: object  # of the catalog, and of the claim on the queue
    families: dict[int, list[Member]]  # of the tapped tables, in that version
    idle: dict[str, str]  # the bookmark at which each of these tables had no work


def survey(db: Connection, now: Moment, last: Survey | None, store_id: str, tables: Sequence[Watched]) -> Survey:
    if last and last.moment.server != now.server:
        last = None
    news_query = queue.names_since((last.moment if last else now).snapshot)
    [(catalog,)], [claimed], news = results(db, f"{CATALOG_VERSION}; {queue.BY_INDEX}; {queue.CLAIM}; {news_query}")
    claim = Claim(*claimed)
    if not (last and last.version == (catalog, claim)):
        last = Survey(now, (catalog, claim), {}, {})
    if not claim.is_in_order(store_id):
        return last._replace(moment=now)

    written = {name for name, is_entry in news if is_entry}
    acknowledged = {name for name, is_entry in news if not is_entry}
    idle, doubtful = {}, {}
    for spec, bookmark in tables:
        name = spec.table
        if last.idle.get(name) != bookmark or name in acknowledged:
            doubtful[name] = bookmark
        elif name not in written:
            idle[name] = bookmark
    if not doubtful:
        return last._replace(moment=now, idle=idle)

    bookmarks = {name: Bookmark.parse(text) for name, text in doubtful.items()}
    found = last.families
    if unknown := {root for bookmark in bookmarks.values() for root in bookmark.roots} - found.keys():
        found = found | families(db.execute(families_query(unknown)))
    intact = {
        name: bookmark
        for name, bookmark in bookmarks.items()
        if bookmark.fingerprint == fingerprint(name, members_of(bookmark.roots, found), claim.identity)
    }
    idle |= {name: doubtful[name] for name in _caught_up(db, now, intact)}
    return Survey(now, last.version, found, idle)


def _caught_up(db: Connection, now: Moment, bookmarks: dict[str, Bookmark]) -> set[str]:
    """The tables that have no entry past their bookmark, and whose receipt agrees with it."""
    ranges = [
        (name, str(first), str(last))
        for name, bookmark in bookmarks.items()
        for first, last in queue.unseen(bookmark.read_up_to(now))
    ]
    if not ranges:
        return set()
    progress = db.execute(_PROGRESS, [list(column) for column in zip(*ranges, strict=True)])
    return bookmarks.keys() - {
        name for name, receipt, queued in progress if queued or bookmarks[name].mismatch(now, receipt)
    }
