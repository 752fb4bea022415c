"""The position style: list every row once, then follow `?since=…`."""

import time
from dataclasses import dataclass, replace

from msgspec import Raw, Struct

from gapless.errors import GaplessError
from gapless.mirroring.client import Refusal, Reply, Request, shown
from gapless.mirroring.styles import Checkpoint, Page, Step

_DATE_MARGIN = 300  # for a slow first page, and for a front end whose clock is ahead of the database's


class _List(Struct):
    data: list[Raw]
    has_more: bool
    next_cursor: str | int | None = None
    next_since: str | None = None


class _Changes(Struct):
    updated: list[Raw]
    deleted: list[Raw]
    has_more: bool
    next_since: str


class _Body(Struct):
    data: _Changes


@dataclass(frozen=True)
class Position:
    url: str
    list_url: str
    limit: int = 100
    protocol_fields = ("object",)
    tombstone_field = None

    def first(self, checkpoint: Checkpoint | None, now: float) -> Step:
        if checkpoint is None:
            return Step(Request(self.list_url, _List, {"limit": self.limit}, bearer=True), whole=True)
        return self._changes(checkpoint)

    def _changes(self, checkpoint: Checkpoint) -> Step:
        params = {"since": checkpoint["since"], "limit": self.limit}
        return Step(Request(self.url, _Body, params, bearer=True), draft=checkpoint)

    def read(self, step: Step, reply: Reply) -> Page:
        if step.whole:
            listing: _List = reply.body
            step = replace(step, draft=step.draft or self._start_of_listing(reply))
            if listing.has_more:
                return Page(listing.data, next=step.continued("cursor", listing.next_cursor))
            return Page(listing.data, checkpoint=step.draft, next=self._changes(step.draft))
        changes: _Changes = reply.body.data
        checkpoint = step.draft | {"since": changes.next_since}
        following = self._changes(checkpoint) if changes.has_more else None
        return Page(changes.updated, changes.deleted, checkpoint, following)

    def _start_of_listing(self, reply: Reply) -> Checkpoint:
        if reply.body.next_since:
            return {"since": reply.body.next_since, "vouched": True}
        if reply.date is None:
            raise GaplessError(
                f"{shown(self.list_url)} gives neither next_since nor a Date header, "
                "so there is no safe point from which to follow its changes."
            )
        return {"since": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(reply.date - _DATE_MARGIN)), "vouched": False}

    def remedy(self, step: Step, refusal: Refusal, checkpoint: Checkpoint | None, now: float) -> Step | None:
        expired = "sync_window_expired" in refusal.text or "invalid_since" in refusal.text
        lost_cursor = "cursor" in step.request.params and refusal.status in (400, 404, 409, 410)
        return self.first(None, now) if expired or lost_cursor else None
