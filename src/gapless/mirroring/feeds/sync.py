"""`POST /_gapless/sync`: all the pages of a run show all of its tables at one instant of the source."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct

from gapless.errors import GaplessError
from gapless.mirroring.feeds import Feed, Page, Restart
from gapless.mirroring.feeds.paging import SERVERS_FAULT, Marks, follow_cursor, is_bookmark
from gapless.mirroring.http import Http, Params, Refusal, Request, shown

if TYPE_CHECKING:
    from gapless.mirroring.held import Held


class _TableRows(Struct):
    rows: Sequence[Raw] = ()
    deleted: Sequence[Raw] = ()


class _Body(Struct):
    changes: dict[str, _TableRows]
    reset: frozenset[str]
    stale: frozenset[str]
    has_more: bool
    total: int | None = None
    next_cursor: str | None = None
    checkpoints: dict[str, str] | None = None


def from_style(style: str | None, checkpoint: Marks) -> Marks | None:
    """Sync takes the other styles' tokens as they are, so a copy that was made through one of them just goes on."""
    mark = {"sync": "token", "watermark": "exact", "position": "since", "tables": "synced"}.get(style or "", "")
    return {"token": checkpoint[mark]} if checkpoint.get(mark) else None


class Sync(Feed):
    deletes_last = False
    partial = False

    def __init__(self, url: str, limit: int) -> None:
        self._url, self._limit = url, limit

    def long_poll(self, checkpoints: Mapping[str, Any], now: float) -> Request:
        tables = {name: {"checkpoint": marks["token"]} if marks else {} for name, marks in checkpoints.items()}
        return self._request({"tables": tables, "limit": self._limit})

    def _request(self, params: Params) -> Request:
        return Request(self._url, _Body, params, method="POST", secret_as="bearer")

    def pages(self, http: Http, tables: Mapping[str, "Held"]) -> Iterator[Mapping[str, Page]]:
        checkpoints = {name: held.checkpoint for name, held in tables.items()}
        if is_bookmark(bookmark := next(iter(checkpoints.values()))):
            request, draft = self._request(bookmark["params"]), bookmark["draft"]
        else:
            request, draft = self.long_poll(checkpoints, http.now()), {}
        try:
            for response, following in follow_cursor(http, request, "cursor", attrgetter("has_more", "next_cursor")):
                body: _Body = response.body
                if draft.setdefault("reset", sorted(body.reset)) != sorted(body.reset):
                    message = f"{shown(self._url)} changed `reset` in the middle of a run, so rows may be missing."
                    raise GaplessError(message, SERVERS_FAULT)
                exact_at = draft.setdefault("asked_at", response.asked_at)
                bookmark = {"params": following, "draft": draft} if following else None
                yield {name: self._page(body, name, bookmark, exact_at) for name in tables}
        except Refusal as refusal:
            if refusal.status == 404 and "cursor" in refusal.params:
                raise Restart(refusal.message) from None
            raise

    def _page(self, body: _Body, table: str, bookmark: Marks | None, exact_at: float) -> Page:
        checkpoint = None
        if not body.has_more:
            if not body.checkpoints or table not in body.checkpoints:
                raise GaplessError(f"{shown(self._url)} ended a run with no checkpoint for {table!r}.")
            checkpoint = {"token": body.checkpoints[table]}
        changes = body.changes.get(table, _TableRows())
        return Page(
            changes.rows,
            changes.deleted,
            checkpoint,
            whole=table in body.reset,
            bookmark=bookmark,
            total=body.total,
            stale=table in body.stale,
            exact_at=exact_at,
        )
