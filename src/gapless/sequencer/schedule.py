"""What is due for a table, and why. These are pure functions of what is known and of the time."""

from enum import Enum
from typing import NamedTuple

from gapless.clock import DAY, SECOND, micros
from gapless.config.spec import Spec
from gapless.store.model import SlowSpell, State

SMALL = 10_000  # rows in a table whose rescan is quick enough for a round

# Reasons for a rescan. Each follows "because", in the log and in `status`. A source adds those that only it can see.
FIRST_READ = "it had not been read in"
NEW_SETTINGS = "its settings changed"
STORE_WENT_BACK = "the store was restored, or failed over"
EXPIRED = "its checkpoints were expired"
CLOCK_WENT_BACK = "the clock went back"
DAILY = "a day had passed since its last rescan"
POLL = "its poll was due"
NEW_COLUMNS = "its columns changed"
AFTER_FAILURE = "its last pass failed"
REQUESTED = "a rescan was asked for"

# Nothing is known to be wrong with the table, so it stays in the rounds while such a rescan waits.
ROUTINE = (DAILY, EXPIRED, CLOCK_WENT_BACK)


class Lane(Enum):
    """Where a pass runs. All but the round are pools of threads, so that each kind of slow work fills only its own."""

    ROUND = "round"
    QUICK = "quick passes"  # repairs, new settings for a small table, and polls that were quick last time
    RESCANS = "rescans"
    POLLS = "polls"


class Due(NamedTuple):
    lane: Lane
    reason: str | None = None  # for a rescan


class Recent(NamedTuple):
    """What this process has learned from its last attempts at a table."""

    failed: bool = False
    forced: str | None = None  # why the next pass must be a rescan, whatever it finds
    handed_over: Due | None = None  # what a round found, and could not do
    was_quick: bool = False


def rescan_reason(state: State, spec: Spec, lineage: str, poll: float | None, now: int) -> str | None:
    """Why the next pass must read every row, as far as the store can tell."""
    if not state.layout:
        return FIRST_READ
    if spec != state.spec:
        return NEW_SETTINGS
    if lineage != state.lineage:
        return STORE_WENT_BACK
    if not state.rescanned:
        return EXPIRED
    if now < state.rescanned - SECOND:
        return CLOCK_WENT_BACK
    if now >= state.rescanned + (micros(poll) if poll else DAY):
        return POLL if poll else DAILY
    return None


def is_small(state: State) -> bool:
    """A view may be slow at any size, so no polled table is small."""
    return bool(state.layout and state.spec and not state.spec.polled and state.rows < SMALL)


def due(state: State, spec: Spec, lineage: str, poll: float | None, recent: Recent, now: int) -> Due | None:
    """The pass that a table needs even if nothing is in its queue."""
    reason = rescan_reason(state, spec, lineage, poll, now)
    if reason is None or reason in ROUTINE:
        reason = recent.forced or reason
    needs_retry = recent.failed or state.fault is not None

    if spec.polled:
        if reason or needs_retry:
            return Due(Lane.QUICK if recent.was_quick else Lane.POLLS, reason or AFTER_FAILURE)
        return None
    if recent.handed_over:
        return recent.handed_over
    if reason is None:
        return Due(Lane.ROUND) if needs_retry else None
    if not is_small(state):
        return Due(Lane.RESCANS, reason)
    # These two change more than the table's rows, which a round leaves alone.
    return Due(Lane.QUICK if reason in (NEW_SETTINGS, STORE_WENT_BACK) else Lane.ROUND, reason)


def may_make_slow_passes(last: SlowSpell, now: int, *, is_wanted: bool) -> bool:
    """After slow passes there is a break, in which every worker can run a quick round for the other tables.

    Without it, a request would wait for a slow pass by each worker in turn. One that waits for a slow table ends the
    break early, so that its worker goes next.
    """
    return abs(now - last.ended) >= last.took // (4 if is_wanted else 2)


def pause_after_failure(seconds_spent: float, *, cheap: bool) -> float:
    """Requests do not wait out a long pause, so that is only for failures that may have cost a whole rescan."""
    return min(4 * seconds_spent, 0.9 if cheap else 300)


def upkeep_period(spec: Spec, snapshot_ttl: float, table_count: int) -> float:
    """Seconds between two visits to an idle table, which move its horizon and prune it.

    Many tables take turns, one each second. The horizon must still move several times within the retention, or the
    checkpoints of a quiet table would expire at its next change.
    """
    period = max(min(30.0, snapshot_ttl / 2), table_count)
    return max(1.0, min(period, spec.retention / 4)) if spec.retention else period
