"""Changes a table's versions, inside the transaction that holds its lock.

Nothing here takes a lock that a reader would wait for, which rules out TRUNCATE, ALTER TABLE and DROP INDEX.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from gapless.errors import GaplessError
from gapless.store.chunks import LARGEST, SLOTS, Chunks
from gapless.store.model import NewVersion, State, Version
from gapless.store.postgres.chunks import PostgresChunkTable
from gapless.store.postgres.database import Rows, Transaction
from gapless.store.postgres.links import PostgresLinks
from gapless.store.postgres.owners import PostgresStays, rank_index
from gapless.store.postgres.ranges import array_text, facet_column
from gapless.store.postgres.vacuum import CHUNKS
from gapless.store.postgres.view import LIVE, SIZE, VERSION, decode_state
from gapless.store.ranks import rank_scopes

# Promoting a standby and recovering to a point in time both start a new timeline. Restoring a dump makes the tables
# anew, in this cluster or another. A restart changes none of these, even after a crash.
LINEAGE = """
    SELECT concat_ws('/', system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8), db.oid, store.tableoid)
    FROM pg_control_system(), pg_database AS db, gapless_store.store
    WHERE datname = current_database()
"""

# An owner and a key share one index entry, which PostgreSQL limits to about 2,700 bytes.
LONGEST = {"key": 2048, "owner": 512}

_CURRENT = "key = ANY ($1) AND replaced IS NULL"
_COLUMNS = "stamp, key, owner, deleted, outdated, unclosed, place, size, facets, replaced"
_TYPES = ["int8", "bytea", "bytea", "bool", "int8", "bytea", "int8", "int4", "bytea[]", "int8"]


class PostgresWriter:
    longest: Mapping[str, int] = LONGEST

    def __init__(self, transaction: Transaction, table: str, found: Rows, lineage: str) -> None:
        self._transaction = transaction
        self._execute, self._query = transaction.execute, transaction.query
        self._table = table
        self._number, self._facets, state = found[0] if found else self._create()
        self._versions = f"gapless_store.versions_{self._number}"
        self._owners = f"gapless_store.owners_{self._number}"
        self.state = decode_state(state)
        self.lineage = lineage
        self.dead = {CHUNKS: 0, self._versions: 0}  # how many rows it has left for VACUUM, in removing versions
        self.stays = PostgresStays(transaction, self._number)
        self.links = PostgresLinks(transaction, self._number)
        self._chunk_table = PostgresChunkTable(transaction, self._number)
        self._chunks = Chunks(self._chunk_table)

    def _create(self) -> tuple[Any, ...]:
        [(number, facets, state)] = self._query(
            "INSERT INTO gapless_store.tables (name) VALUES ($1) RETURNING number, facets, state", self._table
        )
        # Loose bodies stay uncompressed while they fit a block, since every read would have to unpack them.
        self._execute(
            f"CREATE TABLE gapless_store.versions_{number} (LIKE gapless_store.versions_0 INCLUDING ALL)"
            " WITH (toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0.05);"
            f"CREATE TABLE gapless_store.owners_{number} (LIKE gapless_store.owners_0 INCLUDING ALL)"
        )
        return number, facets, state

    def current(self, keys: Sequence[bytes]) -> list[Version]:
        if not keys:
            return []
        found = self._query(f"SELECT {VERSION}, place FROM {self._versions} WHERE {_CURRENT}", [*keys])
        return self._chunks.versions(found)

    def current_sizes(self, keys: Sequence[bytes]) -> dict[bytes, int]:
        query = f"SELECT key, sum({SIZE}) FROM {self._versions} WHERE {_CURRENT} GROUP BY key"
        return dict(self._query(query, [*keys])) if keys else {}

    def keys_after(self, after: bytes, limit: int) -> list[tuple[bytes, bool]]:
        current = f"{self._versions} WHERE replaced IS NULL AND outdated IS NULL"
        return self._query(f"SELECT key, deleted FROM {current} AND key > $1 ORDER BY key LIMIT $2", after, limit)

    def live_stamps_of(self, keys: Sequence[bytes], upto: int) -> list[int]:
        # With OFFSET 0, only the keys can choose the index.
        current = f"(SELECT stamp, deleted FROM {self._versions} WHERE {_CURRENT} OFFSET 0) AS current"
        query = f"SELECT ARRAY(SELECT stamp FROM {current} WHERE stamp <= $2 AND NOT deleted)"
        return list(self._query(query, [*keys], upto)[0][0]) if keys else []

    def live_stamps(self, after: int, upto: int, limit: int) -> list[int]:
        return self._stamps(LIVE, after, upto, limit)

    def past_stamps(self, after: int, upto: int, limit: int) -> list[int]:
        return self._stamps(f"NOT ({LIVE})", after, upto, limit)

    def stamps(self, after: int, upto: int, limit: int) -> list[int]:
        return self._stamps("true", after, upto, limit)

    def _stamps(self, condition: str, after: int, upto: int, limit: int) -> list[int]:
        first = f"FROM {self._versions} WHERE stamp > $1 AND stamp <= $2 AND {condition} ORDER BY stamp LIMIT $3"
        return list(self._query(f"SELECT ARRAY(SELECT stamp {first})", after, upto, limit)[0][0])

    def replaced_between(self, after: int, upto: int, limit: int) -> list[tuple[int, int]]:
        first = f"FROM {self._versions} WHERE replaced > $1 AND replaced <= $2 ORDER BY replaced LIMIT $3"
        return self._query(f"SELECT stamp, replaced {first}", after, upto, limit)

    def fetch(self, stamps: Sequence[int]) -> list[Version]:
        return self._chunks.versions(self._select(f"{VERSION}, place", stamps))

    def sizes(self, stamps: Sequence[int]) -> dict[int, int]:
        return dict(self._select(f"stamp, {SIZE}", stamps))

    def _select(self, columns: str, stamps: Sequence[int]) -> Rows:
        return self._query(f"SELECT {columns} FROM {self._versions} WHERE stamp = ANY ($1)", array_text(stamps))

    def append(self, versions: Sequence[NewVersion]) -> None:
        if not versions:
            return
        for part, longest in LONGEST.items():
            field = Version._fields.index(part)
            if (length := max(len(version[field] or b"") for version in versions)) > longest:
                raise GaplessError(
                    f"A row of table {self._table!r} has {length:,} bytes in its {part}, "
                    f"and a PostgreSQL store takes up to {longest:,}.",
                    hint=f"Shorten it, choose other {part} columns, or use the SQLite store, which has no such limit.",
                )
        fields = len(Version._fields)
        self._insert([(*version[:fields], [*version[fields:]] or None, None) for version in versions])

    def pack(self, stamps: Sequence[int]) -> None:
        found = self._select(f"stamp, place, octet_length(unclosed) < {LARGEST}", stamps)
        if moving := self._chunks.worth_moving({stamp: place for stamp, place, fits in found if fits}):
            gone = self._query(
                f"DELETE FROM {self._versions} WHERE stamp = ANY ($1) RETURNING {VERSION}, place, facets, replaced",
                array_text(moving),
            )
            self._insert(self._chunks.take_out(gone))

    def _insert(self, versions: Sequence[NewVersion]) -> None:
        """Each has a Version's fields, a list of its facets, and when it was replaced."""
        stamps, keys, owners, deleted, outdated, bodies, facets, replaced = zip(*versions, strict=True)
        loose, places, sizes = self._chunks.pack(bodies, owners)
        unclosed = [body[:-1] for body in loose]
        columns = stamps, keys, owners, deleted, outdated, unclosed, places, sizes, facets, replaced
        self._transaction.copy(f"{self._versions} ({_COLUMNS})", _TYPES, zip(*columns, strict=True))

    def replace(self, stamps: Sequence[int], at: int) -> None:
        self._mark("replaced = $1, outdated = coalesce(outdated, $1)", stamps, at)

    def outdate(self, stamps: Sequence[int], at: int) -> None:
        self._mark("outdated = $1", stamps, at)

    def _mark(self, assignments: str, stamps: Sequence[int], at: int) -> None:
        if stamps:
            self._execute(f"UPDATE {self._versions} SET {assignments} WHERE stamp = ANY ($2)", at, array_text(stamps))

    def rewrite(self, versions: Sequence[tuple[Any, ...]]) -> None:
        if not versions:
            return
        stamps, *columns = zip(*versions, strict=True)
        places: dict[int, int | None] = dict(self._select("stamp, place", stamps))
        self._chunks.change({place: body for stamp, body, *_ in versions if (place := places.get(stamp))})
        facets = [f"f{facet}" for facet in range(len(columns) - 1)]
        arrays = ", ".join(f"${position + 2}::bytea[]" for position in range(len(columns)))
        # Every row conflicts. UPDATE … FROM would say the same, but let the planner scan the table for each batch.
        self._execute(
            f"""
            INSERT INTO {self._versions} (stamp, key, deleted, unclosed, size, facets)
            SELECT stamp, key, deleted,
                CASE WHEN place IS NULL THEN substr(body, 1, length(body) - 1) ELSE '' END,
                CASE WHEN place IS NOT NULL THEN length(body) END,
                nullif(ARRAY[{", ".join(facets)}]::bytea[], '{{}}')
            FROM unnest($1::bigint[], {arrays}) AS new ({", ".join(["stamp", "body", *facets])}),
                LATERAL (SELECT key, deleted, place FROM {self._versions} WHERE stamp = new.stamp LIMIT 1) AS old
            ON CONFLICT (stamp) DO UPDATE
            SET unclosed = excluded.unclosed, size = excluded.size, facets = excluded.facets
            """,
            array_text(stamps),
            *map(list, columns),
        )

    def forget(self, stamps: Sequence[int]) -> None:
        self._delete("$1", array_text(stamps))

    def _delete(self, stamps: str, *values: Any) -> list[Any]:
        """Returns when each version had been replaced."""
        gone = self._query(
            f"DELETE FROM {self._versions} WHERE stamp = ANY ({stamps}) RETURNING replaced, place", *values
        )
        self._chunks.discard(place for _, place in gone)
        self.dead[self._versions] += len(gone)
        self.dead[CHUNKS] += len({place // SLOTS for _, place in gone if place})
        return [replaced for replaced, _ in gone]

    def set_facets(self, count: int, ranked_filters: int | None = None) -> None:
        if count < self._facets:  # their indexes stay, and hold nothing
            self._execute(
                f"UPDATE {self._versions} SET facets = nullif(facets[:$1], '{{}}') WHERE cardinality(facets) > $1",
                count,
            )
        plain = count if ranked_filters is None else count - 1
        for facet in range(plain):
            column = facet_column(facet)
            self._index(f"facet_{facet}_idx", f"{column}, stamp", f"{column} IS NOT NULL")
        for scope in rank_scopes(ranked_filters):
            self._index(f"{scope.name}_in_{plain}_idx", *rank_index(scope, plain))
        if count != self._facets:
            self._execute("UPDATE gapless_store.tables SET facets = $2 WHERE name = $1", self._table, count)
            self._facets = count

    def index_twins(self) -> None:
        self._index("replaced_key_idx", "key", "replaced IS NOT NULL")

    def _index(self, name: str, columns: str, condition: str) -> None:
        name = f"versions_{self._number}_{name}"
        if self._query("SELECT to_regclass($1) IS NULL", f"gapless_store.{name}")[0][0]:  # which takes no lock
            self._execute(f"CREATE INDEX {name} ON {self._versions} ({columns}) WHERE {condition}")

    def add_tallies(self, rows: Mapping[bytes, int], changed: int) -> None:
        if rows:
            self._execute(
                f"INSERT INTO {self._owners} AS old SELECT *, $3 FROM unnest($1::bytea[], $2::bigint[])"
                " ON CONFLICT (owner) DO UPDATE SET rows = old.rows + excluded.rows, changed = excluded.changed",
                [*rows],
                array_text([*rows.values()]),
                changed,
            )

    def prune(self, replaced: int, deleted: int, limit: int) -> tuple[int, int]:
        oldest = f"ARRAY(SELECT stamp FROM {self._versions} WHERE {{}} LIMIT $2)"
        times = self._delete(oldest.format("replaced <= $1 ORDER BY replaced"), replaced, limit)
        tombstones = self._delete(oldest.format("deleted AND +stamp <= $1 ORDER BY +stamp"), deleted, limit)
        return len(times) + len(tombstones), max(times, default=0)

    def clear(self) -> None:
        self._execute(f"DELETE FROM {self._versions}; DELETE FROM {self._owners}")
        self._chunk_table.clear()
        self.stays.clear()
        self.links.clear()

    def save(self, state: State) -> None:
        self.state = state
        self._execute(
            "UPDATE gapless_store.tables SET state = $2 WHERE name = $1 AND state <> $2",
            self._table,
            msgspec.json.encode(state),
        )

    def attempt(self, work: Callable[[], None]) -> Exception | None:
        state = self.state
        self._execute("SAVEPOINT attempt")
        try:
            work()
        except Exception as error:
            self._execute("ROLLBACK TO attempt")
            self.state = state
            return error
        return None
