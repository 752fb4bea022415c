"""Whether a table can go on from what a client brings. Every style asks here, with the state that holds for its caller.

There are two ways to lose a checkpoint. Deletions after it may have been forgotten, which the floor says. Or this store
never issued it, because the store was restored from a backup that is older: see `sequencer.restarts`.
"""

from gapless.clock import SECOND
from gapless.store.model import State
from gapless.store.owners import FOR_EVER


def is_issued(state: State, stamp: int) -> bool:
    """Whether this store can have given a horizon to a client."""
    return stamp <= state.horizon and not state.downtime_around(stamp, stamp)


def has_expired(state: State, checkpoint: int) -> bool:
    """Whether deletions after a checkpoint may have been forgotten."""
    return checkpoint < state.floor


def can_follow(state: State, checkpoint: int) -> bool:
    """Whether the store has every change since a checkpoint."""
    return is_issued(state, checkpoint) and not has_expired(state, checkpoint)


def can_read_at(state: State, horizon: int) -> bool:
    """Whether a run that began at a horizon can go on. `State.is_whole_at` says if it will show one instant."""
    return state.expired <= horizon and is_issued(state, horizon)


def can_follow_watermark(state: State, second: int, reached: int) -> bool:
    """A watermark stands for any horizon in its second. A checkpoint or a cursor may have `reached` a later stamp.

    A run from 0 has no deletion to miss.
    """
    return not second or _can_follow_clock(state, second, reached, earliest=FOR_EVER)


def can_follow_time(state: State, time: int) -> bool:
    """A time from before the table was first read in asks for all of it."""
    return _can_follow_clock(state, time // SECOND, time - 1, earliest=0)


def _can_follow_clock(state: State, second: int, reached: int, *, earliest: int) -> bool:
    """A time from before the first read stands for that read, unless it is before `earliest`.

    `complete_since` takes the place of `earliest`: it says from when another API's checkpoints can be followed.
    """
    if reached + 1 >= (earliest if state.taken_over is None else state.taken_over):
        reached = max(reached, state.born)
    return not (has_expired(state, reached) or state.downtime_around(second * SECOND, (second + 1) * SECOND - 1))


def last_sync_for(state: State, last_sync: int, since: int) -> int:
    """A table's last_sync_at for a client that asks with `since`.

    If only a lost store can have issued that, the client's copy may be the lost store's. Then the table counts as
    changed by the restart.
    """
    ends = [down.ended for down in state.downtimes if max(down.horizon, down.last_sync) < since < down.ended]
    return max([last_sync, *ends])
