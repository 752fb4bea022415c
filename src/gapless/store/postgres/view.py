"""Reads pages from a table's versions. PostgreSQL joins the bytes, so Python handles no single row."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any

import msgspec

from gapless.clock import SECOND
from gapless.store.model import Departure, Frame, Page, Selection, State, Tally, Version, fitting
from gapless.store.postgres.database import Rows, Transaction
from gapless.store.postgres.owners import PostgresOwners
from gapless.store.postgres.ranges import WHOLE, Index, Term, Values, narrowest, terms_of
from gapless.store.stretches import Stretch, completed, may_stretch

FIND_TABLE = "SELECT number, facets, state FROM gapless_store.tables WHERE name = %(table)s"
VERSION = "stamp, key, owner, deleted, outdated, unclosed || '}'::bytea"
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
            SELECT string_agg({item}, '}},') AS rows, count(*), (array_agg(place))[count(*)] AS last
            FROM (
                SELECT {order} AS place, stamp, deleted, unclosed {following} LIMIT least({size}, {limit} - total)
            ) AS items
        ) AS slice
        WHERE total < {limit} AND total % {size} = 0 AND slice.count > 0
    )
    SELECT rows, total, CASE WHEN total = {limit} THEN (SELECT true {following} LIMIT 1) END, last
    FROM slices WHERE total > 0
"""
# Its parameters are the stamps to start after and to end at, and the page's limit.
_STRETCH = """
    WITH bounds AS MATERIALIZED (
        SELECT stamp AS first, {closing} || '}},'::bytea AS separator, least(
            stamp + $3 - 1,
            (stamp / {second} + 1) * {second},
            (SELECT stamp {tombstones} LIMIT 1),
            (SELECT stamp FROM {versions} WHERE stamp <= $2 ORDER BY stamp DESC LIMIT 1)
        ) AS stop
        FROM {versions} WHERE stamp > $1 AND stamp <= $2 ORDER BY stamp LIMIT 1
    )
    SELECT rows, separator, count, stop - 1
    FROM bounds, generate_series(first, stop - 1, {size}) AS place, LATERAL (
        SELECT string_agg(unclosed, separator) AS rows, count(*)
        FROM (
            SELECT unclosed FROM {versions}
            WHERE stamp >= place AND stamp < least(place + {size}, stop) AND (outdated IS NULL OR outdated > $2)
            ORDER BY stamp
        ) AS items
    ) AS slice
    WHERE count > 0
"""

decode_state = msgspec.json.Decoder(State).decode


class PostgresView:
    def __init__(self, transaction: Transaction, found: Rows) -> None:
        number, _, state = found[0] if found else (0, 0, b"{}")
        self._query, self._stream = transaction.query, transaction.stream
        self._versions = f"gapless_store.versions_{number}"
        self._owners = f"gapless_store.owners_{number}"
        self.state = decode_state(state)
        self.owners = PostgresOwners(transaction, number)

    def tally(self, owner: bytes | None) -> Tally:
        if owner is None:
            return Tally(self.state.rows, self.state.changed)
        found = self._query(f"SELECT rows, changed FROM {self._owners} WHERE owner = $1", owner)
        return Tally(*found[0]) if found else Tally(0, 0)

    def by_stamp(
        self, selection: Selection, frame: Frame, *, after: int, at: int, limit: int, tombstones: bool
    ) -> Page:
        stretch = self._stretch(frame, after, at, limit) if may_stretch(self.state, selection, frame, limit) else None
        return completed(stretch, partial(self._by_stamp, selection, frame, at, tombstones), after, limit)

    def _stretch(self, frame: Frame, after: int, at: int, limit: int) -> Stretch | None:
        values = Values([after, at, limit])
        query = _STRETCH.format(
            closing=_closing(values(frame.closing[0])) if frame.closing else "''",
            versions=self._versions,
            tombstones=TOMBSTONES.walk(self._versions, [], "stamp", "$1"),
            second=SECOND,
            size=_SLICE,
        )
        if not (slices := list(self._stream(query, *values))):
            return None
        rows, separators, counts, ends = zip(*slices, strict=True)
        return Stretch([*chain.from_iterable(zip(rows, separators, strict=True))], sum(counts), ends[0])

    def _by_stamp(self, selection: Selection, frame: Frame, at: int, tombstones: bool, after: int, limit: int) -> Page:
        indexes, conditions = _current_at(selection, at, values := Values([after]))
        if not tombstones:
            conditions.append("NOT deleted")
        rows, count, more, last = self._page(indexes, conditions, "stamp", values, frame, limit)
        return Page(rows=rows, count=count, more=more, last_stamp=last or 0)

    def departed(self, selection: Selection, *, after: int, at: int, limit: int) -> list[Departure]:
        values = Values([after])
        owner = terms_of(Selection(owner=selection.owner), values)
        indexes = [Index(term, "stamp") for term in owner]
        if selection.equal:
            index = indexes[0] if indexes else Index(None, "stamp")
            filters = terms_of(Selection(equal=selection.equal), values)
            gone = f"(deleted OR ({' AND '.join(map(str, filters))}) IS NOT TRUE)"
        else:
            index, gone = self._choose([TOMBSTONES, *indexes], "stamp", "$1", values), "deleted"
        end, horizon = "replaced" if owner else "outdated", values(at)
        conditions: list[Term | str] = [*owner, gone, f"stamp <= {horizon}", f"({end} IS NULL OR {end} > {horizon})"]
        rows = index.rows(self._versions, conditions, "stamp", "$1")
        return list(starmap(Departure, self._query(f"SELECT stamp, key {rows} LIMIT {limit:d}", *values)))

    def stamps(self, selection: Selection, after: int, at: int, limit: int) -> list[int]:
        indexes, conditions = _current_at(selection, at, values := Values([after]))
        rows = self._choose(indexes, "stamp", "$1", values).rows(self._versions, conditions, "stamp", "$1")
        return [stamp for (stamp,) in self._query(f"SELECT stamp {rows} LIMIT {limit:d}", *values)]

    def by_key(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page:
        values = Values([after])
        terms = terms_of(selection, values)
        owner = None if selection.owner is None else terms[0]
        indexes = [Index(owner, "key", "replaced IS NULL"), *(Index(term, "stamp") for term in terms if term != owner)]
        rows, count, more, last = self._page(indexes, [*terms, LIVE], "key", values, frame, limit)
        return Page(rows=rows, count=count, more=more, last_key=last or b"")

    def count(self, selection: Selection) -> int:
        if not selection.is_filtered:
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
        if self.state.may_overfill(limit):
            first = index.rows(self._versions, conditions, order, "$1")
            sizes = self._query(f"SELECT length(unclosed) + 1 {first} LIMIT {limit:d}", *values)
            limit = fitting(size for (size,) in sizes)

        query = _PAGE.format(
            item=_framed(frame, values),
            order=order,
            type="bigint" if order == "stamp" else "bytea",
            following=index.rows(self._versions, conditions, order, "slices.last"),
            limit=limit,
            size=_SLICE if index.gives(order) else limit,  # what needs a sort is sorted once
        )
        if not (slices := list(self._stream(query, *values))):
            return b"", 0, False, None
        _, count, more, last = slices[-1]
        return b"},".join([rows for rows, *_ in slices[:-1]] + [slices[-1][0] + b"}"]), count, bool(more), last


def _current_at(selection: Selection, at: int, values: Values) -> tuple[list[Index], list[Term | str]]:
    """The indexes that could be read in the order of stamps, and the conditions."""
    terms, horizon = terms_of(selection, values), values(at)
    indexes = [Index(term, "stamp") for term in terms]
    if not (indexes and indexes[0].gives("stamp")):
        indexes.insert(0, Index(None, "stamp"))
    end = "outdated" if selection.owner is None else "replaced"
    return indexes, [*terms, f"stamp <= {horizon}", f"({end} IS NULL OR {end} > {horizon})"]


def _closing(start: str) -> str:
    return f"({start} || (stamp / {SECOND})::text::bytea)"


def _framed(frame: Frame, values: Values) -> str:
    """A row, but for its last brace."""
    item = "unclosed"
    if frame.closing:
        live, dead = map(values, frame.closing)
        item += " || " + _closing(f"CASE WHEN deleted THEN {dead} ELSE {live} END")
    if frame.opening:
        item = f"{values(frame.opening)} || substr({item}, 2)"
    return item
