"""A pass: take the table's lock, take a snapshot of the source, publish what differs, then let the queue go."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

from msgspec.structs import replace

from gapless.clock import DAY, SECOND, micros
from gapless.config import Config
from gapless.config.spec import Layout, Spec
from gapless.errors import GaplessError, TryAgainError
from gapless.sequencer import horizon
from gapless.sequencer.bodies import Bodies
from gapless.sequencer.diff import Diff
from gapless.sequencer.scratch import Scratch
from gapless.sequencer.syncs import announce
from gapless.source.interface import CaptureBrokenError, SnapshotOutdatedError, Source, TableSnapshot
from gapless.source.plan import MissingTableError
from gapless.store.interface import PassRunningError, Store, Writer
from gapless.store.model import State

T = TypeVar("T")

_PRUNE_BATCH = 10_000
_MANY_SPELLINGS = ("decimal", "float", "json", "any")  # types in which equal values can render differently
_SMALL = 10_000  # rows in a table whose rescan need not wait its turn behind those of large ones


class StoppedError(TryAgainError):
    def __init__(self) -> None:
        super().__init__("The server is stopping.")


class _NoSlotError(Exception):
    pass


class Passes:
    """All that changes one table in the store."""

    def __init__(
        self, config: Config, table: str, source: Source, store: Store, rescans: threading.Semaphore, *, adopt: bool
    ) -> None:
        self.table = table
        self.spec = Spec.of(config, table)
        self.stopped = False
        self._period = micros(config.tables[table].poll or 0) or DAY
        self._snapshot_ttl = micros(config.snapshot_ttl)
        self._source = source
        self._store = store
        self._rescans = rescans
        self._adopt = adopt

    def spec_for(self, state: State) -> Spec:
        """Our own settings, unless newer ones have superseded them.

        So in a rolling deploy the old servers render as the new ones do, and nobody rescans twice.
        """
        if state.spec and (state.spec == self.spec or (not self._adopt and self.spec.digest in state.retired)):
            return state.spec
        return self.spec

    def run(self, *, wait: float, rescan: bool = False, idle: int = SECOND) -> State:
        """Raises if the pass failed, after noting the fault in the store.

        With nothing to publish, the horizon moves only into a new period of `idle`, which saves a commit.
        """
        try:
            try:
                state = self._attempt(wait, rescan, idle, has_slot=False)
            except _NoSlotError:  # wait for one with no lock or snapshot held
                with self._rescans:
                    state = self._attempt(wait, rescan, idle, has_slot=True)
        except (PassRunningError, StoppedError):
            raise
        except GaplessError as error:
            self._note_fault(error)
            raise
        self._adopt = False
        return state

    def _attempt(self, wait: float, rescan: bool, idle: int, *, has_slot: bool) -> State:
        snapshot, acknowledge = None, False
        # The lock comes before the snapshot, so no pass can publish an older state over a newer one.
        with self._store.write(self.table, wait) as writer, ExitStack() as slot, ExitStack() as stack:
            state, began = writer.state, self._store.now()
            spec = self.spec_for(state)
            rescan |= spec != state.spec or writer.lineage != state.lineage
            rescan |= not -SECOND <= began - state.rescanned < self._period
            if rescan or not spec.polled:
                snapshot = self._snapshot(spec, state, stack)
                rescan |= bool(snapshot.whole) or snapshot.layout != state.layout
            small = state.layout and state.rows < _SMALL and not spec.polled  # a view may be slow at any size
            if rescan and not (has_slot or small):
                if not self._rescans.acquire(blocking=False):
                    raise _NoSlotError
                slot.callback(self._rescans.release)

            if snapshot and (spec != state.spec or _starts_over(state, spec, snapshot.layout)):
                snapshot = self._make_room(writer, spec, snapshot, stack)
            if snapshot and (rescan or snapshot.queued):
                state, acknowledge = self._publish(writer, spec, snapshot, rescan), True
                state = replace(state, rescanned=began) if rescan else state
            else:
                state = horizon.idle(state, began, idle)
            state = replace(state, fault=None, missing=False)
            if state != writer.state:
                writer.save(state)
        try:
            announce(self._store, self.table, state)
        finally:
            if snapshot and acknowledge:  # only now that the store is durable
                snapshot.acknowledge(state.horizon)
        return state

    def _snapshot(self, spec: Spec, state: State, stack: ExitStack) -> TableSnapshot:
        for pause in (0.005, 0.02, 0.1, 0.3, 0):
            with ExitStack() as attempt:
                snapshot = attempt.enter_context(closing(self._source.snapshot(self._store.id)))
                try:
                    table = attempt.enter_context(closing(snapshot.table(spec, state.bookmark)))
                except (CaptureBrokenError, SnapshotOutdatedError) as error:
                    broken = isinstance(error, CaptureBrokenError)
                else:
                    stack.push(attempt.pop_all())
                    return table
            if broken:
                self._source.repair(spec, self._store.id)
            else:
                time.sleep(pause)
        raise SnapshotOutdatedError(self.table)

    def _make_room(self, writer: Writer, spec: Spec, snapshot: TableSnapshot, stack: ExitStack) -> TableSnapshot:
        """Fit the store to new settings. It can take minutes, so this lets the snapshot go and returns another."""
        layout = snapshot.layout
        stack.close()
        if _starts_over(writer.state, spec, layout):
            writer.clear()
        writer.set_facets(Bodies(spec, layout, layout).facet_count)
        snapshot = self._snapshot(spec, writer.state, stack)
        if _key_fields(snapshot.layout) != _key_fields(layout):
            raise TryAgainError(f"The key of table {self.table!r} is changing; a migration may be under way.")
        return snapshot

    def _publish(self, writer: Writer, spec: Spec, snapshot: TableSnapshot, rescan: bool) -> State:
        state = self._prepare(writer, spec, snapshot)
        before = state.spec or spec
        bodies = Bodies(spec, snapshot.layout, state.layout or snapshot.layout)
        with closing(Scratch()) as scratch:
            diff = Diff(self.table, writer, bodies, scratch, horizon.next_stamp(state, self._store.now()))
            incomplete = self._read_all(diff, snapshot, state) if rescan else self._read_queued(diff, snapshot, state)
            snapshot.close()
            if incomplete:
                self._finish(diff.delete_all_unseen())
            if any(column.type in _MANY_SPELLINGS for column in snapshot.layout.key):
                self._finish(diff.move_rows_past_deletions())
            if bodies.narrowed or _kept(before) != _kept(spec):
                self._finish(diff.rewrite_earlier())

        now = self._store.now()
        end = max(diff.last_stamp, horizon.next_stamp(state, now))
        return replace(
            horizon.advance(replace(state, spec=spec), end, now),
            layout=snapshot.layout,
            retired=sorted({*state.retired, before.digest} - {spec.digest}) if before != spec else state.retired,
            changed=end if diff.changes else state.changed,
            renewed=end if before.address != spec.address else state.renewed,
            rows=state.rows + diff.rows,
            changes=state.changes + diff.changes,
            widest=diff.widest,
            bookmark=snapshot.bookmark(end),
            lineage=writer.lineage,
        )

    def _prepare(self, writer: Writer, spec: Spec, snapshot: TableSnapshot) -> State:
        """Expire the checkpoints if no ordinary changes could bring their holders up to date."""
        state = writer.state
        if not (state.spec and state.layout):
            return horizon.expire(state, self._store.now(), snapshot.ahead)
        if _starts_over(state, spec, snapshot.layout):
            return horizon.expire(replace(state, rows=0), self._store.now(), snapshot.ahead)
        if snapshot.ahead or writer.lineage != state.lineage:
            return horizon.expire(state, self._store.now(), snapshot.ahead)
        return state

    def _read_all(self, diff: Diff, snapshot: TableSnapshot, state: State) -> bool:
        """Returns whether the store has rows that were not seen."""
        for batch in self._unless_stopped(snapshot.all_rows()):
            diff.put(batch)
        return diff.found < state.rows

    def _read_queued(self, diff: Diff, snapshot: TableSnapshot, state: State) -> bool:
        for batch in self._unless_stopped(snapshot.queued_rows()):
            diff.put(batch)
        for keys in self._unless_stopped(snapshot.queued_keys()):
            diff.delete_unseen(keys)
        surviving = snapshot.surviving_keys(state.rows + diff.rows)
        for keys in self._unless_stopped(surviving or ()):
            diff.keep(keys)
        return surviving is not None

    def _unless_stopped(self, batches: Iterable[T]) -> Iterator[T]:
        for batch in batches:
            if self.stopped:
                raise StoppedError
            yield batch

    def _finish(self, steps: Iterable[None]) -> None:
        for _ in self._unless_stopped(steps):
            pass

    def _note_fault(self, error: GaplessError) -> None:
        with suppress(GaplessError), self._store.write(self.table, wait=0.1) as writer:
            if writer.state.fault != str(error):
                writer.save(replace(writer.state, fault=str(error), missing=isinstance(error, MissingTableError)))

    def expire(self, *, wait: float) -> None:
        with self._store.write(self.table, wait) as writer:
            if not writer.state.layout:
                return
            writer.save(state := horizon.expire(writer.state, self._store.now()))
        announce(self._store, self.table, state)

    def prune(self) -> bool:
        """Forget some of what no snapshot or checkpoint can need any more. Returns whether there may be more."""
        with self._store.write(self.table, wait=0.1) as writer:
            state = writer.state
            if not state.layout:
                return False
            replaced = horizon.next_stamp(state, self._store.now()) - self._snapshot_ttl
            deleted = min(state.floor, horizon.forgettable(state, state.horizon))
            pruned, latest = writer.prune(replaced, deleted, _PRUNE_BATCH)
            if latest > state.pruned:
                writer.save(replace(state, pruned=latest))
        return pruned >= _PRUNE_BATCH


def _starts_over(state: State, spec: Spec, layout: Layout) -> bool:
    """Whether the stored versions must all go."""
    if not (state.spec and state.layout):
        return False
    # Under another owner column, the old tombstones would reach whoever has the same value in the new one.
    return _key_fields(state.layout) != _key_fields(layout) or state.spec.owner_path != spec.owner_path


def _key_fields(layout: Layout) -> list[tuple[str, str]]:
    """With their types: a client may take 1 and "1" for one id, and lose the new row to the old one's tombstone."""
    return [(column.field, column.type) for column in layout.key]


def _kept(spec: Spec) -> object:
    """The settings that shape stored versions without changing any live row."""
    return spec.filters, spec.date_column, spec.whole_tombstones
