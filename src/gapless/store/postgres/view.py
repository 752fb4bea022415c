"""Reads pages from a table's versions. PostgreSQL joins the bytes, so Python handles no single row."""

import io
from collections.abc import Sequence
from typing import Any

import msgspec

from gapless.store.model import PAGE_BYTES, Frame, Page, Selection, State, Tally, Version, fitting
from gapless.store.postgres.database import Rows, Transaction
from gapless.store.postgres.ranges import WHOLE, Index, Term, Values, narrowest, terms_of

FIND_TABLE = "SELECT number, facets, state FROM gapless_store.tables WHERE name = %(table)s"
VERSION = "stamp, key, owner, deleted, outdated, body"
LIVE = "replaced IS NULL AND NOT deleted"
TOMBSTONES = Index(None, "+stamp", "deleted")

# A page comes in slices, so that one is on its way while the next is joined, and no connection is left
# with buffers the size of a page.
_SLICE = 250
_PAGE = """
    WITH RECURSIVE slices (rows, total, last) AS (
        SELECT NULL::bytea, 0::bigint, $1::{type}
        UNION ALL
        SELECT slice.rows, total + slice.count, slice.last
        FROM slices, LATERAL (
            SELECT string_agg({item}, ',') AS rows, count(*), (array_agg(place))[count(*)] AS last
            FROM (
                SELECT {order} AS place, stamp, deleted, body {following} LIMIT least({size}, {limit} - total)
            ) AS items
        ) AS slice
        WHERE total < {limit} AND total % {size} = 0 AND slice.count > 0
    )
    SELECT rows, total, CASE WHEN total = {limit} THEN (SELECT true {following} LIMIT 1) END, last
    FROM slices WHERE total > 0
"""

decode_state = msgspec.json.Decoder(State).decode


class PostgresView:
    def __init__(self, transaction: Transaction, found: Rows) -> None:
        number, _, state = found[0] if found else (0, 0, b"{}")
        self._query, self._stream = transaction.query, transaction.stream
        self._versions = f"gapless_store.versions_{number}"
        self._owners = f"gapless_store.owners_{number}"
        self.state = decode_state(state)

    def tally(self, owner: bytes | None) -> Tally:
        if owner is None:
            return Tally(self.state.rows, self.state.changed)
        found = self._query(f"SELECT rows, changed FROM {self._owners} WHERE owner = $1", owner)
        return Tally(*found[0]) if found else Tally(0, 0)

    def by_stamp(
        self, selection: Selection, frame: Frame, *, after: int, at: int, limit: int, tombstones: bool
    ) -> Page:
        values = Values([after])
        terms, horizon = terms_of(selection, values), values(at)
        indexes = [Index(term, "stamp") for term in terms]
        if not (indexes and indexes[0].gives("stamp")):
            indexes.insert(0, Index(None, "stamp"))
        end = "outdated" if selection.owner is None else "replaced"
        conditions: list[Term | str] = [*terms, f"stamp <= {horizon}", f"({end} IS NULL OR {end} > {horizon})"]
        if not tombstones:
            conditions.append("NOT deleted")
        rows, count, more, last = self._page(indexes, conditions, "stamp", values, frame, limit)
        return Page(rows=rows, count=count, more=more, last_stamp=last or 0)

    def by_key(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page:
        values = Values([after])
        terms = terms_of(selection, values)
        owner = None if selection.owner is None else terms[0]
        indexes = [Index(owner, "key", "replaced IS NULL"), *(Index(term, "stamp") for term in terms if term != owner)]
        rows, count, more, last = self._page(indexes, [*terms, LIVE], "key", values, frame, limit)
        return Page(rows=rows, count=count, more=more, last_key=last or b"")

    def count(self, selection: Selection) -> int:
        if not (selection.equal or selection.between):
            return self.tally(selection.owner).rows
        values = Values()
        terms = terms_of(selection, values)
        index = self._choose([Index(term, "stamp") for term in terms], *WHOLE, values)
        walk = index.walk(self._versions, [*terms, LIVE], *WHOLE)
        return int(self._query(f"SELECT count(*) FROM (SELECT {walk}) AS matching", *values)[0][0])

    def find(self, key: bytes, owner: bytes | None) -> Version | None:
        values = Values([key])
        # No index serves IS NOT DISTINCT FROM, which leaves the key's.
        whose = "outdated IS NULL" if owner is None else f"owner IS NOT DISTINCT FROM {values(owner)}"
        found = self._query(
            f"SELECT {VERSION} FROM {self._versions} WHERE key = $1 AND replaced IS NULL AND {whose}", *values
        )
        return Version(*found[0]) if found else None

    def deleted_keys(self, owner: bytes | None, after: int) -> list[bytes]:
        values = Values([after])
        terms = terms_of(Selection(owner=owner), values)
        index = self._choose([TOMBSTONES, *(Index(term, "stamp") for term in terms)], "stamp", "$1", values)
        current = "outdated IS NULL" if owner is None else "true"
        rows = index.rows(self._versions, [*terms, "deleted", "replaced IS NULL", current], "stamp", "$1")
        return [key for (key,) in self._query(f"SELECT key {rows}", *values)]

    def owners_changed(self, after: int) -> list[bytes]:
        return [owner for (owner,) in self._query(f"SELECT owner FROM {self._owners} WHERE changed > $1", after)]

    def _choose(self, indexes: Sequence[Index], order: str, after: str, values: Values) -> Index:
        if len(indexes) == 1:
            return indexes[0]
        return indexes[int(self._query(narrowest(self._versions, indexes, order, after), *values)[0][0])]

    def _page(
        self,
        indexes: Sequence[Index],
        conditions: Sequence[Term | str],
        order: str,
        values: Values,
        frame: Frame,
        limit: int,
    ) -> tuple[bytes, int, bool, Any]:
        """The first of `values` is the stamp or key to start after."""
        index = self._choose(indexes, order, "$1", values)
        if limit * self.state.widest > PAGE_BYTES:
            first = index.rows(self._versions, conditions, order, "$1")
            limit = fitting(size for (size,) in self._query(f"SELECT length(body) {first} LIMIT {limit:d}", *values))

        query = _PAGE.format(
            item=_framed(frame, values),
            order=order,
            type="bigint" if order == "stamp" else "bytea",
            following=index.rows(self._versions, conditions, order, "slices.last"),
            limit=limit,
            size=_SLICE if index.gives(order) else limit,  # what needs a sort is sorted once
        )
        joined, count, more, last = io.BytesIO(), 0, False, None
        for rows, *progress in self._stream(query, *values):
            joined.writelines((b"," if count else b"", rows))
            count, more, last = progress
        return joined.getvalue(), count, bool(more), last


def _framed(frame: Frame, values: Values) -> str:
    item = "body"
    if frame.closing:
        live, dead = map(values, frame.closing)
        closing = f"CASE WHEN deleted THEN {dead} ELSE {live} END || (stamp / 1000000)::text::bytea || '}}'"
        item = f"substr(body, 1, length(body) - 1) || ({closing})"
    if frame.opening:
        item = f"{values(frame.opening)} || substr({item}, 2)"
    return item
