"""The watermark style: `?updated_after=SECONDS`, with tombstone rows."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from msgspec import Raw, Struct

from gapless.errors import GaplessError
from gapless.mirroring.feeds import Expired, Feed, Page, Restart
from gapless.mirroring.feeds.paging import Marks, follow_cursor, is_bookmark, tallied
from gapless.mirroring.http import Http, Params, Refusal, Request, shown

# On a server with no exact checkpoint, a slow commit can land behind the watermark. Once a day a run
# starts a little before the end of the last such run, and so picks up whatever landed there.
_OVERLAP_EVERY = 86400
_OVERLAP_MARGIN = 10
_MOST_LIMIT, _LEAST_LIMIT = 10_000, 100


class _Body(Struct):
    data: list[Raw]
    has_more: bool
    next_cursor: str | int | None = None
    watermark: int | None = None
    checkpoint: str | None = None
    total: object = None


class Watermark(Feed):
    protocol_fields = ("deleted",)
    tombstone_field = "deleted"
    deletes_last = False

    def __init__(self, url: str, key: Sequence[str]) -> None:
        super().__init__(self._read, key)
        self._url = url

    def knows_owner(self, checkpoint: Marks) -> bool:
        return checkpoint["exact"] is not None  # which only a Gapless server gives

    def long_poll(self, checkpoints: Mapping[str, Any], now: float) -> Request | None:
        [checkpoint] = checkpoints.values()
        return self._request(_start(checkpoint, now)[0]) if self.knows_owner(checkpoint) else None

    def _request(self, params: Params) -> Request:
        return Request(self._url, _Body, params, secret_as="bearer")

    def _read(self, http: Http, checkpoint: Any) -> Iterator[Page]:
        if is_bookmark(checkpoint):
            yield from self._walk(http, checkpoint["params"], checkpoint["draft"], checkpoint["tally"], whole=True)
            return
        params, draft = _start(checkpoint, http.now())
        while True:
            try:
                yield from self._walk(http, params, draft, None, whole=checkpoint is None)
                return
            except Refusal as refusal:
                midway = "starting_after" in refusal.params
                if "sync_window_expired" in refusal.text:
                    raise Expired(refusal.message) from None
                if midway and refusal.status == 404:
                    raise Restart(refusal.message) from None
                too_large = not midway and refusal.status in (400, 422) and "limit" in refusal.text.lower()
                if not too_large or draft["limit"] <= _LEAST_LIMIT:
                    raise
            # The style does not say how large a page may be.
            params["limit"] = draft["limit"] = max(draft["limit"] // 10, _LEAST_LIMIT)

    def _walk(self, http: Http, params: Params, draft: Marks, tally: Marks | None, *, whole: bool) -> Iterator[Page]:
        cursor_in, exact_at = attrgetter("has_more", "next_cursor"), None
        for response, following in follow_cursor(http, self._request(params), "starting_after", cursor_in):
            body: _Body = response.body
            exact_at = exact_at or response.asked_at
            page = Page(body.data, stale=response.stale, exact_at=exact_at)
            if body.watermark is not None:  # should the pages disagree, the earliest loses nothing
                draft = {"watermark": body.watermark, "exact": body.checkpoint} | draft
            if whole:
                tally = tallied(tally, response, is_last=not following)
                page.bookmark = following and {"params": following, "draft": draft, "tally": tally}
            if not following:
                if "watermark" not in draft:
                    raise GaplessError(
                        f"{shown(self._url)} answered with no watermark.", "Check the URL and the style."
                    )
                page.checkpoint = {"overlap_from": draft["watermark"]} | draft
            yield page


def _start(marks: Marks | None, now: float) -> tuple[dict[str, Any], Marks]:
    """A run's first parameters, and what is known so far of its checkpoint."""
    if marks is None:
        return {"updated_after": 0, "limit": _MOST_LIMIT}, {"limit": _MOST_LIMIT, "overlap_at": now}
    after, exact = marks["watermark"], marks["exact"]
    draft = {name: marks[name] for name in ("limit", "overlap_at", "overlap_from")}
    if exact is None and abs(now - marks["overlap_at"]) >= _OVERLAP_EVERY:
        after = max(min(after, draft.pop("overlap_from")) - _OVERLAP_MARGIN, 0)
        draft["overlap_at"] = now
    return {"updated_after": after, "checkpoint": exact, "limit": int(draft["limit"])}, draft
