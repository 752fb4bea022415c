"""The middle of a pass: reads a table in a snapshot of the source, and writes what differs to the store."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import TypeVar

from msgspec.structs import replace

from gapless.clock import Clock
from gapless.config.spec import Layout, Spec
from gapless.sequencer import horizon, rescans
from gapless.sequencer.bodies import Bodies
from gapless.sequencer.diff import Diff
from gapless.sequencer.scratch import Scratch
from gapless.sequencer.sweeping import compare_slice, steps_within
from gapless.source.interface import Batch, TableSnapshot
from gapless.store.interface import Writer
from gapless.store.model import State

T = TypeVar("T")

_MANY_SPELLINGS = ("decimal", "float", "json", "any")  # types in which equal values can render differently


class Publisher:
    def __init__(
        self,
        writer: Writer,
        spec: Spec,
        snapshot: TableSnapshot,
        now: Clock,
        check_stopped: Callable[[], None],
        after: int,
    ) -> None:
        """It stamps later than `after`. `check_stopped` is called between batches, and raises to end the pass."""
        self._writer = writer
        self._spec = spec
        self._snapshot = snapshot
        self._now = now
        self._check_stopped = check_stopped
        self._after = after

    def publish(self, *, rescan: bool, slice_seconds: float | None = None) -> State:
        """Returns the state to save. A sweep that is under way moves on for `slice_seconds`, and a rescan ends it."""
        left = None

        def read(diff: Diff, bodies: Bodies, state: State) -> bool:
            nonlocal left
            with closing(self._snapshot):
                if rescan:
                    return self._read_all(diff, state)
                has_lost_rows, left = self._read_queued(diff, state), state.sweep
                if left and slice_seconds is not None:
                    steps = self._unless_stopped(steps_within(slice_seconds, self._now))
                    left = compare_slice(left, self._writer, self._snapshot, bodies, diff, steps=steps)
                return has_lost_rows

        state = self._publish(read)
        if state.sweep and not left:
            state = replace(state, rescanned=state.sweep.began, rescan_reason=state.sweep.reason)
        return replace(state, sweep=left)

    def add(self, batches: Iterable[Batch]) -> State:
        """Publish some of the snapshot's rows, and leave it open."""

        def read(diff: Diff, *_: object) -> bool:
            for batch in self._unless_stopped(batches):
                diff.put(batch)
            return False

        state = self._publish(read)
        return replace(state, packed=state.horizon)  # whole batches are compressed as they are written

    def _publish(self, read: Callable[[Diff, Bodies, State], bool]) -> State:
        """`read` gives rows to the diff, and returns whether all others are to be deleted."""
        spec, snapshot = self._spec, self._snapshot
        state = self._expire_if_needed()
        before = state.spec or spec
        bodies = Bodies(spec, snapshot.layout, state.layout or snapshot.layout)
        first_stamp = max(horizon.next_stamp(state, self._now()), self._after + 1)
        if spec.ledger and not before.ledger:
            self._writer.stays.begin()
            state = replace(state, stays_since=max(state.horizon, self._after) + 1)
        elif before.ledger and not spec.ledger:
            self._writer.stays.clear()
        with closing(Scratch()) as scratch:
            diff = Diff(spec.table, self._writer, bodies, scratch, first_stamp)
            if read(diff, bodies, state):
                self._finish(diff.delete_all_unseen())
            if any(column.type in _MANY_SPELLINGS for column in snapshot.layout.key):
                self._finish(diff.move_rows_past_deletions())
            new_facets = _indexed(before) != _indexed(spec)
            if new_facets or bodies.narrowed or _tombstones(before) != _tombstones(spec):
                self._finish(diff.rewrite_earlier(live_too=new_facets))
        if spec.ledger and diff.changes:
            self._writer.stays.note(after=first_stamp - 1)

        now = self._now()
        end = max(diff.last_stamp, horizon.next_stamp(state, now), state.stays_since)
        return replace(
            horizon.advance(replace(state, spec=spec), end, now),
            layout=snapshot.layout,
            retired=sorted({*state.retired, before.digest} - {spec.digest}) if before != spec else state.retired,
            packed=state.packed if state.layout else end,
            bare_after=_bare_after(self._writer.state, spec),
            changed=end if diff.changes else state.changed,
            renewed=end if before.address != spec.address else state.renewed,
            rows=state.rows + diff.rows,
            changes=state.changes + diff.changes,
            widest=diff.widest,
            bookmark=snapshot.bookmark(end),
            lineage=self._writer.lineage,
        )

    def _expire_if_needed(self) -> State:
        """Expire the checkpoints if no ordinary changes could bring their holders up to date."""
        state, ahead = self._writer.state, self._snapshot.ahead
        if starts_over(state, self._spec, self._snapshot.layout):
            return horizon.expire(replace(state, rows=0), self._now(), ahead)
        if not state.layout or ahead or self._writer.lineage != state.lineage:
            return horizon.expire(state, self._now(), ahead)
        return state

    def _read_all(self, diff: Diff, state: State) -> bool:
        """Returns whether the store has rows that were not seen."""
        for batch in self._unless_stopped(self._snapshot.all_rows()):
            diff.put(batch)
        return diff.found < state.rows

    def _read_queued(self, diff: Diff, state: State) -> bool:
        for batch in self._unless_stopped(self._snapshot.queued_rows()):
            diff.put(batch)
        for keys in self._unless_stopped(self._snapshot.queued_keys()):
            diff.delete_unseen(keys)
        surviving = self._snapshot.surviving_keys(state.rows + diff.rows)
        for keys in self._unless_stopped(surviving or ()):
            diff.keep(keys)
        return surviving is not None

    def _unless_stopped(self, batches: Iterable[T]) -> Iterator[T]:
        for batch in batches:
            self._check_stopped()
            yield batch

    def _finish(self, steps: Iterable[None]) -> None:
        for _ in self._unless_stopped(steps):
            pass


def rescan_needed(snapshot: TableSnapshot, state: State) -> str | None:
    """Why this pass must read every row, as far as the source can tell.

    That includes a sweep of a table that cannot be swept. With no index on its key, each slice would read it all.
    """
    if snapshot.layout != state.layout:
        return rescans.NEW_COLUMNS
    if snapshot.whole:
        return snapshot.whole
    if state.sweep and (state.sweep.is_stuck or not snapshot.can_walk()):
        return state.sweep.reason
    return None


def starts_over(state: State, spec: Spec, layout: Layout) -> bool:
    """Whether the stored versions must all go."""
    if not (state.spec and state.layout):
        return False
    # Under another owner column, the old tombstones would reach whoever has the same value in the new one.
    return key_fields(state.layout) != key_fields(layout) or state.spec.owner_path != spec.owner_path


def key_fields(layout: Layout) -> list[tuple[str, str]]:
    """With their types: a client may take 1 and "1" for one id, and lose the new row to the old one's tombstone."""
    return [(column.field, column.type) for column in layout.key]


def _bare_after(state: State, spec: Spec) -> int | None:
    if spec.whole_tombstones:
        return None
    return state.changed if state.bare_after is None else state.bare_after


def _indexed(spec: Spec) -> object:
    return spec.filters, spec.date_column, spec.list_order


def _tombstones(spec: Spec) -> object:
    return spec.whole_tombstones, spec.withholds
