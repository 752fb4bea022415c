"""PostgreSQL's answers to the planner."""

from collections.abc import Iterable, Sequence
from typing import Any

import psycopg

from gapless.config.expressions import functions_in
from gapless.config.spec import Column, ColumnType, Spec
from gapless.db import quote
from gapless.db.postgres import LONGEST_NAME, Connection, constant
from gapless.errors import ConfigError
from gapless.source.plan import BadSqlError, Index, Plan, Relation, Scalar
from gapless.source.planner import make_plan
from gapless.source.postgres import catalog, rendering, row_security
from gapless.source.postgres.catalog import NativeType

_CASTS: dict[ColumnType, str] = {"integer": "bigint", "float": "float8", "decimal": "numeric", "bytes": "bytea"}


def plan(db: Connection, spec: Spec) -> Plan:
    made = make_plan(spec, PostgresCatalog(db))
    _refuse_long_names(made.layout.columns)
    db.execute(f"{row_security.STRICT}; {row_security.allowing(made)} {finding_operators(made)}")
    return made


def finding_operators(plan: Plan) -> str:
    """A statement that lets the rest of a transaction compare keys by their own equality.

    With its extension off the search path, a citext would be compared as text, and an ltree not at all.
    """
    types = (catalog.native(tap.relation).native[column] for tap in plan.taps for column in tap.columns)
    schemas = sorted({schema for type_ in types for schema in type_.schemas})
    if not schemas:
        return "SELECT"
    path = f"concat_ws(', ', nullif(current_setting('search_path'), ''), {constant(', '.join(map(quote, schemas)))})"
    return f"SELECT set_config('search_path', {path}, true)"


def _refuse_long_names(columns: Iterable[Column]) -> None:
    for column in columns:
        if len(column.field.encode()) > LONGEST_NAME:
            raise ConfigError(
                f"The name {column.field!r} is longer than PostgreSQL's {LONGEST_NAME} bytes.", "Pick a shorter one."
            )
        _refuse_long_names(column.members)


class PostgresCatalog:
    no_bytes = "''::bytea"
    native_text = None

    def __init__(self, db: Connection) -> None:
        self._db = db

    def names(self) -> list[str]:
        return catalog.names(self._db)

    def describe(self, name: str) -> Relation | None:
        relation = catalog.describe(self._db, name)
        if relation and relation.has_row_security:
            self._db.execute(row_security.FOR_TRIALS)
        return relation

    def indexes(self, relation: Relation) -> list[Index]:
        found = self._db.execute(
            "SELECT array_agg(coalesce(attname::text, '') ORDER BY place), indisunique"
            " FROM pg_index CROSS JOIN unnest(indkey::int2[]) WITH ORDINALITY AS part (number, place)"
            " LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = number"
            " WHERE indrelid = $1 AND indisvalid AND place <= indnkeyatts GROUP BY indexrelid, indisunique"
            " HAVING bool_or(indpred IS NULL OR pg_get_expr(indpred, indrelid) = '(' || quote_ident(attname) || $2)",
            (catalog.native(relation).oid, " IS NOT NULL)"),
        )
        return [Index(*index) for index in found]

    def index_statement(self, relation: Relation, columns: Sequence[str]) -> str:
        how = "" if catalog.native(relation).is_partitioned else "CONCURRENTLY "
        return f"CREATE INDEX {how}ON {relation.sql} ({', '.join(map(quote, columns))})"

    def native_type(self, relation: Relation, column: str) -> NativeType:
        return catalog.native(relation).native[column]

    def collation(self, relation: Relation, column: str) -> str | None:
        """An extension's type that has a collation, such as citext, has an equality of its own."""
        table = catalog.native(relation)
        found = self._db.execute(
            "SELECT CASE WHEN NOT collisdeterministic THEN collname::text WHEN $3 THEN 'its type' END"
            " FROM pg_attribute JOIN pg_collation ON oid = attcollation WHERE attrelid = $1 AND attname = $2",
            (table.oid, column, not table.native[column].base),
        ).fetchone()
        return found[0] if found else None

    def owner_bytes(self, owner: Scalar) -> Scalar:
        return Scalar(rendering.owner_bytes(owner.sql), "bytes", NativeType("bytea", "bytea", 0, "bytea", ()))

    def hexadecimal(self, sql: str) -> str:
        return f"encode({sql}, 'hex')"

    def expression(self, rows: str, sql: str, declared: ColumnType | None) -> Scalar:
        found = self._typed(rows, f"({sql}\n)")
        if declared in (None, "any", found.type):
            return found
        if declared == "json" and found.type != "text":
            return self._typed(rows, f"to_json{found.sql}")
        return self._typed(rows, f"{found.sql}::{_CASTS.get(declared, declared)}")

    def _typed(self, rows: str, sql: str) -> Scalar:
        oid = self.evaluate(f"SELECT pg_typeof((SELECT {sql} FROM {rows} LIMIT 0))::oid")
        native = catalog.type_of(self._db, oid)
        return Scalar(sql, native.published, native)

    def require_steady(self, sql: str) -> None:
        """PostgreSQL's own STABLE functions depend only on settings, which we pin. Anyone else's may read a table."""
        unsteady = self._db.execute(
            "SELECT proname FROM pg_proc WHERE lower(proname) = ANY ($1) GROUP BY proname HAVING bool_and("
            "provolatile = 'v' OR (provolatile = 's' AND pronamespace <> 'pg_catalog'::regnamespace))",
            (functions_in(sql),),
        ).fetchone()
        if unsteady:
            raise BadSqlError(f"{unsteady[0]}() is not IMMUTABLE, so it may read another table or the clock")

    def evaluate(self, query: str) -> Any:
        try:
            with self._db.transaction():  # a savepoint
                row = self._db.execute(query).fetchone()
        except psycopg.errors.InsufficientPrivilege:  # that is not the expression's fault
            raise
        except (psycopg.ProgrammingError, psycopg.DataError, psycopg.NotSupportedError) as error:
            raise BadSqlError(str(error.diag.message_primary or error)) from None
        return row[0] if row else None
