"""Notices the rows that people put below a table: totals and notes."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise

from gapless.errors import GaplessError
from gapless.loading.formats.header import Line, filled, sort_of
from gapless.loading.parsing import Spelling
from gapless.loading.spool import Field, File, Row, text_of

FOOTER_ROWS = 8  # how many of the last rows to look at
_TOTAL = re.compile(
    r"\W*(?:grand |sub-?|gesamt|end|zwischen)?"
    r"(?:total(?:s|e|es|t)?|totaal|totaux|sum(?:me|ma|a)?|gesamt\w*|ergebnis|insgesamt|razem|итого|[合总總][計计])\b\W*",
    re.IGNORECASE,
)
_SPELLINGS = {mark: Spelling(decimal=mark, is_number=True) for mark in ".,"}
_Cells = Sequence[str | None]


def without_footer(rows: Iterable[Row], count: int) -> Iterator[Row]:
    held: deque[Row] = deque()
    for row in rows:
        held.append(row)
        if len(held) > count:
            yield held.popleft()


def check_for_footer(last_rows: Sequence[Line], file: File, skipped: int | None) -> None:
    """Such a row might be data, so only a setting leaves it out. If the signs of it are weak, it gets a warning."""
    for index, ((line_above, above), (line, cells)) in enumerate(pairwise(last_rows), 1):
        if not any(cells):
            continue
        below = [cells for _, cells in last_rows[index + 1 :]]
        is_set_apart = line > line_above + 1 and not any("\n" in cell for cell in above if cell)
        is_labelled = _has_label(cells) and not any(_TOTAL.match(cell) for cell in above if cell)
        if is_labelled:
            what, is_sure = "a row of totals", _is_plainly_total(cells, above) or _adds_up(cells, below, file)
        elif _is_unlike(cells, above) and _adds_up(cells, below, file):
            what, is_sure = "a row of totals", True
        elif is_set_apart and filled(cells) == 1 and filled(above) > 1:
            what, is_sure = "a note below the table", not sort_of(next(filter(None, cells)))
        elif not below and above[0] and not cells[0] and all(map(_is_number, filter(None, cells))):
            what, is_sure = "a row of totals", False
        else:
            continue
        message = f"{file.place(line)} looks like {what}"
        if not all(_has_label(each) or filled(each) < filled(above) for each in below):  # the table goes on
            file.warn(what, f"{message}, and is loaded like any other row. Export the file without it.")
            continue
        hint = f"To leave it out, pass --skip-footer {(skipped or 0) + 1 + len(below)}."
        if skipped is None:
            hint += " If it is a row like the others, pass --skip-footer 0."
            if is_sure:
                raise GaplessError(f"{message}.", hint)
        file.warn(what, f"{message}, and is loaded like any other row. {hint}")


def _has_label(cells: _Cells) -> bool:
    return bool(_TOTAL.match(next(filter(None, cells), "")))


def _is_number(cell: str | None) -> bool:
    return sort_of(cell) in ("number", "year")


def _is_plainly_total(cells: _Cells, above: _Cells) -> bool:
    """Unlike the row of a customer that is called Total Wine."""
    label = next(filter(None, cells))
    return filled(cells) < filled(above) or bool(_TOTAL.fullmatch(label) and any(map(_is_number, cells)))


def _is_unlike(cells: _Cells, above: _Cells) -> bool:
    """It lacks the first cell, or has a word there below an id or a date."""
    return bool(above[0]) and (not cells[0] or bool(sort_of(above[0]) and not sort_of(cells[0])))


def _adds_up(cells: _Cells, below: Sequence[_Cells], file: File) -> bool:
    """Whether one of the row's numbers is the sum of those above it, with either decimal mark."""
    rows_above = file.size - len(below) - 1
    for field, cell in zip(file.fields, cells, strict=True):
        for mark in ".," if cell and rows_above > 1 and _is_number(cell) else "":
            total = _number(cell, mark)
            if total and math.isclose(total, _sum(file, field, rows_above, mark), abs_tol=0.005):
                return True
    return False


def _sum(file: File, field: Field, rows: int, mark: str) -> float:
    return sum(_number(cell, mark) for cell in islice(chain.from_iterable(file.column(field)), rows))


def _number(cell: str | bytes | None, mark: str) -> float:
    with suppress(ValueError, OverflowError):
        return float(_SPELLINGS[mark].number(text_of(cell or "0", mark)))
    return 0
