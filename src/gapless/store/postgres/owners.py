"""Reads across owners, and the stays. As in `ranges.py`, each query is written to have one possible plan."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any

import msgspec

from gapless.store.chunks import Chunks
from gapless.store.facets import ANY_VALUE
from gapless.store.model import Frame, Selection, Tally
from gapless.store.owners import FOR_EVER, Fetched, KeyRange, Listing, Ranked, RankRange, StampRange, Stay, Twin
from gapless.store.pages import page_parts
from gapless.store.postgres.database import Transaction
from gapless.store.postgres.ranges import TOMBSTONES, Index, Term, Values, array_text, facet_column, terms_of
from gapless.store.ranks import RankScope

_STAYS = "gapless_store.stays"
_WANTED_OWNER = Term("owner", "wanted.whose", "wanted.whose")

_decode_stamps = msgspec.json.Decoder(list[int]).decode


def rank_index(scope: RankScope, facet: int) -> tuple[str, str]:
    """An index's expression and condition.

    Its parts are joined into one value, so that ORDER BY can name this index and no other. The count of facets is in
    the condition so that, once the settings have changed, an index that was left behind holds nothing.
    """
    leading = [*(["owner"] if scope.owned else ()), *(() if scope.filter is None else [facet_column(scope.filter)])]
    condition = [f"replaced IS NULL AND NOT deleted AND cardinality(facets) = {facet + 1}"]
    return _joined(*leading, facet_column(facet)), " AND ".join(condition + [f"{c} IS NOT NULL" for c in leading])


def _joined(*parts: str) -> str:
    return "(" + r" || '\x00'::bytea || ".join(parts) + ")"


def _matching(filters: Selection, values: Values) -> str:
    if terms := terms_of(Selection(equal=filters.equal, between=filters.between), values):
        return f"({' AND '.join(map(str, terms))} OR {facet_column(0)} = {values(ANY_VALUE)}) IS TRUE"
    return "true"


class PostgresOwners:
    def __init__(self, transaction: Transaction, number: int, chunks: Chunks) -> None:
        self._chunks = chunks
        self._query = transaction.query
        self._number = number
        self._versions = f"gapless_store.versions_{number}"
        self._wanted = (  # the versions with the stamps in $1 that had not been replaced at $2
            "FROM unnest($1::bigint[]) AS wanted,"
            f" LATERAL (SELECT * FROM {self._versions} WHERE stamp = wanted LIMIT 1) AS version"
            " WHERE (replaced IS NULL OR replaced > $2)"
        )

    def tallies(self, owners: Collection[bytes]) -> dict[bytes, Tally]:
        found = self._query(
            "SELECT whose, rows, changed FROM unnest($1::bytea[]) AS whose,"
            f" LATERAL (SELECT * FROM gapless_store.owners_{self._number} WHERE owner = whose LIMIT 1) AS tally",
            [*owners],
        )
        return {owner: Tally(rows, changed) for owner, rows, changed in found}

    def recent(self, after: int, most: int) -> set[bytes] | None:
        found = self._query(
            "SELECT owner, count(*)"
            f" FROM (SELECT owner FROM {self._versions} WHERE stamp > $1 ORDER BY stamp LIMIT $2) AS tail GROUP BY 1",
            after,
            most,
        )
        return {owner for owner, _ in found} if sum(count for _, count in found) < most else None

    def stamps(self, ranges: Sequence[StampRange], *, only_deleted: bool = False) -> list[list[int]]:
        if not ranges:
            return []
        # The bound is applied outside, where it cannot tempt the planner to walk the index of stamps.
        conditions = ["stamp + 0 <= wanted.upto", "deleted"] if only_deleted else []
        walk = Index(_WANTED_OWNER, "stamp").walk(self._versions, conditions, "stamp", "wanted.after")
        owners, *numbers = zip(*ranges, strict=True)
        found = self._query(
            "SELECT to_json(ARRAY("
            f"  SELECT stamp FROM (SELECT stamp {walk} LIMIT wanted.most) AS first WHERE stamp <= wanted.upto))::text"
            " FROM unnest($1::bytea[], $2::bigint[], $3::bigint[], $4::bigint[]) AS wanted (whose, after, upto, most)",
            [*owners],
            *map(array_text, numbers),
        )
        return [_decode_stamps(stamps) for (stamps,) in found]

    def sift(
        self, owners: Collection[bytes], after: int, upto: int, most: int, *, only_deleted: bool = False
    ) -> tuple[list[int], int]:
        index = TOMBSTONES if only_deleted else Index(None, "stamp")
        walk = index.walk(self._versions, [f"{index.last} <= $2"], "stamp", "$1")
        [(stamps, count, last)] = self._query(
            "SELECT (json_agg(stamp) FILTER (WHERE owner IN (SELECT unnest($4::bytea[]))))::text, count(*), max(stamp)"
            f" FROM (SELECT stamp, owner {walk} LIMIT $3) AS first",
            after,
            upto,
            most,
            [*owners],
        )
        return sorted(_decode_stamps(stamps or "[]")), last if count == most else upto

    def keys(self, ranges: Sequence[KeyRange]) -> list[list[tuple[bytes, int]]]:
        if not ranges:
            return []
        index = Index(_WANTED_OWNER, "key", "replaced IS NULL")
        walk = index.walk(self._versions, ["NOT deleted"], "key", "wanted.after")
        owners, starts, limits = zip(*ranges, strict=True)
        found = self._query(
            "SELECT keys, stamps FROM unnest($1::bytea[], $2::bytea[], $3::bigint[]) AS wanted (whose, after, most),"
            " LATERAL (SELECT array_agg(key) AS keys, array_agg(stamp) AS stamps"
            f"  FROM (SELECT key, stamp {walk} LIMIT wanted.most) AS first) AS found",
            [*owners],
            [*starts],
            array_text(limits),
        )
        return [list(zip(keys or (), stamps or (), strict=True)) for keys, stamps in found]

    def ranks(self, ranges: Sequence[RankRange], facet: int, equal: Mapping[int, bytes]) -> list[list[Ranked]]:
        if not ranges:
            return []
        owners, starts, limits = zip(*ranges, strict=True)
        values = Values([[owner or b"" for owner in owners], [*starts], array_text(limits)])
        scope = RankScope(owners[0] is not None, next(iter(equal), None))
        terms = [*([_WANTED_OWNER] if scope.owned else ()), *terms_of(Selection(equal={**equal}), values)]
        leading = [f"{term.least}::bytea" for term in terms[: scope.owned + bool(equal)]]
        entry, indexed = rank_index(scope, facet)
        first, end = _joined(*leading, "wanted.after"), _joined(*leading, r"'\xff'::bytea")
        once = [] if scope.owned else ["outdated IS NULL"]
        conditions = " AND ".join([f"{entry} > {first} AND {entry} < {end}", indexed, *once, *map(str, terms)])
        found = self._query(
            "SELECT ranks, stamps FROM unnest($1::bytea[], $2::bytea[], $3::bigint[]) AS wanted (whose, after, most),"
            " LATERAL (SELECT array_agg(rank) AS ranks, array_agg(stamp) AS stamps FROM ("
            f"  SELECT {facet_column(facet)} AS rank, stamp FROM {self._versions}"
            f"  WHERE {conditions} ORDER BY {entry} LIMIT wanted.most) AS first) AS found",
            *values,
        )
        return [list(zip(ranks or (), stamps or (), strict=True)) for ranks, stamps in found]

    def stamps_of(self, keys: Sequence[bytes], replaced_after: int) -> list[int]:
        found = self._query(
            f"(SELECT stamp FROM {self._versions} WHERE key = ANY ($1::bytea[]) AND replaced IS NULL) UNION ALL"
            f" (SELECT stamp FROM {self._versions} WHERE replaced > $2 AND key = ANY ($1) ORDER BY replaced)",
            [*keys],
            replaced_after,
        )
        return [stamp for (stamp,) in found]

    def twins(self, stamps: Sequence[int], at: int) -> list[Twin]:
        its_versions = f"SELECT stamp, owner, deleted, replaced FROM {self._versions} WHERE key = one.key AND replaced"
        found: list[Any] = self._query(
            "SELECT one.stamp, one.owner, twin.stamp, twin.owner"
            f" FROM (SELECT stamp, key, owner {self._wanted} AND NOT deleted) AS one,"
            f" LATERAL (({its_versions} IS NULL) UNION ALL ({its_versions} IS NOT NULL) OFFSET 0) AS twin"
            " WHERE twin.owner <> one.owner AND twin.stamp <= $2 AND NOT twin.deleted"
            " AND (twin.replaced IS NULL OR twin.replaced > $2)",
            array_text(stamps),
            at,
        )
        return found

    def fetch(self, stamps: Sequence[int], filters: Selection, at: int, *, bodies: bool = True) -> list[Fetched]:
        values = Values([array_text(stamps), at])
        matches = _matching(filters, values)
        body = "unclosed || '}'::bytea, place" if bodies else "''::bytea"
        found: list[Any] = self._query(f"SELECT stamp, key, owner, deleted, {matches}, {body} {self._wanted}", *values)
        return self._chunks.filled(found) if bodies else found

    def listing(self, stamps: Sequence[int], filters: Selection, at: int) -> Listing:
        values = Values([array_text(stamps), at])
        matches = _matching(filters, values)
        [columns] = self._query(
            "SELECT json_agg(stamp)::text, json_agg(coalesce(place, 0))::text,"
            " json_agg(coalesce(size, length(unclosed) + 1))::text, (json_agg(stamp) FILTER (WHERE deleted))::text"
            f" {self._wanted} AND {matches}",
            *values,
        )
        return Listing(*(_decode_stamps(column or "[]") for column in columns))

    def framed(self, frame: Frame, places: list[int], loose: Iterable[bytes], endings: list[int]) -> list[bytes]:
        return page_parts(self._chunks, frame, places, loose, endings)

    def stays(self, owner: bytes, after: tuple[bytes, int], limit: int) -> list[Stay]:
        found = self._query(
            f"SELECT key, came, coalesce(went, {FOR_EVER}) FROM {_STAYS}"
            " WHERE number = $1 AND owner = $2 AND (key, came) > ($3, $4) ORDER BY key, came LIMIT $5",
            self._number,
            owner,
            *after,
            limit,
        )
        return list(starmap(Stay, found))

    def stays_of(self, owner: bytes, keys: Sequence[bytes]) -> list[Stay]:
        found = self._query(
            f"SELECT key, came, coalesce(went, {FOR_EVER}) FROM unnest($3::bytea[]) AS wanted, LATERAL"
            f" (SELECT * FROM {_STAYS} WHERE number = $1 AND owner = $2 AND key = wanted OFFSET 0) AS stay",
            self._number,
            owner,
            [*keys],
        )
        return list(starmap(Stay, found))


class PostgresStays:
    def __init__(self, transaction: Transaction, number: int) -> None:
        self._execute = transaction.execute
        self._number = number
        self._versions = f"gapless_store.versions_{number}"

    def begin(self) -> None:
        self._execute(
            f"INSERT INTO {_STAYS} (number, owner, key, came, went)"
            f" SELECT {self._number}, owner, key, 0, CASE WHEN deleted THEN stamp END"
            f" FROM {self._versions} WHERE owner IS NOT NULL AND replaced IS NULL"
        )

    def note(self, after: int) -> None:
        # A row's open stay, if it has one, is its last. One statement both opens stays and closes them.
        self._execute(
            f"""
            INSERT INTO {_STAYS} (number, owner, key, came, went)
            SELECT {self._number}, owner, key, coalesce(last.came, stamp), CASE WHEN deleted THEN stamp END
            FROM (
                SELECT stamp, owner, key, deleted, replaced FROM {self._versions}
                WHERE stamp > $1 ORDER BY stamp OFFSET 0
            ) AS new LEFT JOIN LATERAL (
                SELECT came, went FROM {_STAYS} AS stay
                WHERE (number, stay.owner, stay.key) = ({self._number}, new.owner, new.key) ORDER BY came DESC LIMIT 1
            ) AS last ON last.went IS NULL
            WHERE owner IS NOT NULL AND replaced IS NULL AND deleted = (last.came IS NOT NULL)
            ON CONFLICT (number, owner, key, came) DO UPDATE SET went = excluded.went
            """,
            after,
        )

    def prune(self, upto: int, limit: int) -> None:
        ended = f"SELECT ctid FROM {_STAYS} WHERE number = $1 AND went <= $2 ORDER BY went LIMIT $3"
        self._execute(f"DELETE FROM {_STAYS} WHERE ctid = ANY (ARRAY({ended}))", self._number, upto, limit)

    def clear(self) -> None:
        self._execute(f"DELETE FROM {_STAYS} WHERE number = $1", self._number)
