"""CSV, TSV and their kin.

These are split by the standard library and not by DuckDB, whose reader refuses mixed line endings and cannot say
which line a row came from once it has passed a blank line or a quoted line break.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from gapless.errors import GaplessError
from gapless.loading.formats.grid import read_grid
from gapless.loading.formats.opening import MAX_TEXT, lines_of
from gapless.loading.options import Options
from gapless.loading.spool import Row, Sheet

_DELIMITERS = "\t;,|"  # on a tie, the earlier wins
_SAMPLE_LINES = 200
_DECIMAL_COMMA = re.compile(r"-?[0-9][0-9. ]*,[0-9]{1,2}")


def read_delimited(path: Path, sheet: Sheet, options: Options) -> None:
    options.refuse("a CSV file", "sheet")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT))
    lines = islice(lines_of(path, sheet, options), options.skip, None)
    sample = list(islice(lines, _SAMPLE_LINES))
    delimiter = sheet.delimiter = options.delimiter or max(_DELIMITERS, key=lambda each: _fit(sample, each))
    # Spreadsheets separate with semicolons where the comma is taken as the decimal mark.
    sheet.decimal_commas_likely = delimiter == ";" or any(
        _DECIMAL_COMMA.fullmatch(cell) for row in _split(sample, delimiter) for cell in row
    )
    read_grid(_rows(chain(sample, lines), delimiter, options.skip or 0, sheet), sheet, options)


def _split(sample: list[str], delimiter: str) -> Iterator[list[str]]:
    with suppress(csv.Error):  # a wrong delimiter, or a fault that the real reading will report
        yield from csv.reader(sample, delimiter=delimiter, skipinitialspace=True, strict=True)


def _fit(sample: list[str], delimiter: str) -> tuple[int, int]:
    """How well a delimiter explains the sample: how many rows it splits alike, and into how many cells."""
    widths = Counter(len(row) for row in _split(sample, delimiter) if len(row) > 1)
    return max(((rows, width) for width, rows in widths.items()), default=(0, int(delimiter == ",")))


def _rows(lines: Iterable[str], delimiter: str, skipped: int, sheet: Sheet) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True)
    line = skipped + 1
    try:
        for row in reader:
            yield line, [cell.strip() or None for cell in row]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):
            reason = f"a cell runs past the limit of {MAX_TEXT:,} characters"
        elif "end of data" in str(error):
            reason = "a quote opens and never closes"
        else:
            reason = "a quoted cell goes on after its closing quote"
        raise GaplessError(
            f"{sheet.place(line)}: {reason}.",
            hint=f'Check that the file is whole, that a quote inside quotes is written "", and that {delimiter!r} '
            "is its --delimiter.",
        ) from None
