"""Compresses the rows that small passes have left loose, and those that release 0.1 stored.

Loose rows are read like any others. So that release's store needs no more than this, a batch at a time while it is
served, and its upgrade can stop at any point and go on later.
"""

import logging

from msgspec.structs import replace

from gapless.site import Site
from gapless.store.model import State

log = logging.getLogger("gapless")

_FEWEST, _MOST = 256, 2000  # versions in one transaction


def needs_upgrade(state: State) -> bool:
    return bool(state.layout and (not state.packed or state.upgrade_left))


def pack(site: Site, table: str) -> bool:
    """Pack the next batch of a table's versions. Returns whether there may be more."""
    with site.store.write(table, wait=0) as writer:
        before = writer.state
        if not before.layout:
            return False
        stamps, upgrading = writer.stamps(before.packed, before.horizon, _MOST), needs_upgrade(before)
        if len(stamps) < _FEWEST and not upgrading:
            return False
        more = len(stamps) == _MOST
        upto = stamps[-1] if more else before.horizon
        writer.pack(before.packed, upto)
        # Rows stand in for versions, which are not counted, so the figure stays at 1 until the true end.
        was_left = before.upgrade_left or before.rows
        left = max(1, was_left - len(stamps)) if upgrading and more else 0
        writer.save(replace(before, packed=upto, upgrade_left=left))

    if upgrading:
        was_done, done = (_percent(before.rows, each) for each in (was_left, left))
        if not before.packed or not left or done // 10 != was_done // 10:
            log.info("Compressing table %r in the store: %d%%.", table, done)
    return more


def _percent(rows: int, left: int) -> int:
    return 100 * max(0, rows - left) // max(1, rows) if left else 100
