"""Until a run commits, each table's rows wait in a table of their own, the stage. So memory holds only a page."""

import os
from typing import Any

from msgspec import Struct

from gapless.db import quote
from gapless.mirroring.columns import GIVEN, STATE, STEP, CopyColumn, Shape
from gapless.mirroring.copies import Copy
from gapless.mirroring.decoding import DecodedRows
from gapless.mirroring.destinations.base import NEW_TABLE, TEMPORARY_STAGE, Destination, names

LIVE, GONE, IN_FLUX = 0, 1, 2  # a staged row's STATE
_OWN_COLUMNS = (CopyColumn(f"\0{STEP}", STEP, "integer"), CopyColumn(f"\0{STATE}", STATE, "integer"))
_GIVEN = CopyColumn(f"\0{GIVEN}", GIVEN, "text")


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

    def add(self, rows: DecodedRows, *, deletes_last: bool, in_flux: bool) -> None:
        """Keys that are `in_flux` changed during a comparison, and are left out of it."""
        # If deletions go first, then of keys that are equal to the engine, such as 1.0 and 1.00, the live one stays.
        live, gone = (self._write_live, rows.live.values, LIVE), (self._write_gone, any(rows.gone), GONE)
        for write, has_rows, state in (live, gone) if deletes_last else (gone, live):
            if has_rows:
                self._prepare(rows.shape)
                self.state.steps += 1
                write(rows, IN_FLUX if in_flux else state)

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

    def settle(self, shape: Shape, earlier: str | None = None) -> None:
        """Give the stage its final shape, and leave only the last row of each key.

        `earlier` is SQL for the rows that these are changes to, unless the stage is whole.
        """
        self._prepare(shape)
        if not shape.key:
            return
        self.destination.index_stage(self.name, shape.key_columns)
        self.destination.analyze(self.name, [*shape.key_columns, *_OWN_COLUMNS])
        has_repeats = self.state.steps > 1 and self._has(f"GROUP BY {names(shape.key_columns)} HAVING count(*) > 1")
        self._complete(shape, earlier, has_repeats=has_repeats)
        if has_repeats:
            replaced = f"SELECT 1 FROM {self.name} AS e WHERE {_same_key(shape)} AND e.{STEP} > s.{STEP}"
            self.destination.change(f"DELETE FROM {self.name} AS s WHERE EXISTS ({replaced})")

    def _complete(self, shape: Shape, earlier: str | None, *, has_repeats: bool) -> None:
        """Fill in what partial rows lack."""

    def add_constant(self, column: CopyColumn, value: str) -> None:
        """Give each row of a settled stage the same value, which is SQL."""
        definition = self.destination.definition(column)
        self.destination.query(f"ALTER TABLE {self.name} ADD COLUMN {definition} DEFAULT {value}")
        self.destination.analyze(self.name, [column])

    def _has(self, clauses: str) -> bool:
        return bool(self.destination.query(f"SELECT 1 FROM {self.name} {clauses} LIMIT 1"))

    def become(self, table: str, shape: Shape) -> None:
        """Turn into a table that does not exist yet, which saves copying the rows."""

        def rename() -> None:
            for column in _OWN_COLUMNS:
                self.destination.query(f"ALTER TABLE {self.name} DROP COLUMN {column.name}")
            self.destination.put_in_place(self.name, table, shape)

        self._prepare(shape)
        if self._has(f"WHERE {STATE} <> {LIVE}") or not self.destination.unless_keys_repeat(rename):
            self.settle(shape)
            self.destination.change(f"DELETE FROM {self.name} WHERE {STATE} <> {LIVE}")
            rename()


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


class PartialStage(Stage):
    """For rows in which an absent field keeps its value. GIVEN says which fields each row has."""

    def _write_live(self, rows: DecodedRows, state: int) -> None:
        assert rows.given is not None
        self._log(Shape((*rows.shape.columns, _GIVEN), rows.shape.key), [*rows.live.columns(), rows.given], state)

    def _stored_shape(self, shape: Shape) -> Shape:
        return Shape((*shape.columns, _GIVEN, *_OWN_COLUMNS))

    def _complete(self, shape: Shape, earlier: str | None, *, has_repeats: bool) -> None:
        # A removal gives every field, as null, so that a row which comes back inherits nothing.
        gives = {
            quote(column.name): f"({STATE} = {GONE} OR substr({GIVEN}, {place}, 1) = '1')"
            for place, column in enumerate(shape.columns, 1)
            if column.field not in shape.key
        }
        update, key = f"UPDATE {self.name} AS s SET", names(shape.key_columns)
        if earlier and gives:
            values = (f"{name} = CASE WHEN {given} THEN s.{name} ELSE e.{name} END" for name, given in gives.items())
            self.destination.change(f"{update} {', '.join(values)} FROM {earlier} AS e WHERE {_same_key(shape)}")
        if not has_repeats:
            return
        self.destination.replace_index(f"{self.name}_repeats", self.name, shape.key_columns)  # GIVEN misleads planners
        for name, given in gives.items():
            if self._has(f"WHERE NOT {given}"):
                age = f"row_number() OVER (PARTITION BY {key} ORDER BY {STEP} DESC)"
                givers = f"SELECT {key}, {name}, {age} AS _gapless_age FROM {self.name} WHERE {given}"
                lacking = f"{_same_key(shape)} AND _gapless_age = 1 AND NOT {given}"
                self.destination.change(f"{update} {name} = e.{name} FROM ({givers}) AS e WHERE {lacking}")


def _same_key(shape: Shape) -> str:
    return " AND ".join(f"e.{quote(column.name)} = s.{quote(column.name)}" for column in shape.key_columns)


def temporary_stage(copy: Copy) -> Stage:
    """It must be dropped in the transaction that filled it, because a pooler may give the next one another session."""
    kind = PartialStage if copy.offer.feed.partial else Stage
    return kind(copy.destination, StageState(_unique(TEMPORARY_STAGE)))


def stage_for(copy: Copy, saved: StageState | None = None) -> Stage:
    """That of a first copy is an ordinary table, so it can outlast the transaction and the process."""
    if not copy.is_first:
        return temporary_stage(copy)
    kind = PartialStage if copy.offer.feed.partial else Stage
    if copy.is_made_from_its_stage and copy.destination.replaces_by_key:
        kind = KeyedStage
    return kind(copy.destination, saved or StageState(_unique(NEW_TABLE)))


def _unique(prefix: str) -> str:
    return prefix + os.urandom(6).hex()
