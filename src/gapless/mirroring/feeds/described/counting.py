"""Finding deletions that a server never lists, by comparing its counts with the copy's.

Up to the edge the copy has every row that the server has. So equal counts prove equal sets, and where they differ, to
halve the stretch of time again and again finds one deletion among 100,000 rows in a dozen requests.
"""

import math
from collections.abc import Iterator

from gapless.mirroring.feeds.described.windows import Timeline, Window
from gapless.mirroring.held import ByTime

MOST_KEYS = 50_000  # in memory at once. Beyond that a whole read does the work, in the destination.

EVER = 1e12  # seconds, either side of 1970
_INSTANT = 1e-5  # of a second


class Counts:
    def __init__(self, timeline: Timeline, copy: ByTime, until_includes: bool | None) -> None:
        self._timeline, self._copy, self.until_includes = timeline, copy, until_includes
        self._page_size = 1

    def surplus(self, until: int) -> int:
        """How many more rows the copy has than the server, up to this time."""
        if self.until_includes is None and self._copy.count(until - _INSTANT, until + _INSTANT):
            self.until_includes = self._try_until(until)
        answer = self._timeline.ask(None, until)
        self._page_size = max(self._page_size, len(answer.entries))
        return self._copy.count(-EVER, self._bound(until)) - (answer.total or 0)

    def _bound(self, until: int | None) -> float:
        return -EVER if until is None else until + (-_INSTANT if self.until_includes is False else _INSTANT)

    def _try_until(self, second: int) -> bool | None:
        """Whether `until` includes its own time. None if the server no longer has a row there to show it."""
        for until, includes in ((second, True), (second + 1, False)):
            window = Window(self._timeline, second - 1, until)
            if any(time == second for answer in window for _, time in self._timeline.times(answer)):
                return includes
            if not window.is_complete:
                break
        return None

    def uneven_stretches(self, edge: int, surplus: int) -> Iterator[tuple[int | None, int]]:
        """Those whose counts differ, each so short that to read it is cheaper than to halve it."""
        surplus_at: dict[int | None, int] = {None: 0, edge: surplus}
        stretches: list[tuple[int | None, int]] = [(None, edge)]
        while stretches:
            low, high = stretches.pop()
            if not (difference := abs(surplus_at[high] - surplus_at[low])):
                continue
            bounds = self._bound(low), self._bound(high)
            held = self._copy.count(*bounds)
            if held <= min(2 * difference * self._page_size, MOST_KEYS // 2) or low == high - 1:
                yield low, high
                continue
            middle = min(math.floor(self._copy.time_at(held // 2, *bounds) or 0), high - 1)
            middle = middle if low is None else max(middle, low + 1)
            surplus_at[middle] = self.surplus(middle)
            stretches += [(middle, high), (low, middle)]
