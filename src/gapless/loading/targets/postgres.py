"""Loading into PostgreSQL. It is one transaction with no session state, so a transaction-mode pooler works."""

import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import psycopg

from gapless.db import quote
from gapless.db.postgres import Connection, connect, copying, translating
from gapless.errors import GaplessError
from gapless.loading.kinds import MOMENTS, NUMBERS, Column, Kind, Table
from gapless.loading.targets.base import Batch, RejectedError, Target, broken_rule, not_a_table

_MAX_NAME = 63  # bytes; PostgreSQL would cut a longer name short without an error
_DECLARED = {kind: str(kind) for kind in Kind} | {
    Kind.INTEGER: "bigint",
    Kind.DECIMAL: "numeric",
    Kind.FLOAT: "double precision",
    Kind.JSON: "jsonb",
    Kind.BYTES: "bytea",
}
# A column of any other type is handed its cells as text, for PostgreSQL to read.
_KINDS = {
    "bool": Kind.BOOLEAN,
    "int2": Kind.INTEGER,
    "int4": Kind.INTEGER,
    "int8": Kind.INTEGER,
    "numeric": Kind.DECIMAL,
    "float4": Kind.FLOAT,
    "float8": Kind.FLOAT,
    "date": Kind.DATE,
    "timestamp": Kind.TIMESTAMP,
    "timestamptz": Kind.TIMESTAMPTZ,
    "json": Kind.JSON,
    "jsonb": Kind.JSON,
    "bytea": Kind.BYTES,
}
_SETTINGS = """
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;  -- so that the comparison sees all that preceded the lock
    SET LOCAL lock_timeout = '5s';
    SET LOCAL row_security = off;  -- an error is better than a comparison with some of the rows
    SET LOCAL enable_nestloop = off;  -- every join is of whole tables, whatever stale statistics say
    SET LOCAL jit = off;
    SET LOCAL work_mem = '64MB'
"""
_COLUMNS = """
    SELECT attname, format_type(atttypid, atttypmod), base.typname, attnotnull, attgenerated <> '',
           format_type(base.oid, CASE WHEN own.typtype = 'd' THEN own.typtypmod ELSE atttypmod END)
    FROM pg_attribute
    JOIN pg_type own ON own.oid = atttypid
    JOIN pg_type base ON base.oid = CASE WHEN own.typtype = 'd' THEN own.typbasetype ELSE own.oid END
    WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
    ORDER BY attnum
"""
_KEY = """
    SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
    WHERE conrelid = $1 AND contype = 'p' ORDER BY array_position(conkey, attnum)
"""


@contextmanager
def open_postgres(url: str, name: str) -> Iterator[Target]:
    with translating("the source"), closing(connect(url)) as db:
        try:
            with db.transaction():
                db.execute(_SETTINGS)
                yield PostgresTarget(db, name)
        except psycopg.IntegrityError as error:
            reason = ". ".join(filter(None, (error.diag.message_primary, error.diag.message_detail)))
            raise broken_rule(name, reason) from None


class PostgresTarget(Target):
    exact = True
    _temporary = "pg_temp"
    _insert_clause = "OVERRIDING SYSTEM VALUE"

    def __init__(self, db: Connection, name: str) -> None:
        self.name = name
        self._table = quote(*map(_checked, name.split(".", 1)))
        self._db = db

    def describe(self) -> Table | None:
        found = self._db.execute("SELECT oid, relkind FROM pg_class WHERE oid = to_regclass($1)", [self._table])
        if not (relation := found.fetchone()):
            return None
        if relation[1] not in "rp":
            raise not_a_table(self.name)
        columns = tuple(
            Column(name, declared, _KINDS.get(base, Kind.TEXT), required, generated, _places(full))
            for name, declared, base, required, generated, full in self._db.execute(_COLUMNS, relation[:1])
        )
        return Table(columns, tuple(name for (name,) in self._db.execute(_KEY, relation[:1])))

    def answers_to(self, name: str) -> bool:
        same = "SELECT to_regclass($1) = to_regclass($2)"
        return self._db.execute(same, [self._table, quote(*name.split(".", 1))]).fetchone() == (True,)

    def new_column(self, name: str, kind: Kind) -> Column:
        return Column(_checked(name), _DECLARED[kind], kind)

    def stage(self, table: Table, batches: Iterable[Batch]) -> None:
        columns = ", ".join(f"c{n} {column.declared}" for n, column in enumerate(table.columns))
        self._db.execute(f"CREATE TABLE {self._stage} (line integer, {columns}) ON COMMIT DROP")
        lines = array("I")  # PostgreSQL counts rows, and reports a bad one only at the end
        row: tuple[Any, ...] = ()
        try:
            with copying(self._db, self._stage) as copy:
                for batch in batches:
                    for row in zip(*batch, strict=True):
                        lines.append(row[0])
                        copy.write_row(row)
        except (psycopg.DataError, psycopg.IntegrityError) as error:
            if at := re.search(r"gapless_stage\D+([0-9]+)\D+? c([0-9]+)", error.diag.context or ""):
                reason = error.diag.message_primary or ""
                raise RejectedError(lines[int(at[1]) - 1], table.columns[int(at[2])].name, reason) from None
            for column, value in zip(table.columns, row[1:], strict=False):
                if isinstance(value, str) and "\0" in value:
                    raise RejectedError(row[0], column.name, "PostgreSQL cannot store the character NUL") from None
            raise
        self._db.execute(f"ANALYZE {self._stage}")

    def _lock(self, *, exists: bool) -> None:
        if exists:  # readers go on
            self._db.execute(f"LOCK TABLE {self._table} IN SHARE ROW EXCLUSIVE MODE")
        else:  # there is no table to lock, but another load may be creating it
            self._db.execute("SELECT pg_advisory_xact_lock(hashtext('gapless load'), hashtext($1))", [self._table])

    def _query(self, sql: str) -> tuple[Any, ...] | None:
        return self._db.execute(sql).fetchone()

    def _write(self, sql: str) -> int:
        return self._db.execute(sql).rowcount

    def _comparable(self, value: str, column: Column) -> str:
        # json and point have no equality, and that of citext or of some collations ignores case.
        return value if column.kind in (*NUMBERS, *MOMENTS, Kind.BOOLEAN, Kind.BYTES) else f'{value}::text COLLATE "C"'

    def _row_id(self, table: Table) -> str:
        return "(t.tableoid::text || t.ctid::text)"  # a ctid is unique only within its partition


def _places(declared: str) -> int | None:
    scaled = re.fullmatch(r"numeric\([0-9]+,([0-9]+)\)", declared)
    return int(scaled[1]) if scaled else None


def _checked(name: str) -> str:
    if not 0 < len(name.encode()) <= _MAX_NAME:
        raise GaplessError(f"PostgreSQL needs names of 1 to {_MAX_NAME} bytes, and {name!r} is not.", hint="Rename it.")
    return name
