"""Sync times: when each table last changed, for each audience. They are `last_sync_at`, and they wake long polls.

A stamp is ordered only within its table: a slow pass commits after another table's later one. So a change gets its
sync time once it has committed. If a crash comes in between, the next pass makes up for it.
"""

from collections.abc import Callable, Sequence

from gapless.store.interface import Store
from gapless.store.model import EVERYONE, State

# Nobody's audience. A time for it says that a cut shows something which was announced before the cut was made.
NEW_CUT = b"c"

Tell = Callable[[str, Sequence[bytes]], object]  # takes a table, and the audiences that have news there


def audience(owner: bytes | None) -> bytes:
    """Those who read one owner's rows or, for None, the rows of all."""
    return b"a" if owner is None else b"o" + owner


def key_audience(key_id: str) -> bytes:
    return b"k" + key_id.encode()


def announce(store: Store, table: str, state: State, tell: Tell | None = None) -> bool:
    """Returns whether there was anything to announce. `tell` hears first, without waiting for the store's commit."""
    # If another worker gets in between, look again: an owner told twice of one change would learn when others wrote.
    while max(state.changed, state.renewed) > (recorded := store.syncs.recorded(table)):
        with store.read(table) as view:
            now = view.state
            if now.renewed > recorded:
                audiences = [EVERYONE]
            else:
                audiences = [audience(owner) for owner in (None, *view.owners_changed(recorded))]
        if tell:
            tell(table, audiences)
        # Even if the clock has gone back. A time from within a downtime would pass for a lost store's.
        not_before = now.downtimes[-1].ended + 1 if now.downtimes else 0
        if store.syncs.record(table, audiences, (recorded, max(now.changed, now.renewed)), not_before):
            return True
    return False
