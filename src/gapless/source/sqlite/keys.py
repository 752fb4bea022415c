"""Finds rows of a SQLite table by their published keys.

Any column can hold any type, so a published value may stand for several: "AQ==" is a text, and also a blob.
"""

import binascii
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, product
from typing import Any

import apsw
import msgspec

from gapless.config.spec import Column
from gapless.db import quote
from gapless.source.interface import OddKeyError
from gapless.source.plan import Plan
from gapless.source.sqlite import collations
from gapless.source.sqlite.catalog import native

_MOST_VALUES = 30_000  # in one statement
_INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}


def index_order(db: apsw.Connection, plan: Plan) -> list[str]:
    """The key's columns in the order of an index that starts with them. It is empty if there is none."""
    table, key = native(plan.table), plan.taps[0].columns
    if not (key and table.watchable) or any(table.comparisons[c].collation not in collations.BUILT_IN for c in key):
        return []
    indexes: dict[str, list[str]] = {}
    has_rowid_for_key = len(key) == 1 and key == table.primary_key  # no index lists that
    found: list[Any] = db.execute(
        'SELECT list.name, origin, info.name, upper(coll), "desc" FROM pragma_index_list(?) AS list,'
        " pragma_index_xinfo(list.name) AS info WHERE key AND NOT partial AND seqno < ? ORDER BY list.seq, seqno",
        (table.name, len(key)),
    ).fetchall()
    for index, origin, column, collation, descending in found:
        has_rowid_for_key &= origin != "pk"
        if column in key and collation == table.comparisons[column].collation and (len(key) == 1 or not descending):
            indexes.setdefault(index, []).append(column)
    return key if has_rowid_for_key else next((columns for columns in indexes.values() if {*columns} == {*key}), [])


def following(order: list[str], position: str) -> tuple[str, list[Any]]:
    """The end of a query on t0 for the rows after a position, or else for the first; and its parameters."""
    names = [f"t0.{quote(column)}" for column in order]
    conditions = [f"{name} IS NOT NULL" for name in names]
    if position:
        conditions.append(f"({', '.join(names)}) > ({', '.join('?' * len(names))})")
    values = msgspec.msgpack.decode(bytes.fromhex(position)) if position else []
    return f"WHERE {' AND '.join(conditions)} ORDER BY {', '.join(names)}", values


def position_at(db: apsw.Connection, plan: Plan, order: list[str], position: str, count: int) -> str:
    """The position so many rows after another. It holds their very values, and not what is published of them."""
    rest, parameters = following(order, position)
    query = f"SELECT {', '.join(map(quote, order))} FROM {plan.table.sql} AS t0 {rest} LIMIT 1 OFFSET {count - 1}"
    try:
        return msgspec.msgpack.encode(db.execute(query, parameters).fetchall()[0]).hex()
    except UnicodeDecodeError:
        raise OddKeyError(plan.spec.table) from None


def matching(plan: Plan, keys: list[bytes]) -> Iterator[tuple[str, list[Any]]]:
    """Conditions on t0, each with its parameters, that between them find the rows with these keys."""
    width = len(plan.key) or 1
    at_once = max(1, _MOST_VALUES // (width * 3**width))  # a value stands for three at most
    for start in range(0, len(keys), at_once):
        values, parameters = key_values(plan, keys[start : start + at_once])
        yield f"({', '.join(plan.key)}) IN (SELECT * FROM {values})", parameters


def key_values(plan: Plan, keys: list[bytes]) -> tuple[str, list[Any]]:
    """A subquery for the values that these key-only bodies may stand for, and its parameters."""
    columns, array = plan.layout.key, b"[%s]" % b",".join(keys)
    if not columns or "\ufffd".encode() in array:
        raise OddKeyError(plan.spec.table)
    meant = [
        values
        for key in msgspec.json.decode(array)
        for values in product(*(_meant_by(column, key[column.field]) for column in columns))
    ]
    row = f"({', '.join('?' * len(columns))})"
    return f"(VALUES {', '.join([row] * len(meant))})", [*chain(*meant)]


def _meant_by(column: Column, published: Any) -> list[Any]:
    if not isinstance(published, str):
        return [published]
    text = published.removeprefix(column.spelling.prefix) if column.spelling else published
    values: list[Any] = [text]
    if text in _INFINITIES:
        values.append(_INFINITIES[text])
    with suppress(ValueError):
        values.append(binascii.a2b_base64(text, strict_mode=True))
    if column.spelling:
        with suppress(ValueError):
            number = msgspec.json.decode(text, type=bool | int | float)
            if isinstance(number, float) or -(2**63) <= number < 2**63:
                values.append(number)
    return values
