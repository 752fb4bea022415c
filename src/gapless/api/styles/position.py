"""The position style.

A handle holds two marks: how far rows have been sent, and how far deletions have. Rows are paged and deletions are
not, so in the middle of a walk the second is ahead. Both read current versions only, so no id is ever revived.
"""

from starlette.responses import Response

from gapless.access.rules.grants import Grant
from gapless.api.request.answering import Answer, answer_or_wait
from gapless.api.request.call import Call
from gapless.api.request.errors import ApiError, bad_parameter, encode, page_response, unavailable, window_expired
from gapless.api.request.query import Query, whole_number
from gapless.api.request.reading import poll_rows, read_rows
from gapless.api.styles.cursors import BadSealError, ForeignSealError, MisdirectedSealError
from gapless.api.styles.served import Served, as_of
from gapless.clock import micros, parse_timestamp
from gapless.config import PositionFeed
from gapless.reading.checkpoints import can_follow, can_follow_time
from gapless.reading.rows import Rows
from gapless.status.checkpoints import Checkpoint
from gapless.store.model import FeedPosition, Frame, Page, Selection
from gapless.store.row_keys import key_json

DEFAULT_LIMIT = 20
MAX_DELETIONS = 100_000  # in one answer. Past that, loading the list again costs less.

_RELOAD = "Load the list again, and go on from its next_since."


async def changes(served: Served, feed: PositionFeed, call: Call) -> Response:
    grant = call.admit(served.name, "position")
    query = call.query(("since", "limit", "wait"))
    cursors, for_handle = call.service.cursors, _for_handle(served, grant)
    if not query.get("since"):
        raise ApiError(400, "missing_since", "since is required: an ISO 8601 timestamp, or an earlier next_since.")
    limit, wait = _limit(query, feed), query.wait()

    timestamp, within = parse_timestamp(query["since"]), b""
    if timestamp is None:
        try:
            (rows_mark, deletions_mark), within = cursors.open(for_handle, query["since"])
        except BadSealError as error:
            is_misdirected = isinstance(error, MisdirectedSealError)
            if isinstance(error, ForeignSealError) or (is_misdirected and await _may_have_other_owners(served, call)):
                raise window_expired(_RELOAD) from None
            message = "since is neither an ISO 8601 timestamp nor a next_since of this feed and owner."
            raise ApiError(400, "invalid_since", message) from None
    elif timestamp < call.service.store.now() - micros(served.table.retention or 0):
        raise window_expired(_RELOAD)
    else:
        rows_mark = deletions_mark = timestamp - 1

    def read(rows: Rows) -> Answer:
        state = rows.state
        served.layout(state)
        if not (can_follow(state, deletions_mark) if timestamp is None else can_follow_time(state, timestamp)):
            raise window_expired(_RELOAD)
        at, page, deleted = state.horizon, Page(), []
        if deletions_mark < state.changed:
            deleted = rows.departed(Selection(), after=FeedPosition(deletions_mark), at=at, limit=MAX_DELETIONS + 1)
        if len(deleted) > MAX_DELETIONS:
            raise window_expired(_RELOAD)
        if rows_mark < state.changed or within:
            start = FeedPosition(rows_mark, within)
            page = rows.by_stamp(Selection(), _frame(feed), after=start, at=at, limit=limit, tombstones=False)
        marks = page.last_stamp if page.more else at, at
        handle = cursors.seal(for_handle, *marks, rest=page.within if page.more else b"")
        call.log_entry.checkpoint = Checkpoint(served.name, "position", 0 if timestamp else deletions_mark, *marks)
        opening = b'{"data":{"object":%s,"updated":[' % encode(f"{feed.name}_changes")
        rest = b'],"deleted":[%s],%s,"meta":%s}' % (
            b",".join(key_json(departure.key) for departure in deleted),
            encode({"has_more": page.more, "next_since": handle})[1:],
            encode({"request_id": call.log_entry.id}),
        )
        return page_response([opening, *page.parts, rest]), bool(page.count or deleted)

    async def attempt() -> Answer:
        call.admit(served.name, "position")
        return await poll_rows(call, served.name, read, after=rows_mark - bool(within), limit=limit)

    return await answer_or_wait(call, [served.name], wait, attempt)


async def list_rows(served: Served, feed: PositionFeed, call: Call) -> Response:
    grant = call.admit(served.name, "position")
    query = call.query(("cursor", "limit", *served.filters))
    limit, cursors = _limit(query, feed), call.service.cursors
    for_cursor = ["list", served.name, grant.identity, *filter(None, (served.conditions(query), feed.list_order))]
    began, after = None, b""
    if "cursor" in query:
        try:
            [began], after = cursors.open(for_cursor, query["cursor"])
        except BadSealError:
            raise bad_parameter("cursor", "Not a next_cursor of this list. Start again without one.") from None
    else:
        await call.freshen([served.name])

    def read(rows: Rows) -> Response:
        selection = served.selection(rows.state, query)
        if feed.list_order and feed.list_order != (rows.state.spec and rows.state.spec.list_order):
            raise unavailable("The list's order is not ready yet. Please retry.")
        since = began or rows.state.horizon
        page = (rows.by_rank if feed.list_order else rows.by_key)(selection, _frame(feed), after=after, limit=limit)
        if not page.more:
            call.log_entry.checkpoint = Checkpoint(served.name, "position", 0, since, since)
        rest = {
            "has_more": page.more,
            "next_cursor": cursors.seal(for_cursor, since, rest=page.last_key) if page.more else None,
            "next_since": cursors.seal(_for_handle(served, grant), since, since),
            "meta": {"request_id": call.log_entry.id},
        }
        headers = None if began else as_of(rows.state)
        return page_response([b'{"data":[', *page.parts, b"],", encode(rest)[1:]], headers)

    return await read_rows(call, served.name, read)


async def _may_have_other_owners(served: Served, call: Call) -> bool:
    """Than when it got a handle. A token's list of them can change, and so can a table's rules, which expires it."""
    if call.grant(served.name).listed:
        return True
    state = await call.state(served.name)
    served.layout(state)
    return state.expired > 0


def _for_handle(served: Served, grant: Grant) -> object:
    return ["handle", served.name, grant.identity]


def _frame(feed: PositionFeed) -> Frame:
    return Frame(opening=b'{"object":%s,' % encode(feed.object))


def _limit(query: Query, feed: PositionFeed) -> int:
    limit = whole_number(query["limit"]) if "limit" in query else DEFAULT_LIMIT
    if not limit:
        raise bad_parameter("limit", "Must be a positive integer.", code="invalid_limit")
    return min(limit, feed.max_limit)
