"""Until a run commits, each table's rows wait in a table of their own, the stage. So memory holds only a page."""

import os
from typing import Any

from msgspec import Struct

from gapless.db import quote
from gapless.mirroring.columns import STATE, STEP, CopyColumn, Shape
from gapless.mirroring.decoding import DecodedRows
from gapless.mirroring.destinations.base import NEW_TABLE, TEMPORARY_STAGE, Destination, names

LIVE, GONE, IN_FLUX = 0, 1, 2  # a staged row's STATE
_OWN_COLUMNS = (CopyColumn(f"\0{STEP}", STEP, "integer"), CopyColumn(f"\0{STATE}", STATE, "integer"))


class StageState(Struct):
    """All that another process needs in order to go on filling a stage."""

    name: str
    shape: Shape | None = None  # None while its table does not exist
    steps: int = 0  # how many writes it holds


class Stage:
    """A log: each row has the STEP that wrote it, and for each key the last step counts."""

    def __init__(self, destination: Destination, state: StageState) -> None:
        self.destination, self.state, self.name = destination, state, state.name

    @property
    def is_empty(self) -> bool:
        return self.state.steps == 0

    def clear(self) -> None:
        """Forget the rows. This needs no transaction, because the table is dropped only at its next use."""
        self.state.steps = 0

    def drop(self) -> None:
        if self.state.shape:
            self.destination.query(f"DROP TABLE {self.name}")
        self.state.shape, self.state.steps = None, 0

    def add(self, rows: DecodedRows, *, in_flux: bool = False) -> None:
        """Keys that are `in_flux` changed during a comparison, and are left out of it."""
        # Removals go first: where keys such as 1.0 and 1.00 are equal to the engine, the live one stays.
        if rows.gone and rows.gone[0]:
            self._begin_step(rows.shape)
            self._write_gone(rows, IN_FLUX if in_flux else GONE)
        if rows.live.values:
            self._begin_step(rows.shape)
            self._write_live(rows, IN_FLUX if in_flux else LIVE)

    def _begin_step(self, shape: Shape) -> None:
        self._prepare(shape)
        self.state.steps += 1

    def _write_gone(self, rows: DecodedRows, state: int) -> None:
        self._log(Shape(tuple(rows.shape.key_columns), rows.shape.key), rows.gone, state)

    def _write_live(self, rows: DecodedRows, state: int) -> None:
        self._log(rows.shape, rows.live.columns(), state)

    def _log(self, shape: Shape, values: list[list[Any]], state: int) -> None:
        own_values = [[self.state.steps] * len(values[0]), [state] * len(values[0])]
        self.destination.insert(self.name, Shape((*shape.columns, *_OWN_COLUMNS), shape.key), [*values, *own_values])

    def _prepare(self, shape: Shape) -> None:
        if self.is_empty:
            self.drop()
            self.destination.create(self.name, self._stored_shape(shape))
        elif self.state.shape and self.state.shape != shape:
            self.destination.reshape(self.name, self._stored_shape(self.state.shape), self._stored_shape(shape))
        self.state.shape = shape

    def _stored_shape(self, shape: Shape) -> Shape:
        return Shape((*shape.columns, *_OWN_COLUMNS))

    def settle(self, shape: Shape) -> None:
        """Give the stage its final shape, and leave only the last row of each key."""
        self._prepare(shape)
        if not shape.key:
            return
        key = shape.key_columns
        self.destination.index_stage(self.name, key)
        if self.state.steps > 1 and self._has(f"GROUP BY {names(key)} HAVING count(*) > 1"):
            same_key = " AND ".join(f"later.{quote(column.name)} = s.{quote(column.name)}" for column in key)
            replaced = f"SELECT 1 FROM {self.name} AS later WHERE {same_key} AND later.{STEP} > s.{STEP}"
            self.destination.change(f"DELETE FROM {self.name} AS s WHERE EXISTS ({replaced})")

    def _has(self, clauses: str) -> bool:
        return bool(self.destination.query(f"SELECT 1 FROM {self.name} {clauses} LIMIT 1"))

    def become(self, table: str, shape: Shape) -> None:
        """Turn into a table that does not exist yet, which saves copying the rows."""
        self.settle(shape)
        if self._has(f"WHERE {STATE} <> {LIVE}"):
            self.destination.change(f"DELETE FROM {self.name} WHERE {STATE} <> {LIVE}")
        for column in _OWN_COLUMNS:
            self.destination.query(f"ALTER TABLE {self.name} DROP COLUMN {column.name}")
        self.destination.put_in_place(self.name, table, shape)


class KeyedStage(Stage):
    """For a new table in an engine that replaces rows by key as it inserts them. It is the table but for its name."""

    def _write_gone(self, rows: DecodedRows, state: int) -> None:
        self.destination.remove(self.name, rows.shape.key_columns, rows.gone)

    def _write_live(self, rows: DecodedRows, state: int) -> None:
        self.destination.replace(self.name, rows.shape, rows.live)

    def _stored_shape(self, shape: Shape) -> Shape:
        return shape

    def become(self, table: str, shape: Shape) -> None:
        self._prepare(shape)
        self.destination.put_in_place(self.name, table, shape)


def temporary_stage(destination: Destination) -> Stage:
    """It must be dropped in the transaction that filled it, because a pooler may give the next one another session."""
    return Stage(destination, StageState(_unique(TEMPORARY_STAGE)))


def new_table_stage(destination: Destination, saved: StageState | None = None) -> Stage:
    """It is an ordinary table, so it can outlast the transaction and the process."""
    kind = KeyedStage if destination.replaces_by_key else Stage
    return kind(destination, saved or StageState(_unique(NEW_TABLE)))


def _unique(prefix: str) -> str:
    return prefix + os.urandom(6).hex()
