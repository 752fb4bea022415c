"""Reads across owners, and the stays, in a table's file."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any

import apsw
import msgspec

from gapless.store.chunks import Chunks
from gapless.store.facets import ANY_VALUE
from gapless.store.model import Frame, Selection, Tally
from gapless.store.owners import FOR_EVER, Fetched, KeyRange, Listing, Ranked, RankRange, StampRange, Stay, Twin
from gapless.store.pages import page_parts
from gapless.store.ranks import RankScope
from gapless.store.sqlite.chunks import integers

_WANTED = "FROM carray(?) CROSS JOIN versions WHERE stamp = value AND (replaced IS NULL OR replaced > ?)"

_decode_stamps = msgspec.json.Decoder(list[int]).decode


def rank_columns(scope: RankScope) -> list[str]:
    """Those that come before the rank in its index."""
    return [*(["owner"] if scope.owned else ()), *(() if scope.filter is None else [f"f{scope.filter}"])]


def _matching(filters: Selection) -> tuple[str, list[bytes]]:
    """A condition, and the values of its parameters."""
    terms, values = [f"f{facet} = ?" for facet in filters.equal], [*filters.equal.values()]
    if filters.between:
        facet, least, greatest = filters.between
        terms, values = [*terms, f"f{facet} BETWEEN ? AND ?"], [*values, least, greatest]
    return f"({' AND '.join(terms)} OR f0 = x'{ANY_VALUE.hex()}') IS TRUE" if terms else "true", values


class SqliteOwners:
    def __init__(self, db: apsw.Connection, chunks: Chunks) -> None:
        self._db = db
        self._chunks = chunks

    def tallies(self, owners: Collection[bytes]) -> dict[bytes, Tally]:
        if not owners:
            return {}
        found = self._db.execute(
            "SELECT owner, rows, changed FROM carray(?) CROSS JOIN owners ON owner = value",
            (apsw.carray(tuple(owners)),),
        )
        return {owner: Tally(rows, changed) for owner, rows, changed in found}

    def recent(self, after: int, most: int) -> set[bytes] | None:
        later = "FROM versions NOT INDEXED WHERE stamp > ?"
        if self._db.execute(f"SELECT 1 {later} LIMIT 1 OFFSET ?", (after, most - 1)).get:
            return None
        found: list[Any] = self._db.execute(f"SELECT DISTINCT owner {later}", (after,)).fetchall()
        return {owner for (owner,) in found}

    def stamps(self, ranges: Sequence[StampRange], *, only_deleted: bool = False) -> list[list[int]]:
        found = self._db.executemany(
            "SELECT json_group_array(stamp) FROM (SELECT stamp FROM versions INDEXED BY by_owner WHERE owner = ?"
            f" AND stamp > ? AND stamp <= ? {'AND deleted' if only_deleted else ''} ORDER BY stamp LIMIT ?)",
            ranges,
        )
        return [_decode_stamps(stamps) for (stamps,) in found]

    def sift(
        self, owners: Collection[bytes], after: int, upto: int, most: int, *, only_deleted: bool = False
    ) -> tuple[list[int], int]:
        among = "INDEXED BY tombstones WHERE deleted AND" if only_deleted else "NOT INDEXED WHERE"
        later = f"FROM versions {among} stamp > ?1 AND stamp <= ?2"
        last = self._db.execute(f"SELECT stamp {later} ORDER BY stamp LIMIT 1 OFFSET ?3", (after, upto, most - 1)).get
        stamps = self._db.execute(
            f"SELECT json_group_array(stamp) {later} AND owner IN carray(?3)",
            (after, last or upto, apsw.carray(tuple(owners))),
        ).get
        return sorted(_decode_stamps(stamps)), last or upto

    def keys(self, ranges: Sequence[KeyRange]) -> list[list[tuple[bytes, int]]]:
        query = (
            "SELECT key, stamp FROM versions INDEXED BY by_owner_key"
            " WHERE owner = ? AND key > ? AND replaced IS NULL AND NOT deleted ORDER BY key LIMIT ?"
        )
        found: list[Any] = [self._db.execute(query, one).fetchall() for one in ranges]
        return found

    def ranks(self, ranges: Sequence[RankRange], facet: int, equal: Mapping[int, bytes]) -> list[list[Ranked]]:
        scope = RankScope(any(one.owner is not None for one in ranges), next(iter(equal), None))
        conditions = [f"f{facet} > ?2", *(f"f{other} = ?{n}" for n, other in enumerate(equal, 4))]
        whose = "owner = ?1" if scope.owned else "outdated IS NULL"
        query = (
            f"SELECT f{facet}, stamp FROM versions INDEXED BY {scope.name} WHERE replaced IS NULL AND NOT deleted"
            f" AND {whose} AND {' AND '.join(conditions)} ORDER BY f{facet} LIMIT ?3"
        )
        found: list[Any] = [self._db.execute(query, (*one, *equal.values())).fetchall() for one in ranges]
        return found

    def stamps_of(self, keys: Sequence[bytes], replaced_after: int) -> list[int]:
        if not keys:
            return []
        found = self._db.execute(
            "SELECT stamp FROM carray(?1) CROSS JOIN versions INDEXED BY by_key WHERE key = value AND replaced IS NULL"
            " UNION ALL SELECT stamp FROM versions INDEXED BY by_replaced WHERE replaced > ?2 AND key IN carray(?1)",
            (apsw.carray(tuple(keys)), replaced_after),
        )
        return [stamp for (stamp,) in found]

    def twins(self, stamps: Sequence[int], at: int) -> list[Twin]:
        query = " UNION ALL ".join(
            "SELECT one.stamp, one.owner, twin.stamp, twin.owner"
            " FROM carray(?1) CROSS JOIN versions AS one ON one.stamp = value AND NOT one.deleted"
            f" CROSS JOIN versions AS twin INDEXED BY {index} ON twin.key = one.key AND twin.replaced {when}"
            " AND twin.stamp <> one.stamp AND twin.stamp <= ?2 AND NOT twin.deleted AND twin.owner IS NOT NULL"
            for index, when in (("by_key", "IS NULL"), ("replaced_by_key", "> ?2"))
        )
        found: list[Any] = self._db.execute(query, (integers(stamps), at)).fetchall()
        return found

    def fetch(self, stamps: Sequence[int], filters: Selection, at: int, *, bodies: bool = True) -> list[Fetched]:
        if not stamps:
            return []
        matches, values = _matching(filters)
        found: list[Any] = self._db.execute(
            f"SELECT stamp, key, owner, deleted, {matches}, {'body, place' if bodies else 'zeroblob(0)'} {_WANTED}",
            (*values, integers(stamps), at),
        ).fetchall()
        return self._chunks.filled(found) if bodies else found

    def listing(self, stamps: Sequence[int], filters: Selection, at: int) -> Listing:
        if not stamps:
            return Listing([], [], [], [])
        matches, values = _matching(filters)
        columns = self._db.execute(
            "SELECT json_group_array(stamp), json_group_array(coalesce(place, 0)),"
            " json_group_array(coalesce(size, length(body))), json_group_array(stamp) FILTER (WHERE deleted)"
            f" {_WANTED} AND {matches}",
            (integers(stamps), at, *values),
        ).get
        return Listing(*map(_decode_stamps, columns))

    def framed(self, frame: Frame, places: list[int], loose: Iterable[bytes], endings: list[int]) -> list[bytes]:
        return page_parts(self._chunks, frame, places, loose, endings)

    def stays(self, owner: bytes, after: tuple[bytes, int], limit: int) -> list[Stay]:
        found = self._db.execute(
            f"SELECT key, came, coalesce(went, {FOR_EVER}) FROM stays"
            " WHERE owner = ? AND (key, came) > (?, ?) ORDER BY key, came LIMIT ?",
            (owner, *after, limit),
        )
        return list(starmap(Stay, found))

    def stays_of(self, owner: bytes, keys: Sequence[bytes]) -> list[Stay]:
        found = self._db.execute(
            f"SELECT key, came, coalesce(went, {FOR_EVER}) FROM carray(?) CROSS JOIN stays"
            " ON owner = ? AND key = value",
            (apsw.carray(tuple(keys)), owner),
        )
        return list(starmap(Stay, found))
