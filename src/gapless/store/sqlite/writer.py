"""Changes a table's file, inside the transaction that holds its lock.

A statement for many rows is the quickest, but SQLite first copies each page that it changes to a temporary file, in
case that one statement fails. So where rows are scattered over many pages, each gets a statement of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any

import apsw
import msgspec

from gapless.db.sqlite import insert_columns, translate
from gapless.store.chunks import LARGEST, Chunks
from gapless.store.model import NewVersion, State, Version
from gapless.store.ranks import rank_scopes
from gapless.store.sqlite.chunks import SqliteChunkTable
from gapless.store.sqlite.links import SqliteLinks
from gapless.store.sqlite.owners import rank_columns
from gapless.store.sqlite.page_cache import PageCache
from gapless.store.sqlite.stays import SqliteStays
from gapless.store.sqlite.view import SIZE, VERSION, read_state

_STAMPS = "(SELECT value FROM json_each(?))"
_CURRENT = "versions INDEXED BY by_key WHERE replaced IS NULL"
_OWNER_INDEXES = {  # as in the schema
    "by_owner": "(owner) WHERE owner IS NOT NULL",
    "by_owner_key": "(owner, key) WHERE owner IS NOT NULL AND replaced IS NULL",
}


class SqliteWriter:
    lineage = ""  # a file does not go back in time by itself
    longest: Mapping[str, int] = {}

    def __init__(self, db: apsw.Connection, cache: PageCache) -> None:
        self._db = db
        self._cache = cache
        self.state = read_state(db)
        self._may_lack_indexes = bool(self.state.unfinished)
        self.stays = SqliteStays(db)
        self.links = SqliteLinks(db)
        self._chunks = Chunks(SqliteChunkTable(db))

    def current(self, keys: Sequence[bytes]) -> list[Version]:
        # A first read usually goes in the order of the keys, and then one look-up answers for a whole batch.
        if not keys or not self._db.execute(f"SELECT 1 FROM {_CURRENT} AND key >= ? LIMIT 1", (min(keys),)).get:
            return []
        query = f"SELECT {VERSION}, place FROM carray(?) CROSS JOIN {_CURRENT} AND key = value"
        return self._chunks.versions(self._db.execute(query, (apsw.carray(tuple(keys)),)))

    def current_sizes(self, keys: Sequence[bytes]) -> dict[bytes, int]:
        query = f"SELECT key, sum({SIZE}) FROM carray(?) CROSS JOIN {_CURRENT} AND key = value GROUP BY key"
        return dict(self._db.execute(query, (apsw.carray(tuple(keys)),))) if keys else {}

    def keys_after(self, after: bytes, limit: int) -> list[tuple[bytes, bool]]:
        query = f"SELECT key, deleted FROM {_CURRENT} AND outdated IS NULL AND key > ? ORDER BY key LIMIT ?"
        return list(self._db.execute(query, (after, limit)))

    def live_stamps_of(self, keys: Sequence[bytes], upto: int) -> list[int]:
        query = f"SELECT stamp FROM carray(?) CROSS JOIN {_CURRENT} AND key = value AND +stamp <= ? AND NOT deleted"
        return [stamp for (stamp,) in self._db.execute(query, (apsw.carray(tuple(keys)), upto))] if keys else []

    def live_stamps(self, after: int, upto: int, limit: int) -> list[int]:
        return self._stamps("replaced IS NULL AND NOT deleted", after, upto, limit)

    def past_stamps(self, after: int, upto: int, limit: int) -> list[int]:
        return self._stamps("(replaced IS NOT NULL OR deleted)", after, upto, limit)

    def stamps(self, after: int, upto: int, limit: int) -> list[int]:
        return self._stamps("true", after, upto, limit)

    def _stamps(self, condition: str, after: int, upto: int, limit: int) -> list[int]:
        found = self._db.execute(
            "SELECT json_group_array(stamp) FROM (SELECT stamp FROM versions NOT INDEXED"
            f" WHERE stamp > ? AND stamp <= ? AND {condition} ORDER BY stamp LIMIT ?)",
            (after, upto, limit),
        ).get
        return msgspec.json.decode(found, type=list[int])

    def replaced_between(self, after: int, upto: int, limit: int) -> list[tuple[int, int]]:
        query = "SELECT stamp, replaced FROM versions WHERE replaced > ? AND replaced <= ? ORDER BY replaced LIMIT ?"
        return list(self._db.execute(query, (after, upto, limit)))

    def fetch(self, stamps: Sequence[int]) -> list[Version]:
        found = self._db.execute(f"SELECT {VERSION}, place FROM versions WHERE stamp IN {_STAMPS}", (_json(stamps),))
        return self._chunks.versions(found)

    def sizes(self, stamps: Sequence[int]) -> dict[int, int]:
        return self._by_stamp(SIZE, stamps)

    def _by_stamp(self, column: str, stamps: Sequence[int]) -> dict[int, Any]:
        query = f"SELECT stamp, {column} FROM versions WHERE stamp IN {_STAMPS}"
        return dict(self._db.execute(query, (_json(stamps),)))

    def append(self, versions: Sequence[NewVersion]) -> None:
        if not versions:
            return
        if not self._db.execute("SELECT 1 FROM versions LIMIT 1").get and any(owner for _, _, owner, *_ in versions):
            self._put_off_indexes()
        self._insert(_facets(len(versions[0]) - len(Version._fields)), versions)

    def _put_off_indexes(self) -> None:
        """While an empty table is filled. Sorting its rows once costs the same however many owners they have."""
        self._may_lack_indexes = True
        for name in _OWNER_INDEXES:
            self._db.execute(f"DROP INDEX IF EXISTS {name}")

    def finish(self) -> None:
        """Before the commit. A file lacks indexes only between the parts of a first read, when it is not served."""
        if self._may_lack_indexes and not read_state(self._db).unfinished:
            for name, definition in _OWNER_INDEXES.items():
                self._db.execute(f"CREATE INDEX IF NOT EXISTS {name} ON versions {definition}")

    def pack(self, stamps: Sequence[int]) -> None:
        query = f"SELECT stamp, place FROM versions WHERE stamp IN {_STAMPS} AND length(body) <= {LARGEST}"
        if moving := self._chunks.worth_moving(dict(self._db.execute(query, (_json(stamps),)))):
            # An UPDATE would leave each page nearly empty. This frees whole pages.
            others = f"replaced{_facets(self._facet_count())}"
            gone: list[Any] = self._db.execute(
                f"DELETE FROM versions WHERE stamp IN {_STAMPS} RETURNING {VERSION}, place, {others}", (_json(moving),)
            ).fetchall()
            self._insert(f", {others}", self._chunks.take_out(gone))

    def _insert(self, others: str, versions: Sequence[NewVersion]) -> None:
        """`others` names the columns that follow a Version's."""
        stamps, keys, owners, deleted, outdated, bodies, *rest = zip(*versions, strict=True)
        columns = [stamps, keys, owners, deleted, outdated, *self._chunks.pack(bodies, owners), *rest]
        insert = f"INSERT OR FAIL INTO versions ({VERSION}, place, size{others})"  # the whole pass is then rolled back
        with self._cache.fitting():
            if self._cache.is_scattered:
                self._db.executemany(f"{insert} VALUES ({','.join('?' * len(columns))})", zip(*columns, strict=True))
            else:
                insert_columns(self._db, insert, columns)

    def replace(self, stamps: Sequence[int], at: int) -> None:
        update = "UPDATE versions SET replaced = ?1, outdated = coalesce(outdated, ?1) WHERE stamp"
        if self._cache.is_scattered:
            self._db.executemany(f"{update} = ?2", zip(repeat(at), stamps))
        else:
            self._db.execute(f"{update} IN {_STAMPS}", (at, _json(stamps)))

    def outdate(self, stamps: Sequence[int], at: int) -> None:
        self._db.execute(f"UPDATE versions SET outdated = ? WHERE stamp IN {_STAMPS}", (at, _json(stamps)))

    def rewrite(self, versions: Sequence[tuple[Any, ...]]) -> None:
        if not versions:
            return
        places = self._by_stamp("place", [version[0] for version in versions])
        self._chunks.change({place: body for stamp, body, *_ in versions if (place := places.get(stamp))})
        facets = "".join(f", f{facet} = ?{facet + 3}" for facet in range(len(versions[0]) - 2))
        self._db.executemany(
            f"UPDATE versions SET body = iif(place, x'', ?2), size = iif(place, length(?2), NULL){facets}"
            " WHERE stamp = ?1",
            versions,
        )

    def forget(self, stamps: Sequence[int]) -> None:
        self._delete(_STAMPS, _json(stamps))

    def _delete(self, stamps: str, *values: Any) -> list[Any]:
        """Returns when each version had been replaced."""
        found = self._db.execute(
            "SELECT json_group_array(stamp), json_group_array(place), json_group_array(replaced)"
            f" FROM (SELECT stamp, place, replaced FROM versions WHERE stamp IN {stamps} ORDER BY owner, stamp)",
            values,
        ).get
        gone, places, times = map(msgspec.json.decode, found)
        self._db.executemany("DELETE FROM versions WHERE stamp = ?", zip(gone))
        self._chunks.discard(places)
        return list(times)

    def _facet_count(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM pragma_table_info('versions') WHERE name GLOB 'f[0-9]*'").get)

    def set_facets(self, count: int, ranked_filters: int | None = None) -> None:
        db, plain = self._db, count if ranked_filters is None else count - 1
        for (index,) in db.execute("SELECT name FROM sqlite_schema WHERE name GLOB 'ranks*'").fetchall():
            db.execute(f"DROP INDEX {index!s}")
        present = self._facet_count()
        for facet in range(plain, present):
            db.execute(f"DROP INDEX IF EXISTS by_f{facet}")
        for facet in range(count, present):
            db.execute(f"ALTER TABLE versions DROP COLUMN f{facet}")
        for facet in range(present, count):
            db.execute(f"ALTER TABLE versions ADD COLUMN f{facet} BLOB")
        for facet in range(plain):
            db.execute(f"CREATE INDEX IF NOT EXISTS by_f{facet} ON versions (f{facet}) WHERE f{facet} IS NOT NULL")
        for scope in rank_scopes(ranked_filters):
            leading = rank_columns(scope)
            live = " AND ".join(["replaced IS NULL AND NOT deleted", *(f"{column} IS NOT NULL" for column in leading)])
            db.execute(f"CREATE INDEX {scope.name} ON versions ({', '.join([*leading, f'f{plain}'])}) WHERE {live}")

    def index_twins(self) -> None:
        self._db.execute("CREATE INDEX IF NOT EXISTS replaced_by_key ON versions (key) WHERE replaced IS NOT NULL")

    def add_tallies(self, rows: Mapping[bytes, int], changed: int) -> None:
        self._db.executemany(
            "INSERT INTO owners VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET rows = rows + ?2, changed = ?3",
            ((owner, added, changed) for owner, added in rows.items()),
        )

    def prune(self, replaced: int, deleted: int, limit: int) -> tuple[int, int]:
        times = self._delete(
            "(SELECT stamp FROM versions WHERE replaced <= ? ORDER BY replaced LIMIT ?)", replaced, limit
        )
        tombstones = self._delete(
            "(SELECT stamp FROM versions INDEXED BY tombstones WHERE deleted AND stamp <= ? ORDER BY stamp LIMIT ?)",
            deleted,
            limit,
        )
        return len(times) + len(tombstones), max(times, default=0)

    def clear(self) -> None:
        self._db.execute("DELETE FROM versions; DELETE FROM chunks; DELETE FROM owners")
        self.stays.clear()
        self.links.clear()

    def save(self, state: State) -> None:
        self.state = state
        self._db.execute("UPDATE state SET json = ?", (msgspec.json.encode(state),))

    def attempt(self, work: Callable[[], None]) -> Exception | None:
        state = self.state
        self._db.execute("SAVEPOINT attempt")
        try:
            work()
        except Exception as error:
            if not self._db.in_transaction or isinstance(error, apsw.CorruptError):
                raise
            self._db.execute("ROLLBACK TO attempt")
            self.state = state
            return translate(error, f"the store's file {self._db.filename}") if isinstance(error, apsw.Error) else error
        return None


def _facets(count: int) -> str:
    return "".join(f", f{facet}" for facet in range(count))


def _json(stamps: Sequence[int]) -> str:
    return msgspec.json.encode(stamps).decode()
