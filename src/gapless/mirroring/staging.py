"""A run's rows wait in a temporary table, the stage, and are then merged into the table or compared with it.

So the table changes in place, in a few set operations, and only in the rows that differ. Memory holds one page.
"""

from collections.abc import Sequence
from typing import Any, Literal

from gapless.db import quote
from gapless.mirroring.batches import Batch
from gapless.mirroring.columns import STATE, STEP, Column, Shape
from gapless.mirroring.destinations.base import STAGE, Destination, names
from gapless.mirroring.results import Difference

_LIVE, _GONE, _IN_FLUX = 0, 1, 2
_OWN = (Column(f"\0{STEP}", STEP, "integer"), Column(f"\0{STATE}", STATE, "integer"))


def _with_own(columns: Sequence[Column], key: tuple[str, ...] = ()) -> Shape:
    return Shape((*columns, *_OWN), key)


class Stage:
    """Lives within one transaction. `held` is the table's shape, with no columns if there is no table yet."""

    def __init__(self, destination: Destination, table: str, held: Shape, shape: Shape) -> None:
        self._to, self._name, self._table = destination, table, quote(table)
        self._held = held
        self.shape = shape
        self._direct = destination.fills_directly and not held.columns
        self._staged: Shape | None = None
        self._steps = 0

    @property
    def is_empty(self) -> bool:
        return self._steps == 0

    def add(self, batch: Batch, *, in_flux: bool = False) -> None:
        """Keys that are `in_flux` changed during a comparison, and are left out of it."""
        self.shape, key = batch.shape, batch.shape.key_columns
        # Removals go first: where keys such as 1.0 and 1.00 are equal to the engine, the live one stays.
        if key and batch.gone[0]:
            self._put(key, batch.gone, _IN_FLUX if in_flux else _GONE)
        if batch.values and batch.values[0]:
            self._put(batch.shape.columns, batch.values, _IN_FLUX if in_flux else _LIVE)

    def _put(self, columns: Sequence[Column], values: list[list[Any]], state: int) -> None:
        self._steps += 1
        if not self._direct:
            self._shape_stage()
            count = len(values[0])
            self._to.insert(
                STAGE, _with_own(columns, self.shape.key), [*values, [self._steps] * count, [state] * count]
            )
            return
        self._shape_table()
        if state == _LIVE:
            self._to.insert(self._name, self.shape, values)
        else:
            self._to.remove(self._name, columns, values)

    def _shape_stage(self) -> None:
        shape = _with_own(self.shape.columns)
        if self._staged is None:
            self._to.create(STAGE, shape)
        elif self._staged != shape:
            self._to.reshape(STAGE, self._staged, shape)
        self._staged = shape

    def _shape_table(self) -> int:
        """Give the table the run's shape, and count the rows that had to go because their key did."""
        held, removed = self._held, 0
        if not held.columns and self.shape.columns:
            self._to.create(self._name, self.shape)
        elif held != self.shape:
            before = held.by_field
            kept = all(self._to.keeps_values(before.get(column.field), column) for column in self.shape.key_columns)
            if held.key != self.shape.key or not kept:
                removed = self._to.change(f"DELETE FROM {self._table}")
            self._to.reshape(self._name, held, self.shape)
        self._held = self.shape
        return removed

    def merge(self, *, whole: bool) -> tuple[int, int, int]:
        """Apply the run, and count the rows added, changed and removed. A `whole` run also removes what it lacks."""
        cleared = self._shape_table()
        if not self.shape.columns or (self.is_empty and not whole):
            return 0, 0, 0
        if self._direct:
            return self._to.query(f"SELECT count(*) FROM {self._table}")[0][0], 0, 0
        self._settle()
        added, changed, removed = self._merge_by_key(whole) if self.shape.key else self._replace()
        self._to.query(f"DROP TABLE {STAGE}")
        return added, changed, removed + cleared

    def _settle(self) -> None:
        """Leave only the last news of each key in the stage."""
        self._shape_stage()
        if self.shape.key:
            key = self.shape.key_columns
            self._to.index_stage(key)
            if self._steps > 1:
                self._drop_superseded(names(key))

    def _drop_superseded(self, key: str) -> None:
        if self._to.query(f"SELECT 1 FROM {STAGE} GROUP BY {key} HAVING count(*) > 1 LIMIT 1"):
            later = f"SELECT 1 FROM {STAGE} AS t WHERE {self._same_key} AND t.{STEP} > s.{STEP}"
            self._to.change(f"DELETE FROM {STAGE} AS s WHERE EXISTS ({later})")

    # In all that follows, t is the table and s is the stage.

    @property
    def _same_key(self) -> str:
        return " AND ".join(f"t.{quote(column.name)} = s.{quote(column.name)}" for column in self.shape.key_columns)

    @property
    def _different(self) -> str:
        t, s = (", ".join(self._to.comparable(c, f"{of}.{quote(c.name)}") for c in self.shape.columns) for of in "ts")
        return f"{self._same_key} AND s.{STATE} = {_LIVE} AND ({t}) IS DISTINCT FROM ({s})"

    @property
    def _missing(self) -> str:
        held = f"SELECT 1 FROM {self._table} AS t WHERE {self._same_key}"
        return f"{STAGE} AS s WHERE s.{STATE} = {_LIVE} AND NOT EXISTS ({held})"

    @property
    def _extra(self) -> str:
        seen = f"SELECT 1 FROM {STAGE} AS s WHERE {self._same_key} AND s.{STATE} <> {_GONE}"
        return f"{self._table} AS t WHERE NOT EXISTS ({seen})"

    def _merge_by_key(self, whole: bool) -> tuple[int, int, int]:
        to, table, columns, key = self._to, self._table, names(self.shape.columns), names(self.shape.key_columns)
        insert = f"INSERT INTO {table} ({columns}) SELECT {columns} FROM"
        if not to.query(f"SELECT 1 FROM {table} LIMIT 1"):
            return to.change(f"{insert} {STAGE} WHERE {STATE} = {_LIVE}"), 0, 0
        gone = f"{table} WHERE ({key}) IN (SELECT {key} FROM {STAGE} WHERE {STATE} = {_GONE})"
        removed = to.change(f"DELETE FROM {self._extra if whole else gone}")
        if to.updates_in_place:
            settings = ", ".join(f"{quote(column.name)} = s.{quote(column.name)}" for column in self.shape.columns)
            changed = to.change(f"UPDATE {table} AS t SET {settings} FROM {STAGE} AS s WHERE {self._different}")
            return to.change(f"{insert} {self._missing}"), changed, removed
        changed = to.change(f"DELETE FROM {table} AS t USING {STAGE} AS s WHERE {self._different}")
        return to.change(f"{insert} {self._missing}") - changed, changed, removed

    @property
    def _surplus(self) -> str:
        """For a table with no key: each distinct row, and how many more times the stage has it than the table."""
        columns = names(self.shape.columns)
        both = f"SELECT {columns}, 1 AS {STEP} FROM {STAGE} UNION ALL SELECT {columns}, -1 FROM {self._table}"
        return f"(SELECT {columns}, sum({STEP}) AS {STEP} FROM ({both}) AS u GROUP BY {columns}) AS d"

    def _replace(self) -> tuple[int, int, int]:
        columns = names(self.shape.columns)
        insert = f"INSERT INTO {self._table} ({columns}) SELECT {columns} FROM {STAGE}"
        if not self._to.query(f"SELECT 1 FROM {self._table} LIMIT 1"):
            return self._to.change(insert), 0, 0
        [(net, gross)] = self._to.query(f"SELECT sum({STEP}), sum(abs({STEP})) FROM {self._surplus}")
        self._to.change(f"DELETE FROM {self._table}")
        self._to.change(insert)
        return int(gross + net) // 2, 0, int(gross - net) // 2

    def compare(self, most: int) -> tuple[int, list[Difference]]:
        """How many rows of the table differ from this whole run, and the first of them. Roll back afterwards."""
        self._shape_table()
        if not self.shape.columns:
            return 0, []
        self._settle()
        shown = self.shape.key_columns or self.shape.columns
        sources: dict[Literal["missing", "extra", "different"], tuple[str, str, str]]
        if self.shape.key:
            sources = {
                "missing": ("s", "1", self._missing),
                "extra": ("t", "1", self._extra),
                "different": ("t", "1", f"{self._table} AS t, {STAGE} AS s WHERE {self._different}"),
            }
        else:
            sources = {
                "missing": ("d", STEP, f"{self._surplus} WHERE {STEP} > 0"),
                "extra": ("d", f"-{STEP}", f"{self._surplus} WHERE {STEP} < 0"),
            }
        count, found = 0, list[Difference]()
        for problem, (alias, weight, source) in sources.items():
            if rows := self._to.query(f"SELECT sum({weight}) FROM {source}")[0][0]:
                count += int(rows)
                values = ", ".join(self._to.readable(column, f"{alias}.{quote(column.name)}") for column in shown)
                for row in self._to.query(f"SELECT {values} FROM {source} ORDER BY 1 LIMIT {most - len(found)}"):
                    found.append(Difference(problem, {c.field: value for c, value in zip(shown, row, strict=True)}))
        return count, found
