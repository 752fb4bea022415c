"""Compresses the rows that small passes have left loose, and gathers those whose chunks pruning has thinned out.

It walks through a table's versions in the order of their stamps, a batch to a transaction. At the end it waits for new
ones. Once a good part of the table has changed, it starts from the beginning again.

Release 0.1 stored only loose rows, which are read like any others. So the same walk is all the upgrade that its store
needs, and that can stop at any point and go on later.
"""

import logging

from msgspec.structs import replace

from gapless.store.interface import Writer
from gapless.store.model import State

log = logging.getLogger("gapless")

_FEWEST, _MOST = 256, 2000  # versions in one transaction
_CHURN = 0.2  # the share of a table's rows that are replaced between two walks
_BEGINNING = 1  # before every stamp, but not the 0 that marks a table of release 0.1


def needs_upgrade(state: State) -> bool:
    return bool(state.layout and (not state.packed or state.upgrade_left))


def pack(writer: Writer) -> bool:
    """Pack the next batch of a table's versions. Returns whether there may be more."""
    before = writer.state
    if not (before.spec and before.layout):
        return False
    state, more = _pack_batch(writer, before)
    churn = state.changes - state.rows  # an insertion leaves no hole
    if not more and churn - state.churn_packed >= max(_FEWEST, _CHURN * state.rows):
        state, more = replace(state, packed=_BEGINNING, churn_packed=churn), True
    if state != before:
        writer.save(state)

    if needs_upgrade(before) and (not before.packed or _percent(state) // 10 != _percent(before) // 10):
        log.info("Compressing table %r in the store: %d%%.", before.spec.table, _percent(state))
    return more


def _pack_batch(writer: Writer, state: State) -> tuple[State, bool]:
    stamps, upgrading = writer.stamps(state.packed, state.horizon, _MOST), needs_upgrade(state)
    if len(stamps) < _FEWEST and not upgrading:
        return state, False
    writer.pack(stamps)
    if len(stamps) < _MOST:
        return replace(state, packed=state.horizon, upgrade_left=0), False
    # Rows stand in for versions, which are not counted, so the figure stays at 1 until the true end.
    left = max(1, (state.upgrade_left or state.rows) - len(stamps)) if upgrading else 0
    return replace(state, packed=stamps[-1], upgrade_left=left), True


def _percent(state: State) -> int:
    """How far the upgrade has come."""
    return 100 * max(0, state.rows - state.upgrade_left) // max(1, state.rows) if state.upgrade_left else 100
