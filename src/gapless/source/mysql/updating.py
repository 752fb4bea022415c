"""Writes one row of a MySQL table, for PATCH."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pymysql
from pymysql.constants import ER

from gapless.db import literal, quote
from gapless.db.mysql import DENIED, SQL_MODE, Connection, code, is_transient, reason
from gapless.source.interface import Batch, NotWritableError, RejectedChangeError
from gapless.source.mysql import rendering
from gapless.source.mysql.catalog import native
from gapless.source.mysql.types import constant, geometry
from gapless.source.plan import Plan

# In any other mode, MySQL would store the nearest thing to a value that does not fit.
_STRICT = f"{SQL_MODE},STRICT_ALL_TABLES,NO_ZERO_DATE,NO_ZERO_IN_DATE,ERROR_FOR_DIVISION_BY_ZERO"
_NOT_THE_VALUES_FAULT = {*DENIED, ER.BAD_FIELD_ERROR, ER.NO_SUCH_TABLE, ER.NO_SUCH_USER}
_TIME = re.compile(r"-?[0-9]{1,3}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?")
_MYSQL_SRID = """SELECT srs_id FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = {} AND column_name = {}"""
_MARIADB_SRID = """SELECT srid FROM information_schema.geometry_columns
    WHERE f_table_schema = DATABASE() AND f_table_name = {} AND g_geometry_column = {}"""


@contextmanager
def _refusing() -> Iterator[None]:
    """Errors that the caller's values are to blame for. Each type, check and trigger has its own number."""
    try:
        yield
    except ValueError:
        raise RejectedChangeError from None
    except pymysql.Error as error:
        if is_transient(error) or code(error) in _NOT_THE_VALUES_FAULT:
            raise
        raise RejectedChangeError from None


def owners(db: Connection, plan: Plan, key: Sequence[Any]) -> list[bytes | None]:
    with _refusing():
        query = f"{rendering.select(plan, plan.layout.key, plan.joined, with_owner=True)} {_where(plan, key)}"
        return [owner for batch in _read(db, plan, query) for owner in batch.owners]


def check_writable(db: Connection, plan: Plan, columns: Sequence[str]) -> None:
    for column in columns:
        if column in plan.table.columns and native(plan.table).native[column].generated:
            raise NotWritableError(plan.spec.table, f"{column!r} is a generated column")
    assignments = ", ".join(f"t0.{quote(column)} = t0.{quote(column)}" for column in columns)
    try:
        db.execute(f"EXPLAIN UPDATE {plan.table.sql} AS t0 SET {assignments}")
    except pymysql.Error as error:
        if is_transient(error):
            raise
        if code(error) not in (*DENIED, ER.VIEW_NO_EXPLAIN):  # a grant can mend that while we serve
            raise NotWritableError(plan.spec.table, reason(error)) from None


def update_row(
    db: Connection, plan: Plan, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any], *, trial: bool
) -> bytes | None:
    table = f"{plan.table.sql} AS t0"
    if trial and native(plan.table).engine != "InnoDB":  # it could not be taken back
        raise RejectedChangeError
    with _refusing():
        where, assignments = _where(plan, key), _assignments(db, plan, values)
    with db.transaction():
        db.execute(f"SELECT 1 FROM {table} {where} FOR UPDATE; SAVEPOINT unwritten")
        found = owners(db, plan, key)
        if len(found) != 1 or owner not in (None, found[0]):
            return None
        if values:
            try:
                with _refusing():
                    db.execute(f"SET sql_mode = '{_STRICT}'; UPDATE {table} SET {assignments} {where}")
            finally:
                db.attempt(f"SET sql_mode = '{SQL_MODE}'")
        query = f"{rendering.select(plan, plan.layout.columns, plan.stored, with_owner=False)} {where}"
        written = next((batch.bodies[0] for batch in _read(db, plan, query)), None)
        if trial:
            db.execute("ROLLBACK TO unwritten")
        return written


def _read(db: Connection, plan: Plan, query: str) -> Iterator[Batch]:
    return rendering.batches(plan, db.query(query))


def _assignments(db: Connection, plan: Plan, values: Mapping[str, Any]) -> str:
    table, assignments = native(plan.table), []
    for column, value in values.items():
        type_ = table.native[column]
        if type_.kind == "time" and value is not None and not _TIME.fullmatch(value):
            raise ValueError("MySQL would read 12 as twelve seconds")
        is_geometry = type_.kind == "geometry" and value is not None
        sql = _geometry(db, table.name, column, value) if is_geometry else constant(value, type_)
        assignments.append(f"t0.{quote(column)} = {sql}")
    return ", ".join(assignments)


def _geometry(db: Connection, table: str, column: str, text: str) -> str:
    """The text names no reference system. So it is in that of the value that it replaces, or else in the column's."""
    if db.query(f"SELECT {geometry(text)} IS NULL")[0][0]:
        raise ValueError("MariaDB would store a null")
    declared = db.query((_MARIADB_SRID if db.is_mariadb else _MYSQL_SRID).format(literal(table), literal(column)))
    return geometry(text, f"COALESCE(ST_SRID(t0.{quote(column)}), {(declared and declared[0][0]) or 0})")


def _where(plan: Plan, key: Sequence[Any]) -> str:
    types = native(plan.table).native
    pairs = zip(plan.layout.key, key, strict=True)
    return "WHERE " + " AND ".join(f"t0.{quote(c.name)} = {constant(value, types[c.name])}" for c, value in pairs)
