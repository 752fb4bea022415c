"""MySQL's answers to the planner."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import pymysql
from pymysql.constants import FIELD_TYPE

from gapless.config.expressions import functions_in, tokens
from gapless.config.spec import ColumnType, Spec
from gapless.db.mysql import DENIED, SQL_MODE, Connection, backticked, code, is_transient, reason
from gapless.source.mysql import catalog, rendering
from gapless.source.mysql.catalog import MySqlRelation, native
from gapless.source.mysql.types import NativeType
from gapless.source.plan import BadSqlError, Index, Plan, Relation, Scalar
from gapless.source.planner import make_plan

_KINDS = {
    **dict.fromkeys((FIELD_TYPE.TINY, FIELD_TYPE.SHORT, FIELD_TYPE.INT24, FIELD_TYPE.LONG), "integer"),
    **dict.fromkeys((FIELD_TYPE.LONGLONG, FIELD_TYPE.YEAR), "integer"),
    FIELD_TYPE.BIT: "bit",
    FIELD_TYPE.NEWDECIMAL: "decimal",
    FIELD_TYPE.FLOAT: "float",
    FIELD_TYPE.DOUBLE: "double",
    FIELD_TYPE.DATE: "date",
    FIELD_TYPE.TIME: "time",
    FIELD_TYPE.DATETIME: "datetime",
    FIELD_TYPE.TIMESTAMP: "timestamp",
    FIELD_TYPE.JSON: "json",
    FIELD_TYPE.GEOMETRY: "geometry",
    FIELD_TYPE.NULL: "text",
}
# How an expression becomes the type that its field declares.
_CONVERSIONS: dict[str, tuple[str, NativeType]] = {
    "integer": ("CAST({} AS SIGNED)", NativeType("integer")),
    "boolean": ("({} <> 0)", NativeType("boolean")),
    "decimal": ("CAST({} AS DECIMAL(65, 30))", NativeType("decimal")),
    "float": ("CAST({} AS DOUBLE)", NativeType("double")),
    "text": ("CONVERT({} USING utf8mb4)", NativeType("text")),
    "bytes": ("CAST({} AS BINARY)", NativeType("bytes")),
    "date": ("CAST({} AS DATE)", NativeType("date")),
    "time": ("CAST({} AS TIME(6))", NativeType("time", has_fraction=True)),
    "timestamp": ("CAST({} AS DATETIME(6))", NativeType("datetime", has_fraction=True)),
    "timestamptz": ("CAST({} AS DATETIME(6))", NativeType("timestamp", has_fraction=True)),
    "json": ("{}", NativeType("json text")),
}
_UNSTEADY_WORDS = {"utc_date", "utc_time", "utc_timestamp"}
_UNSTEADY_CALLS = {"curdate", "curtime", "sysdate", "rand", "random_bytes", "uuid", "uuid_short", "sys_guid"}


def plan(db: Connection, spec: Spec) -> Plan:
    return make_plan(spec, MySqlCatalog(db, spec))


class MySqlCatalog:
    """It describes each table once, so that all parts of a plan agree."""

    no_bytes = "x''"
    native_text = NativeType("text")

    def __init__(self, db: Connection, spec: Spec) -> None:
        self._db = db
        self._spec = spec
        self.as_declared = cache(partial(catalog.describe, db))

    def names(self) -> list[str]:
        return catalog.names(self._db)

    def describe(self, name: str) -> MySqlRelation | None:
        relation = self.as_declared(name)
        return relation and relation.with_key(self._spec.pk or []) if name == self._spec.relation else relation

    def indexes(self, relation: Relation) -> list[Index]:
        return [Index(index.columns, index.unique) for index in native(relation).indexes]

    def index_statement(self, relation: Relation, columns: Sequence[str]) -> str:
        return f"ALTER TABLE {backticked(native(relation).name)} ADD INDEX ({', '.join(map(backticked, columns))})"

    def native_type(self, relation: Relation, column: str) -> NativeType:
        return native(relation).native[column]

    def collation(self, relation: Relation, column: str) -> str | None:
        """Without its character set. Even most of the binary ones take no notice of spaces at the end."""
        if relation.columns[column] != "text":
            return None
        name: str = self.evaluate(f"SELECT COLLATION((SELECT {backticked(column)} FROM {relation.sql} LIMIT 0))")
        is_exact = name == "binary" or name.endswith(("_0900_bin", "_nopad_bin"))
        return None if is_exact else name.partition("_")[2]

    def owner_bytes(self, owner: Scalar) -> Scalar:
        return Scalar(rendering.owner_bytes(owner.sql, owner.native), "bytes", NativeType("bytes"))

    def hexadecimal(self, sql: str) -> str:
        return f"HEX({sql})"

    def expression(self, rows: str, sql: str, declared: ColumnType | None) -> Scalar:
        sql = f"({sql}\n)"
        type_ = self._type_of(rows, sql)
        if (declared, type_.published) == ("decimal", "integer"):
            type_ = NativeType("decimal")
        if declared and declared not in ("any", type_.published):
            conversion, type_ = _CONVERSIONS[declared]
            sql = conversion.format(sql)
        return Scalar(sql, type_.published, type_)

    def _type_of(self, rows: str, sql: str) -> NativeType:
        query = f"SELECT {sql} FROM {rows} LIMIT 0"
        with _blaming_the_query():
            _, type_code, *_, places, _ = self._db.describe(query)
        if type_code in _KINDS:
            return NativeType(_KINDS[type_code], has_fraction=places > 0)
        return NativeType("bytes" if self.evaluate(f"SELECT CHARSET(({query}))") == "binary" else "text")

    def require_steady(self, sql: str) -> None:
        words = [token.value for token in tokens(sql) if token.kind == "word"]
        calls = set(functions_in(sql))
        unsteady = (calls & _UNSTEADY_CALLS) | _UNSTEADY_WORDS.intersection(words)
        unsteady.update(re.findall(r"\b(unix_timestamp)\s*\(\s*\)", sql.lower()))
        if unsteady:
            raise BadSqlError(f"{min(unsteady)}() gives another value each time")
        stored = self._db.query(
            "SELECT LOWER(routine_name) FROM information_schema.routines WHERE routine_schema = DATABASE()"
            " AND (is_deterministic = 'NO' OR sql_data_access LIKE '%SQL DATA')"
        )
        if called := calls.intersection(name for (name,) in stored):
            name = min(called)
            raise BadSqlError(f"{name}() is not DETERMINISTIC or reads data, so it may read another table or the clock")

    def evaluate(self, query: str) -> Any:
        """The stricter mode refuses a bare column beside an aggregate. MariaDB would refuse some sound reads in it."""
        try:
            with _blaming_the_query():
                rows = self._db.query(f"SET sql_mode = '{SQL_MODE},ONLY_FULL_GROUP_BY'; {query}")
        finally:
            self._db.attempt(f"SET sql_mode = '{SQL_MODE}'")
        return rows[0][0] if rows else None


@contextmanager
def _blaming_the_query() -> Iterator[None]:
    try:
        yield
    except pymysql.Error as error:
        if is_transient(error) or code(error) in DENIED:  # that is not the expression's fault
            raise
        raise BadSqlError(reason(error)) from None
