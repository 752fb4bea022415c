"""The position style: list every row once, then follow `?since=…`."""

import time
from dataclasses import dataclass, replace

from msgspec import Raw, Struct

from gapless.errors import GaplessError
from gapless.mirroring.client import Params, Refusal, Reply, Request, shown
from gapless.mirroring.styles import Checkpoint, Marks, Page, Step

_DATE_MARGIN = 300  # for a slow first page, and for a front end whose clock is ahead of the database's


class _List(Struct):
    data: list[Raw]
    has_more: bool
    next_cursor: str | int | None = None
    next_since: str | None = None
    total: object = None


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
            return self.listing({"limit": self.limit}, {})
        return self._changes(checkpoint.marks | {"is_gapless": checkpoint.bound_to_owner})

    def listing(self, params: Params, draft: Marks) -> Step:
        return Step(Request(self.list_url, _List, params, bearer=True), whole=True, draft=draft)

    def _changes(self, marks: Marks) -> Step:
        params = {"since": marks["since"], "limit": self.limit}
        return Step(Request(self.url, _Body, params, bearer=True), draft=marks)

    def read(self, step: Step, reply: Reply) -> Page:
        if step.whole:
            listing: _List = reply.body
            step = replace(step, draft=step.draft or self._start_of_listing(reply))
            if listing.has_more:
                return Page(listing.data, next=step.continued("cursor", listing.next_cursor))
            return Page(listing.data, checkpoint=_checkpoint(step.draft), next=self._changes(step.draft))
        changes: _Changes = reply.body.data
        marks = step.draft | {"since": changes.next_since}
        following = self._changes(marks) if changes.has_more else None
        return Page(changes.updated, changes.deleted, _checkpoint(marks), following)

    def _start_of_listing(self, reply: Reply) -> Marks:
        if reply.body.next_since:
            return {"since": reply.body.next_since, "is_gapless": True}  # no other server's list has one
        if reply.date is None:
            raise GaplessError(
                f"{shown(self.list_url)} gives neither next_since nor a Date header, "
                "so there is no safe point from which to follow its changes."
            )
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(reply.date - _DATE_MARGIN))
        return {"since": since, "is_gapless": False}

    def remedy(self, step: Step, refusal: Refusal, checkpoint: Checkpoint | None, now: float) -> Step | None:
        expired = "sync_window_expired" in refusal.text or "invalid_since" in refusal.text
        lost_cursor = "cursor" in step.request.params and refusal.status in (400, 404, 409, 410)
        return self.first(None, now) if expired or lost_cursor else None


def _checkpoint(draft: Marks) -> Checkpoint:
    return Checkpoint({"since": draft["since"]}, bound_to_owner=draft["is_gapless"], long_polls=draft["is_gapless"])
