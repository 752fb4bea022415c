"""The position style: list every row once, then follow `?since=…`."""

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from msgspec import Raw, Struct

from gapless.errors import GaplessError
from gapless.mirroring.feeds import Expired, Feed, Page
from gapless.mirroring.feeds.paging import Marks, follow_cursor, is_bookmark, tallied
from gapless.mirroring.http import Http, Params, Refusal, Request, Response, shown

_DATE_MARGIN = 300  # for a slow first page, and for a front end whose clock is ahead of the database's
_LIMIT = 100


class _List(Struct):
    data: list[Raw]
    has_more: bool
    next_cursor: str | int | None = None
    next_since: str | None = None
    total: object = None


class _Data(Struct):
    updated: list[Raw]
    deleted: list[Raw]
    has_more: bool
    next_since: str


class _Body(Struct):
    data: _Data


class Position(Feed):
    protocol_fields = ("object",)
    deletes_last = False

    def __init__(self, url: str, list_url: str, key: Sequence[str]) -> None:
        super().__init__(self._read, key)
        self._url, self._list_url = url, list_url

    def knows_owner(self, checkpoint: Marks) -> bool:
        return bool(checkpoint["is_gapless"])

    def long_poll(self, checkpoints: Mapping[str, Any], now: float) -> Request | None:
        [checkpoint] = checkpoints.values()
        return self._changes_request(checkpoint) if checkpoint["is_gapless"] else None

    def _changes_request(self, marks: Marks) -> Request:
        return Request(self._url, _Body, {"since": marks["since"], "limit": _LIMIT}, secret_as="bearer")

    def _read(self, http: Http, marks: Any) -> Iterator[Page]:
        try:
            if marks is None:
                marks = yield from self._list(http, {"limit": _LIMIT}, {}, None)
            elif is_bookmark(marks):
                marks = yield from self._list(http, marks["params"], marks["draft"], marks["tally"])
            yield from self._changes(http, marks)
        except Refusal as refusal:
            expired = "sync_window_expired" in refusal.text or "invalid_since" in refusal.text
            if expired or ("cursor" in refusal.params and refusal.status in (400, 404, 409, 410)):
                raise Expired(refusal.message) from None
            raise

    def _list(self, http: Http, params: Params, draft: Marks, tally: Marks | None) -> Generator[Page, None, Marks]:
        """Yield every row, and return the position from which to follow their changes."""
        request = Request(self._list_url, _List, params, secret_as="bearer")
        for response, following in follow_cursor(http, request, "cursor", attrgetter("has_more", "next_cursor")):
            draft = draft or self._start_of_list(response)
            tally = tallied(tally, response, is_last=not following)
            bookmark = {"params": following, "draft": draft, "tally": tally} if following else draft
            yield Page(response.body.data, bookmark=bookmark, stale=response.stale)
        return draft

    def _start_of_list(self, response: Response) -> Marks:
        if response.body.next_since:
            return {"since": response.body.next_since, "is_gapless": True}  # no other server's list has one
        if response.date is None:
            raise GaplessError(
                f"{shown(self._list_url)} gives neither next_since nor a Date header, "
                "so there is no safe point from which to follow its changes."
            )
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(response.date - _DATE_MARGIN))
        return {"since": since, "is_gapless": False}

    def _changes(self, http: Http, marks: Marks) -> Iterator[Page]:
        cursor_in, exact_at = attrgetter("data.has_more", "data.next_since"), None
        for response, _ in follow_cursor(http, self._changes_request(marks), "since", cursor_in):
            changes: _Data = response.body.data
            checkpoint, exact_at = marks | {"since": changes.next_since}, exact_at or response.asked_at
            yield Page(changes.updated, changes.deleted, checkpoint, stale=response.stale, exact_at=exact_at)
