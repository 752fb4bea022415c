"""Finds the header among the first rows of a grid, and notices when there is none."""

import re
from collections.abc import Sequence
from statistics import median_high

from gapless.errors import GaplessError
from gapless.loading.amounts import split_amount
from gapless.loading.kinds import fold
from gapless.loading.parsing import MISSING
from gapless.loading.spool import File, shown

Line = tuple[int, Sequence[str | None]]  # a row with all its cells as text

_SORTS = re.compile(
    r"(?P<year>(?:19|20)[0-9]{2})"
    r"|(?P<time>[0-9]{1,4}[-/. ](?:[0-9]{1,2}|[A-Za-z]{3,9})[-/. ][0-9]{2,4}(?:[T, ].*)?|[0-9]{1,2}:[0-9]{2}.*"
    r"|[A-Za-z]{3,9}\.? [0-9]{1,2},? [0-9]{4}(?:[, ].*)?)"
    r"|(?P<number>[^\w\s#<>]{0,2} ?[0-9][0-9.,' ]*[^\w\s]{0,2})"
    r"|(?P<boolean>true|false)"
    r"|(?P<address>[^\s@]+@[^\s@.]+\.[^\s@]+|https?://\S+|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"-?[0-9][0-9.,:/ TZ-]*")
_NO_HEADER = "If the file has no header, name each column with --header."
_ONE_COLUMN = "If the file has one column, pass --delimiter none."


def sort_of(cell: str | None) -> str | None:
    """What sort of value a cell looks like, or None if it could as well be a name."""
    if not cell or len(cell) >= 100:
        return None
    if found := _SORTS.fullmatch(cell):
        return found.lastgroup
    return "number" if split_amount(cell) else None


def filled(cells: Sequence[object]) -> int:
    return sum(map(bool, cells))


def find_header(sample: Sequence[Line], file: File) -> int:
    """The first row that is over half as full as the table's rows, unless a better one follows."""
    width = median_high(filled(cells) for _, cells in sample[len(sample) // 2 :])
    start = next(index for index, (_, cells) in enumerate(sample) if 2 * filled(cells) > width)
    better = next((index for index in range(start + 1, len(sample)) if filled(sample[index][1]) >= width), None)
    if better is not None and _outranks(sample, better, start, width):
        start = better
    line, header = sample[start]
    # What looks like a title may be the header of a single column, whose values hold the delimiter.
    may_be_one_column = bool(start and file.delimiter) and all(len(cells) == 1 for _, cells in sample[:start])
    other_reading = f" {_ONE_COLUMN}" if may_be_one_column else ""
    if not file.known_names.issuperset(fold(name) for name in header if name):
        _check_is_names(sample[start], sample[start + 1 :], file, other_reading)
        # A program that writes one column of CSV puts quotes around commas, but not around the other delimiters.
        if may_be_one_column and file.delimiter != "," and not _stands_out(sample, start):
            raise GaplessError(
                f"{file.place(sample[0][0])} has no {file.delimiter!r}, unlike line {line}. It may be a title, or "
                "the header of the only column.",
                hint=f"If it is a title, pass --skip {line - 1}. {_ONE_COLUMN}",
            )
    if start:
        file.warn(
            "title",
            f"{file.place(line)} is taken as the header, and what is above it is left out. "
            f"Confirm that with --skip {line - 1}.{other_reading}",
        )
    return start


def _outranks(sample: Sequence[Line], index: int, first: int, width: int) -> bool:
    """A title with a comma in it can pass for a header. Any one sign of that may be chance, so it takes two."""
    cells = sample[index][1]
    if _has_digits(cells) or any(cell.lower() in MISSING for cell in cells if cell):
        return False
    is_fuller = filled(sample[first][1]) < width
    signs = is_fuller + _follows_a_blank(sample, index) + _precedes_data(sample, index)
    return (is_fuller or index == first + 1) and signs >= 2


def _stands_out(sample: Sequence[Line], index: int) -> bool:
    return _follows_a_blank(sample, index) or _precedes_data(sample, index)


def _follows_a_blank(sample: Sequence[Line], index: int) -> bool:
    return sample[index][0] > sample[index - 1][0] + 1


def _precedes_data(sample: Sequence[Line], index: int) -> bool:
    return any(_has_digits(below) for _, below in sample[index + 1 : index + 2])


def _has_digits(cells: Sequence[str | None]) -> bool:
    return any(_DIGITS.fullmatch(cell) for cell in cells if cell)


def _check_is_names(header: Line, body: Sequence[Line], file: File, other_reading: str) -> None:
    """A name that looks like the values below it is refused. One that only might be a value gets a warning."""
    line, names = header
    first = next(filter(None, names))
    for number, name in enumerate(names):
        if not name:
            continue
        below = [cells[number] for _, cells in body if number < len(cells) and cells[number] and cells != names]
        sort = sort_of(name)
        # Years often head columns of other numbers, but another number never heads a column of years.
        alike = sum(sort_of(cell) in ((sort, "year") if sort == "number" else (sort,)) for cell in below) if sort else 0
        if (name == first and _DIGITS.fullmatch(name)) or (sort and 2 * alike >= len(below)):
            raise GaplessError(
                f"{file.place(line)}: expected the names of the columns, but found {shown(name)}.",
                hint=f"{_NO_HEADER} Otherwise give the number of lines above the header with --skip (0 for none)."
                + other_reading,
            )
        if sort or name in below or _is_code_like(name, below):
            file.warn(
                "header",
                f"{file.place(line)} is taken as the header, though {shown(name)} looks like a value. "
                f"Confirm that with --skip {line - 1}. {_NO_HEADER}",
            )
    if first.startswith(("# ", "//")):
        file.warn(
            "comment",
            f"{file.place(line)} is taken as the header, though it looks like a comment. "
            f"Confirm that with --skip {line - 1}, or give the number of lines above the header.",
        )


def _is_code_like(name: str, below: Sequence[str | None]) -> bool:
    """Whether it has digits, and the same pattern of them as most of the values: A-17 above B-22."""

    def pattern(text: str) -> str:
        return re.sub(r"[0-9]+", "9", re.sub(r"[^\W0-9_]", "a", text[:100]))

    return "9" in pattern(name) and 2 * sum(pattern(cell) == pattern(name) for cell in below if cell) > len(below)
