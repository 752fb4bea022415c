"""The cuts that this process knows of."""

import threading
from collections.abc import Collection, Iterable

from gapless.clock import SECOND
from gapless.store.interface import CutWriter
from gapless.store.model import Cut, SlowSpell

_MOST_KEPT = 8
_RENEWAL = 30 * SECOND  # after which a cut is recorded again though nothing changed, to show that a server is running
_NO_CUT = Cut(number=0, time=0, horizons={})


class CutHistory:
    """The newest cut, and each earlier one that was the last to have some tables together."""

    def __init__(self, tables: Collection[str]) -> None:
        self._tables = frozenset(tables)
        self._guard = threading.Lock()
        self.cuts: list[Cut] = []  # oldest first. The list is replaced, never changed, so any thread may read it.
        self.own: Cut | None = None  # of our last round. A later one, by another worker, may lack a table of ours.

    @property
    def newest(self) -> Cut:
        return self.cuts[-1] if self.cuts else _NO_CUT

    def add(self, cuts: Iterable[Cut]) -> None:
        with self._guard:
            if newer := [cut for cut in cuts if cut.number > self.newest.number]:
                self.cuts = self._worth_keeping([*self.cuts, *newer])

    def start_again(self, cuts: Iterable[Cut]) -> None:
        with self._guard:
            self.cuts, self.own = [], None
        self.add(cuts)

    def record(
        self, writer: CutWriter, time: int, horizons: dict[str, int], rescans: dict[str, str], last_slow: SlowSpell
    ) -> Cut:
        """Write a round's cut, unless the newest says the same. Once that has committed, `adopt` it."""
        newest = self.newest
        is_same = (newest.horizons, newest.rescans, newest.last_slow) == (horizons, rescans, last_slow)
        if is_same and abs(time - newest.time) < _RENEWAL:
            return newest
        cut = Cut(number=newest.number + 1, time=time, horizons=horizons, rescans=rescans, last_slow=last_slow)
        writer.add(cut, keep=[kept.number for kept in self._worth_keeping([*self.cuts, cut])])
        return cut

    def adopt(self, cut: Cut) -> None:
        self.add([cut])
        self.own = cut

    def since_own(self) -> list[Cut]:
        """Those of other workers, whose rounds began after our last one."""
        return [cut for cut in self.cuts if self.own and cut.number > self.own.number]

    def _worth_keeping(self, cuts: list[Cut]) -> list[Cut]:
        kept: list[Cut] = []
        for cut in reversed(cuts):
            tables = self._tables.intersection(cut.horizons)
            if not any(later.horizons.keys() >= tables for later in kept):
                kept.append(cut)
        # If there are too many, the oldest stays all the same: it is the likeliest to have every table.
        del kept[_MOST_KEPT - 1 : -1]
        return kept[::-1]

    def last_with(self, tables: Collection[str]) -> Cut | None:
        wanted, candidates = set(tables), [*self.cuts, *([self.own] if self.own else [])]
        for cut in sorted(candidates, key=lambda cut: -cut.number):
            if cut.horizons.keys() >= wanted:
                return cut
        return None
