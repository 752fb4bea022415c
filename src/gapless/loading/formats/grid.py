"""Finds the table in rows as people lay them out, in a CSV file or on a worksheet."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from gapless.errors import GaplessError
from gapless.loading.formats.footer import FOOTER_ROWS, check_for_footer, without_footer
from gapless.loading.formats.header import Line, find_header
from gapless.loading.kinds import fold
from gapless.loading.options import Options
from gapless.loading.spool import Cell, File, Row, shown, text_of

_SAMPLE_ROWS = 100
_SKIP_HINT = "If the header is further down, give the number of lines above it with --skip."


class Header(NamedTuple):
    line: int  # 0 if the names were given with --header
    names: list[str | None]  # None for an empty column


def read_grid(rows: Iterable[Row], file: File, options: Options) -> Header:
    rows = (row for row in rows if not _is_blank(row[1]))
    if options.skip_footer:
        rows = without_footer(rows, options.skip_footer)
    sample = list(islice(rows, _SAMPLE_ROWS))
    texts: list[Line] = [(line, _texts(cells)) for line, cells in sample]
    if options.header:
        start, header = 0, _given_header(options.header, texts, file)
    else:
        start, header = _written_header(texts, file, options)
    for name in file.distinct([name for name in header.names if name]):
        file.add_field(name)

    # Some programs end the header with a delimiter but not the rows, or the other way round.
    lengths = {len(cells) for _, cells in sample[start:]}
    if len(lengths) == 1 and _extent(header.names) <= (length := lengths.pop()) <= len(header.names) + 1:
        header = header._replace(names=[*header.names, None][:length])
    last_rows: deque[Row] = deque(maxlen=FOOTER_ROWS)
    file.fill(_named_cells(chain(sample[start:], rows), header, file, last_rows))
    if options.skip_footer != 0:
        check_for_footer([(line, _texts(cells)) for line, cells in last_rows], file, options.skip_footer)
    return header


def _written_header(sample: list[Line], file: File, options: Options) -> tuple[int, Header]:
    """Where in the sample the rows begin, and the header before them."""
    if not sample:
        skips = options.skip or options.skip_footer
        raise GaplessError(
            f"{file.name} is empty{' but for the lines that are skipped' if skips else ''}.",
            hint="To empty the table, load a file that has only the header, with --allow-shrink.",
        )
    if any("\0" in name for name in sample[0][1] if name):
        raise GaplessError(
            f"{file.place(sample[0][0])}: the header holds NUL bytes.",
            hint="If it is UTF-16 text, pass --encoding utf-16-le.",
        )
    index = 0 if options.skip is not None else find_header(sample, file)
    line, names = sample[index][0], list(sample[index][1])
    # As pandas and R write their index.
    if not names[0] and all(names[1:]) and any(cells[0] for _, cells in sample[index + 1 :]):
        names[0] = "column_1"
        file.warn("index", f"{file.place(line)}: the first column has no name, so it is called 'column_1'.")
    return index + 1, Header(line, names)


def _given_header(names: Sequence[str], sample: list[Line], file: File) -> Header:
    if sample and [fold(cell) for cell in sample[0][1] if cell] == list(map(fold, names)):
        raise GaplessError(
            f"{file.place(sample[0][0])} is a header, but --header says that the file has none.",
            hint=f"Leave out --header, or pass --skip {sample[0][0]}.",
        )
    # The rows of a worksheet are all as wide as its widest, which may be a title that was skipped.
    width = len(sample[0][1]) if sample and not file.delimiter else 0
    return Header(0, [*names, *[None] * (width - len(names))])


def _is_blank(cells: Sequence[Cell]) -> bool:
    first = next(filter(None, cells), None)  # it settles nearly every row
    return not first or (first.isspace() and not any(_texts(cells)))


def _texts(cells: Sequence[Cell]) -> list[str | None]:
    return [text_of(cell).strip() or None if cell else None for cell in cells]


def _extent(cells: Sequence[str | None]) -> int:
    return max(position for position, cell in enumerate(cells, 1) if cell)


def _named_cells(rows: Iterable[Row], header: Header, file: File, last_rows: deque[Row]) -> Iterator[Row]:
    names = header.names
    unnamed = [position for position, name in enumerate(names) if not name]
    for line, cells in rows:
        if len(cells) != len(names):
            raise _ragged(line, cells, header, file)
        if cells == names and len(file.fields) > 1:  # as where exports were joined. One word alone may be a value.
            file.warn("header again", f"{file.place(line)} repeats the header, and is left out.")
            continue
        if unnamed:
            for position in unnamed:
                if (cell := cells[position]) and not cell.isspace():
                    raise GaplessError(
                        f"{file.place(line)}, column {position + 1}: {shown(cell)} is in a column that "
                        f"has no name in {_described(header, file)}.",
                        hint=f"Name the column. {_SKIP_HINT}",
                    )
            cells = [cell for cell, name in zip(cells, names, strict=True) if name]
        last_rows.append((line, cells))
        yield line, cells


def _ragged(line: int, cells: Sequence[Cell], header: Header, file: File) -> GaplessError:
    where, footer_hint = f"goes on after column {file.fields[-1].name!r}", ""
    if len(cells) < _extent(header.names):
        where = f"ends before column {next(filter(None, header.names[len(cells) :]))!r}"
        footer_hint = "If it is a note or a total at the end, leave it out with --skip-footer. "
    split = f"Split at {file.delimiter!r}, its" if file.delimiter else "Its"
    return GaplessError(
        f"{file.place(line)}: the row {where}. {split} cells number {len(cells)}, "
        f"and those of {_described(header, file)} number {len(header.names)}.",
        hint="Mend the row, or name the right --delimiter, --quote or --escape. "
        + footer_hint
        + (_SKIP_HINT if header.line else "Give --header once for each column."),
    )


def _described(header: Header, file: File) -> str:
    return f"the header on {file.unit} {header.line}" if header.line else "--header"
