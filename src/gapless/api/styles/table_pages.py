"""The tables style's pages. All pages of a run show the table as it was at the first one's horizon."""

from typing import NamedTuple

from starlette.responses import Response

from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError, encode, page_response
from gapless.api.request.reading import read_rows
from gapless.api.styles.cursors import BadSealError
from gapless.api.styles.served import Served
from gapless.api.styles.table_changes import sync_text, sync_times
from gapless.clock import micros
from gapless.reading.checkpoints import can_read_at
from gapless.reading.rows import Rows
from gapless.status.checkpoints import Checkpoint
from gapless.store.model import FeedPosition, Frame

DEFAULT_LIMIT, MAX_LIMIT, MAX_RAW_LIMIT = 1000, 100_000, 10_000


class TableRun(NamedTuple):
    """What a cursor carries. Counting the total again on each page would make a run quadratic."""

    at: int
    after: int
    total: int
    began: int
    synced: int
    members_known: int  # a member's run shows the owners that it had then
    owners: int = 0  # how many those are. It cannot go on once it has fewer.


def require_raw(call: Call) -> None:
    if not call.key.raw:
        raise ApiError(403, "not_permitted", "Raw routes need a raw key.")


async def unknown_raw_table(call: Call) -> Response:
    require_raw(call)
    raise ApiError(404, "resource_missing", "There is no such table.")


async def page(served: Served, call: Call, *, raw: bool) -> Response:
    if raw:
        require_raw(call)
    grant, service = call.admit(served.name, "tables"), call.service
    query = call.query(("limit", "cursor", "offset", *(() if raw else served.filters)))
    if "offset" in query:
        raise ApiError(400, "invalid_request", "Paging by offset is not supported. Pass next_cursor as cursor.")
    limit = query.limit(DEFAULT_LIMIT, MAX_RAW_LIMIT if raw else MAX_LIMIT)
    for_cursor = ["table", served.name, grant.identity, served.conditions(query), raw]
    resumed, synced = None, 0
    if "cursor" in query:
        try:
            resumed = TableRun(*service.cursors.open(for_cursor, query["cursor"]).numbers)
        except (BadSealError, TypeError):  # the latter if it has other contents than ours
            raise ApiError(400, "invalid_request", "Invalid cursor for this table and query.") from None
    else:
        await call.freshen([served.name])
        if raw:  # before the rows: the time shown may be older than they are, but never newer
            synced = (await sync_times(call, [served.name])).get(served.name, 0)

    def read(rows: Rows) -> Response:
        if not rows.state.layout:
            raise ApiError(400, "unavailable", f"Table '{served.table.api_name}' is not ready: it has not synced.")
        members_known = resumed.members_known if resumed else rows.members_known
        owners = rows.pin(members_known)
        state, now = rows.state, service.store.now()
        selection = served.selection(state, query)
        shown = synced or state.renewed
        run = resumed or TableRun(state.horizon, 0, rows.count(selection), now, shown, members_known, owners)
        # A snapshot is kept for as long as its reader's rows stay the same. Whether other owners' do must not show.
        aged = now - run.began > micros(service.config.snapshot_ttl) or not state.is_whole_at(run.at)
        if owners < run.owners or not can_read_at(state, run.at) or (aged and rows.last_change() > run.at):
            raise ApiError(409, "conflict", "Table was re-synced during pagination; restart without cursor.")

        found = rows.by_stamp(
            selection, Frame(), after=FeedPosition(run.after), at=run.at, limit=limit, tombstones=False
        )
        following = run._replace(after=found.last_stamp, total=run.total - (0 if raw else found.count))
        if not found.more:
            call.log_entry.checkpoint = Checkpoint(served.name, "tables", 0, run.at, run.at)
        elif not resumed:
            service.open_runs.note([run.at])
        rest = {
            "count": found.count,
            "next_cursor": service.cursors.seal(for_cursor, *following) if found.more else None,
            "total": run.total,
            **({"table_name": served.name} if raw else {}),
        }
        headers = {"X-Snapshot-At": sync_text(run.synced)} if raw else None
        return page_response([b'{"data":[', *found.parts, b"],", encode(rest)[1:]], headers)

    return await read_rows(call, served.name, read)
