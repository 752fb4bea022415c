"""The instants at which clients are reading runs of several pages. Pruning keeps the versions that those show.

The server holds no cursor, and a client may ask for any page again, so a run counts as open for `snapshot_ttl`. Each is
noted in the store as the second of its horizon, whatever its table. That bounds the notes, and the writes, to about one
for each second.

A lost note gives no wrong answer: a table's state says which instants pruning has spoiled (`State.is_whole_at`).
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from gapless.clock import SECOND, micros
from gapless.store.interface import Store

_KIND = "open runs"
_PATIENCE = 0.25  # seconds for which an answer waits for its note


class Period(NamedTuple):
    """The horizons from one to another, both included."""

    first: int
    last: int


class OpenRuns:
    def __init__(self, store: Store, snapshot_ttl: float) -> None:
        self._store = store
        self._ttl = micros(snapshot_ttl)
        self._writing = ThreadPoolExecutor(1, "gapless runs")
        self._noted: tuple[int, frozenset[int]] = 0, frozenset()  # the clock's second, and what was noted during it

    def note(self, horizons: Iterable[int]) -> None:
        """Call it before a client gets the first cursor of a run at these horizons. It may block briefly."""
        now = self._store.now() // SECOND
        then, noted = self._noted
        noted = noted if then == now else frozenset()
        if new := {horizon // SECOND for horizon in horizons} - noted:
            self._noted = now, noted | new
            began = b"%d" % ((now + 1) * SECOND)
            written = self._writing.submit(self._store.notes.put, _KIND, {str(second): began for second in new})
            wait([written], _PATIENCE)  # a store that is full or locked must not stop reads

    def periods(self) -> list[Period]:
        """The horizons that runs may still read at. It also forgets the runs that are over."""
        notes, now = self._store.notes, self._store.now()
        began = {name: int(time) for name, time in notes.get(_KIND).items() if name.isdigit()}  # 0.2 left one other
        if ahead := [name for name, time in began.items() if time > now + 2 * SECOND]:  # the clock has been set back
            notes.put(_KIND, dict.fromkeys(ahead, b"%d" % now))
        if over := {name for name, time in began.items() if now - time > self._ttl + SECOND}:
            notes.remove(_KIND, sorted(over))
        return [Period(int(name) * SECOND, (int(name) + 1) * SECOND - 1) for name in began.keys() - over]

    def close(self) -> None:
        self._writing.shutdown(wait=False, cancel_futures=True)
