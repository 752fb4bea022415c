"""How one configured table is read and watched, in terms that hold for every engine."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from gapless.config.spec import ColumnType, Layout, Spec, lay_out, require_columns
from gapless.db import quote
from gapless.errors import ConfigError, GaplessError


class MissingTableError(GaplessError):
    def __init__(self, table: str) -> None:
        super().__init__(f"The source has no table {table!r}.", hint="It will be served once it exists.")


@dataclass(frozen=True)
class Relation:
    """A table or view, as the database describes it."""

    sql: str  # its quoted name
    columns: dict[str, ColumnType]
    primary_key: list[str]
    references: dict[str, tuple[str, str | None]]  # a column's parent table, and the column there if not its key
    watchable: bool  # whether we can put triggers on it

    def compares_like(self, column: str, parent: "Relation", target: str) -> bool:
        """Whether a foreign key and its target agree on which values are equal."""
        return True


class Tap(NamedTuple):
    """A relation whose writes are queued: the table itself, then each parent on the way to its owner."""

    relation: Relation
    columns: list[str]  # what its triggers queue; with none, they queue the whole table
    finds: list[str]  # the expressions, in `Plan.joined`, that those values select rows by
    exact: bool = True  # if not, `finds` may miss rows that the parent's own comparison would match


@dataclass(frozen=True)
class Plan:
    spec: Spec
    layout: Layout
    taps: list[Tap]

    @property
    def table(self) -> Relation:
        return self.taps[0].relation

    @property
    def owner(self) -> str:
        return f"t{len(self.taps) - 1}.{quote(self.spec.owner_path[-1])}" if self.spec.owner_path else "NULL"

    @property
    def live(self) -> str:
        """The table without its soft-deleted rows, as t0. The condition sees no other table's columns."""
        if self.spec.deleted_when is None:
            return f"{self.table.sql} AS t0"
        return f"(SELECT * FROM {self.table.sql} WHERE ({self.spec.deleted_when}\n) IS NOT TRUE) AS t0"

    @property
    def joined(self) -> str:
        """The same, with its parents as t1, t2 and so on. A plus makes the parent's type decide, and its index work."""
        return self.live + "".join(
            f" LEFT JOIN {tap.relation.sql} AS t{n}"
            f" ON t{n}.{quote(tap.columns[0])} = {'' if tap.exact else '+'}{tap.finds[0]}"
            for n, tap in enumerate(self.taps[1:], 1)
        )


def make_plan(spec: Spec, describe: Callable[[str], Relation | None]) -> Plan:
    table = describe(spec.table)
    if table is None:
        raise MissingTableError(spec.table)
    layout = lay_out(spec, table.columns, table.primary_key)
    key = [column.name for column in layout.key]
    taps = [Tap(table, key, [f"t0.{quote(name)}" for name in key])]

    name = spec.table
    for n, (column, following) in enumerate(zip(spec.owner_path, spec.owner_path[1:], strict=False)):
        if column not in taps[-1].relation.references:
            raise ConfigError(
                f"The owner_column of {spec.table!r} goes through {column!r} of {name!r}, which is no foreign key.",
                hint="Declare one on that column alone, or serve a view that has the owner, with `poll`.",
            )
        name, target = taps[-1].relation.references[column]
        parent = describe(name)
        if parent is None or not (target or parent.primary_key):
            raise MissingTableError(name)
        require_columns(name, [following], parent.columns)
        target = target or parent.primary_key[0]
        exact = taps[-1].relation.compares_like(column, parent, target)
        taps.append(Tap(parent, [target], [f"t{n}.{quote(column)}"], exact))

    for tap in taps:
        if not (spec.polled or tap.relation.watchable):
            raise ConfigError(
                f"Gapless cannot put triggers on {tap.relation.sql}: it is not a table that this user owns.",
                hint=f'Rescan {spec.table!r} on a schedule instead, with poll = "5m".',
            )
    return Plan(spec, layout, taps)


def bad_condition(spec: Spec, reason: str) -> ConfigError:
    return ConfigError(
        f"The deleted_when of table {spec.table!r} cannot be evaluated: {reason}.",
        hint="Write a condition on the row's own columns.",
    )


@cache
def capture_name(table: str) -> str:
    """What a table's queue and triggers are named after: short, plain and its own."""
    return f"{re.sub(r'[^a-z0-9]+', '_', table.lower())[:24]}_{hashlib.sha256(table.encode()).hexdigest()[:8]}"
