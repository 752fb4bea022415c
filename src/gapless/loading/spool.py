"""The cells of a table's files, kept on disk so that they can be read many times in bounded memory."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, filterfalse, islice
from tempfile import TemporaryFile
from typing import Any, Literal

from msgspec import msgpack

from gapless.errors import GaplessError
from gapless.loading.kinds import Kind, fold
from gapless.loading.parsing import SIGN_OF_DECIMAL_COMMAS
from gapless.loading.warnings import Warnings, named

MAX_COLUMNS = 1000
_BATCH_ROWS = 500  # few enough that a batch stays in the processor's cache from one step to the next
_BATCH_BYTES = 4_000_000
_REMEMBERED = 50_000

# Text is as someone wrote it. Bytes are a fraction that the file stores as a number, such as b"1.125": its point is
# a decimal point, however the text around it is written.
Cell = str | bytes | None
Row = tuple[int, Sequence[Cell]]  # where it is in the file, and its cells
# What a format says of its values. A grid says nothing, JSON tells 12 from "12", and Parquet's columns have types.
Family = Literal["grid", "JSON", "Parquet"]


@dataclass
class Field:
    """One column of the files."""

    name: str
    kinds: set[Kind] = field(default_factory=set)  # of its values, if the format says
    has_commas: bool = False
    may_have_points: bool = False
    has_number_cells: bool = False  # whether any are bytes


class File:
    """What a reader fills. Cells are stored in batches, column by column, so one column can be judged alone."""

    def __init__(self, spool: "Spool", name: str) -> None:
        self.name = name
        self.fields: list[Field] = []
        self.size = 0
        self.unit = "line"  # what its rows are counted in
        self.family: Family = "grid"
        self.delimiter: str | None = None
        self.is_unended = False  # whether it is text whose last line has no end
        self.stores_numbers = False  # whether its format has them, so that cells may be bytes
        self.known_names = spool.known_names
        # A row's position is its line plus the start, so that no two rows of a table's files have the same.
        self.start: int = spool.files[-1].end if spool.files else 0
        self.end: int = self.start
        self._spool = spool
        self._numbers: dict[str, int] = {}  # of its fields, by folded name
        # For each batch, offsets in the temporary file: of its positions, then of each column, then of its end.
        self._batches: list[array[int]] = []

    def distinct(self, names: Sequence[str]) -> list[str]:
        """The names of a file's columns, with a number after each that repeats an earlier one."""
        if len(names) > MAX_COLUMNS:
            raise _too_wide(self.name)
        given: dict[str, str] = {}
        for name in names:
            numbered = (f"{name}_{number}" for number in count(2))
            unique = name
            if fold(name) in given:
                taken = {*given, *map(fold, names)}
                unique = next(each for each in numbered if fold(each) not in taken)
                self.warn(
                    "repeated name", f"{self.name} repeats the name {name!r}, so that column is called {unique!r}."
                )
            given[fold(unique)] = unique
        return list(given.values())

    def add_field(self, name: str, kinds: Iterable[Kind] = ()) -> None:
        """No earlier field may have its name."""
        if not name or "\0" in name:
            raise GaplessError(f"{self.name}: {name!r} cannot be the name of a column.")
        if len(self.fields) == MAX_COLUMNS:
            raise _too_wide(self.name)
        self._numbers[fold(name)] = len(self.fields)
        self.fields.append(Field(name, set(kinds)))

    def has(self, name: str) -> bool:
        return fold(name) in self._numbers

    def warn(self, kind: str, message: str) -> None:
        self._spool.warnings.add(kind, message, "file", self.name)

    def place(self, line: int, column: str | None = None) -> str:
        return f"{self.name}, {self.unit} {line}" + (f", column {column!r}" if column else "")

    def fill(self, rows: Iterable[Row]) -> None:
        """Store rows. Those of JSON may grow longer, as fields are added on the way."""
        rows, wanted, file = iter(rows), 1, self._spool.temporary_file
        while batch := list(islice(rows, wanted)):
            lines, cells = zip(*batch, strict=True)
            if min(map(len, cells)) < len(self.fields):
                cells = tuple([*row, *[None] * (len(self.fields) - len(row))] for row in cells)
            offsets = array("Q", [file.tell()])
            positions = [self.start + line for line in lines] if self.start else lines
            for encoded in (msgpack.encode(positions), *map(self._encode, self.fields, zip(*cells, strict=True))):
                offsets.append(offsets[-1] + file.write(encoded))
            self._batches.append(offsets)
            self.size, self.end = self.size + len(batch), positions[-1]
            self._spool.on_rows(self._spool.size + self.size)
            fitting = _BATCH_BYTES * len(batch) // (offsets[-1] - offsets[0])
            wanted = max(1, min(4 * wanted, fitting, _BATCH_ROWS))

    def batches(self, fields: Sequence[Field]) -> Iterator[tuple[list[int], list[list[Cell]]]]:
        """Each batch's positions, and the cells of these fields."""
        numbers = [self._numbers.get(fold(each.name)) for each in fields]
        for offsets in self._batches:
            positions = self._read(offsets, 0)
            yield positions, [self._column(offsets, number) or [None] * len(positions) for number in numbers]

    def column(self, of: Field) -> Iterator[list[Cell]]:
        """A field's cells, a batch at a time."""
        number = self._numbers.get(fold(of.name))
        return (self._column(offsets, number) for offsets in self._batches)

    def forget_cells(self) -> None:
        self._batches.clear()

    def _encode(self, of: Field, cells: Sequence[Cell]) -> bytes:
        if (nulls := self._spool.nulls) and not nulls.isdisjoint(cells):
            cells = [None if cell in nulls else cell for cell in cells]
        encoded = msgpack.encode(cells)
        of.may_have_points = of.may_have_points or b"." in encoded
        of.has_number_cells = of.has_number_cells or (self.stores_numbers and bytes in map(type, cells))
        if not of.has_commas and b"," in encoded:
            of.has_commas = any("," in cell for cell in cells if isinstance(cell, str))
        return encoded

    def _column(self, offsets: Sequence[int], number: int | None) -> list[Cell]:
        """Empty if the batch came before the field first appeared."""
        return self._read(offsets, number + 1) if number is not None and number + 2 < len(offsets) else []

    def _read(self, offsets: Sequence[int], part: int) -> list[Any]:
        self._spool.temporary_file.seek(offsets[part])
        cells: list[Any] = msgpack.decode(self._spool.temporary_file.read(offsets[part + 1] - offsets[part]))
        return cells


class Spool:
    """The files of one table, as one. Their columns match by name."""

    def __init__(self, known_names: Iterable[str], nulls: Collection[str], on_rows: Callable[[int], None]) -> None:
        """`known_names` are those of the table's columns, which help to find the header."""
        self.files: list[File] = []
        self.fields: dict[str, Field] = {}  # by folded name
        self.size = 0
        self.warnings = Warnings()
        self.known_names = set(map(fold, known_names))
        self.nulls = {*nulls, *(text.encode() for text in nulls)}
        self.on_rows = on_rows
        self.temporary_file = TemporaryFile()  # noqa: SIM115

    @property
    def name(self) -> str:
        first, *others = self.files
        return f"{first.name} (and {len(others)} more)" if others else first.name

    @property
    def family(self) -> Family:
        return self.files[0].family

    def add(self, file: File) -> None:
        """Take in a file that has been read to its end."""
        if self.files and file.family != self.family:
            raise GaplessError(
                f"{file.name} and {self.files[0].name} are in formats that cannot be loaded as one.",
                hint="Give a table files of one format.",
            )
        if len(self.fields.keys() | {fold(each.name) for each in file.fields}) > MAX_COLUMNS:
            raise _too_wide(file.name)
        for each in file.fields:
            merged = self.fields.setdefault(fold(each.name), Field(each.name))
            merged.kinds |= each.kinds
            merged.has_commas |= each.has_commas
            merged.may_have_points |= each.may_have_points
            merged.has_number_cells |= each.has_number_cells
        self.files.append(file)
        self.size += file.size

    def check_has_all_columns(self, file: File) -> None:
        """JSON may leave out a field that is null, but a header that lacks a column is a mistake."""
        lacking = [each.name for each in self.fields.values() if not file.has(each.name)]
        if lacking and self.family != "JSON":
            other = next(other for other in self.files if other.has(lacking[0]))
            raise GaplessError(
                f"{file.name} lacks {named('column', lacking)}, unlike {other.name}.",
                hint="Files that are loaded as one need the same columns, in any order.",
            )

    def values(self, of: Field, within: File | None = None) -> Iterator[Any]:
        """A field's cells in the order of the files, without nulls and without most repeats."""
        seen: set[Cell] = {None}
        room = 10 * _BATCH_BYTES
        for file in [within] if within else self.files:
            for cells in file.column(of):
                fresh: dict[Any, None] = dict.fromkeys(filterfalse(seen.__contains__, cells))
                yield from fresh
                if len(seen) < _REMEMBERED and (room := room - sum(map(len, fresh))) > 0:
                    seen.update(fresh)

    @cached_property
    def decimal_commas_likely(self) -> bool:
        """Spreadsheets part cells with semicolons where the comma is the decimal mark. Other cells may show it too."""
        return any(file.delimiter == ";" for file in self.files) or any(
            SIGN_OF_DECIMAL_COMMAS.search("\n".join([cell for cell in cells if isinstance(cell, str)]))
            for file in self.files
            for each in file.fields
            if each.has_commas or each.may_have_points
            for cells in file.column(each)
        )

    def find(self, of: Field, cell: Cell, within: File | None = None) -> str:
        """Where a value first appears, for a message. Text also finds the number that is written so."""
        forms = [cell, cell.replace(",", ".").encode()] if isinstance(cell, str) else [cell]
        position = next(
            position
            for form in forms
            for file in ([within] if within else self.files)
            for positions, (cells,) in file.batches([of])
            for position, each in zip(positions, cells, strict=True)
            if each == form or (each and each.strip() == form)
        )
        return self.place(position, of.name)

    def file_at(self, position: int) -> File:
        return self.files[bisect_left(self.files, position, key=lambda file: file.end)]

    def place(self, position: int, column: str | None = None) -> str:
        file = self.file_at(position)
        return file.place(position - file.start, column)

    def close(self) -> None:
        """The cells go. What a message needs to name a place stays."""
        self.temporary_file.close()
        for file in self.files:
            file.forget_cells()


def text_of(cell: str | bytes, decimal: str = ".") -> str:
    return cell if isinstance(cell, str) else cell.decode().replace(".", decimal)


def shown(value: object) -> str:
    """A cell as a message quotes it."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def _too_wide(name: str) -> GaplessError:
    return GaplessError(f"{name} has more than {MAX_COLUMNS:,} columns, which is the limit.")
