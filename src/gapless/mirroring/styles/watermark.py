"""The watermark style: `?updated_after=SECONDS`, with tombstone rows."""

from dataclasses import dataclass, replace

from msgspec import Raw, Struct

from gapless.errors import GaplessError
from gapless.mirroring.client import Refusal, Reply, Request, shown
from gapless.mirroring.styles import Checkpoint, Page, Step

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


@dataclass(frozen=True)
class Watermark:
    url: str
    limit: int = 10_000
    protocol_fields: tuple[str, ...] = ("deleted",)
    tombstone_field = "deleted"

    def first(self, checkpoint: Checkpoint | None, now: float) -> Step:
        draft: Checkpoint
        if checkpoint is None:
            after, exact, draft = 0, None, {"limit": self.limit, "overlap_at": now}
        else:
            after, exact = checkpoint["watermark"], checkpoint["exact"]
            draft = {name: checkpoint[name] for name in ("limit", "overlap_at", "overlap_from")}
            if exact is None and abs(now - checkpoint["overlap_at"]) >= _OVERLAP_EVERY:
                after = max(min(after, draft.pop("overlap_from")) - _OVERLAP_MARGIN, 0)
                draft["overlap_at"] = now
        params = {"updated_after": after, "checkpoint": exact, "limit": int(draft["limit"])}
        return Step(Request(self.url, _Body, params, bearer=True), whole=checkpoint is None, draft=draft)

    def read(self, step: Step, reply: Reply) -> Page:
        body: _Body = reply.body
        if body.watermark is not None:  # should the pages disagree, the earliest loses nothing
            step = replace(step, draft={"watermark": body.watermark, "exact": body.checkpoint} | step.draft)
        if body.has_more:
            return Page(body.data, next=step.continued("starting_after", body.next_cursor))
        if "watermark" not in step.draft:
            raise GaplessError(f"{shown(self.url)} answered with no watermark.", hint="Check the URL and the style.")
        ending = {"overlap_from": step.draft["watermark"], "vouched": step.draft["exact"] is not None}
        return Page(body.data, checkpoint=ending | step.draft)

    def remedy(self, step: Step, refusal: Refusal, checkpoint: Checkpoint | None, now: float) -> Step | None:
        limit, midway = step.draft["limit"], "starting_after" in step.request.params
        if "sync_window_expired" in refusal.text:
            start = self.first(None, now)
        elif midway and refusal.status == 404:
            start = self.first(None if step.whole else checkpoint, now)
        elif not midway and refusal.status in (400, 422) and "limit" in refusal.text.lower() and limit > _LEAST_LIMIT:
            start, limit = step, max(limit // 10, _LEAST_LIMIT)  # the style does not say how large a page may be
        else:
            return None
        return replace(start.asking(limit=limit), draft=start.draft | {"limit": limit})
