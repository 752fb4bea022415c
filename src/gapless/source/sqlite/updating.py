"""Writes one row of a SQLite table, for PATCH."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import apsw

from gapless.db import quote
from gapless.source.interface import Batch, NotWritableError, RejectedChangeError
from gapless.source.plan import Plan
from gapless.source.sqlite import rendering


@contextmanager
def refusing() -> Iterator[None]:
    """Errors that the caller's values are to blame for. A deferred constraint raises its own at the commit."""
    try:
        yield
    except (apsw.ConstraintError, apsw.MismatchError, apsw.TooBigError, OverflowError):
        raise RejectedChangeError from None


def owners(db: apsw.Connection, plan: Plan, key: Sequence[Any]) -> list[bytes | None]:
    return [owner for batch in _select(db, plan, plan.owner, plan.joined, key) for owner in batch.owners]


def check_writable(db: apsw.Connection, plan: Plan, columns: Iterable[str]) -> None:
    try:
        db.execute(f"EXPLAIN {_update(plan, dict.fromkeys(columns, 'NULL'))}").fetchall()
    except apsw.SQLError as error:
        raise NotWritableError(plan.spec.table, str(error)) from None


def update_row(
    db: apsw.Connection, plan: Plan, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any]
) -> bytes | None:
    found = owners(db, plan, key)
    if len(found) != 1 or owner not in (None, found[0]):
        return None
    if values:
        statement = f"{_update(plan, dict.fromkeys(values, '?'))} {_where(plan)}"
        try:
            db.execute(statement, [*map(_bindable, values.values()), *map(_bindable, key)])
        except apsw.SQLError:
            check_writable(db, plan, values)  # if the statement is sound, a function failed on a value, as json() may
            raise RejectedChangeError from None
    written = [batch.bodies[0] for batch in _select(db, plan, "NULL", plan.stored, key)]
    return written[0] if written else None


def _update(plan: Plan, values: Mapping[str, str]) -> str:
    assignments = ", ".join(f"{quote(column)} = {value}" for column, value in values.items())
    # OR ABORT, or a column declared ON CONFLICT REPLACE would let one owner evict another's row.
    # There is no alias, since SQLite loses sight of it when the table is a view.
    return f"UPDATE OR ABORT {plan.table.sql} SET {assignments}"


def _where(plan: Plan, prefix: str = "") -> str:
    return "WHERE " + " AND ".join(f"{prefix}{quote(column.name)} = ?" for column in plan.layout.key)


def _select(db: apsw.Connection, plan: Plan, owner: str, rows: str, key: Sequence[Any]) -> Iterator[Batch]:
    columns, rest = plan.layout.columns, f"FROM {rows} {_where(plan, 't0.')}"
    return rendering.read(db, columns, plan.values, owner, rest, [*map(_bindable, key)])


def _bindable(value: Any) -> Any:
    if not isinstance(value, Decimal):
        return value
    if value.is_nan() or (value.is_finite() and math.isinf(float(value))):  # they would be stored as null and infinity
        raise RejectedChangeError
    return float(value)
