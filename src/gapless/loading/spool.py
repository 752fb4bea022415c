"""A file's cells as text, kept on disk so that they can be read many times in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, islice
from typing import IO, Any

from msgspec import msgpack

from gapless.errors import GaplessError
from gapless.loading.kinds import Kind

MAX_COLUMNS = 1000
_BATCH_ROWS = 500  # few enough that a batch stays in the processor's cache from one step to the next
_BATCH_BYTES = 4_000_000
_REMEMBERED = 50_000

Row = tuple[int, Sequence[str | None]]  # where it is in the file, and its cells
_Extent = tuple[int, int]


@dataclass
class Field:
    """One column of the file."""

    name: str
    kind: Kind | None = None  # if the file itself says
    mixed: bool = False  # the file gives some of its values as strings, and some not
    has_commas: bool = False
    extents: dict[int, _Extent] = field(default_factory=dict, repr=False)  # by batch; a JSON field can appear late


class Sheet:
    """Cells are stored in batches of rows, column by column, so that one column can be judged without the rest."""

    def __init__(self, name: str, spool: IO[bytes], on_rows: Callable[[int], None]) -> None:
        self.name = name
        self.fields: list[Field] = []
        self.size = 0
        self.warnings: list[str] = []
        self.unit = "line"  # what the file's positions count
        self.typed = False  # whether the format tells 12 from "12"
        self.delimiter: str | None = None
        self.decimal_commas_likely = False
        self._spool = spool
        self._on_rows = on_rows
        self._batches: list[_Extent] = []

    def add_field(self, name: str, kind: Kind | None = None) -> None:
        if len(self.fields) == MAX_COLUMNS:
            raise GaplessError(f"{self.name} has more than {MAX_COLUMNS:,} columns, which is the limit.")
        self.fields.append(Field(name, kind))

    def fill(self, rows: Iterable[Row]) -> None:
        """Store rows. Those of JSON may grow longer, as fields are added on the way."""
        rows, wanted = iter(rows), 1
        while batch := list(islice(rows, wanted)):
            start, width = self._spool.tell(), len(self.fields)
            lines, cells = zip(*batch, strict=True)
            if min(map(len, cells)) < width:
                cells = tuple([*row, *[None] * (width - len(row))] for row in cells)
            for each, column in zip(self.fields, zip(*cells, strict=True), strict=True):
                each.extents[len(self._batches)] = self._write(column)
                each.has_commas = each.has_commas or "," in "".join(filter(None, column))
            self._batches.append(self._write(lines))
            self.size += len(batch)
            self._on_rows(self.size)
            fitting = _BATCH_BYTES * len(batch) // (self._spool.tell() - start)
            wanted = max(1, min(4 * wanted, fitting, _BATCH_ROWS))

    def batches(self, fields: Sequence[Field]) -> Iterator[tuple[list[int], list[list[str | None]]]]:
        """Each batch's lines, and the cells of these fields."""
        for number, extent in enumerate(self._batches):
            lines = self._read(extent)
            yield lines, [self._read(f.extents[number]) if number in f.extents else [None] * len(lines) for f in fields]

    def values(self, of: Field) -> Iterator[str]:
        """A field's values in the order of the file, without nulls and without most repeats."""
        seen: set[str | None] = {None}
        for extent in of.extents.values():
            fresh = dict.fromkeys(filterfalse(seen.__contains__, self._read(extent)))
            yield from fresh
            if len(seen) < _REMEMBERED and extent[1] < _BATCH_BYTES // 10:
                seen.update(fresh)

    def find(self, of: Field, text: str | None) -> str:
        """Where a value first appears, for a message."""
        line = next(lines[cells.index(text)] for lines, (cells,) in self.batches([of]) if text in cells)
        return self.place(line, of.name)

    def place(self, line: int, column: str | None = None) -> str:
        return f"{self.name}, {self.unit} {line}" + (f", column {column!r}" if column else "")

    def _write(self, cells: Sequence[object]) -> _Extent:
        return self._spool.tell(), self._spool.write(msgpack.encode(cells))

    def _read(self, extent: _Extent) -> list[Any]:
        self._spool.seek(extent[0])
        cells: list[Any] = msgpack.decode(self._spool.read(extent[1]))
        return cells


def shown(value: object) -> str:
    """A cell as a message quotes it."""
    text = str(value)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
