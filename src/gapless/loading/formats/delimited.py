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
from typing import Any, NamedTuple

from gapless.errors import GaplessError
from gapless.loading.formats.grid import read_grid
from gapless.loading.formats.header import sort_of
from gapless.loading.formats.opening import MAX_TEXT, lines_of
from gapless.loading.kinds import fold
from gapless.loading.options import NO_DELIMITER, Options
from gapless.loading.spool import File, Row

_DELIMITERS = "\t;,|"  # on a tie, the earlier wins
_SAMPLE_LINES = 200


class _Fit(NamedTuple):
    """How well a delimiter suits the first lines. The greater is the better."""

    rows: int  # that it splits alike
    width: int  # of those rows


def read_delimited(path: Path, file: File, options: Options) -> None:
    options.refuse("a CSV file", "sheet")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT))
    lines = islice(lines_of(path, file, options), options.skip, None)
    sample = list(islice(lines, _SAMPLE_LINES))
    file.delimiter = options.delimiter or _find_delimiter(sample, file, options)
    # A program that quotes even the header means its quotes.
    trusts_quotes = options.quote is not None or any(line.startswith('"') for line in sample[:1])
    read_grid(_rows(chain(sample, lines), file, file.delimiter, options, trusts_quotes=trusts_quotes), file, options)


def _reader(lines: Iterable[str], delimiter: str, options: Options) -> Any:
    quote = None if options.quote == "none" else options.quote or '"'
    return csv.reader(
        lines,
        delimiter=delimiter,
        quotechar=quote,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=" " not in (delimiter, quote),
        strict=True,
    )


def _find_delimiter(sample: list[str], file: File, options: Options) -> str:
    def fit(delimiter: str) -> _Fit:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):  # a wrong delimiter, or a fault that the real reading will report
            for row in _reader(sample, delimiter, options):
                widths[len(row)] += 1
        if options.header and widths[len(options.header)]:
            return _Fit(_SAMPLE_LINES + widths[len(options.header)], len(options.header))
        split = (_Fit(rows, width) for width, rows in widths.items() if width > 1)
        return max(split, default=_Fit(0, int(delimiter == ",")))

    if not options.header and len(file.known_names) == 1 and sample and fold(sample[0]) in file.known_names:
        return NO_DELIMITER
    fits = {each: fit(each) for each in _DELIMITERS if each != options.quote}
    best = max(fits, key=fits.__getitem__)
    rivals = [each for each in fits if each != best and fits[each].rows == fits[best].rows]
    if rivals and fits[best].rows and best != "\t":  # few values hold a tab
        file.warn(
            "delimiter",
            f"{file.name} is split at {best!r}, though {rivals[0]!r} would split its lines as evenly. "
            "Name the right one with --delimiter.",
        )
    return best


def _rows(lines: Iterable[str], file: File, delimiter: str, options: Options, *, trusts_quotes: bool) -> Iterator[Row]:
    reader = _reader(lines, delimiter, options)
    line = first = (options.skip or 0) + 1
    try:
        for row in reader:
            following = first + reader.line_num
            if following > line + 1 and not trusts_quotes:
                _check_for_swallowed_rows(row, line, following - 1, file, delimiter)
            yield line, [cell.strip() or None for cell in row]
            line = following
    except csv.Error as error:
        if "limit" in str(error):
            reason = f"a cell runs past the limit of {MAX_TEXT:,} characters"
        elif "end of data" in str(error):
            reason = "a quote opens and never closes"
        else:
            reason = "a quoted cell goes on after its closing quote"
        raise GaplessError(
            f"{file.place(line)}: {reason}.",
            hint="If the file's quotes are ordinary text, pass --quote none. Otherwise check that it is whole, "
            f"that a quote inside quotes is doubled, and that {delimiter!r} is its --delimiter.",
        ) from None


def _check_for_swallowed_rows(row: list[str], line: int, last_line: int, file: File, delimiter: str) -> None:
    """A stray quote, and another some lines on, make one cell of all that is between them.

    The sign of that is that each of the lines would be a whole row if the quotes were text.
    """
    number, cell = next((number, cell) for number, cell in enumerate(row) if "\n" in cell or "\r" in cell)
    first, *between, last = (piece.split(delimiter) for piece in re.split(r"\r\n|\r|\n", cell))
    first, last = [*row[:number], *first], [*last, *row[number + 1 :]]
    if any(len(cells) != len(row) for cells in (first, *between, last) if cells != [""]):
        return
    message = (
        f"{file.place(line)}: a quote opens here and closes on line {last_line}, which makes one row of lines that "
        "each look like a row."
    )
    hint = "If the quotes are ordinary text, pass --quote none. If they enclose one cell, pass --quote '\"'."
    has_like_values = any(sort_of(a.strip()) and sort_of(b.strip()) for a, b in zip(first, last, strict=False))
    if has_like_values or delimiter == "\t":
        raise GaplessError(message, hint)
    file.warn("stray quote", f"{message} {hint}")
