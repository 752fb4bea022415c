"""Finds the rows outside a load that foreign keys would delete or change, before anything is written.

It walks from the rows that a table loses to those that refer to them, and on through each cascade. For each foreign key
on the way, a temporary table collects the values whose parents are lost. The walk ends when none gains a value, so
tables may refer to themselves or to each other.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from gapless.db import quote
from gapless.loading.targets.database import ALL_ROWS, Database, Referrer, Write

_UNLINKING = ("SET NULL", "SET DEFAULT")


class Effect(NamedTuple):
    table: str
    deleted: int
    unlinked: int  # rows that stay, but no longer refer to their parent


class _Step(NamedTuple):
    referrer: Referrer
    deletes: bool  # or else it unlinks
    values: str  # the temporary table
    rows: str  # a condition for the rows of the referrer's table that it acts on


class Cascades:
    def __init__(self, database: Database, write: Write, load: Sequence[Write]) -> None:
        """`write` is one table's part of the `load`."""
        self._database, self._write = database, write
        self._all_referrers = cache(database.referrers)
        # A row that the load replaces ends up as its file says, so no foreign key takes it by surprise.
        self._replaced = {each.merge.table: each.merge.within for each in load}
        self._steps: dict[str, _Step] = {}

    def effects(self) -> list[Effect]:
        waiting = [*self._from_removed_rows(), *self._from_changed_rows()]
        with self._database.looking_up():
            while waiting:
                if (step := waiting.pop()).deletes:
                    waiting += self._from_deleted(step.referrer.table, step.rows)
            tables = {step.referrer.table: step.referrer.name for step in self._steps.values()}
            effects = [self._effect(table, name) for table, name in tables.items()]
        for step in self._steps.values():
            self._database.write(f"DROP TABLE {step.values}")
        return [effect for effect in effects if effect.deleted or effect.unlinked]

    def _from_removed_rows(self) -> Iterator[_Step]:
        table, removed = self._write.merge.table, self._write.differences.extra
        if any(referrer.on_delete in ("CASCADE", *_UNLINKING) for referrer in self._referrers(table)):
            # Without the lock, a row could come to refer to one of these after we have looked.
            locked = f"SELECT 1 FROM {table} AS t WHERE {removed} {self._database.row_lock_clause}"
            if self._count(f"({locked}) AS locked"):
                yield from self._from_deleted(table, removed)

    def _from_changed_rows(self) -> Iterator[_Step]:
        """ON UPDATE CASCADE loses nothing, since its rows keep their parents."""
        merge, differences = self._write.merge, self._write.differences
        for referrer in self._referrers(merge.table):
            columns = [column for column in differences.changeable if column.name in referrer.targets]
            if columns and referrer.on_update in _UNLINKING:
                differs = " OR ".join(f"{column.in_table} IS DISTINCT FROM {column.in_stage}" for column in columns)
                changed = f"EXISTS (SELECT 1 FROM {merge.stage} AS s WHERE {differences.changed} AND ({differs}))"
                yield from self._follow(referrer, merge.table, changed, deletes=False)

    def _from_deleted(self, table: str, rows: str) -> Iterator[_Step]:
        for referrer in self._referrers(table):
            if referrer.on_delete in ("CASCADE", *_UNLINKING):
                yield from self._follow(referrer, table, rows, deletes=referrer.on_delete == "CASCADE")

    def _referrers(self, table: str) -> list[Referrer]:
        return [referrer for referrer in self._all_referrers(table) if self._replaced.get(referrer.table) != ALL_ROWS]

    def _follow(self, referrer: Referrer, parent: str, rows: str, *, deletes: bool) -> Iterator[_Step]:
        """Note that a referrer loses these rows of the parent. It yields its step, if any of them is news."""
        lost = f"SELECT {', '.join(f't.{quote(name)}' for name in referrer.targets)} FROM {parent} AS t WHERE"
        key = repr((referrer, deletes))
        if key not in self._steps:
            values = f"_gapless_lost_{len(self._steps)}"
            self._database.write(f"CREATE TEMP TABLE {values} AS {lost} 1 = 0")
            acted_on = f"({', '.join(referrer.columns)}) IN (SELECT * FROM {values})"
            if referrer.table in self._replaced:
                acted_on += f" AND NOT {self._replaced[referrer.table]}"
            self._steps[key] = _Step(referrer, deletes, values, acted_on)
        step = self._steps[key]
        if self._database.write(f"INSERT INTO {step.values} {lost} {rows} EXCEPT SELECT * FROM {step.values}"):
            self._database.finish_stage(step.values, ())
            yield step

    def _effect(self, table: str, name: str) -> Effect:
        steps = [step for step in self._steps.values() if step.referrer.table == table and self._count(step.values)]

        def count(steps: list[_Step]) -> int:
            return self._count(f"{table} AS t WHERE {' OR '.join(step.rows for step in steps)}") if steps else 0

        deleted = count([step for step in steps if step.deletes])
        return Effect(name, deleted, 0 if all(step.deletes for step in steps) else count(steps) - deleted)

    def _count(self, rows: str) -> int:
        (count,) = self._database.query(f"SELECT count(*) FROM {rows}") or (0,)
        return int(count)
