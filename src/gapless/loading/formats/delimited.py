"""CSV, TSV and their kin.

These are split by the standard library and not by DuckDB, whose reader refuses mixed line endings and cannot say
which line a row came from once it has passed a blank line or a quoted line break.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from gapless.errors import GaplessError
from gapless.loading.formats.backslashes import hide_escapes, looks_escaped, unescaped, with_escapes_hidden
from gapless.loading.formats.grid import read_grid
from gapless.loading.formats.header import sort_of
from gapless.loading.formats.opening import MAX_TEXT, lines_of
from gapless.loading.kinds import fold
from gapless.loading.options import NO_DELIMITER, Options
from gapless.loading.spool import File, Row, shown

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
    # A database's dump encloses no cell, so it has no need to escape a quote.
    is_like_dump = options.escape == "backslash" and file.delimiter == "\t"
    if is_like_dump and not trusts_quotes and not any('\\"' in line.replace("\\\\", "") for line in sample):
        options = replace(options, quote="none")
    read_grid(_rows(chain(sample, lines), file, file.delimiter, options, trusts_quotes=trusts_quotes), file, options)


def _reader(lines: Iterable[str], delimiter: str, options: Options) -> Any:
    quote = _quote(options)
    return csv.reader(
        with_escapes_hidden(lines) if options.escape == "backslash" else lines,
        delimiter=delimiter,
        quotechar=quote,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=quote is not None and " " not in (delimiter, quote),
        strict=True,
    )


def _quote(options: Options) -> str | None:
    return None if options.quote == "none" else options.quote or '"'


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
    written: list[str] = []  # the lines of the row that is being read

    def noted() -> Iterator[str]:
        for each in lines:
            written.append(each)
            yield each

    line, quote, has_escapes = (options.skip or 0) + 1, _quote(options), options.escape == "backslash"
    try:
        for row in _reader(noted(), delimiter, options):
            text = "".join(written)
            if len(written) > 1 and not trusts_quotes:
                _check_for_swallowed_rows(row, line, line + len(written) - 1, file, delimiter)
            cells = _unpadded(row, text, delimiter, quote, has_escapes)
            if "\\" in text and has_escapes:
                cells = list(map(unescaped, cells))
            elif "\\" in text and not options.escape:
                _warn_of_escapes(cells, line, file, delimiter, options)
            yield line, cells
            line += len(written)
            written.clear()
    except csv.Error as error:
        if "limit" in str(error):
            reason = f"a cell runs past the limit of {MAX_TEXT:,} characters"
        elif "end of data" in str(error):
            reason = "a quote opens and never closes"
        else:
            reason = "a quoted cell goes on after its closing quote"
        hint = (
            "If the file's quotes are ordinary text, pass --quote none. Otherwise check that it is whole, "
            f"that a quote inside quotes is doubled, and that {delimiter!r} is its --delimiter."
        )
        if not has_escapes and any(f"\\{quote}" in each for each in written):
            hint = f"If a backslash escapes a quote, pass --escape backslash. {hint}"
        raise GaplessError(f"{file.place(line)}: {reason}.", hint) from None


def _unpadded(row: list[str], text: str, delimiter: str, quote: str | None, has_escapes: bool) -> list[str | None]:
    """Spaces around a cell go, unless they are inside its quotes or a database wrote them."""
    if has_escapes and not quote:
        return [cell or None for cell in row]
    cells = [cell.strip() or None for cell in row]
    if not quote or quote not in text or cells == row or "".join(filter(None, cells)) == "".join(row):
        return cells
    # The reader does not say which cells had quotes, so each is found in the text.
    text, position = hide_escapes(text) if has_escapes else text, 0
    for number, cell in enumerate(row):
        while " " not in (delimiter, quote) and text.startswith(" ", position):
            position += 1
        if text.startswith(quote, position):
            cells[number] = cell or None
            position += 2 + cell.count(quote)
        position += len(cell) + len(delimiter)
    return cells


def _warn_of_escapes(cells: list[str | None], line: int, file: File, delimiter: str, options: Options) -> None:
    for cell in cells:
        if cell and cell not in options.nulls and looks_escaped(cell, delimiter):
            file.warn(
                "escapes",
                f"{file.place(line)}: {shown(cell)} looks escaped, as in a database's dump. To read it so, pass "
                "--escape backslash. If backslashes are ordinary text, confirm that with --escape none.",
            )


def _check_for_swallowed_rows(row: list[str], line: int, last_line: int, file: File, delimiter: str) -> None:
    """A stray quote, and another some lines on, make one cell of all that is between them.

    The sign of that is that each of the lines would be a whole row if the quotes were text.
    """
    number = next((number for number, cell in enumerate(row) if "\n" in cell or "\r" in cell), None)
    if number is None:  # the line breaks are escaped
        return
    first, *between, last = (piece.split(delimiter) for piece in re.split(r"\r\n|\r|\n", row[number]))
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
