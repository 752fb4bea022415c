"""Forgets the versions that no run, cut or checkpoint can need any more.

A replaced version shows at the horizons from its stamp until it was replaced. It is needed only while a client may read
at one of those. So all that were replaced before the oldest such horizon go, and so do those that came and went in a
gap between two.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec.structs import replace

from gapless.sequencer import horizon
from gapless.sequencer.maintenance.open_runs import Period
from gapless.store.interface import Writer
from gapless.store.model import Gap, State

_FEWEST_ROWS, _MOST_ROWS, _MOST_BYTES = 200, 4000, 2**25  # in one transaction
_MOST_GAPS = 200  # in a table's state, which every read decodes


def batch_size(state: State) -> int:
    return min(_MOST_ROWS, max(_FEWEST_ROWS, _MOST_BYTES // (state.widest or 1)))


def prune(writer: Writer, kept_from: int, needed: Sequence[Period] = ()) -> bool:
    """Prune a batch of a table's versions. Returns whether there may be more.

    Reads stay possible within the `needed` periods, and from the horizon `kept_from` on.
    """
    state, batch = writer.state, batch_size(writer.state)
    if not state.layout:
        return False
    kept = _merged([*needed, Period(min(kept_from, state.horizon), state.horizon)])

    deleted = min(state.floor, horizon.forgettable(state, state.horizon))
    count, latest = writer.prune(kept[0].first, deleted, batch)
    if state.spec and state.spec.ledger:
        # A run from which a member's leaving withheld a deletion still gives a checkpoint, good for a whole
        # `retention`. Only the stay can then tell the next run of that row, so it is kept for twice as long.
        writer.stays.prune(horizon.forgettable(state, deleted), batch)
    pruned = max(state.pruned, latest)
    state = replace(state, pruned=pruned, gaps=[gap for gap in state.gaps if gap.before > pruned])

    gaps = [Gap(earlier.last, later.first) for earlier, later in pairwise(kept)]
    state, more_in_gaps = _empty_gaps(writer, state, gaps, batch)
    if state != writer.state:
        writer.save(state)
    return count >= batch or more_in_gaps


def _merged(periods: Iterable[Period]) -> list[Period]:
    """The same horizons, as periods that are in order and do not touch."""
    merged: list[Period] = []
    for period in sorted(periods):
        if merged and period.first <= merged[-1].last + 1:
            merged[-1] = Period(merged[-1].first, max(merged[-1].last, period.last))
        else:
            merged.append(period)
    return merged


def _empty_gaps(writer: Writer, state: State, gaps: Sequence[Gap], batch: int) -> tuple[State, bool]:
    """Look at the next versions in the order in which they were replaced, and forget those that lie within a gap."""
    if not gaps:
        return state, False
    versions = writer.replaced_between(max(state.swept, gaps[0].after), gaps[-1].before, batch)
    if not versions:
        return state, False

    ends = [gap.before for gap in gaps]
    emptied = dict(state.gaps)  # from each gap's start to its end
    unneeded = []
    for stamp, replaced in versions:
        gap = gaps[bisect_left(ends, replaced)]
        if stamp > gap.after and (gap.after in emptied or len(emptied) < _MOST_GAPS):
            emptied[gap.after] = max(emptied.get(gap.after, 0), replaced)
            unneeded.append(stamp)
    if unneeded:
        writer.forget(unneeded)

    more, (_, swept) = len(versions) == batch, versions[-1]
    if more and unneeded:  # one pass replaces all its versions at the same time, and the batch may end among them
        swept -= 1
    return replace(state, swept=swept, gaps=[Gap(*gap) for gap in emptied.items()]), more
