"""The scheduler's choices. They are pure functions of what is known and of the time, in seconds or microseconds."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gapless.clock import SECOND, micros
from gapless.config.spec import Spec
from gapless.sequencer.passes import rescans
from gapless.sequencer.pools import Lane
from gapless.store.model import Cut, LateRound, Poll, State, Wait

QUICK = 0.5  # seconds for which a round is waited for. What is left of it then goes on in the background.
SLOW = 0.1  # seconds. A table whose last pass took this long goes last in its round, and is not waited for.

_LONGEST_REST = 300 * SECOND
_SILENCE = 3 * SECOND  # after which the worker of a late round is taken for dead
_RENEWAL = 30 * SECOND  # after which a cut is recorded again though nothing changed, to show that a server is running


class Due(NamedTuple):
    lane: Lane
    reason: str | None = None  # for a rescan

    @property
    def is_routine(self) -> bool:
        return self.reason in rescans.ROUTINE


class Recent(NamedTuple):
    """What this process has learned from its last attempts at a table."""

    failed: bool = False
    forced: str | None = None  # why the next pass must be a rescan, whatever it finds
    handed_over: Due | None = None  # what a round found, and could not do
    took: float = 0.0  # seconds


def due(state: State, spec: Spec, lineage: str, poll: float | None, recent: Recent, now: int) -> Due | None:
    """The pass that a table needs even if nothing is in its queue."""
    reason = rescans.reason(state, spec, lineage, poll, now, recent.forced)
    needs_retry = recent.failed or state.fault is not None

    if spec.apart:
        if reason or needs_retry:
            return Due(Lane.QUICK if 0 < recent.took < 1 else Lane.POLLS, reason or rescans.AFTER_FAILURE)
        return None
    if recent.handed_over:
        return recent.handed_over
    if reason in rescans.BEYOND_ROWS or (spec.polled and needs_retry):  # or each try would poll all the others
        return alone(state, reason)
    return Due(Lane.ROUND, reason) if reason or needs_retry else None


def alone(state: State, reason: str | None) -> Due:
    """A pass that needs a snapshot of its own."""
    return Due(Lane.QUICK if rescans.is_small(state) else Lane.RESCANS, reason)


def poll_is_due(last: Poll | None, interval: float, now: int) -> bool:
    """However short the interval, the quick part of a poll is followed by a rest as long as itself."""
    if not last or now < last.began - SECOND:
        return True
    return now >= last.began + max(micros(interval), 2 * min(last.took, micros(QUICK)))


def resting(last: Cut, now: int) -> list[str]:
    """A late poll's slow tables rest as long as it took, then start again together. The others are polled as ever."""
    return last.resting if 0 < last.rested - now <= _LONGEST_REST else []


def must_wait(table: str, last: Cut, now: int) -> bool:
    """Whether a table that was late last time stays out of a round, since others are late now.

    Two slow tables that each started again at once would overlap for ever, and no round would have both. So a table
    waits for its own round and for later ones, and they all start again together. But it does not wait for a pass that
    has proved to be much longer than its own: that one will do the waiting.
    """
    if not (wait := last.waiting.get(table)):
        return False
    patience = 1.5 * max(wait.took, micros(QUICK))
    return any(number >= wait.round and now - late.since < patience for number, late in alive(last, now).items())


def with_late_rounds(
    cut: Cut, last: Cut, ours: Mapping[int, int | None], waits: Mapping[str, Wait | None], now: int
) -> Cut:
    """Each cut passes on what the last one said of late rounds, so that all workers decide alike.

    `ours` says when the present pass of each of this worker's began. None there, or in `waits`, ends an entry.
    """
    late = alive(last, now)
    for number, since in ours.items():
        late.pop(number, None)
        if since is not None:
            late[number] = LateRound(since, seen=now // SECOND * SECOND)
    youngest = max(late, default=-1)
    waiting = {table: wait for table, wait in {**last.waiting, **waits}.items() if wait and wait.round <= youngest}
    tired, rested = resting(last, now), last.rested if resting(last, now) else 0
    if cut.poll and cut.poll.round == cut.round and cut.is_late:
        slow = _in_need_of_rest(waits, table_count=len(cut.horizons.keys() | waiting.keys()))
        if slow:
            tired, rested = sorted({*tired, *slow}), max(rested, now + min(cut.poll.took, _LONGEST_REST))
    return replace(cut, late=late, waiting=waiting, resting=tired, rested=rested)


def _in_need_of_rest(waits: Mapping[str, Wait | None], table_count: int) -> list[str]:
    """Those that took more than their share of a poll's quick part. The others were late only for standing behind."""
    return [name for name, wait in waits.items() if wait and wait.took * table_count >= micros(QUICK)]


def alive(last: Cut, now: int) -> dict[int, LateRound]:
    return {number: late for number, late in last.late.items() if abs(now - late.seen) < _SILENCE}


def says_the_same(cut: Cut, last: Cut) -> bool:
    """Whether a cut need not be recorded.

    A new round then goes by the last one's number. So that one must be complete, or what it gained later would pass for
    newer than it is.
    """
    is_complete = not (last.is_late or last.round in last.late)
    if not (cut.round == last.round or (is_complete and not cut.is_late and abs(cut.time - last.time) < _RENEWAL)):
        return False
    return replace(cut, number=last.number, round=last.round, time=last.time, stamp=last.stamp) == last


def pause_after_failure(seconds_spent: float, seconds_failing: float, *, cheap: bool) -> float:
    """Requests do not wait out a long pause, so that is only for a lasting fault whose tries each cost a rescan."""
    return min(seconds_spent + seconds_failing / 10, 4 * seconds_spent, 0.9 if cheap else 300)
