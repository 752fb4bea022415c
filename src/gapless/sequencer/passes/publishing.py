"""The middle of a pass: reads a table in a snapshot of the source, and writes what differs to the store."""

import logging
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from gapless.clock import Clock
from gapless.config.spec import Layout, Spec
from gapless.sequencer import horizon
from gapless.sequencer.passes import deleted_rows, rescans
from gapless.sequencer.passes.bad_rows import BadRows, refuse_too_many
from gapless.sequencer.passes.bodies import Bodies
from gapless.sequencer.passes.diff import Diff
from gapless.sequencer.passes.linking import Linker, LinksFailedError, can_tell
from gapless.sequencer.passes.reading import Reader
from gapless.sequencer.passes.scratch import Scratch
from gapless.sequencer.passes.sweeping import compare_slice, steps_within
from gapless.source.interface import Batch, TableSnapshot
from gapless.store.interface import Writer
from gapless.store.model import State, Sweep

log = logging.getLogger("gapless")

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
        return self._publish(self._read_all if rescan else partial(self._read_changes, slice_seconds=slice_seconds))

    def _read_all(self, reader: Reader, linker: Linker, state: State, *, may_repeat: bool = False) -> State:
        with closing(self._snapshot):
            reader.all_rows(may_repeat=may_repeat)
            state = deleted_rows.record(reader, self._spec, state, whole=True)
            linker.renew(reader.diff.found + reader.diff.rows)
        if may_repeat or reader.diff.found < state.rows:
            self._finish(reader.diff.delete_all_unseen())
        return _with_sweep(state, None)

    def _read_changes(self, reader: Reader, linker: Linker, state: State, slice_seconds: float | None) -> State:
        diff, sweep = reader.diff, state.sweep
        with closing(self._snapshot):
            try:
                for queue in linker.queues():
                    reader.queued_rows(queue)
            except LinksFailedError:
                return self._read_all(reader, linker, state, may_repeat=True)
            state = deleted_rows.record(reader, self._spec, state, whole=False)
            if sweep and slice_seconds is not None:
                queued = diff.changes
                sweep = compare_slice(sweep, self._writer, reader, steps_within(slice_seconds, self._now))
                if diff.changes > queued:  # capture has missed something, so the links may have too
                    linker.linked = None
            has_lost_rows = reader.keep_survivors(state.rows + diff.rows)
            if not sweep and linker.is_due(state.rows + diff.rows):
                linker.renew(state.rows + diff.rows)
        if has_lost_rows:
            reader.bad_rows.drop_unmet()
            self._finish(diff.delete_all_unseen())
        return _with_sweep(state, sweep)

    def add(self, batches: Iterable[Batch], *, has_ended: Callable[[], bool]) -> State:
        """Publish some of the snapshot's rows, and leave it open. `has_ended` then says whether they were the last."""

        def read(reader: Reader, linker: Linker, state: State) -> State:
            for batch in reader.unless_stopped(batches):
                reader.diff.put(batch)
            if has_ended():
                state = deleted_rows.record(reader, self._spec, state, whole=True)
                linker.renew(state.rows + reader.diff.rows)
            return state

        state = self._publish(read)
        # Whole batches are compressed as they are written, and leave no holes.
        return replace(state, packed=state.horizon, churn_packed=state.changes - state.rows, complete=0)

    def _publish(self, read: Callable[[Reader, Linker, State], State]) -> State:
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
            bad_rows = BadRows(spec, snapshot.layout, state)
            diff = Diff(spec, self._writer, bodies, scratch, bad_rows, first_stamp)
            linker = Linker(state.linked, self._writer.links, snapshot, scratch, self._check_stopped)
            state = read(Reader(snapshot, bodies, scratch, bad_rows, diff, self._check_stopped), linker, state)
            diff.save_tallies()
            refuse_too_many(bad_rows.listed())
            for row in bad_rows.new():
                log.warning("%s", row.problem)
            if any(column.type in _MANY_SPELLINGS for column in snapshot.layout.key):
                self._finish(diff.move_rows_past_deletions())
            new_facets = _indexed(before) != _indexed(spec)
            if new_facets or bodies.narrowed or _tombstones(before) != _tombstones(spec):
                self._finish(diff.rewrite_earlier(live_too=new_facets))
        if spec.ledger and diff.changes > diff.updates:  # or no row has come to an owner, or gone
            self._writer.stays.note(after=first_stamp - 1)

        now = self._now()
        end = max(diff.last_stamp, horizon.next_stamp(state, now), state.stays_since)
        return replace(
            horizon.advance(replace(state, spec=spec.after(spec, snapshot.layout)), end, now),
            layout=snapshot.layout,
            packed=state.packed if state.layout else end,
            bare_after=_bare_after(self._writer.state, spec),
            changed=end if diff.changes else state.changed,
            renewed=end if before.address != spec.address else state.renewed,
            rows=state.rows + diff.rows,
            changes=state.changes + diff.changes,
            widest=diff.widest,
            bad_rows=bad_rows.listed(),
            complete=self._writer.state.clock,  # a snapshot is never older than the last pass
            linked=linker.linked,
            bookmark=snapshot.bookmark(end),
            lineage=self._writer.lineage,
        )

    def _expire_if_needed(self) -> State:
        """Expire the checkpoints if no ordinary changes could bring their holders up to date."""
        state, ahead = self._writer.state, self._snapshot.ahead
        if starts_over(state, self._spec, self._snapshot.layout):
            return horizon.expire(replace(state, rows=0), self._now(), ahead)
        # A checkpoint says nothing of the joinings and leavings in another ledger than its own.
        has_new_ledger = state.spec and self._spec.ledger and state.spec.ledger not in ("", self._spec.ledger)
        if not state.layout or ahead or self._writer.lineage != state.lineage or has_new_ledger:
            return horizon.expire(state, self._now(), ahead)
        return state

    def _finish(self, steps: Iterable[None]) -> None:
        for _ in steps:
            self._check_stopped()


def rescan_needed(snapshot: TableSnapshot, state: State) -> str | None:
    """Why this pass must read every row, as far as the source can tell.

    That includes a sweep of a table that cannot be swept. With no index on its key, each slice would read it all.
    """
    if snapshot.layout != state.layout:
        return rescans.NEW_COLUMNS
    if snapshot.rescan_reason and not can_tell(state.linked, snapshot.taps):
        return snapshot.rescan_reason
    if snapshot.taps.loses_rows and any(row.unstored is None for row in state.bad_rows):
        return "rows with no key of their own may have been deleted"
    if not state.sweep:
        return None
    has_null_key = any(row.key is None for row in state.bad_rows)  # no walk would meet it
    return state.sweep.reason if state.sweep.is_stuck or has_null_key or not snapshot.can_walk() else None


def starts_over(state: State, spec: Spec, layout: Layout) -> bool:
    """Whether the stored versions must all go."""
    if not (state.spec and state.layout):
        return False
    # Under other rules, old tombstones would reach the wrong callers, and a rule that has gone could send no deletion.
    return key_fields(state.layout) != key_fields(layout) or not spec.has_rules_of(state.spec)


def key_fields(layout: Layout) -> list[tuple[str, str]]:
    """With their types: a client may take 1 and "1" for one id, and lose the new row to the old one's tombstone."""
    return [(column.field, column.type) for column in layout.key]


def _with_sweep(state: State, sweep: Sweep | None) -> State:
    if state.sweep and not sweep:
        state = replace(state, rescanned=state.sweep.began, rescan_reason=state.sweep.reason)
    return replace(state, sweep=sweep)


def _bare_after(state: State, spec: Spec) -> int | None:
    if spec.whole_tombstones:
        return None
    return state.changed if state.bare_after is None else state.bare_after


def _indexed(spec: Spec) -> object:
    return spec.filters, spec.date_column, spec.list_order


def _tombstones(spec: Spec) -> object:
    return spec.whole_tombstones, spec.withholds
