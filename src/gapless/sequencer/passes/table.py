"""A pass: take the table's lock, read it in a snapshot of the source, publish what differs, then let the queue go.

No pass may publish an older state of the source over a newer one. A pass that runs alone takes its lock before its
snapshot. A pass in a round checks, under its lock, that nothing was published since before the round's snapshot.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from gapless.clock import SECOND
from gapless.config.spec import Spec
from gapless.errors import GaplessError, TryAgainError
from gapless.sequencer import horizon
from gapless.sequencer.passes import rescans
from gapless.sequencer.passes.bodies import Bodies
from gapless.sequencer.passes.first_read import FirstRead, TableLock
from gapless.sequencer.passes.publishing import Publisher, key_fields, rescan_needed, starts_over
from gapless.sequencer.sync_times import announce
from gapless.site import Site
from gapless.source.interface import CaptureBrokenError, Snapshot, SnapshotTooOldError, TableSnapshot
from gapless.source.plan import MissingTableError
from gapless.store.interface import PassRunningError, Writer
from gapless.store.model import State, Sweep

log = logging.getLogger("gapless")

_PAUSES = (0.005, 0.02, 0.1, 0.3, 0)  # seconds, after each snapshot that could not show the table
_ROUND_WAIT = 30.0  # seconds
SLICE = 0.04  # seconds of a routine rescan, in one pass


class StoppedError(TryAgainError):
    def __init__(self) -> None:
        super().__init__("The pass was stopped.")


class LongRescanError(Exception):
    """The table needs a rescan that this pass has no time for."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Passed(NamedTuple):
    state: State
    read: TableSnapshot | None = None  # if rows were read, so that there is a queue to let go

    def acknowledge(self) -> None:
        if self.read:
            self.read.acknowledge(self.state.horizon)

    def acknowledged(self) -> "Passed":
        self.acknowledge()
        return Passed(self.state)


class Turn(NamedTuple):
    """The scheduler's part in a pass."""

    stop: threading.Event  # once it is set, the pass ends at its next batch
    tidy: Callable[[Writer, State], None]  # called before the commit, with the state from before the pass


_NO_TURN = Turn(threading.Event(), lambda *_: None)


class Passes:
    """All that changes one table in the store."""

    def __init__(self, site: Site, spec: Spec, poll: float | None, is_in_force: Callable[[], bool] | None) -> None:
        """A command has no `is_in_force`. It keeps the stored settings, since a server could not serve others."""
        self.table = spec.table
        self.spec = spec
        self.poll = poll
        self._site = site
        self._store = site.store
        self._is_in_force = is_in_force

    def spec_for(self, state: State) -> Spec:
        """The settings for the next pass."""
        return state.spec if state.spec and not self._is_in_force else state.fitted(self.spec)

    def _require_in_force(self) -> None:
        """Under the table's lock, so that a server which has yet to hear of newer settings cannot undo them."""
        if self._is_in_force and not self._is_in_force():
            raise PassRunningError(self.table)

    def run(self, *, wait: float, forced: str | None = None, quick: bool = False, turn: Turn = _NO_TURN) -> State:
        """Make a pass alone, in a snapshot of its own. It raises if it fails, after noting the fault in the store.

        `forced` is a reason to rescan whatever the pass finds. A `quick` pass refuses to rescan a large table.
        """
        try:
            passed = self._run_alone(wait, forced, quick, turn)
            try:
                announce(self._store, self.table, passed.state)
            finally:
                passed.acknowledge()
        except (PassRunningError, StoppedError):
            raise
        except GaplessError as error:
            self.note_fault(error)
            raise
        return passed.state

    def _run_alone(self, wait: float, forced: str | None, quick: bool, turn: Turn) -> Passed:
        with TableLock(self._store, self.table, wait) as lock, ExitStack() as stack:
            writer, state, began = lock.writer, lock.writer.state, self._store.now()
            spec = self.spec_for(lock.stored)
            if spec != lock.stored.spec:
                self._require_in_force()
            reason = rescans.reason(lock.stored, spec, writer.lineage, self.poll, began, forced)
            if spec.apart and not reason:
                return self._save(writer, Passed(horizon.unread(state, began)))
            members_known = self._ledger_horizon(spec)  # before the snapshot
            snapshot = self._open_alone(spec, state, stack)
            reason = self._choose(writer, snapshot, reason, began)
            if quick and reason and reason != rescans.SWEEPING and not (spec.apart or rescans.is_small(state)):
                raise LongRescanError(reason)
            if spec != state.spec or starts_over(state, spec, snapshot.layout):
                snapshot = self._make_room(writer, spec, snapshot, stack)
            after = 0
            if spec.ledger:  # the present round may have read the memberships before we read the rows, so let it end
                with self._store.cuts.lock(_ROUND_WAIT, after=0) as cuts:
                    after = max((cut.stamp for cut in cuts.newer), default=0)
            writer.state = replace(writer.state, members_known=members_known)
            if reason == rescans.FIRST_READ and _can_go_in_parts(writer, spec, snapshot, forced):
                if FirstRead(lock, snapshot, partial(self._publisher, spec, snapshot, after, turn)).run():
                    return self._save(lock.writer, _rescanned(lock.writer.state, snapshot, reason, began))
                stack.close()
                snapshot = self._open_alone(spec, lock.writer.state, stack)
                if starts_over(lock.writer.state, spec, snapshot.layout):
                    raise SnapshotTooOldError(self.table)
            return self._publish(lock.writer, spec, snapshot, reason, began, after, turn)

    def _choose(self, writer: Writer, snapshot: TableSnapshot, wanted: str | None, began: int) -> str | None:
        """The reason to read every row, if there is one. SWEEPING stands for a slice of a routine rescan."""
        state = writer.state
        if wanted not in rescans.ROUTINE or not (state.spec and state.layout) or state.spec.apart:
            return wanted or rescan_needed(snapshot, state)
        sweep = state.sweep if wanted == rescans.SWEEPING else Sweep(wanted, began)
        if not sweep:  # another worker has just ended it
            return rescan_needed(snapshot, state)
        if reason := rescan_needed(snapshot, replace(state, sweep=sweep)) or (rescans.is_small(state) and sweep.reason):
            return reason
        if sweep is not state.sweep:
            log.info("Rescanning table %r, because %s.", self.table, sweep.reason)
            writer.state = replace(state, sweep=sweep)
        return rescans.SWEEPING

    def _open_alone(self, spec: Spec, state: State, stack: ExitStack) -> TableSnapshot:
        for pause in _PAUSES:
            with ExitStack() as attempt:
                snapshot = attempt.enter_context(closing(self._site.source.snapshot(self._store.id)))
                try:
                    table = attempt.enter_context(closing(snapshot.table(spec, state.bookmark)))
                except (CaptureBrokenError, SnapshotTooOldError) as error:
                    broken = isinstance(error, CaptureBrokenError)
                else:
                    stack.push(attempt.pop_all())
                    return table
            if broken:
                self._require_in_force()
                self._site.source.repair(spec, self._store.id)
            else:
                time.sleep(pause)
        raise SnapshotTooOldError(self.table)

    def _make_room(self, writer: Writer, spec: Spec, snapshot: TableSnapshot, stack: ExitStack) -> TableSnapshot:
        """Fit the store to new settings. It can take minutes, so this lets the snapshot go and returns another."""
        layout = snapshot.layout
        stack.close()
        if starts_over(writer.state, spec, layout):
            writer.clear()
        writer.set_facets(Bodies(spec, layout, layout).facet_count, len(spec.filters) if spec.list_order else None)
        if spec.readers.may_overlap:
            writer.index_twins()
        snapshot = self._open_alone(spec, writer.state, stack)
        if key_fields(snapshot.layout) != key_fields(layout):
            raise TryAgainError(f"The key of table {self.table!r} is changing; a migration may be under way.")
        return snapshot

    def run_in_round(
        self, source: Snapshot, known: State, began: int, after: int, reason: str | None, turn: Turn
    ) -> Passed:
        """Make a pass in a round's snapshot. `known` is the table's state from before that was taken.

        `after` is the stamp that the last round reserved for changes of membership.
        """
        with self._store.write(self.table, wait=0) as writer:
            state = writer.state
            if not (state.spec and _same_content(state, known) and writer.lineage == state.lineage):
                raise SnapshotTooOldError(self.table)
            with closing(source.table(state.spec, state.bookmark)) as snapshot:
                reason = self._choose(writer, snapshot, reason, began)
                # A routine rescan that cannot go in slices runs alone, so that the table stays in the rounds.
                is_routine = reason in rescans.ROUTINE and reason != rescans.SWEEPING and not rescans.is_small(state)
                if reason and (starts_over(state, state.spec, snapshot.layout) or is_routine):
                    raise LongRescanError(reason)
                return self._publish(writer, state.spec, snapshot, reason, began, after, turn)

    def advance(self, known: State, began: int) -> State | None:
        """Move the horizon of a table that has no work. Returns None if its content is not the `known` one."""
        return self._move_horizon(known, lambda state: horizon.unread(state, began))

    def reach(self, known: State, stamp: int) -> State | None:
        """As `advance`, but up to a change of membership, so that a member's run can include that."""
        return self._move_horizon(known, lambda state: horizon.reach(state, stamp))

    def _move_horizon(self, known: State, move: Callable[[State], State]) -> State | None:
        with self._store.write(self.table, wait=0) as writer:
            if not (_same_content(writer.state, known) and writer.lineage == known.lineage):
                return None
            state = move(writer.state)
            if state != writer.state:
                writer.save(state)
        return state

    def _publish(
        self,
        writer: Writer,
        spec: Spec,
        snapshot: TableSnapshot,
        reason: str | None,
        began: int,
        after: int,
        turn: Turn,
    ) -> Passed:
        before = writer.state
        if reason == rescans.POLL and not rescan_needed(snapshot, before):
            writer.state, reason = replace(before, rescanned=began, rescan_reason=reason), None
        if not (reason or snapshot.queued):
            period = 1 if spec.apart and spec.ledger else SECOND  # a joining takes effect only at a new horizon
            return self._save(writer, Passed(horizon.idle(writer.state, began, period)), stored=before)
        slice_seconds, reason = (SLICE, None) if reason == rescans.SWEEPING else (None, reason)
        # A polled table, or a small one with no key, may be rescanned for the same reason all day.
        repeated = reason == writer.state.rescan_reason and (spec.polled or rescans.is_small(writer.state))
        if reason and not repeated and reason != rescans.FIRST_READ:
            log.info("Rescanning table %r, because %s.", self.table, reason)
        state = self._publisher(spec, snapshot, after, turn, writer).publish(
            rescan=bool(reason), slice_seconds=slice_seconds
        )
        passed = self._save(writer, _rescanned(state, snapshot, reason, began) if reason else Passed(state, snapshot))
        turn.tidy(writer, before)
        return passed._replace(state=writer.state)

    def _publisher(self, spec: Spec, snapshot: TableSnapshot, after: int, turn: Turn, writer: Writer) -> Publisher:
        def check_stopped() -> None:
            if turn.stop.is_set():
                raise StoppedError

        after = max(after, self._ledger_horizon(spec)) if spec.ledger else 0  # see `ledger_writer`
        return Publisher(writer, spec, snapshot, self._store.now, check_stopped, after=after)

    def _ledger_horizon(self, spec: Spec) -> int:
        return self._site.state(spec.ledger).horizon if spec.ledger else 0

    def _save(self, writer: Writer, passed: Passed, stored: State | None = None) -> Passed:
        state = replace(passed.state, fault=None, missing=False)
        if state != (stored or writer.state):
            writer.save(state)
        return passed._replace(state=state)

    def note_fault(self, error: Exception) -> None:
        """Leave it in the store, for `status`."""
        fault = str(error) if isinstance(error, GaplessError) else f"A pass met {error!r}."
        with suppress(GaplessError), self._store.write(self.table, wait=0.1) as writer:
            if writer.state.fault != fault:
                writer.save(replace(writer.state, fault=fault, missing=isinstance(error, MissingTableError)))

    def expire(self, *, wait: float) -> None:
        with self._store.write(self.table, wait) as writer:
            if not writer.state.layout:
                return
            writer.save(state := horizon.expire(writer.state, self._store.now()))
        announce(self._store, self.table, state)


def _rescanned(state: State, snapshot: TableSnapshot, reason: str, began: int) -> Passed:
    return Passed(replace(state, rescanned=began, rescan_reason=reason), snapshot)


def _can_go_in_parts(writer: Writer, spec: Spec, snapshot: TableSnapshot, forced: str | None) -> bool:
    """It takes a queue of keys. And a read that was begun can go on only if that explains all that happened since."""
    state = writer.state
    if spec.polled or not snapshot.layout.key:
        return False
    is_same = (state.spec, state.lineage) == (spec, writer.lineage)
    return not state.layout or (is_same and not (forced or snapshot.taps.loses_rows or rescan_needed(snapshot, state)))


def _same_content(one: State, other: State) -> bool:
    """Whether no pass that read the source came between two states of a table."""
    return (one.bookmark, one.rescanned, one.changes) == (other.bookmark, other.rescanned, other.changes)
