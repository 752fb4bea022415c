"""The watermark style: `?updated_after=SECONDS`, with tombstone rows."""

from dataclasses import dataclass, replace

from msgspec import Raw, Struct

from gapless.errors import GaplessError
from gapless.mirroring.client import Params, Refusal, Reply, Request, shown
from gapless.mirroring.styles import Checkpoint, Marks, Page, Step

# On a server with no exact checkpoint, a slow commit can land behind the watermark. Once a day a run
# starts a little before the end of the last such run, and so picks up whatever landed there.
_OVERLAP_EVERY = 86400
_OVERLAP_MARGIN = 10
_LEAST_LIMIT = 100


class _Body(Struct):
    data: list[Raw]
    has_more: bool
    next_cursor: str | int | None = None
    watermark: int | None = None
    checkpoint: str | None = None
    total: object = None


@dataclass(frozen=True)
class Watermark:
    url: str
    limit: int = 10_000
    protocol_fields: tuple[str, ...] = ("deleted",)
    tombstone_field = "deleted"

    def first(self, checkpoint: Checkpoint | None, now: float) -> Step:
        if checkpoint is None:
            return self.listing({"updated_after": 0, "limit": self.limit}, {"limit": self.limit, "overlap_at": now})
        marks = checkpoint.marks
        after, exact = marks["watermark"], marks["exact"]
        draft = {name: marks[name] for name in ("limit", "overlap_at", "overlap_from")}
        if exact is None and abs(now - marks["overlap_at"]) >= _OVERLAP_EVERY:
            after = max(min(after, draft.pop("overlap_from")) - _OVERLAP_MARGIN, 0)
            draft["overlap_at"] = now
        params = {"updated_after": after, "checkpoint": exact, "limit": int(draft["limit"])}
        return Step(Request(self.url, _Body, params, bearer=True), draft=draft)

    def listing(self, params: Params, draft: Marks) -> Step:
        return Step(Request(self.url, _Body, params, bearer=True), whole=True, draft=draft)

    def read(self, step: Step, reply: Reply) -> Page:
        body: _Body = reply.body
        if body.watermark is not None:  # should the pages disagree, the earliest loses nothing
            step = replace(step, draft={"watermark": body.watermark, "exact": body.checkpoint} | step.draft)
        if body.has_more:
            return Page(body.data, next=step.continued("starting_after", body.next_cursor))
        if "watermark" not in step.draft:
            raise GaplessError(f"{shown(self.url)} answered with no watermark.", hint="Check the URL and the style.")
        marks = {"overlap_from": step.draft["watermark"]} | step.draft
        is_gapless = marks["exact"] is not None
        return Page(body.data, checkpoint=Checkpoint(marks, bound_to_owner=is_gapless, long_polls=is_gapless))

    def remedy(self, step: Step, refusal: Refusal, checkpoint: Checkpoint | None, now: float) -> Step | None:
        limit, midway = step.draft["limit"], "starting_after" in step.request.params
        expired = "sync_window_expired" in refusal.text
        lost_cursor = midway and refusal.status == 404
        page_too_large = not midway and refusal.status in (400, 422) and "limit" in refusal.text.lower()
        if not (expired or lost_cursor):
            if not page_too_large or limit <= _LEAST_LIMIT:
                return None
            limit = max(limit // 10, _LEAST_LIMIT)  # the style does not say how large a page may be
        start = self.first(None if expired or step.whole else checkpoint, now)
        return replace(start.asking(limit=limit), draft=start.draft | {"limit": limit})
