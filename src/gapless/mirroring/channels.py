"""A channel brings the changes of some tables: of many through `POST /_gapless/sync`, or of one through its style.

Like a style, it only decides what to ask and what an answer means.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from msgspec import Raw, Struct

from gapless.errors import GaplessError
from gapless.mirroring.client import Params, Refusal, Reply, Request, shown
from gapless.mirroring.feeds import Feed, SyncRoute, style_of
from gapless.mirroring.styles import Checkpoint, Marks, Page, Step

Checkpoints = Mapping[str, Checkpoint | None]  # by the table's name in the destination


@dataclass(frozen=True)
class Part:
    """What one page says of one table."""

    rows: Sequence[Raw] = ()
    deleted: Sequence[Raw] = ()  # keys
    whole: bool = False  # the run brings every row, so a row that does not turn up is gone
    checkpoint: Checkpoint | None = None  # if given, all rows up to here may be committed with it
    stale: bool = False  # the server says that it is behind its source


@dataclass(frozen=True)
class Delivery:
    """One page, table by table."""

    parts: Mapping[str, Part]
    next: Step | None
    total: int | None = None  # on a run's first page with rows: how many the run brings, if the server says


class Channel(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Its tables, as the destination calls them."""

    def first(self, checkpoints: Checkpoints, now: float) -> Step: ...

    def resume(self, params: Params, draft: Marks) -> Step:
        """The step that had these, in a read of every row by an earlier process."""

    def read(self, step: Step, reply: Reply) -> Delivery: ...

    def remedy(self, step: Step, refusal: Refusal, checkpoints: Checkpoints, now: float) -> Step | None:
        """The step from which to start the run again, or None if the refusal stands."""


def channels_for(feeds: Sequence[Feed]) -> list[Channel]:
    """The sync channel comes last, so that the instant which it shows is as recent as can be at the commit."""
    channels: list[Channel] = [OneTable(feed) for feed in feeds if not feed.uses_sync]
    if (synced := [feed for feed in feeds if feed.uses_sync]) and synced[0].sync:
        channels.append(Sync(synced[0].sync, {feed.name: feed.sync_name for feed in synced}))
    return channels


class OneTable:
    def __init__(self, feed: Feed) -> None:
        self.names = [feed.name]
        self._feed = feed

    def first(self, checkpoints: Checkpoints, now: float) -> Step:
        return self._feed.style.first(checkpoints[self._feed.name], now)

    def resume(self, params: Params, draft: Marks) -> Step:
        return self._feed.style.listing(params, draft)

    def read(self, step: Step, reply: Reply) -> Delivery:
        page = self._feed.style.read(step, reply)
        if step.whole:
            page = _counted(step, page, reply.body.total, is_snapshot=style_of(self._feed.origin) == "tables")
        # An answer that many tables share is stale if any of them is, so discovery has the better word on this one.
        stale = reply.stale and not (step.shared and self._feed.listed_as_fresh)
        part = Part(page.rows, page.deleted, step.whole, page.checkpoint, stale)
        return Delivery({self._feed.name: part}, page.next, page.total)

    def remedy(self, step: Step, refusal: Refusal, checkpoints: Checkpoints, now: float) -> Step | None:
        return self._feed.style.remedy(step, refusal, checkpoints[self._feed.name], now)


def _counted(step: Step, page: Page, total: object, *, is_snapshot: bool) -> Page:
    """Refuse a list that ends short of its `total`. One that is no snapshot may lose rows while it is read."""
    received, promised = step.draft.get("received", 0) + len(page.rows), step.draft.get("promised")
    if (
        isinstance(total, int)
        and "received" not in step.draft
        and not {"cursor", "starting_after"} & {*step.request.params}
    ):
        promised = total
    elif isinstance(total, int) and promised and not is_snapshot:
        promised = min(promised, total)
    if page.next and page.next.whole:
        draft = page.next.draft | {"received": received, "promised": promised}
        return replace(page, next=replace(page.next, draft=draft))
    if received < (promised or 0):
        message = (
            f"{shown(step.request.url)} ended its list after {received:,} of the {promised:,} rows in its `total`."
        )
        raise GaplessError(message, hint="The fault is the server's.")
    if page.checkpoint:
        marks = {name: mark for name, mark in page.checkpoint.marks.items() if name not in ("received", "promised")}
        return replace(page, checkpoint=Checkpoint(marks, page.checkpoint.bound_to_owner, page.checkpoint.long_polls))
    return page


class _TableChanges(Struct):
    rows: Sequence[Raw] = ()
    deleted: Sequence[Raw] = ()


class _SyncPage(Struct):
    changes: dict[str, _TableChanges]
    reset: frozenset[str]
    stale: frozenset[str]
    has_more: bool
    total: int | None = None
    next_cursor: str | None = None
    checkpoints: dict[str, str] | None = None


class Sync:
    """All the pages of a run show all of its tables at one instant of the source."""

    def __init__(self, route: SyncRoute, names_on_server: Mapping[str, str]) -> None:
        self.names = list(names_on_server)
        self._route = route
        self._names_on_server = names_on_server

    def first(self, checkpoints: Checkpoints, now: float) -> Step:
        tables = {
            on_server: {"checkpoint": checkpoint.marks["token"]} if (checkpoint := checkpoints[name]) else {}
            for name, on_server in self._names_on_server.items()
        }
        return self._step({"tables": tables, "limit": self._route.limit})

    def resume(self, params: Params, draft: Marks) -> Step:
        return replace(self._step(params, whole=True), draft=draft)

    def _step(self, params: Params, *, whole: bool = False) -> Step:
        return Step(Request(self._route.url, _SyncPage, params, bearer=True, post=True), whole)

    def read(self, step: Step, reply: Reply) -> Delivery:
        page: _SyncPage = reply.body
        reset = sorted(page.reset)
        if step.draft.get("reset", reset) != reset:
            message = f"{shown(self._route.url)} changed `reset` in the middle of a run, so rows may be missing."
            raise GaplessError(message, hint="The fault is the server's.")
        parts = {}
        for name, on_server in self._names_on_server.items():
            if on_server in step.request.params["tables"]:  # a resumed run may have begun with fewer
                changes = page.changes.get(on_server, _TableChanges())
                checkpoint = None if page.has_more else self._checkpoint(page, on_server)
                whole, stale = on_server in page.reset, on_server in page.stale
                parts[name] = Part(changes.rows, changes.deleted, whole, checkpoint, stale)
        if not page.has_more:
            return Delivery(parts, None, page.total)
        following = self._step(step.request.params, whole=bool(page.reset)).continued("cursor", page.next_cursor)
        return Delivery(parts, replace(following, draft={"reset": reset}), page.total)

    def _checkpoint(self, page: _SyncPage, table: str) -> Checkpoint:
        if not page.checkpoints or table not in page.checkpoints:
            raise GaplessError(f"{shown(self._route.url)} ended a run with no checkpoint for {table!r}.")
        return _sync_checkpoint(page.checkpoints[table])

    def remedy(self, step: Step, refusal: Refusal, checkpoints: Checkpoints, now: float) -> Step | None:
        lost_cursor = "cursor" in step.request.params and refusal.status == 404
        return self.first(checkpoints, now) if lost_cursor else None


def _sync_checkpoint(token: str) -> Checkpoint:
    return Checkpoint({"token": token}, bound_to_owner=True, long_polls=True)


def for_sync(style: str | None, checkpoint: Checkpoint) -> Checkpoint | None:
    """Sync takes the other styles' tokens as they are, so a copy that was made through one of them just goes on."""
    mark = {"sync": "token", "watermark": "exact", "position": "since", "tables": "synced"}.get(style or "", "")
    token = checkpoint.marks.get(mark)
    return _sync_checkpoint(token) if token else None
