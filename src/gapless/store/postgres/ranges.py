"""Queries whose plans do not depend on statistics.

A table is read the moment that it has been read in, when the planner knows nothing of it, and no statistics tell
that this one owner is small or this one value rare. So each query is written to have one possible plan. With sorts and
other kinds of scan turned off, ORDER BY names the index to walk. Conditions are ranges, never equalities, since an
equality would let the planner drop its column from the order and take another index.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from gapless.store.model import Selection

PLAIN_PLANS = """
    SELECT set_config(name, 'off', true), set_config('max_parallel_workers_per_gather', '0', true)
    FROM unnest('{enable_seqscan, enable_bitmapscan, enable_sort, enable_incremental_sort, jit}'::text[]) AS name
"""

WHOLE = ("stamp", "-1")  # an order and a start that leave nothing out
_FEW = 2000  # entries of an index that are cheaper to sort than to look for in another order


def facet_column(facet: int) -> str:
    return f"(facets[{facet + 1}])"


class Values(list[Any]):
    """The parameters of a query."""

    def __call__(self, value: Any) -> str:
        self.append(value)
        return f"${len(self)}"


class Term(Struct, frozen=True):
    """A column, and the parameters that hold its least and greatest value."""

    column: str
    least: str
    greatest: str

    def __str__(self) -> str:
        return f"{self.column} BETWEEN {self.least} AND {self.greatest}"


def terms_of(selection: Selection, values: Values) -> list[Term]:
    """The owner's comes first, then the exact ones."""
    exact = {} if selection.owner is None else {"owner": selection.owner}
    exact |= {facet_column(facet): value for facet, value in selection.equal.items()}
    terms = [Term(column, name := values(value), name) for column, value in exact.items()]
    if selection.between:
        facet, least, greatest = selection.between
        terms.append(Term(facet_column(facet), values(least), values(greatest)))
    return terms


class Index(Struct, frozen=True):
    """The entries of one index that satisfy a term."""

    term: Term | None  # on its first column, if it has two
    last: str  # its last column
    partial: str = "true"  # what a query must say to use it

    def gives(self, order: str) -> bool:
        """Whether the entries come in this order."""
        return self.last.lstrip("+") == order and (not self.term or self.term.least == self.term.greatest)

    def walk(self, table: str, conditions: Sequence[Term | str], order: str, after: str) -> str:
        """FROM, WHERE and ORDER BY for the entries whose `order` column is past `after`."""
        term = self.term
        if not term:
            bounds = f"{self.last} > {after}"
        elif self.gives(order):
            bounds = f"({term.column}, {order}) > ({term.least}, {after}) AND {term.column} <= {term.greatest}"
        else:
            bounds = f"{term} AND {order} > {after}"
        where = " AND ".join([bounds, self.partial, *(str(other) for other in conditions if other != term)])
        return f"FROM {table} WHERE {where} ORDER BY {f'{term.column}, ' if term else ''}{self.last}"

    def rows(self, table: str, conditions: Sequence[Term | str], order: str, after: str) -> str:
        """The same, in that order."""
        walk = self.walk(table, conditions, order, after)
        return walk if self.gives(order) else f"FROM (SELECT * {walk}) AS few ORDER BY {order}"


TOMBSTONES = Index(None, "+stamp", "deleted")


def narrowest(table: str, indexes: Sequence[Index], order: str, after: str) -> str:
    """A query for the position of the first index that has few entries to walk, or else 0."""
    cases = []
    for position, index in enumerate(indexes):
        # An index in another order is walked whole, however few of its entries are past `after`.
        walk = index.walk(table, [], *((order, after) if index.gives(order) else WHOLE))
        cases.append(f"WHEN (SELECT true {walk} OFFSET {_FEW} LIMIT 1) IS NULL THEN {position}")
    return f"SELECT CASE {' '.join(cases)} ELSE 0 END"


def array_text(numbers: Sequence[int]) -> str:
    """An array's text form. The driver would convert a list one item at a time."""
    return "{" + msgspec.json.encode(numbers)[1:-1].decode() + "}"
