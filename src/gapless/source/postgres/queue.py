"""Reading and emptying the queue that all tables share.

Each entry carries its transaction's id, so two snapshots say exactly which entries were committed between them,
in whatever order. Reading only those also skips the deleted entries that an open transaction keeps from vacuum.
"""

from typing import NamedTuple

import msgspec

from gapless.db import quote
from gapless.db.postgres import constant, unhurried
from gapless.source import receipts
from gapless.source.plan import Tap
from gapless.source.postgres.catalog import native
from gapless.source.postgres.fingerprint import SERVER

START = "0:0:"  # a snapshot that saw nothing
_LAST_XID = 2**63 - 1

# The queue's statistics are always out of date, and its file stays as large as it ever was.
BY_INDEX = "SET LOCAL enable_seqscan = off"

IS_PUBLISHED = """EXISTS (
    SELECT FROM pg_publication, pg_class WHERE puballtables AND relpersistence = 'p'
    AND relname = 'queue_entries' AND relnamespace = to_regnamespace('gapless')
)"""

CLAIM = f"""
    SELECT array_agg(id) FILTER (WHERE id <> ''), max(format), {IS_PUBLISHED}, concat(array_agg(xmin::text ORDER BY id),
        pg_relation_filenode('gapless.queue_entries'), ' ', pg_relation_filenode('gapless.queue_receipts'))
    FROM gapless.queue_reader
"""


class Claim(NamedTuple):
    readers: list[str] | None  # the stores that have claimed the queue
    format: int | None
    is_published: bool
    identity: str  # changes with each claim, and with the queue's storage

    def is_in_order(self, store_id: str) -> bool:
        return self.readers == [store_id] and not self.is_published


class Moment(NamedTuple):
    """When a snapshot was taken."""

    server: str
    snapshot: str  # as pg_current_snapshot() prints it


class Bookmark(msgspec.Struct, frozen=True):
    """How far the store has got with one table."""

    fingerprint: str = ""
    token: int = 0  # the store's horizon after that pass, which its receipt tells the source
    previous: int = 0  # the newest receipt that the pass saw
    server: str = ""
    snapshot: str = START  # the store has all the entries that this saw
    emptied: str = START  # and those that this saw had been deleted
    roots: tuple[int, ...] = ()  # the tapped tables
    newest_partition: int = 0
    taps: tuple[str, ...] = ()  # a fingerprint for each, if there are several

    @classmethod
    def parse(cls, text: str) -> "Bookmark":
        return _decode(text or "{}")

    def read_up_to(self, now: Moment) -> str:
        """Transaction ids mean nothing to another server, nor after a crash."""
        return self.snapshot if self.server == now.server else START

    def mismatch(self, now: Moment, receipt: int) -> str | None:
        """Why the queue may not hold all that has changed since this bookmark, given the newest receipt."""
        return receipts.mismatch(
            receipt, given=self.token, seen_before=self.previous, same_server=self.server == now.server
        )


_decode = msgspec.json.Decoder(Bookmark).decode


def unseen(snapshot: str) -> list[tuple[int, int]]:
    """The ranges of transaction ids that a snapshot did not see: those that were open, and all later ones."""
    _, first_unborn, still_open = snapshot.split(":")
    return [*((int(xid), int(xid)) for xid in still_open.split(",") if xid), (int(first_unborn), _LAST_XID)]


def _ranges(snapshot: str) -> str:
    firsts, lasts = (",".join(map(str, ends)) for ends in zip(*unseen(snapshot), strict=True))
    return f"unnest('{{{firsts}}}'::xid8[], '{{{lasts}}}'::xid8[]) AS unseen (first, last)"


def entries_since(table: str, snapshot: str) -> str:
    """For a FROM clause. OFFSET 0 makes the planner look each range up, rather than read all and then compare."""
    return (
        f"{_ranges(snapshot)}, LATERAL (SELECT ctid, * FROM gapless.queue_entries"
        f" WHERE name = {constant(table)} AND xid BETWEEN first AND last OFFSET 0) AS entries"
    )


def names_since(snapshot: str) -> str:
    """A query for the tables that have newer entries (with true) or newer receipts (with false)."""
    return " UNION ".join(
        f"SELECT name, {is_entry} FROM {_ranges(snapshot)}, LATERAL (SELECT name FROM gapless.{table}"
        f" WHERE xid BETWEEN first AND last {condition} ORDER BY xid OFFSET 0) AS newer"
        for table, is_entry, condition in (("queue_entries", True, "AND size > 0"), ("queue_receipts", False, ""))
    )


def newest_receipt(name: str) -> str:
    """`name` is SQL."""
    return f"coalesce((SELECT token FROM gapless.queue_receipts WHERE name = {name} ORDER BY token DESC LIMIT 1), 0)"


def has_plain_values(tap: Tap) -> bool:
    """Whether the values that a tap queues can be sorted, and are equal only if they are written alike."""
    types = [native(tap.relation).native[column] for column in tap.columns]
    return all(type_.base in ("int2", "int4", "int8", "uuid") and not type_.is_array for type_ in types)


def values_since(table: str, snapshot: str, n: int, tap: Tap) -> str:
    """A query for the distinct values that tap `n` has queued, under their columns' names and types."""
    places = range(1, len(tap.columns) + 1)
    keys = ", ".join(f"k{place}" for place in places)
    typed = ", ".join(f"{as_column(f'k{place}', tap, c)} AS {quote(c)}" for place, c in enumerate(tap.columns, 1))
    arrays = ", ".join(f"keys[{place}]::text[]" for place in places)
    given = f"{entries_since(table, snapshot)}, unnest({arrays}) AS given ({keys}) WHERE tap = {n} AND k1 IS NOT NULL"
    if has_plain_values(tap):  # in order, neighbouring rows are read together, both here and in the store
        return f"SELECT DISTINCT {typed} FROM {given} ORDER BY {', '.join(map(str, places))}"
    return f"SELECT {typed} FROM (SELECT DISTINCT {keys} FROM {given}) AS queued"


def as_column(text: str, tap: Tap, column: str) -> str:
    """With its type and its collation. Under another, a row would be found once for each spelling that equals it."""
    type_ = native(tap.relation).native[column]
    if type_.base not in ("text", "varchar", "bpchar"):
        return f"{text}::{type_.declared}"
    return f"coalesce({text}::{type_.declared}, (SELECT {quote(column)} FROM {tap.relation.sql} LIMIT 0))"


def acknowledgement(table: str, store_id: str, bookmark: Bookmark) -> str:
    """Statements that delete the entries which the store holds, and leave a receipt. They may run late, or never.

    They do nothing on a server other than the one that was read, where the receipt would hide lost commits.
    """
    name = constant(table)
    still_ours = (
        f"(SELECT {SERVER} = {constant(bookmark.server)} AND bool_and(id IN ({constant(store_id)}, ''))"
        " FROM gapless.queue_reader)"
    )
    # No real entry can be seen before its transaction ends. One that can has come from another server, in a dump.
    seen = f"pg_visible_in_snapshot(xid, '{bookmark.snapshot}') OR xid >= pg_snapshot_xmax(pg_current_snapshot())"
    # A writer that has capped the queue may still be open, and we must not wait for it.
    unlocked = "age(xmax) > age(pg_snapshot_xmin(pg_current_snapshot())::xid)"
    oldest_receipt = 0 if bookmark.emptied == START else bookmark.previous
    return f"""
        -- Were the database's default serializable, our delete could make the application's transactions fail.
        BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE;
        {unhurried(synchronous_commit="off", lock_timeout="1s", jit="off", enable_seqscan="off")}
        WITH taken AS (
            DELETE FROM gapless.queue_entries WHERE {still_ours} AND {unlocked}
            AND ctid = ANY (ARRAY(SELECT ctid FROM {entries_since(table, bookmark.emptied)} WHERE {seen}))
        ), superseded AS (
            DELETE FROM gapless.queue_receipts
            WHERE {still_ours} AND name = {name} AND token >= {oldest_receipt} AND token < {bookmark.token}
        )
        INSERT INTO gapless.queue_receipts (name, token) SELECT {name}, {bookmark.token}
        WHERE {still_ours} AND {newest_receipt(name)} < {bookmark.token} ON CONFLICT DO NOTHING;
        COMMIT
    """
