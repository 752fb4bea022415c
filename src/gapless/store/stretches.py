"""The quick way to read most of a large page, for either store.

A large pass leaves live rows under consecutive stamps, and all those of one second close alike. To join them by that
closing is much faster than to frame each. So a page starts with such a stretch, and the plain way reads the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from gapless.store.model import Frame, Page, Selection, State

_WORTHWHILE = 2000  # rows in a page


class Stretch(NamedTuple):
    """It ends before the next tombstone, the next second and the run's last stamp, and leaves room in the page."""

    parts: list[bytes]  # together, the rows, each followed by a comma
    rows: int
    upto: int  # a stamp


def may_stretch(state: State, selection: Selection, frame: Frame, limit: int) -> bool:
    whole_table = selection == Selection()
    return whole_table and not frame.opening and limit >= _WORTHWHILE and not state.may_overfill(limit)


def completed(stretch: Stretch | None, read: Callable[[int, int], Page], after: int, limit: int) -> Page:
    """The page that `read(after, limit)` would give."""
    # If nothing follows, which is rare, only the plain way knows which row is the page's last.
    if stretch and (rest := read(stretch.upto, limit - stretch.rows)).count:
        return replace(rest, rows=b"".join((*stretch.parts, rest.rows)), count=stretch.rows + rest.count)
    return read(after, limit)
