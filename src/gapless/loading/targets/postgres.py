"""Loading into PostgreSQL. It is one transaction with no session state, so a transaction-mode pooler works."""

import re
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import psycopg

from gapless.db import quote
from gapless.db.merge import MergeCounts
from gapless.db.postgres import LONGEST_NAME, SYSTEM_COLUMNS, Connection, connect, copying, translating, unhurried
from gapless.errors import GaplessError
from gapless.loading.kinds import MOMENTS, NUMBERS, Kind, TargetColumn, TargetTable
from gapless.loading.targets.database import (
    LOCK_WAIT,
    Batch,
    Database,
    Lock,
    Referrer,
    RejectedError,
    Write,
    broken_rule,
    not_a_table,
)
from gapless.source.postgres import catalog

_DECLARED = {kind: str(kind) for kind in Kind} | {
    Kind.INTEGER: "bigint",
    Kind.DECIMAL: "numeric",
    Kind.FLOAT: "double precision",
    Kind.JSON: "jsonb",
    Kind.BYTES: "bytea",
}
_WORK_MEM = 64  # MB
_SETTINGS = unhurried(
    lock_timeout=f"{LOCK_WAIT}s",
    row_security="off",  # an error is better than a comparison with some of the rows
    enable_nestloop="off",  # every join is of whole tables, whatever stale statistics say
    jit="off",
    work_mem=f"{_WORK_MEM}MB",
)
_ACTIONS = {"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}
# A table's rows include those of its partitions. Each of those has a copy of its foreign keys, which is left out.
_LINKS = """
    WITH RECURSIVE family (oid) AS (
        SELECT $1::regclass::oid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
    )
    SELECT CASE WHEN pg_table_is_visible(child.oid) THEN relname::text ELSE nspname || '.' || relname END,
        nspname, relname, array_agg(own.attname::text ORDER BY place), array_agg(target.attname::text ORDER BY place),
        confdeltype::text, confupdtype::text
    FROM pg_constraint AS c CROSS JOIN unnest(conkey, confkey) WITH ORDINALITY AS pair (own, target, place)
    JOIN pg_attribute AS own ON own.attrelid = conrelid AND own.attnum = pair.own
    JOIN pg_attribute AS target ON target.attrelid = confrelid AND target.attnum = pair.target
    JOIN pg_class AS child ON child.oid = conrelid JOIN pg_namespace AS n ON n.oid = relnamespace
    WHERE contype = 'f' AND confrelid IN (TABLE family)
        AND conparentid NOT IN (SELECT oid FROM pg_constraint WHERE confrelid IN (TABLE family))
    GROUP BY c.oid, child.oid, nspname, relname, confdeltype, confupdtype ORDER BY c.oid
"""
# The sequence of each identity column, and of each column whose default is a sequence's next value.
_SEQUENCES = """
    WITH used (number, sequence) AS (
        SELECT refobjsubid, objid FROM pg_depend
        WHERE classid = 'pg_class'::regclass AND refclassid = classid AND refobjid = $1::regclass AND deptype = 'i'
        UNION
        SELECT adnum, refobjid FROM pg_attrdef JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = oid
        WHERE adrelid = $1::regclass AND refclassid = 'pg_class'::regclass
            AND pg_get_expr(adbin, adrelid) ~ '^nextval[(].*::regclass[)]$'
    )
    SELECT attname, seqrelid::regclass::text, seqincrement > 0, seqmin, seqmax,
        has_sequence_privilege(seqrelid, 'SELECT') AND has_sequence_privilege(seqrelid, 'UPDATE')
    FROM used JOIN pg_sequence ON seqrelid = sequence
    JOIN pg_attribute ON attrelid = $1::regclass AND attnum = number JOIN pg_type ON pg_type.oid = atttypid
    WHERE typcategory = 'N'
"""


@contextmanager
def open_postgres(url: str) -> Iterator[Database]:
    with translating("the source"), closing(connect(url)) as db:
        db.isolation_level = psycopg.IsolationLevel.READ_COMMITTED  # so that we see all that preceded our locks
        try:
            with db.transaction():
                db.execute(_SETTINGS)
                yield PostgresDatabase(db)
        except psycopg.IntegrityError as error:
            reason = ". ".join(filter(None, (error.diag.message_primary, error.diag.message_detail)))
            raise broken_rule(error.diag.table_name, reason) from error


class PostgresDatabase:
    exact = True
    insert_clause = "OVERRIDING SYSTEM VALUE"
    temporary_clause = "ON COMMIT DROP"
    row_lock_clause = "FOR UPDATE"
    longest_name = LONGEST_NAME
    reserved_names: Sequence[str] = SYSTEM_COLUMNS

    def __init__(self, db: Connection) -> None:
        self._db = db

    def sql_name(self, name: str) -> str:
        parts = name.split(".", 1)
        if not all(0 < len(part.encode()) <= LONGEST_NAME for part in parts):  # it would be cut short with no error
            raise GaplessError(
                f"PostgreSQL needs names of 1 to {LONGEST_NAME} bytes, and {name!r} is not.", hint="Rename it."
            )
        if relation := catalog.describe(self._db, name):
            return relation.sql
        (schema,) = self.query("SELECT current_schema()") or (None,)
        return quote(schema, name) if schema and len(parts) == 1 else quote(*parts)

    def describe(self, name: str) -> TargetTable | None:
        if not (relation := catalog.describe(self._db, name)):
            return None
        if relation.kind != "table":
            raise not_a_table(name)
        rules = catalog.column_rules(self._db, relation)
        columns = tuple(
            TargetColumn(column, type_.declared, _kind(type_), *rules[column], is_single=type_.base == "float4")
            for column, type_ in relation.native.items()
        )
        return TargetTable(columns, tuple(relation.primary_key), tuple(catalog.foreign_keys(self._db, relation)))

    def declared_type(self, kind: Kind, existing: TargetTable | None) -> str:
        return _DECLARED[kind]

    def compared_as(self, column: TargetColumn) -> str:
        # json and point have no equality, and that of citext or of some collations ignores case.
        return "" if column.kind in (*NUMBERS, *MOMENTS, Kind.BOOLEAN, Kind.BYTES) else '::text COLLATE "C"'

    def row_id(self, table: TargetTable) -> str:
        return "(t.tableoid::text || t.ctid::text)"  # a ctid is unique only within its partition

    def finds_quickly(self, name: str) -> bool:
        return True  # by a hash join

    def referrers(self, table: str) -> list[Referrer]:
        with self.looking_up():
            found = self._db.execute(_LINKS, [table]).fetchall()
        return [
            Referrer(name, quote(schema, child), [f"t.{quote(c)}" for c in own], targets, _ACTIONS[d], _ACTIONS[u])
            for name, schema, child, own, targets, d, u in found
        ]

    @contextmanager
    def looking_up(self) -> Iterator[None]:
        (before,) = self.query("SHOW enable_nestloop") or ("off",)
        self.write("SET LOCAL enable_nestloop = on")
        yield  # after an error, the rollback sets it back
        self.write(f"SET LOCAL enable_nestloop = {before}")

    @contextmanager
    def attempt(self) -> Iterator[None]:
        with translating("the source"), self._db.transaction():
            yield

    def create_stage(self, stage: str, table: TargetTable) -> None:
        columns = ", ".join(f"c{n} {column.declared}" for n, column in enumerate(table.columns))
        self.write(f"CREATE TEMP TABLE {stage} (position bigint, {columns}) ON COMMIT DROP")

    def fill_stage(self, stage: str, table: TargetTable, batches: Iterable[Batch]) -> None:
        positions = array("I")  # PostgreSQL counts rows, and reports a bad one only at the end
        row: tuple[Any, ...] = ()
        try:
            with copying(self._db, stage) as copy:
                for batch in batches:
                    positions.extend(batch[0])
                    for row in zip(*batch, strict=True):
                        copy.write_row(row)
        except (psycopg.DataError, psycopg.IntegrityError) as error:
            if at := re.search(rf"{stage}\D+([0-9]+)\D+? c([0-9]+)", error.diag.context or ""):
                reason = error.diag.message_primary or ""
                raise RejectedError(positions[int(at[1]) - 1], table.columns[int(at[2])].name, reason) from error
            for column, value in zip(table.columns, row[1:], strict=False):
                if isinstance(value, str) and "\0" in value:
                    raise RejectedError(row[0], column.name, "PostgreSQL cannot store the character NUL") from None
            raise

    def finish_stage(self, stage: str, key: Sequence[str]) -> None:
        self.write(f"ANALYZE {stage}")

    def lock(self, locks: Sequence[Lock]) -> None:
        strong = []
        for lock in sorted(locks):
            if lock.creates:  # there is no table to lock, but another load may be creating it
                self._db.execute("SELECT pg_advisory_xact_lock(hashtext('gapless load'), hashtext($1))", [lock.table])
            else:
                # This waits for other loads and makes autovacuum give way, while the application goes on.
                self.write(f"LOCK TABLE {lock.table} IN SHARE UPDATE EXCLUSIVE MODE")
                mode = "ACCESS EXCLUSIVE" if lock.alters else "SHARE ROW EXCLUSIVE"
                strong.append(f"LOCK TABLE {lock.table} IN {mode} MODE")
        if strong:
            self._take_all_or_none(strong)

    def _take_all_or_none(self, statements: Sequence[str]) -> None:
        """Writers queue behind a lock that we wait for, and one of them may hold the next lock that we need.

        So we let go before PostgreSQL looks for a deadlock, which it does after a second, and try again.
        """
        deadline = time.monotonic() + LOCK_WAIT
        while True:
            try:
                with self._db.transaction():
                    let_go = time.monotonic() + 0.8
                    for statement in statements:
                        milliseconds = max(1, int(1000 * (let_go - time.monotonic())))
                        self.write(f"SET LOCAL lock_timeout = {milliseconds}; {statement}")
                    self.write(f"SET LOCAL lock_timeout = '{LOCK_WAIT}s'")
                return
            except psycopg.errors.LockNotAvailable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def query(self, sql: str) -> tuple[Any, ...] | None:
        return self._db.execute(sql).fetchone()

    def write(self, sql: str) -> int:
        return self._db.execute(sql).rowcount

    def apply(self, writes: Sequence[Write]) -> list[MergeCounts]:
        self.write("SET CONSTRAINTS ALL DEFERRED")
        loaded = {write.merge.table for write in writes}
        links = [(w.merge.table, r.parent) for w in writes for r in w.table.references if r.parent in loaded]
        linked = {table for link in links for table in link}
        changes = {w.name: w.merge.apply(w.differences) for w in writes if w.merge.table not in linked}
        if linked:
            changes |= self._apply_at_once([write for write in writes if write.merge.table in linked])
        return [changes[write.name] for write in writes]

    def advance_sequences(self, table: str, *, has_new_rows: bool) -> None:
        with self.looking_up():
            sequences = self._db.execute(_SEQUENCES, [table]).fetchall()
        for column, sequence, rises, least, greatest, is_allowed in sequences:
            if is_allowed:
                furthest, is_past = ("max", ">=") if rises else ("min", "<=")
                self._db.execute(
                    f"SELECT setval($1::regclass, loaded::bigint) FROM {sequence}, (SELECT {furthest}({quote(column)})"
                    f" FROM {table} WHERE {quote(column)} BETWEEN {least} AND {greatest}) AS t (loaded)"
                    f" WHERE loaded {is_past} last_value",
                    [sequence],
                )
            elif has_new_rows:
                raise GaplessError(
                    f"This role may not move the sequence {sequence} past the new rows, so it could repeat their ids.",
                    hint=f"Run GRANT SELECT, UPDATE ON SEQUENCE {sequence} TO this role.",
                )

    def _apply_at_once(self, writes: Sequence[Write]) -> dict[str, MergeCounts]:
        """In one statement, since its end is when PostgreSQL checks a foreign key that cannot be deferred."""
        steps = {
            f"_gapless_{step}_{number}": statement
            for number, write in enumerate(writes)
            for step, statement in write.merge.statements(write.differences)._asdict().items()
        }
        # The steps run as their counts are asked for, and each keeps its memory until the end.
        self.write(f"SET LOCAL work_mem = '{max(4, _WORK_MEM // len(writes))}MB'")
        parts = ", ".join(f"{name} AS ({statement} RETURNING 1)" for name, statement in steps.items() if statement)
        counts = ", ".join(f"(SELECT count(*) FROM {name})" if statement else "0" for name, statement in steps.items())
        (found,) = self.query(f"WITH {parts} SELECT ARRAY[{counts}]") or ([],)
        for write in writes:
            write.merge.finish(write.differences)
        return {
            write.name: MergeCounts(added, changed, removed)
            for write, removed, changed, added in zip(writes, found[::3], found[1::3], found[2::3], strict=True)
        }


def _kind(type_: catalog.NativeType) -> Kind:
    """A column of any other type than ours is handed its cells as text, for PostgreSQL to read."""
    return Kind.TEXT if type_.is_array or type_.published == "time" else Kind(type_.published)
