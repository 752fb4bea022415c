"""Writes one row of a PostgreSQL table, for PATCH."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import msgspec
import psycopg

from gapless.db import quote
from gapless.db.postgres import Connection
from gapless.source.interface import NotWritableError, RejectedChangeError
from gapless.source.plan import Plan
from gapless.source.postgres import rendering
from gapless.source.postgres.catalog import native

_encode = msgspec.json.Encoder(decimal_format="number").encode

_LOCK = "FOR NO KEY UPDATE"
_REFUSALS = (
    psycopg.DataError,
    psycopg.IntegrityError,
    psycopg.errors.RaiseException,
    psycopg.errors.ProgramLimitExceeded,
    psycopg.errors.StatementTooComplex,
    psycopg.errors.WithCheckOptionViolation,
)
_NEVER_WRITABLE = (
    psycopg.errors.FeatureNotSupported,
    psycopg.errors.GeneratedAlways,
    psycopg.errors.ObjectNotInPrerequisiteState,
    psycopg.errors.WrongObjectType,
)


@contextmanager
def refusing() -> Iterator[None]:
    """Errors that the caller's values are to blame for. A deferred constraint raises its own at the commit."""
    try:
        yield
    except psycopg.Error as error:
        # A trigger may raise an error with any code that it likes.
        if isinstance(error, _REFUSALS) or error.diag.source_function in ("exec_stmt_raise", "exec_stmt_assert"):
            raise RejectedChangeError from None
        raise


def owners(db: Connection, plan: Plan, key: Sequence[Any], *, locking: bool = False) -> list[bytes | None]:
    _check_values(db, plan, key_values := _named(plan, key))
    lock = f"SELECT FROM {plan.table.sql} AS t0 {_where(plan)} {_LOCK}"  # apart, since an outer join cannot be locked
    if locking and not db.execute(lock, [_json(key_values)]).rowcount:
        return []
    query = f"SELECT convert_to({plan.owner}::text, 'UTF8') FROM {plan.joined} {_where(plan)}"
    return [owner for (owner,) in db.execute(query, [_json(key_values)])]


def check_writable(db: Connection, plan: Plan, columns: Sequence[str]) -> None:
    assignments = ", ".join(f"{quote(column)} = t0.{quote(column)}" for column in columns)
    try:
        db.execute(f"EXPLAIN UPDATE {plan.table.sql} AS t0 SET {assignments}")
        db.execute(f"EXPLAIN SELECT FROM {plan.table.sql} {_LOCK}")
    except _NEVER_WRITABLE as error:
        raise NotWritableError(plan.spec.table, str(error.diag.message_primary)) from None
    except psycopg.errors.InsufficientPrivilege:  # a grant can mend that while we serve
        return


def update_row(
    db: Connection, plan: Plan, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any]
) -> bytes | None:
    found = owners(db, plan, key, locking=True)
    if len(found) != 1 or owner not in (None, found[0]):
        return None
    table, where, parameters = f"{plan.table.sql} AS t0", _where(plan), [_json(_named(plan, key))]
    if values:
        _check_values(db, plan, values)
        assignment = f"({', '.join(map(quote, values))}) = ({_typed(plan, values, '$2')})"
        db.execute(f"UPDATE {table} SET {assignment} {where}", [*parameters, _json(values)])
    written = db.execute(
        f"{rendering.select(plan, plan.layout.columns, 'NULL', plan.stored)} {where}", parameters
    ).fetchone()
    return written[0] if written else None


def _check_values(db: Connection, plan: Plan, values: Mapping[str, Any]) -> None:
    """Have PostgreSQL only read the values, so that a failure can have no other cause.

    Each type reports bad input in its own way: a tsquery as a syntax error, a regclass as a missing table.
    """
    try:
        db.execute(_typed(plan, values, "$1"), [_json(values)])
    except (psycopg.ProgrammingError, psycopg.NotSupportedError, psycopg.errors.InternalError_):
        raise RejectedChangeError from None


def _named(plan: Plan, key: Sequence[Any]) -> dict[str, Any]:
    return {column.name: value for column, value in zip(plan.layout.key, key, strict=True)}


def _where(plan: Plan) -> str:
    """Selects the row whose key is in the first parameter."""
    columns = [column.name for column in plan.layout.key]
    return f"WHERE ({', '.join(f't0.{quote(column)}' for column in columns)}) = ({_typed(plan, columns, '$1')})"


def _typed(plan: Plan, names: Iterable[str], parameter: str) -> str:
    """A query for one row of values for these columns, which PostgreSQL reads from JSON by the columns' types."""
    types = native(plan.table).native
    columns = ", ".join(f"{quote(column)} {types[column].declared}" for column in names)
    return f"SELECT * FROM json_to_record({parameter}::json) AS given ({columns})"


def _json(values: Mapping[str, Any]) -> str:
    def readable(value: Any) -> Any:
        if isinstance(value, bytes):
            return f"\\x{value.hex()}"
        return str(value) if isinstance(value, Decimal) and not value.is_finite() else value

    return _encode({column: readable(value) for column, value in values.items()}).decode()
