"""How a handler reads one table, as its caller may see it."""

from collections.abc import Callable
from typing import TypeVar

from gapless.access.rules.grants import Access
from gapless.api.request.call import Call
from gapless.api.request.caller import memberships_unknown
from gapless.reading.rows import Rows, rows_for
from gapless.store.interface import View

T = TypeVar("T")


async def read_rows(call: Call, table: str, reader: Callable[[Rows], T]) -> T:
    """Read from one snapshot of the store. `reader` is called again if the caller turns out to have left an owner."""
    while True:
        access = await call.access(table)

        def read(view: View, access: Access = access) -> tuple[T, int]:
            rows = rows_for(view, access)
            return reader(rows), rows.newest_shown

        result, newest_shown = await call.service.read(table, read)
        if await _was_member_at(call, table, access, newest_shown):
            return result


async def _was_member_at(call: Call, table: str, access: Access, stamp: int) -> bool:
    """A list shows rows as they are now, which may be later than the memberships were known when it was read."""
    if not (access.ledger and access.memberships) or stamp <= access.ledger.horizon:
        return True
    stale = call.stale
    await call.freshen([table], move_horizons=False, new_round=True)
    call.stale |= stale
    now = await call.access(table)
    assert now.ledger and now.memberships
    if now.ledger.horizon < stamp:
        raise memberships_unknown()
    return access.memberships.present.items() <= now.memberships.present.items()


async def poll_rows(call: Call, table: str, reader: Callable[[Rows], T], *, after: int, limit: int) -> T:
    """For the changes after a stamp, which are usually few or none. The reader must stop at the rows' horizon."""
    access = await call.access(table)
    if access.last_change > after:
        after = -1  # there is much to read, even if the table has not changed
    return await call.service.poll(table, lambda view: reader(rows_for(view, access)), after=after, limit=limit)
