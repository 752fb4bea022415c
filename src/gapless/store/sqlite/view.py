"""Reads pages from a table's file. SQLite lists a page's places in one value, which is much faster than row by row."""

import math
from collections.abc import Iterator
from itertools import starmap
from typing import Any, NamedTuple

import apsw
import msgspec

from gapless.clock import SECOND
from gapless.store.chunks import Chunks
from gapless.store.framing import ENDING, ending
from gapless.store.model import Departure, Frame, Page, Selection, State, Tally, Version, fitting
from gapless.store.pages import page_parts
from gapless.store.sqlite.chunks import SqliteChunkTable, integers
from gapless.store.sqlite.owners import SqliteOwners

VERSION = "stamp, key, owner, deleted, outdated, body"
SIZE = "coalesce(size, length(body))"
_FEW = 2000  # entries of an index that are cheaper to sort than to look for in another order
_SMALL_PAGE = 500  # rows that are not worth a second query

_decode_state = msgspec.json.Decoder(State).decode
_decode_numbers = msgspec.json.Decoder(list[int]).decode


class _Listed(NamedTuple):
    """The rows of a page, in its order."""

    places: list[int]  # a loose body has the negative of its stamp
    endings: list[int]
    last: Any  # the stamp or key to go on after; None if there are no rows


def read_state(db: apsw.Connection) -> State:
    try:
        return _decode_state(db.execute("SELECT json FROM state").get or b"")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise apsw.CorruptError(f"its state cannot be read ({error})") from error


class SqliteView:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db
        self.state = read_state(db)
        self._chunks = Chunks(SqliteChunkTable(db))
        self.owners = SqliteOwners(db, self._chunks)

    def tally(self, owner: bytes | None) -> Tally:
        if owner is None:
            return Tally(self.state.rows, self.state.changed)
        return Tally(*(self._db.execute("SELECT rows, changed FROM owners WHERE owner = ?", (owner,)).get or (0, 0)))

    def by_stamp(
        self, selection: Selection, frame: Frame, *, after: int, at: int, limit: int, tombstones: bool
    ) -> Page:
        index, conditions, values = self._current_at(selection, at)
        conditions += [] if tombstones else ["NOT deleted"]
        parts, count, more, last = self._page("stamp", index, conditions, {**values, "after": after}, frame, limit)
        return Page(parts=parts, count=count, more=more, last_stamp=last or 0)

    def stamps(self, selection: Selection, after: int, at: int, limit: int) -> list[int]:
        index, conditions, values = self._current_at(selection, at)
        found = self._db.execute(
            f"SELECT stamp {_following('stamp', index, conditions)} ORDER BY stamp LIMIT :limit",
            {**values, "after": after, "limit": limit},
        )
        return [stamp for (stamp,) in found]

    def _current_at(self, selection: Selection, at: int) -> tuple[str | None, list[str], dict[str, Any]]:
        """The index to read in the order of stamps, the conditions, and their values."""
        terms, values = _terms(selection)
        # Every index ends in the stamp, so that of any equality gives its matches in order.
        ordered = next((index for index, term in terms.items() if "BETWEEN" not in term), None)
        index = ordered if len(terms) == bool(ordered) else self._narrowest(terms, values) or ordered
        end = "outdated" if selection.owner is None else "replaced"
        conditions = [*terms.values(), "stamp <= :upto", f"({end} IS NULL OR {end} > :at)"]
        return index, conditions, {**values, "at": at, "upto": at}

    def departed(self, selection: Selection, *, after: int, at: int, limit: int) -> list[Departure]:
        terms, values = _terms(selection)
        values |= {"after": after, "at": at, "limit": limit}
        owner = terms.pop("by_owner", None)
        indexes = {"by_owner": f"{owner} AND stamp > :after"} if owner else {}
        if not terms:
            indexes["tombstones"] = "deleted AND stamp > :after"
        index = self._narrowest(indexes, values) if len(indexes) > 1 else None
        index = index or next(reversed(indexes), None)
        gone = f"(deleted OR ({' AND '.join(terms.values())}) IS NOT TRUE)" if terms else "deleted"
        end = "replaced" if owner else "outdated"
        found = self._db.execute(
            f"SELECT stamp, key FROM versions {f'INDEXED BY {index}' if index else 'NOT INDEXED'}"
            f" WHERE {owner or 'true'} AND {gone} AND stamp > :after AND stamp <= :at"
            f" AND ({end} IS NULL OR {end} > :at) ORDER BY stamp LIMIT :limit",
            values,
        )
        return list(starmap(Departure, found))

    def by_key(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page:
        terms, values = _terms(selection)
        filters = {index: term for index, term in terms.items() if index != "by_owner"}
        index = self._narrowest(filters, values) or ("by_key" if selection.owner is None else "by_owner_key")
        parts, count, more, last = self._page(
            "key", index, [*terms.values(), _live(selection)], {**values, "after": after}, frame, limit
        )
        return Page(parts=parts, count=count, more=more, last_key=last or b"")

    def count(self, selection: Selection) -> int:
        if not selection.is_filtered:
            return self.tally(selection.owner).rows
        terms, values = _terms(selection)
        index = self._narrowest(terms, values) or next(iter(terms))
        conditions = " AND ".join([*terms.values(), _live(selection)])
        return int(self._db.execute(f"SELECT count(*) FROM versions INDEXED BY {index} WHERE {conditions}", values).get)

    def find(self, key: bytes, owner: bytes | None) -> Version | None:
        found = self._db.execute(
            f"SELECT {VERSION}, place FROM versions INDEXED BY by_key WHERE key = :key AND {_current_for(owner)}",
            {"key": key, "owner": owner},
        ).get
        return self._chunks.versions([found])[0] if found else None

    def owners_changed(self, after: int) -> list[bytes]:
        return [owner for (owner,) in self._db.execute("SELECT owner FROM owners WHERE changed > ?", (after,))]

    def _narrowest(self, terms: dict[str, str], values: dict[str, Any]) -> str | None:
        """An index in which few entries match. SQLite's planner cannot know that one owner or value is rare."""
        for index, term in terms.items():
            probe = f"SELECT 1 FROM versions INDEXED BY {index} WHERE {term} LIMIT 1 OFFSET {_FEW}"
            if not self._db.execute(probe, values).get:
                return index
        return None

    def _page(
        self, order: str, index: str | None, conditions: list[str], values: dict[str, Any], frame: Frame, limit: int
    ) -> tuple[list[bytes], int, bool, Any]:
        matching = _following(order, index, conditions)
        if self.state.may_overfill(limit):
            sizes = self._db.execute(f"SELECT {SIZE} {matching} ORDER BY {order} LIMIT {limit:d}", values)
            limit = fitting([size for (size,) in sizes])
        places, endings, last = list[int](), list[int](), None
        for listed in self._lists(order, index, matching, values, limit, endings=bool(frame.closing)):
            places += listed.places
            endings += listed.endings
            last = listed.last or last

        parts = page_parts(self._chunks, frame, places, self._loose_bodies(places), endings)
        full = len(places) == limit
        more = full and bool(self._db.execute(f"SELECT 1 {matching} LIMIT 1", {**values, "after": last}).get)
        return parts, len(places), more, last

    def _lists(
        self, order: str, index: str | None, matching: str, values: dict[str, Any], room: int, *, endings: bool
    ) -> Iterator[_Listed]:
        """A page's rows. They are listed in bulk for as long as many in a row share a second, and none is deleted.

        A large pass stamps its rows a microsecond apart, so for most of a large table that is the whole page. Those
        rows end alike, and a range of `room` stamps needs no LIMIT. Each of these facts halves the time.
        """
        values, in_bulk = dict(values), order == "stamp"
        while in_bulk and room > _SMALL_PAGE:
            if (first := self._db.execute(f"SELECT stamp {matching} ORDER BY stamp LIMIT 1", values).get) is None:
                return
            tombstone = self._db.execute(
                "SELECT min(stamp) FROM versions INDEXED BY tombstones WHERE deleted AND stamp >= ?", (first,)
            ).get
            end = min((first // SECOND + 1) * SECOND, tombstone or math.inf, values["upto"] + 1)
            end, limit = (end, room) if index else (min(end, first + room), None)
            values["after"] = first - 1
            places, _, last = self._list(order, matching, {**values, "upto": end - 1}, limit, endings=False)
            yield _Listed(places, [ending(first, deleted=False)] * len(places) if endings else [], last)
            values["after"], room, in_bulk = last or first - 1, room - len(places), len(places) > _SMALL_PAGE
        if room:
            yield self._list(order, matching, values, room, endings=endings)

    def _list(self, order: str, matching: str, values: dict[str, Any], limit: int | None, *, endings: bool) -> _Listed:
        """With no limit, the rows come as they lie in the table, which is by stamp."""
        places, found_endings, last = self._db.execute(
            f"SELECT json_group_array(place), {'json_group_array(ending)' if endings else 'json_array()'}, max({order})"
            f" FROM (SELECT {order}, coalesce(place, -stamp) AS place, {ENDING if endings else 0} AS ending"
            f" {matching} {f'ORDER BY {order} LIMIT :limit' if limit else ''})",
            {**values, "limit": limit},
        ).get
        return _Listed(_decode_numbers(places), _decode_numbers(found_endings), last)

    def _loose_bodies(self, places: list[int]) -> Iterator[bytes]:
        """The query runs only if one is asked for."""
        found: list[Any] = self._db.execute(
            "SELECT body FROM carray(?) CROSS JOIN versions WHERE stamp = -value",
            (integers(place for place in places if place <= 0),),
        ).fetchall()
        yield from (body for (body,) in found)


def _following(order: str, index: str | None, conditions: list[str]) -> str:
    using = f"INDEXED BY {index}" if index else "NOT INDEXED"
    return f"FROM versions {using} WHERE {' AND '.join(conditions)} AND {order} > :after"


def _terms(selection: Selection) -> tuple[dict[str, str], dict[str, Any]]:
    """The selection's conditions, each under the name of its index, and their values."""
    terms: dict[str, str] = {}
    values: dict[str, Any] = {}
    if selection.owner is not None:
        terms["by_owner"], values["owner"] = "owner = :owner", selection.owner
    for facet, value in selection.equal.items():
        terms[f"by_f{facet}"], values[f"f{facet}"] = f"f{facet} = :f{facet}", value
    if selection.between:
        facet, values["least"], values["greatest"] = selection.between
        exact = f"f{facet} = :f{facet} AND " if facet in selection.equal else ""
        terms[f"by_f{facet}"] = f"{exact}f{facet} BETWEEN :least AND :greatest"
    return terms, values


def _live(selection: Selection) -> str:
    """A reader of all owners has each row once."""
    return "replaced IS NULL AND NOT deleted" + (" AND outdated IS NULL" if selection.owner is None else "")


def _current_for(owner: bytes | None) -> str:
    return "replaced IS NULL AND " + ("outdated IS NULL" if owner is None else "owner = :owner")
