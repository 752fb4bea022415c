"""Reads pages from a table's versions. PostgreSQL lists a page's places in one value, and not row by row."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import msgspec

from gapless.store.chunks import Chunks
from gapless.store.framing import ENDING
from gapless.store.model import Departure, Frame, Page, Selection, State, Tally, Version, fitting
from gapless.store.pages import page_parts
from gapless.store.postgres.chunks import PostgresChunkTable
from gapless.store.postgres.database import Rows, Transaction
from gapless.store.postgres.owners import PostgresOwners
from gapless.store.postgres.ranges import TOMBSTONES, WHOLE, Index, Term, Values, narrowest, terms_of

FIND_TABLE = "SELECT number, facets, state FROM gapless_store.tables WHERE name = %(table)s"
VERSION = "stamp, key, owner, deleted, outdated, unclosed || '}'::bytea"
SIZE = "coalesce(size, length(unclosed) + 1)"
LIVE = "replaced IS NULL AND NOT deleted"

_PAGE = """
    SELECT places, endings, loose, last, count = {limit} AND (SELECT true {rest} LIMIT 1)
    FROM (
        SELECT array_agg(coalesce(place, 0)) AS places, array_agg({ending}) AS endings,
            array_agg(unclosed || '}}'::bytea) FILTER (WHERE place IS NULL) AS loose,
            count(*), (array_agg({order}))[count(*)] AS last
        FROM (SELECT key, stamp, deleted, place, unclosed {first} LIMIT {limit}) AS items
    ) AS page
    WHERE count > 0
"""

decode_state = msgspec.json.Decoder(State).decode


class PostgresView:
    def __init__(self, transaction: Transaction, found: Rows) -> None:
        number, _, state = found[0] if found else (0, 0, b"{}")
        self._query = transaction.query
        self._versions = f"gapless_store.versions_{number}"
        self._owners = f"gapless_store.owners_{number}"
        self.state = decode_state(state)
        self._chunks = Chunks(PostgresChunkTable(transaction, number))
        self.owners = PostgresOwners(transaction, number, self._chunks)

    def tally(self, owner: bytes | None) -> Tally:
        if owner is None:
            return Tally(self.state.rows, self.state.changed)
        found = self._query(f"SELECT rows, changed FROM {self._owners} WHERE owner = $1", owner)
        return Tally(*found[0]) if found else Tally(0, 0)

    def by_stamp(
        self, selection: Selection, frame: Frame, *, after: int, at: int, limit: int, tombstones: bool
    ) -> Page:
        indexes, conditions = _current_at(selection, at, values := Values([after]))
        if not tombstones:
            conditions.append("NOT deleted")
        parts, count, more, last = self._page(indexes, conditions, "stamp", values, frame, limit)
        return Page(parts=parts, count=count, more=more, last_stamp=last or 0)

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
        parts, count, more, last = self._page(indexes, [*terms, _live(selection)], "key", values, frame, limit)
        return Page(parts=parts, count=count, more=more, last_key=last or b"")

    def count(self, selection: Selection) -> int:
        if not selection.is_filtered:
            return self.tally(selection.owner).rows
        values = Values()
        terms = terms_of(selection, values)
        index = self._choose([Index(term, "stamp") for term in terms], *WHOLE, values)
        walk = index.walk(self._versions, [*terms, _live(selection)], *WHOLE)
        return int(self._query(f"SELECT count(*) FROM (SELECT {walk}) AS matching", *values)[0][0])

    def find(self, key: bytes, owner: bytes | None) -> Version | None:
        values = Values([key])
        # No index serves IS NOT DISTINCT FROM, which leaves the key's.
        whose = "outdated IS NULL" if owner is None else f"owner IS NOT DISTINCT FROM {values(owner)}"
        found = self._query(
            f"SELECT {VERSION}, place FROM {self._versions} WHERE key = $1 AND replaced IS NULL AND {whose}", *values
        )
        return self._chunks.versions(found)[0] if found else None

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
    ) -> tuple[list[bytes], int, bool, Any]:
        """The first of `values` is the stamp or key to start after."""
        index = self._choose(indexes, order, "$1", values)
        first = index.rows(self._versions, conditions, order, "$1")
        if self.state.may_overfill(limit):
            limit = fitting(size for (size,) in self._query(f"SELECT {SIZE} {first} LIMIT {limit:d}", *values))

        rest = index.rows(self._versions, conditions, order, "page.last")
        query = _PAGE.format(order=order, ending=ENDING, first=first, rest=rest, limit=limit)
        if not (found := self._query(query, *values)):
            return [], 0, False, None
        [(places, endings, loose, last, more)] = found
        return page_parts(self._chunks, frame, places, loose or (), endings), len(places), bool(more), last


def _live(selection: Selection) -> str:
    """A reader of all owners has each row once."""
    return f"{LIVE} AND outdated IS NULL" if selection.owner is None else LIVE


def _current_at(selection: Selection, at: int, values: Values) -> tuple[list[Index], list[Term | str]]:
    """The indexes that could be read in the order of stamps, and the conditions."""
    terms, horizon = terms_of(selection, values), values(at)
    indexes = [Index(term, "stamp") for term in terms]
    if not (indexes and indexes[0].gives("stamp")):
        indexes.insert(0, Index(None, "stamp"))
    end = "outdated" if selection.owner is None else "replaced"
    return indexes, [*terms, f"stamp <= {horizon}", f"({end} IS NULL OR {end} > {horizon})"]
