"""`_gapless_changes`: which rows each commit added, changed and removed. It is written for as long as it exists."""

from functools import cached_property
from typing import Literal

from gapless.db import quote
from gapless.mirroring.columns import CopyColumn, Shape
from gapless.mirroring.destinations.base import Destination

Operation = Literal["added", "changed", "removed"]

_TABLE = "_gapless_changes"
_LAST_RUN = "_gapless_last_run"  # the user empties the changelog, so it cannot tell which number comes next
_KEY = CopyColumn("key", "key", "json")


def start_changelog(destination: Destination) -> None:
    columns = f"run bigint NOT NULL, table_name text NOT NULL, {destination.definition(_KEY)}, op text NOT NULL"
    if not destination.has_table(_TABLE):
        destination.query(f"CREATE TABLE {_TABLE} ({columns})")


class Changelog:
    """The entries of one transaction."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._keyless_tables: set[str] = set()  # that have their entry

    @cached_property
    def _run(self) -> int | None:
        """This transaction's number, or None if the destination keeps no changelog."""
        destination = self._destination
        if not destination.has_table(_TABLE):
            return None
        destination.query(f"CREATE TABLE IF NOT EXISTS {_LAST_RUN} (id integer PRIMARY KEY, run bigint NOT NULL)")
        destination.query(
            f"INSERT INTO {_LAST_RUN} VALUES (1, 1) ON CONFLICT (id) DO UPDATE SET run = {_LAST_RUN}.run + 1"
        )
        return int(destination.query(f"SELECT run FROM {_LAST_RUN}")[0][0])

    def add(self, table: str, shape: Shape, operation: Operation, alias: str, source: str) -> None:
        """Note each row of `source`, which is SQL to follow FROM, where `alias` has the table's columns."""
        if self._run is None:
            return
        if shape.key:
            parts = [self._destination.as_json(column, f"{alias}.{quote(column.name)}") for column in shape.key_columns]
            key = parts[0] if len(parts) == 1 else " || ".join(["'['", " || ',' || ".join(parts), "']'"])
            self._insert(table, key, operation, f"FROM {source}")
        elif table not in self._keyless_tables and self._destination.query(f"SELECT 1 FROM {source} LIMIT 1"):
            self._keyless_tables.add(table)
            self._insert(table, "'null'", "changed", "")  # nothing names a row, so one entry stands for the table

    def _insert(self, table: str, key: str, operation: Operation, rows: str) -> None:
        key = f"CAST({key} AS {self._destination.column_type(_KEY)})"
        self._destination.query(
            f'INSERT INTO {_TABLE} (run, table_name, "key", op) '
            f"SELECT {self._run}, CAST($1 AS text), {key}, '{operation}' {rows}",
            table,
        )
