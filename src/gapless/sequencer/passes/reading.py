"""The ways in which a pass reads rows from a snapshot, and gives them to its diff.

One row can make a whole query fail, as when a field divides by zero. A read then lists its rows' keys, which cannot
fail, and looks them up in ever smaller groups until it has found that row.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from gapless.sequencer.passes.bad_rows import BadRows
from gapless.sequencer.passes.bodies import Bodies
from gapless.sequencer.passes.diff import Diff
from gapless.sequencer.passes.scratch import Scratch
from gapless.source.interface import Batch, OddKeyError, RowError, TableSnapshot

T = TypeVar("T")


class Reader:
    """Its `keys` are key-only bodies."""

    def __init__(
        self,
        snapshot: TableSnapshot,
        bodies: Bodies,
        scratch: Scratch,
        bad_rows: BadRows,
        diff: Diff,
        check_stopped: Callable[[], None],
    ) -> None:
        self.snapshot = snapshot
        self.bodies = bodies
        self.bad_rows = bad_rows
        self.diff = diff
        self.scratch = scratch
        self._check_stopped = check_stopped

    def unless_stopped(self, batches: Iterable[T]) -> Iterator[T]:
        for batch in batches:
            self._check_stopped()
            yield batch

    def all_rows(self, *, may_repeat: bool = False) -> None:
        """`may_repeat` says that some have been put already."""
        self.bad_rows.drop_unmet()
        self._put(self.snapshot, lambda one: (batch._replace(may_repeat=may_repeat) for batch in one.all_rows()))

    def queued_rows(self, snapshot: TableSnapshot) -> None:
        """From our snapshot, or from one that is narrowed to a part of its queue."""
        self._put(snapshot, lambda one: one.queued_rows())
        # A source may leave keys out by counting the rows that it gave, and a bad row may have come twice.
        for keys in self.unless_stopped((snapshot.bare() if self.bad_rows.refused else snapshot).queued_keys()):
            self.diff.delete_unseen(keys)

    def _put(self, snapshot: TableSnapshot, read: Callable[[TableSnapshot], Iterator[Batch]]) -> None:
        again: list[bytes] = []  # listed rows that a join has led to. It may have passed over another with their key.
        try:
            for batch in self.unless_stopped(read(snapshot)):
                if batch.may_repeat and self.bad_rows.has_unmet:
                    batch = self._without_listed(batch, again)
                if batch.bodies:
                    self.diff.put(batch)
            if again:
                self.look_up(list(dict.fromkeys(again)))
        except RowError as error:
            if not self.snapshot.layout.key:
                raise
            try:
                listed = map(self._keys_in, self.unless_stopped(read(snapshot.bare())))
                for keys in self.scratch.set_aside(listed):
                    self.look_up(keys)
            except OddKeyError:
                raise error from None

    def _without_listed(self, batch: Batch, keys: list[bytes]) -> Batch:
        """Their keys are added to `keys`."""
        stored, _ = self.bodies.read(batch.bodies)
        listed = set(self.bad_rows.among(filter(None, stored)))
        keys += map(self.bodies.of_key, sorted(listed))
        return batch.only([key not in listed for key in stored])

    def _keys_in(self, bare: Batch) -> list[bytes]:
        """No look-up can find a row whose key is null, so the diff hears of those here."""
        stored, _ = self.bodies.read(bare.bodies)
        if b"" in stored:
            self.diff.put(bare.only([not key for key in stored]))
        return bare.only(stored).bodies

    def look_up(self, keys: list[bytes]) -> None:
        """Put the rows that have these keys."""
        try:
            for batch in self.unless_stopped(self.snapshot.rows_with(keys) if keys else ()):
                self.diff.put(batch._replace(may_repeat=True))
        except RowError as error:
            if len(keys) > 1:
                self.look_up(keys[: len(keys) // 2])
                self.look_up(keys[len(keys) // 2 :])
                return
            self._refuse(keys, error)

    def _refuse(self, keys: list[bytes], error: RowError) -> None:
        """For a row that cannot be read, though its readers perhaps can."""
        try:
            found, when_fails = list(self.snapshot.with_deleted(content=False).rows_with(keys)), False
        except RowError:
            found, when_fails = list(self.snapshot.bare().rows_with(keys)), True
        for bare in found:
            self.diff.refuse(bare, error, when_fails=when_fails)

    def delete_missing(self, keys: list[bytes]) -> None:
        """Of these stored keys, which are not bodies, delete those that the source no longer has."""
        wanted = {key: self.bodies.of_key(key) for key in keys}
        try:
            for key in self.bodies.read(self.snapshot.live_keys([*wanted.values()]))[0]:
                wanted.pop(key, None)
        except RowError:
            self.look_up([*wanted.values()])
        self.diff.delete_unseen([*wanted.values()])

    def keep_survivors(self, stored_rows: int) -> bool:
        """Returns whether rows may have gone with no trigger firing. If so, the diff now knows all the others."""
        unstored = self.bad_rows.unstored()
        try:
            return self._keep(self.snapshot.surviving_keys(sys.maxsize if unstored is None else stored_rows + unstored))
        except RowError:
            return self._keep(batch.bodies for batch in self.snapshot.bare().all_rows())

    def _keep(self, surviving: Iterable[list[bytes]] | None) -> bool:
        for keys in self.unless_stopped(surviving or ()):
            self.diff.keep(keys)
        return surviving is not None
