"""How a table's horizon and floor move. Neither ever moves back, whatever the clock does."""

from msgspec.structs import replace

from gapless.clock import SECOND, micros
from gapless.store.model import State


def next_stamp(state: State, now: int) -> int:
    if state.horizon - now > 2 * SECOND:
        # The clock has jumped back. If the horizon waited for it, the watermark would stick and every run repeat.
        # So go on with the time that passes, a little slower, and let the clock catch up.
        return past_downtime(state, state.horizon + max(1, (now - state.clock) * 15 // 16))
    return past_downtime(state, max(now, state.horizon + 1))


def past_downtime(state: State, stamp: int) -> int:
    """A horizon must not come to stand within a downtime, or the checkpoints that it gave would be refused."""
    return max(stamp, state.downtimes[-1].resumed) if state.downtimes else stamp


def resumed(state: State) -> int:
    """The horizon or, if it has yet to jump over a downtime, where it will land. A ledger must cover that."""
    return past_downtime(state, state.horizon)


def advance(state: State, horizon: int, now: int) -> State:
    # The floor follows the horizon and not the deletions pruned, whose times belong to their owners.
    return replace(state, horizon=horizon, clock=now, floor=max(state.floor, forgettable(state, horizon)))


def idle(state: State, now: int, period: int) -> State:
    """After a pass that found nothing. The horizon moves only into a new period, which saves most commits."""
    stamp = next_stamp(state, now)
    jumped_back = now < state.clock - SECOND  # note it, or no time would seem to pass until the clock had returned
    if jumped_back or stamp // period > state.horizon // period:
        return replace(advance(state, stamp, now), complete=now)
    return state


def unread(state: State, now: int) -> State:
    """As `idle`, with no pass. That a polled table has no work says nothing of what was committed."""
    moved = idle(state, now, SECOND)
    return replace(moved, complete=state.complete) if state.spec and state.spec.polled else moved


def reach(state: State, stamp: int) -> State:
    """With the horizon at a stamp or beyond it."""
    return replace(state, horizon=past_downtime(state, stamp)) if state.horizon < stamp else state


def forgettable(state: State, horizon: int) -> int:
    """The stamp up to which deletions are older than the table's retention."""
    return 0 if state.retention is None else horizon - micros(state.retention)


def expire(state: State, now: int, beyond: int = 0) -> State:
    """Put the floor above every checkpoint issued so far, even the watermarks of this same second."""
    horizon = (max(next_stamp(state, now), beyond + 1) // SECOND + 1) * SECOND
    state = replace(state, horizon=horizon, clock=now, floor=horizon - 1, renewed=horizon, rescanned=0, sweep=None)
    return replace(state, expired=state.floor) if state.born else replace(state, born=state.floor)
