"""Compares a copy with the source, cell by cell. It reads the files itself, and trusts neither server nor mirror."""

import json
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import apsw

from gapless.db.sqlite import connect

Rows = dict[int, dict[str, Any]]  # by id


class Wrong(NamedTuple):
    """A copy's wrong rows."""

    missing: int
    stale: int
    undeleted: int


class Score(NamedTuple):
    table: str
    rows: int
    gapless: Wrong
    poller: Wrong


def named_rows(db: apsw.Connection, query: str, *values: int) -> list[dict[str, Any]]:
    cursor = db.execute(query, values)
    return [{name: cell for (name, _), cell in zip(cursor.get_description(), row, strict=True)} for row in cursor]


def read(path: Path, query: str) -> Rows:
    with closing(connect(path)) as db:
        return {row["id"]: row for row in named_rows(db, query)}


def read_mirrored(path: Path, table: str) -> Rows:
    """A mirror keeps the lines inside an order as JSON."""
    rows = read(path, f"SELECT * FROM {table}")
    if table == "orders":
        for order in rows.values():
            order["lines"] = json.loads(order["lines"])
    return rows


def with_lines(orders: Rows, lines: Rows) -> Rows:
    """The orders as Gapless must publish them."""
    by_order = defaultdict(list)
    for key, line in sorted(lines.items()):
        by_order[line["order_id"]].append({"id": key, "quantity": line["quantity"]})
    return {key: {**order, "lines": by_order[key]} for key, order in orders.items()}


def lines_with_no_order(lines: Rows, orders: Rows) -> set[int]:
    return {key for key, line in lines.items() if line["order_id"] not in orders}


def compare(source: Rows, copy: Rows) -> Wrong:
    return Wrong(
        missing=len(source.keys() - copy.keys()),
        stale=sum(source[key] != copy[key] for key in source.keys() & copy.keys()),
        undeleted=len(copy.keys() - source.keys()),
    )
