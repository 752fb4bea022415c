"""`complete_since`: tombstones for the rows that count as deleted, and that no pass has seen live.

A client of the API that we replace may hold such a row. Every tombstone and row of ours is stamped after the table was
`born`, so that client's checkpoint can stand for that stamp. It goes on after the first read, since the other API may
still be serving, and a row can come and go between two passes.
"""

import logging

from msgspec.structs import replace

from gapless.config.spec import Spec
from gapless.sequencer.passes.reading import Reader
from gapless.source.interface import OddKeyError, RowError
from gapless.store.model import State

log = logging.getLogger("gapless")


def record(reader: Reader, spec: Spec, state: State, *, whole: bool) -> State:
    """Call it once the live rows are put. Unless the `whole` table was read, it looks only at the queue."""
    if spec.complete_since is None:
        return replace(state, taken_over=None)
    is_new = state.taken_over is None
    if spec.ledger and state.rescanned and not 0 < (state.taken_over or 0) <= state.born:
        # Its members would hear of rows that were deleted before they joined.
        if is_new:
            log.warning("Table %r has members, so `complete_since` works only from its first read.", spec.table)
        return replace(state, taken_over=max(spec.complete_since, state.born + 1))
    # Once the floor has moved, those checkpoints have expired, and pruned tombstones must not come back.
    if state.floor == state.born and (spec.deleted_when or spec.deleted_with):
        bare = reader.snapshot.bare()
        if whole or is_new:
            listed = bare.all_rows()
        else:
            listed = bare.narrowed(0).queued_rows() if 0 in bare.taps.queued else iter(())
        unknown = (reader.diff.unknown(batch).bodies for batch in reader.unless_stopped(listed))
        for keys in reader.unless_stopped(reader.scratch.set_aside(filter(None, unknown))):
            _bury(reader, keys, content=spec.whole_tombstones)
    return replace(state, taken_over=spec.complete_since)


def _bury(reader: Reader, keys: list[bytes], *, content: bool) -> None:
    """The store may also lack a live row, such as a bad one. A deleted one that cannot be rendered keeps its key."""
    try:
        live = set(reader.snapshot.live_keys(keys))
        if deleted := [key for key in keys if key not in live]:
            for batch in reader.snapshot.with_deleted(content=content).rows_with(deleted):
                reader.diff.bury(batch)
    except (RowError, OddKeyError):
        if len(keys) > 1:
            _bury(reader, keys[: len(keys) // 2], content=content)
            _bury(reader, keys[len(keys) // 2 :], content=content)
        elif content:
            _bury(reader, keys, content=False)
