"""The cuts that this process knows of. Any thread may ask."""

import threading
from collections.abc import Collection, Iterable

from gapless.store.model import Cut, Poll, State

_MOST_KEPT = 16


class CutHistory:
    """The newest cut, and each earlier one that is the last to have some of these tables together."""

    def __init__(self, tables: Collection[str]) -> None:
        self.tables = frozenset(tables)
        self._guard = threading.Lock()
        self.cuts: list[Cut] = []  # the newest instant first. The list is replaced, never changed.
        self.last = Cut(number=0, time=0, horizons={})  # to have been recorded, which may be of an earlier round

    def add(self, cuts: Iterable[Cut]) -> None:
        with self._guard:
            if newer := [cut for cut in cuts if cut.number > self.last.number]:
                self.cuts, self.last = self.worth_keeping(newer), newer[-1]

    def start_again(self, cuts: Iterable[Cut]) -> None:
        with self._guard:
            self.cuts, self.last = [], Cut(number=0, time=0, horizons={})
        self.add(cuts)

    def worth_keeping(self, newer: list[Cut]) -> list[Cut]:
        """A late round's cut stays too, since it is about to gain tables."""
        kept: list[Cut] = []
        for cut in sorted([*self.cuts, *newer], key=lambda cut: (cut.round, cut.number), reverse=True):
            tables = self.tables.intersection(cut.horizons)
            is_growing = cut.round in newer[-1].late and not (kept and kept[-1].round == cut.round)
            if is_growing or not any(later.horizons.keys() >= tables for later in kept):
                kept.append(cut)
        del kept[_MOST_KEPT - 1 : -1]  # the oldest is the likeliest to have every table
        return kept

    @property
    def poll(self) -> Poll | None:
        """The last that any worker has begun."""
        return max((cut.poll for cut in self.cuts if cut.poll), default=None)

    def is_as_polled(self, table: str, state: State) -> bool:
        """Whether a table holds just what the last poll found. A pass alone may have seen more since."""
        cut, last = self.newest_with([table]), self.poll
        if not (cut and cut.poll and last and cut.poll.round == last.round):
            return False
        return cut.horizons[table] >= max(state.changed, state.renewed)

    def newest_with(self, tables: Collection[str]) -> Cut | None:
        wanted = set(tables)
        return next((cut for cut in self.cuts if cut.horizons.keys() >= wanted), None)
