"""One column's values, as evidence for judging it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse, islice
from typing import Any

from gapless.loading.spool import Field, File, Spool, shown, text_of

SAMPLE = 200


@dataclass(frozen=True)
class Evidence:
    """It leaves out nulls and most repeats."""

    spool: Spool
    field: Field
    is_missing: Callable[[str], bool]
    within: File | None = None  # or else all of the table's files

    def values(self, decimal: str = ".") -> Iterator[str]:
        """All as text. The cells that are stored as numbers get this decimal mark, so that they keep their value."""
        cells = self._cells()
        if self.field.has_number_cells:
            cells = (text_of(cell, decimal) for cell in cells)
        return filterfalse(self.is_missing, cells)

    def texts(self) -> Iterator[str]:
        """Only those that someone wrote as text, which alone say anything of the spelling."""
        cells = self._cells()
        if self.field.has_number_cells:
            cells = (cell for cell in cells if isinstance(cell, str))
        return filterfalse(self.is_missing, cells)

    def mostly(self, read: Callable[[str], object], decimal: str = ".") -> bool:
        """Whether `read` makes something of half of the first values."""
        sample, fitting = list(islice(self.values(decimal), SAMPLE)), 0
        for text in sample:
            with suppress(ValueError):
                fitting += read(text) is not None
        return 2 * fitting >= len(sample)

    def cite(self, text: str) -> str:
        """A value and its place, to start a message."""
        return f"{self.spool.find(self.field, text, self.within)}: {shown(text)}"

    def warn(self, kind: str, message: str) -> None:
        self.spool.warnings.add(kind, message, "column", self.field.name)

    def _cells(self) -> Iterator[Any]:
        """Spaces inside a cell's quotes matter only to text, so they do not keep it from being a number or a date."""
        cells = self.spool.values(self.field, self.within)
        return (cell.strip() for cell in cells) if self.spool.family == "grid" else cells
