"""A table's first read commits in parts, so that a crash does not send it back to the start.

The table is not served until the last part. Until then its state holds another one, as `unfinished`: what the state
would be if the rows so far were all that the table had.

A read that goes on skips about as many rows as the store has, and then takes the queue, which mends those that have
changed meanwhile. Every stored row is then right. But the source need not list its rows in the same order twice, so
some may be missing. The counts tell, and a rescan is the remedy.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from msgspec.structs import replace

from gapless.clock import HOUR, micros
from gapless.sequencer.passes.publishing import Publisher
from gapless.source.interface import Batch, RowError, TableSnapshot
from gapless.store.interface import PassRunningError, Store, Writer
from gapless.store.model import State, Unfinished

SHORTEST_PART = 1.0  # seconds. A later part takes a tenth of the time so far, since each commit costs a flush.
_READ_AGAIN = 0.05  # the share of the stored rows that are not skipped, since writes move rows about


class TableLock(ExitStack):
    """The lock of a pass that runs alone. Leaving it commits."""

    def __init__(self, store: Store, table: str, wait: float) -> None:
        super().__init__()
        self._store = store
        self._table = table
        self.writer = self._take(wait)
        self.stored = self.writer.state
        if self.stored.unfinished:
            self.writer.state = self.stored.unfinished.state

    def _take(self, wait: float) -> Writer:
        deadline = time.monotonic() + wait
        while True:
            writer = self.enter_context(self._store.write(self._table, wait))
            unfinished = writer.state.unfinished
            if not (unfinished and 0 < unfinished.reserved - self._store.now() < HOUR):
                return writer
            self.close()  # another process is between two parts
            if time.monotonic() > deadline:
                raise PassRunningError(self._table)
            time.sleep(0.05)

    def commit_part(self, state: State, seconds: float) -> None:
        """A commit lets go of the lock. So this reserves it, for as long as a part of so many seconds may take."""
        unfinished = Unfinished(state, reserved=self._store.now() + micros(1 + seconds / 2))
        self.writer.save(replace(self.stored, unfinished=unfinished, horizon=state.horizon, fault=None, missing=False))
        self.close()
        self.writer = self.enter_context(self._store.write(self._table, wait=5))
        if self.writer.state.unfinished != unfinished:
            raise PassRunningError(self._table)
        self.writer.state = state


class FirstRead:
    def __init__(self, lock: TableLock, snapshot: TableSnapshot, publisher: Callable[[Writer], Publisher]) -> None:
        """If the lock has found an unfinished read, the snapshot's queue must cover the time since."""
        self._lock = lock
        self._publisher = publisher
        self._earlier = lock.stored.unfinished
        self._rows = int(self._earlier.state.rows * (1 - _READ_AGAIN)) if self._earlier else 0  # listed or skipped
        self._batches = snapshot.all_rows(skip=self._rows)
        self._has_more = True
        self._has_failed = False

    def run(self) -> bool:
        """Leaves the state to save in the lock's writer. Returns whether that has every row of the source."""
        lock, began, skipped = self._lock, time.monotonic(), self._rows
        while self._has_more:
            seconds = max(SHORTEST_PART, (time.monotonic() - began) / 10)
            part = self._part(time.monotonic() + seconds)
            state = self._publisher(lock.writer).add(part, has_ended=lambda: not (self._has_more or self._earlier))
            if self._earlier:  # its queue is still to be read
                state = replace(state, bookmark=self._earlier.state.bookmark)
            if self._has_more:
                lock.commit_part(state, seconds)
        lock.writer.state = state
        if self._earlier:
            lock.writer.state = self._publisher(lock.writer).publish(rescan=False)
        is_counted = self._rows > skipped or not skipped  # if all were skipped, there may have been fewer
        return is_counted and not self._has_failed and lock.writer.state.rows == self._rows

    def _part(self, deadline: float) -> Iterator[Batch]:
        try:
            for batch in self._batches:
                self._rows += len(batch.bodies)
                yield batch
                if time.monotonic() >= deadline:
                    return
        except RowError:  # the rescan will find out which row that was
            self._has_failed = True
        self._has_more = False
