"""Finds the writes to other tables that reach a table through its foreign keys. InnoDB fires no trigger for them.

So a trigger on each ancestor looks up the rows that a write is about to reach, along each chain of foreign keys.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gapless.db.mysql import backticked
from gapless.errors import GaplessError
from gapless.source.mysql.catalog import Constraint, MySqlRelation

# Keys that refer to each other in a circle make chains without end. A trigger follows this many links in all.
_MOST_LINKS = 24
_LONGEST_CHAIN = 8


class CascadeLink(NamedTuple):
    """One step of a cascade."""

    parent: MySqlRelation
    constraint: Constraint
    child: MySqlRelation

    @property
    def is_by_primary_key(self) -> bool:
        """If so, a lock on a parent's row keeps new children out. InnoDB checks a new one in the index alone."""
        return list(map(self.parent.column_named, self.constraint.targets)) == self.parent.primary_key


class Effect(NamedTuple):
    """What happens to some rows of a table."""

    table: str
    changed: frozenset[str] | None  # in lower case; None if the rows are deleted


class Chain(NamedTuple):
    links: tuple[CascadeLink, ...]
    is_cut_short: bool  # if so, it leads only part of the way, and any row at its end may mean any change

    def rows(self, written: str) -> str:
        """For FROM: the rows at its end, as t0, for an ancestor's row that is OLD or NEW.

        The indexes and their order are fixed, so that it locks only the rows that the cascade itself will.
        """
        tables, conditions, above = [], [], written
        for n, (parent, constraint, child) in enumerate(self.links, 1):
            alias = f"t{len(self.links) - n}"
            size = len(constraint.columns)
            index = next((index for index in child.indexes if index.columns[:size] == constraint.columns), None)
            forced = f" FORCE INDEX ({backticked(index.name)})" if index else ""
            tables.append(f"{backticked(child.name)} AS {alias}{forced}")
            for column, target in zip(constraint.columns, constraint.targets, strict=True):
                conditions.append(f"{alias}.{backticked(column)} = {above}.{backticked(parent.column_named(target))}")
            above = alias
        return f"{' STRAIGHT_JOIN '.join(tables)} WHERE {' AND '.join(conditions)}"


class Ancestry:
    """The foreign keys by which a write can come down to one table."""

    def __init__(self, table: MySqlRelation, describe: Callable[[str], MySqlRelation | None]) -> None:
        self._table = table
        self._links: list[CascadeLink] = []
        self.ancestors: dict[str, MySqlRelation] = {}
        waiting = [table]
        for child in waiting:  # it grows as we go
            for constraint in (constraint for constraint in child.constraints if constraint.acts):
                parent = describe(constraint.parent) if constraint.is_local else None
                if parent is None:
                    raise _out_of_sight(constraint.parent, table.name)
                self._links.append(CascadeLink(parent, constraint, child))
                self.ancestors[parent.name] = parent
                if all(parent.name != known.name for known in waiting):
                    waiting.append(parent)

    def chains(self, ancestor: MySqlRelation, *, deleting: bool) -> Iterator[Chain]:
        """The ways in which deleting or updating a row of an ancestor can reach the table, shortest first."""
        start = Effect(ancestor.name, None if deleting else frozenset(map(str.lower, ancestor.columns)))
        waiting, followed = deque[tuple[tuple[CascadeLink, ...], Effect]]([((), start)]), 0
        while waiting:
            so_far, cause = waiting.popleft()
            for link, effect in self._effects(cause):
                if not self._reaches_table(effect, set()):
                    continue
                links, followed = (*so_far, link), followed + 1
                goes_on = any(self._reaches_table(later, set()) for _, later in self._effects(effect))
                if goes_on and (followed > _MOST_LINKS or len(links) > _LONGEST_CHAIN):
                    yield Chain(links, is_cut_short=True)
                    continue
                if effect.table == self._table.name:
                    yield Chain(links, is_cut_short=False)
                waiting.append((links, effect))

    def _effects(self, cause: Effect) -> Iterator[tuple[CascadeLink, Effect]]:
        for link in self._links:
            constraint = link.constraint
            if link.parent.name != cause.table:
                continue
            if cause.changed is None:
                rule = constraint.on_delete
            elif cause.changed.isdisjoint(map(str.lower, constraint.targets)):
                continue
            else:
                rule = constraint.on_update
            if rule == "CASCADE" and cause.changed is None:
                yield link, Effect(link.child.name, None)
            elif rule in ("CASCADE", "SET NULL"):
                yield link, Effect(link.child.name, frozenset(map(str.lower, constraint.columns)))

    def _reaches_table(self, effect: Effect, seen: set[Effect]) -> bool:
        if effect.table == self._table.name:
            return True
        seen.add(effect)
        return any(later not in seen and self._reaches_table(later, seen) for _, later in self._effects(effect))


def _out_of_sight(parent: str, table: str) -> GaplessError:
    return GaplessError(
        f"Writes to {parent!r} cascade to table {table!r}, but it is missing, hidden or in another database.",
        hint='Gapless must watch it too. Grant SELECT and TRIGGER on it, or do without triggers, with poll = "5m".',
    )
