"""Finds the table in rows as people lay them out, in a CSV file or on a worksheet."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from statistics import median_high

from gapless.errors import GaplessError
from gapless.loading.options import Options
from gapless.loading.parsing import MISSING
from gapless.loading.spool import Row, Sheet, shown

_SAMPLE_ROWS = 100
_LOOKS_LIKE_DATA = re.compile(r"-?[0-9][0-9.,:/ TZ-]*")
_SKIP_HINT = "If the header is further down, give the number of lines above it with --skip."


def read_grid(rows: Iterable[Row], sheet: Sheet, options: Options) -> None:
    rows = (row for row in rows if any(row[1]))
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise GaplessError(
            f"{sheet.name} is empty{' below the lines that --skip leaves out' if options.skip else ''}.",
            hint="To empty the table, load a file that has only the header, with --allow-shrink.",
        )
    start = 0 if options.skip is not None else _find_header(sample, sheet)
    (line, header), body = sample[start], sample[start + 1 :]
    names = list(header)
    if any("\0" in name for name in names if name):
        raise GaplessError(
            f"{sheet.place(line)}: the header holds NUL bytes.", hint="If it is UTF-16 text, pass --encoding utf-16-le."
        )
    if not names[0] and all(names[1:]) and any(cells[0] for _, cells in body):  # as pandas and R write their index
        names[0] = "column_1"
        sheet.warnings.append(f"{sheet.place(line)}: the first column has no name, so it is called 'column_1'.")
    for name in filter(None, names):
        sheet.add_field(name)

    # Some programs end the header with a delimiter but not the rows, or the other way round.
    lengths = {len(cells) for _, cells in body}
    if len(lengths) == 1 and _extent(names) <= (length := lengths.pop()) <= len(names) + 1:
        names = [*names, None][:length]
    sheet.fill(_named_cells(chain(body, rows), names, line, sheet))


def _extent(cells: Sequence[str | None]) -> int:
    return max(position for position, cell in enumerate(cells, 1) if cell)


def _filled(cells: Sequence[str | None]) -> int:
    return sum(map(bool, cells))


def _find_header(sample: list[Row], sheet: Sheet) -> int:
    """The first row that is over half as full as the table's rows, unless a better one follows."""
    width = median_high(_filled(cells) for _, cells in sample[len(sample) // 2 :])
    start = next(index for index, (_, cells) in enumerate(sample) if 2 * _filled(cells) > width)
    better = next((index for index in range(start + 1, len(sample)) if _filled(sample[index][1]) >= width), None)
    if better is not None and _outranks(sample, better, start, width):
        start = better
    line, header = sample[start]
    if _LOOKS_LIKE_DATA.fullmatch(first := next(filter(None, header))):
        raise GaplessError(
            f"{sheet.place(line)}: expected the names of the columns, but found {shown(first)}.",
            hint="Add a header that names every column, or give the number of lines above it with --skip (0 for none).",
        )
    if start:
        sheet.warnings.append(
            f"{sheet.place(line)} is taken as the header, and what is above it is left out. "
            f"Confirm that with --skip {line - 1}."
        )
    return start


def _outranks(sample: list[Row], index: int, first: int, width: int) -> bool:
    """A title with a comma in it can pass for a header. Any one sign of that may be chance, so it takes two."""
    line, cells = sample[index]
    if _has_data(cells) or any(cell.lower() in MISSING for cell in cells if cell):
        return False
    is_fuller = _filled(sample[first][1]) < width
    follows_a_blank = line > sample[index - 1][0] + 1
    precedes_data = any(_has_data(below) for _, below in sample[index + 1 : index + 2])
    return (is_fuller or index == first + 1) and is_fuller + follows_a_blank + precedes_data >= 2


def _has_data(cells: Sequence[str | None]) -> bool:
    return any(_LOOKS_LIKE_DATA.fullmatch(cell) for cell in cells if cell)


def _named_cells(rows: Iterable[Row], names: list[str | None], header_line: int, sheet: Sheet) -> Iterator[Row]:
    unnamed = [position for position, name in enumerate(names) if not name]
    for line, cells in rows:
        if len(cells) != len(names):
            where = f"goes on after column {sheet.fields[-1].name!r}"
            if len(cells) < _extent(names):
                where = f"ends before column {next(filter(None, names[len(cells) :]))!r}"
            raise GaplessError(
                f"{sheet.place(line)}: the row {where}. Split at {sheet.delimiter!r}, its cells number "
                f"{len(cells)}, and those of the header on line {header_line} number {len(names)}.",
                hint=f"Mend the row, or name the right --delimiter. {_SKIP_HINT}",
            )
        if unnamed:
            for position in unnamed:
                if cells[position]:
                    raise GaplessError(
                        f"{sheet.place(line)}, column {position + 1}: {shown(cells[position])} is in a column that "
                        f"has no name in the header on {sheet.unit} {header_line}.",
                        hint=f"Name the column. {_SKIP_HINT}",
                    )
            cells = [cell for cell, name in zip(cells, names, strict=True) if name]
        yield line, cells
