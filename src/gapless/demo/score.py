"""Compares a copy with the source, cell by cell. It reads the files itself, and trusts neither server nor mirror."""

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


def lines_with_no_order(lines: Rows, orders: Rows) -> set[int]:
    return {key for key, line in lines.items() if line["order_id"] not in orders}


def compare(source: Rows, copy: Rows) -> Wrong:
    return Wrong(
        missing=len(source.keys() - copy.keys()),
        stale=sum(source[key] != copy[key] for key in source.keys() & copy.keys()),
        undeleted=len(copy.keys() - source.keys()),
    )
