"""A page's values, held in the order in which they are decoded and in which SQLite takes them."""

from collections.abc import Iterable
from functools import reduce
from operator import iadd
from typing import Any


class Grid:
    """One list, row after row. It is changed in place, because each copy of a page's values is costly."""

    def __init__(self, rows: Iterable[Iterable[Any]], width: int) -> None:
        self.values: list[Any] = reduce(iadd, rows, [])
        self.width = width

    def column(self, place: int) -> list[Any]:
        return self.values[place :: self.width]

    def columns(self) -> list[list[Any]]:
        return [self.column(place) for place in range(self.width)]

    def set_column(self, place: int, values: list[Any]) -> None:
        self.values[place :: self.width] = values

    def drop_column(self, place: int) -> None:
        del self.values[place :: self.width]
        self.width -= 1

    def only_rows(self, numbers: Iterable[int]) -> "Grid":
        width = self.width
        return Grid((self.values[number * width : (number + 1) * width] for number in numbers), width)
