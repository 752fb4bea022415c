"""Notices the rows that people put below a table: totals and notes."""

import re
from collections.abc import Sequence
from itertools import pairwise

from gapless.loading.formats.header import Line, filled, sort_of
from gapless.loading.spool import File

FOOTER_ROWS = 6  # how many of the last rows to look at
_TOTAL = re.compile(
    r"\W*(?:grand |sub-?|gesamt|end|zwischen)?"
    r"(?:total(?:s|e|es|t)?|totaal|totaux|sum(?:me|ma|a)?|gesamt\w*|ergebnis|insgesamt|razem|итого|[合总總][計计])\b",
    re.IGNORECASE,
)


def warn_of_footer(last_rows: Sequence[Line], file: File) -> None:
    """Such a row is not left out, since it might be data."""
    for (line_above, above), (line, cells) in pairwise(last_rows):
        is_set_apart = line > line_above + 1 and not any("\n" in cell for cell in above if cell)
        if _is_labelled_total(cells, above) or (line == last_rows[-1][0] and _is_bare_total(cells, above)):
            what = "a row of totals"
        elif is_set_apart and filled(cells) == 1 and filled(above) > 1:
            what = "a note below the table"
        else:
            continue
        message = f"{file.place(line)} looks like {what}, and is loaded like any other row. Export the file without it."
        file.warn(what, message)


def _is_labelled_total(cells: Sequence[str | None], above: Sequence[str | None]) -> bool:
    label = next(filter(None, cells))
    return bool(_TOTAL.match(label)) and not any(_TOTAL.match(cell) for cell in above if cell)


def _is_bare_total(cells: Sequence[str | None], above: Sequence[str | None]) -> bool:
    """It lacks the first cell, and holds nothing but numbers."""
    return bool(above[0]) and not cells[0] and all(sort_of(cell) in ("number", "year") for cell in cells if cell)
