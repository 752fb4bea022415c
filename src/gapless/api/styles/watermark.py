"""The watermark style's two lists."""

from collections.abc import Mapping

from starlette.responses import Response

from gapless.access.rules.grants import Grant
from gapless.api.request.answering import Answer, answer_or_wait
from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError, bad_parameter, encode, page_response, window_expired
from gapless.api.request.query import Query, whole_number
from gapless.api.request.reading import poll_rows, read_rows
from gapless.api.styles import by_id
from gapless.api.styles.cursors import BadSealError
from gapless.api.styles.served import Served, as_of
from gapless.api.styles.tombstones import changes_page
from gapless.clock import LAST_SECOND, SECOND
from gapless.reading.checkpoints import can_follow_watermark, is_issued
from gapless.reading.rows import Rows
from gapless.status.checkpoints import Checkpoint
from gapless.store.model import FeedPosition, Page

DEFAULT_LIMIT, MAX_LIMIT = 100, 10_000

_START_AGAIN = "Start again from updated_after=0."


async def list_rows(served: Served, call: Call) -> Response:
    grant = call.admit(served.name, "watermark")
    dates = ("start_date", "end_date") if served.spec.date_column else ()
    query = call.query(("updated_after", "starting_after", "limit", "checkpoint", "wait", *dates, *served.filters))
    limit = query.limit(DEFAULT_LIMIT, MAX_LIMIT)
    for name in dates:
        query.date(name)
    if "updated_after" in query:
        return await _incremental(served, call, grant, query, limit)
    for name in ("checkpoint", "wait"):
        if name in query:
            raise bad_parameter(name, "Goes only with updated_after.")
    return await _classic(served, call, query, limit)


async def _classic(served: Served, call: Call, query: Query, limit: int) -> Response:
    def read(rows: Rows) -> Response:
        selection = served.selection(rows.state, query)
        after = by_id.find(served, rows, query["starting_after"]).key if "starting_after" in query else b""
        page = rows.by_key(selection, by_id.frame(served), after=after, limit=limit)
        cursor = by_id.id_text(served, rows, page.last_key) if page.more else None
        return _envelope(page, {"next_cursor": cursor}, None if after else as_of(rows.state))

    if "starting_after" not in query:
        await call.freshen([served.name])
    return await read_rows(call, served.name, read)


async def _incremental(served: Served, call: Call, grant: Grant, query: Query, limit: int) -> Response:
    cursors, wait = call.service.cursors, query.wait()
    second = _second(query["updated_after"])
    conditions = served.conditions(query)
    for_checkpoint = ["checkpoint", served.name, grant.identity, conditions]
    for_cursor = ["run", served.name, grant.identity, conditions, second]
    if grant.listed and second and "checkpoint" not in query:
        raise bad_parameter("checkpoint", "Required with a token that lists its owners, since the list may change.")

    after, end, exact = second * SECOND - 1, None, 0
    if "checkpoint" in query:
        try:
            [exact] = cursors.open(for_checkpoint, query["checkpoint"]).numbers
        except BadSealError:
            raise window_expired(_START_AGAIN) from None
        after = exact if exact // SECOND == second else after  # it refines its own watermark, and no other
    sent, within = after, b""
    if "starting_after" in query:
        try:
            (after, end), within = cursors.open(for_cursor, query["starting_after"])
        except BadSealError:
            message = "This cursor was not issued for this query. Start the run again."
            raise ApiError(404, "resource_missing", message, param="starting_after") from None

    def read(rows: Rows) -> Answer:
        state = rows.state
        selection = served.selection(state, query)
        if not (can_follow_watermark(state, second, after) and is_issued(state, end or exact)):
            raise window_expired(_START_AGAIN)
        at = end or state.horizon
        page = Page()
        if after < state.changed or within:
            page = changes_page(served, rows, selection, FeedPosition(after, within), at, limit)
        if not page.more:
            call.log_entry.checkpoint = Checkpoint(served.name, "watermark", sent, at, at)
        elif not end:
            call.service.open_runs.note([at])
        paging = {
            "next_cursor": cursors.seal(for_cursor, page.last_stamp, at, rest=page.within) if page.more else None,
            "watermark": at // SECOND,
            "checkpoint": cursors.seal(for_checkpoint, at),
        }
        return _envelope(page, paging), page.count > 0

    async def attempt() -> Answer:
        call.admit(served.name, "watermark")
        return await poll_rows(call, served.name, read, after=after, limit=limit)

    if end:
        return (await read_rows(call, served.name, read))[0]
    return await answer_or_wait(call, [served.name], wait, attempt)


def _second(text: str) -> int:
    second = whole_number(text)
    if second is None or second > LAST_SECOND:
        milliseconds = " This looks like milliseconds." if second and second < LAST_SECOND * 1000 else ""
        raise bad_parameter("updated_after", f"Must be Unix seconds, from 0 to {LAST_SECOND}.{milliseconds}")
    return second


def _envelope(page: Page, paging: Mapping[str, object], headers: dict[str, str] | None = None) -> Response:
    rest = encode({"has_more": page.more, **paging})[1:]
    return page_response([b'{"data":[', *page.parts, b"],", rest], headers)
