"""A pass: take the table's lock, read it in a snapshot of the source, publish what differs, then let the queue go.

No pass may publish an older state of the source over a newer one. A pass that runs alone takes its lock before its
snapshot. A pass in a round checks, under its lock, that nothing was published since before the round's snapshot.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from enum import Enum
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from gapless.clock import SECOND
from gapless.config.spec import Spec
from gapless.errors import GaplessError, TryAgainError
from gapless.sequencer import horizon, schedule
from gapless.sequencer.bodies import Bodies
from gapless.sequencer.first_read import FirstRead, TableLock
from gapless.sequencer.publishing import Publisher, key_fields, starts_over
from gapless.sequencer.syncs import announce
from gapless.site import Site
from gapless.source.interface import CaptureBrokenError, Snapshot, SnapshotOutdatedError, TableSnapshot
from gapless.source.plan import MissingTableError
from gapless.store.interface import PassRunningError, Writer
from gapless.store.model import State
from gapless.store.owners import FOR_EVER

log = logging.getLogger("gapless")

_PAUSES = (0.005, 0.02, 0.1, 0.3, 0)  # seconds, after each snapshot that could not show the table
_ROUND_WAIT = 30.0  # seconds


class StoppedError(TryAgainError):
    def __init__(self) -> None:
        super().__init__("The pass was stopped.")


class LongRescanError(Exception):
    """The table needs a rescan that this pass has no time for."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Adopt(Enum):
    """When this process's settings replace those that the store has."""

    ALWAYS = "always"
    IF_NEWER = "if newer"  # so in a rolling deploy the old servers render as the new ones do, and nobody rescans twice
    NEVER = "never"  # for commands: a running server could not serve what they would make


class Passed(NamedTuple):
    state: State
    read: TableSnapshot | None = None  # if rows were read, so that there is a queue to let go
    rescanned: bool = False

    def acknowledge(self) -> None:
        if self.read:
            self.read.acknowledge(self.state.horizon)


class Passes:
    """All that changes one table in the store."""

    def __init__(self, site: Site, spec: Spec, poll: float | None, adopt: Adopt) -> None:
        self.table = spec.table
        self.spec = spec
        self.poll = poll
        self._site = site
        self._store = site.store
        self._adopt = adopt

    def spec_for(self, state: State) -> Spec:
        """The settings for the next pass."""
        if state.spec is None:
            return self.spec
        superseded = self._adopt is Adopt.IF_NEWER and state.spec != self.spec and self.spec.digest in state.retired
        return state.spec if superseded or self._adopt is Adopt.NEVER else self.spec

    def note_in_force(self, state: State) -> None:
        """Once our settings have been in force, another server's may supersede them."""
        if self._adopt is Adopt.ALWAYS and state.spec == self.spec:
            self._adopt = Adopt.IF_NEWER

    def run(
        self, *, wait: float, forced: str | None = None, quick: bool = False, stop: threading.Event | None = None
    ) -> State:
        """Make a pass alone, in a snapshot of its own. It raises if it fails, after noting the fault in the store.

        `forced` is a reason to rescan whatever the pass finds. A `quick` pass refuses to rescan a large table.
        """
        try:
            passed = self._run_alone(wait, forced, quick, stop)
            self.finish(passed)
        except (PassRunningError, StoppedError):
            raise
        except GaplessError as error:
            self.note_fault(error)
            raise
        self.note_in_force(passed.state)
        return passed.state

    def finish(self, passed: Passed) -> Passed:
        """For a pass that is in no cut: announce it, and let its queue go."""
        try:
            announce(self._store, self.table, passed.state)
        finally:
            passed.acknowledge()
        return passed._replace(read=None)

    def _run_alone(self, wait: float, forced: str | None, quick: bool, stop: threading.Event | None) -> Passed:
        with TableLock(self._store, self.table, wait) as lock, ExitStack() as stack:
            writer, state, began = lock.writer, lock.writer.state, self._store.now()
            spec = self.spec_for(lock.stored)
            reason = schedule.rescan_reason(lock.stored, spec, writer.lineage, self.poll, began) or forced
            if spec.polled and not reason:
                return self._save(writer, Passed(horizon.idle(state, began, SECOND)))
            snapshot = self._open_alone(spec, state, stack)
            reason = reason or _found_reason(snapshot, state)
            if reason and quick and not (spec.polled or schedule.is_small(state)):
                raise LongRescanError(reason)
            if spec != state.spec or starts_over(state, spec, snapshot.layout):
                snapshot = self._make_room(writer, spec, snapshot, stack)
            if spec.ledger:  # let the present round end: see `memberships`
                with self._store.cuts.lock(_ROUND_WAIT, after=FOR_EVER):
                    pass
            if reason == schedule.FIRST_READ and _can_go_in_parts(writer, spec, snapshot, forced):
                if FirstRead(lock, snapshot, partial(self._publisher, spec, snapshot, stop)).run():
                    return self._save(lock.writer, _rescanned(lock.writer.state, snapshot, reason, began))
                stack.close()
                snapshot = self._open_alone(spec, lock.writer.state, stack)
                if starts_over(lock.writer.state, spec, snapshot.layout):
                    raise SnapshotOutdatedError(self.table)
            return self._publish(lock.writer, spec, snapshot, reason, began, stop)

    def _open_alone(self, spec: Spec, state: State, stack: ExitStack) -> TableSnapshot:
        for pause in _PAUSES:
            with ExitStack() as attempt:
                snapshot = attempt.enter_context(closing(self._site.source.snapshot(self._store.id)))
                try:
                    table = attempt.enter_context(closing(snapshot.table(spec, state.bookmark)))
                except (CaptureBrokenError, SnapshotOutdatedError) as error:
                    broken = isinstance(error, CaptureBrokenError)
                else:
                    stack.push(attempt.pop_all())
                    return table
            if broken:
                self._site.source.repair(spec, self._store.id)
            else:
                time.sleep(pause)
        raise SnapshotOutdatedError(self.table)

    def _make_room(self, writer: Writer, spec: Spec, snapshot: TableSnapshot, stack: ExitStack) -> TableSnapshot:
        """Fit the store to new settings. It can take minutes, so this lets the snapshot go and returns another."""
        layout = snapshot.layout
        stack.close()
        if starts_over(writer.state, spec, layout):
            writer.clear()
        writer.set_facets(Bodies(spec, layout, layout).facet_count, len(spec.filters) if spec.list_order else None)
        snapshot = self._open_alone(spec, writer.state, stack)
        if key_fields(snapshot.layout) != key_fields(layout):
            raise TryAgainError(f"The key of table {self.table!r} is changing; a migration may be under way.")
        return snapshot

    def run_in_round(
        self, source: Snapshot, known: State, began: int, *, reason: str | None, stop: threading.Event
    ) -> Passed:
        """Make a pass in a round's snapshot. `known` is the table's state from before that was taken."""
        with self._store.write(self.table, wait=0) as writer:
            state = writer.state
            if not (state.spec and _same_content(state, known) and writer.lineage == state.lineage):
                raise SnapshotOutdatedError(self.table)
            with closing(source.table(state.spec, state.bookmark)) as snapshot:
                reason = _found_reason(snapshot, state) or reason
                if reason and (starts_over(state, state.spec, snapshot.layout) or not schedule.is_small(state)):
                    raise LongRescanError(reason)
                return self._publish(writer, state.spec, snapshot, reason, began, stop)

    def advance(self, known: State, began: int) -> State | None:
        """Move the horizon of a table that has no work. Returns None if its content is not the `known` one."""
        return self._move_horizon(known, lambda state: horizon.idle(state, began, SECOND))

    def reach(self, known: State, stamp: int) -> State | None:
        """As `advance`, but up to a change of membership, so that a member's run can include that."""
        return self._move_horizon(known, lambda state: replace(state, horizon=max(state.horizon, stamp)))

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
        stop: threading.Event | None,
    ) -> Passed:
        if not (reason or snapshot.queued):
            return self._save(writer, Passed(horizon.idle(writer.state, began, SECOND)))
        # A polled table, or a small one with no key, may be rescanned for the same reason all day.
        repeated = reason == writer.state.rescan_reason and (spec.polled or schedule.is_small(writer.state))
        if reason and not repeated and reason != schedule.FIRST_READ:
            log.info("Rescanning table %r, because %s.", self.table, reason)
        state = self._publisher(spec, snapshot, stop, writer).publish(rescan=bool(reason))
        return self._save(writer, _rescanned(state, snapshot, reason, began) if reason else Passed(state, snapshot))

    def _publisher(
        self, spec: Spec, snapshot: TableSnapshot, stop: threading.Event | None, writer: Writer
    ) -> Publisher:
        def check_stopped() -> None:
            if stop and stop.is_set():
                raise StoppedError

        members_known = self._site.state(spec.ledger).horizon if spec.ledger else 0
        return Publisher(writer, spec, snapshot, self._store.now, check_stopped, after=members_known)

    def _save(self, writer: Writer, passed: Passed) -> Passed:
        state = replace(passed.state, fault=None, missing=False)
        if state != writer.state:
            writer.save(state)
        return passed._replace(state=state)

    def note_fault(self, error: GaplessError) -> None:
        """Leave it in the store, for `status`."""
        with suppress(GaplessError), self._store.write(self.table, wait=0.1) as writer:
            if writer.state.fault != str(error):
                writer.save(replace(writer.state, fault=str(error), missing=isinstance(error, MissingTableError)))

    def expire(self, *, wait: float) -> None:
        with self._store.write(self.table, wait) as writer:
            if not writer.state.layout:
                return
            writer.save(state := horizon.expire(writer.state, self._store.now()))
        announce(self._store, self.table, state)


def _rescanned(state: State, snapshot: TableSnapshot, reason: str, began: int) -> Passed:
    return Passed(replace(state, rescanned=began, rescan_reason=reason), snapshot, rescanned=True)


def _can_go_in_parts(writer: Writer, spec: Spec, snapshot: TableSnapshot, forced: str | None) -> bool:
    """It takes a queue of keys. And a read that was begun can go on only if that explains all that happened since."""
    state = writer.state
    if spec.polled or not snapshot.layout.key:
        return False
    is_same = (state.spec, state.lineage) == (spec, writer.lineage)
    return not state.layout or (is_same and not (forced or _found_reason(snapshot, state)))


def _found_reason(snapshot: TableSnapshot, state: State) -> str | None:
    """Why the source says that a rescan is needed."""
    return schedule.NEW_COLUMNS if snapshot.layout != state.layout else snapshot.whole


def _same_content(one: State, other: State) -> bool:
    """Whether no pass that read the source came between two states of a table."""
    return (one.bookmark, one.rescanned, one.changes) == (other.bookmark, other.rescanned, other.changes)
