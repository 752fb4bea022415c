"""The tables style: ask `/v1/changes` which tables have synced, and read each of those whole."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from msgspec import Raw, Struct

from gapless.errors import TryAgainError
from gapless.mirroring.client import Params, Refusal, Reply, Request
from gapless.mirroring.styles import Checkpoint, Marks, Page, Step

_LOOK_BACK = timedelta(days=110)  # a server refuses more than 120


class Synced(Struct):
    table_name: str
    last_sync_at: datetime
    category: str | None = None
    api_table_name: str | None = None

    @property
    def at(self) -> datetime:
        return self.last_sync_at.astimezone(UTC).replace(tzinfo=None) if self.last_sync_at.tzinfo else self.last_sync_at


class _Body(Struct):
    data: list[Raw]
    next_cursor: str | int | None
    total: int | None = None


def recent_changes(root: str, now: float) -> Request:
    """Asks for every table that has synced lately. It is the same request all day, so tables can share it."""
    since = datetime.fromtimestamp(now, UTC).date() - _LOOK_BACK
    return Request(f"{root}/v1/changes", list[Synced], {"since": f"{since}T00:00:00Z"})


@dataclass(frozen=True)
class Tables:
    """A checkpoint holds the table's own time (`synced`), the newest time of any table (`since`) and the ETag.

    Where times are whole seconds, a table may sync again under the same time. So we ask from a second earlier,
    and a table read in the newest second is `unsettled` until it has been read once more.
    """

    root: str
    url: str
    table_name: str | None  # unknown if only the catalog names the table
    api_name: tuple[str, str] | None = None  # with its category
    limit: int = 10_000
    discovered: bool = False  # on a Gapless server, whose times are exact and whose discovery names the owner
    protocol_fields = ()
    tombstone_field = None

    def first(self, checkpoint: Checkpoint | None, now: float) -> Step:
        marks = checkpoint.marks if checkpoint else {}
        if marks.get("since") is None:
            return Step(recent_changes(self.root, now), draft=marks, shared=True)
        since = datetime.fromisoformat(marks["since"])
        if self._is_coarse(since):
            since -= timedelta(seconds=1)
        request = Request(
            f"{self.root}/v1/changes", list[Synced], {"since": f"{since.isoformat()}Z"}, etag=marks["etag"]
        )
        return Step(request, draft=marks, shared=True)

    def listing(self, params: Params, draft: Marks) -> Step:
        return Step(Request(self.url, _Body, params), whole=True, draft=draft)

    def _checkpoint(self, marks: Marks) -> Checkpoint:
        return Checkpoint(marks, bound_to_owner=self.discovered, long_polls=self.discovered)

    def _is_coarse(self, time: datetime) -> bool:
        return not self.discovered and time.microsecond == 0

    def read(self, step: Step, reply: Reply) -> Page:
        if not step.whole:
            return self._read_changes(step.draft, reply)
        body: _Body = reply.body
        if body.next_cursor in (None, ""):
            return Page(body.data, checkpoint=self._checkpoint(step.draft), total=body.total)
        return Page(body.data, next=step.continued("cursor", body.next_cursor), total=body.total)

    def _read_changes(self, old: Marks, reply: Reply) -> Page:
        listed: list[Synced] = reply.body or []
        newest = max((entry.at for entry in listed), default=None)
        own = max((entry.at for entry in listed if self._is_this(entry)), default=None)
        synced = own.isoformat() if own else old.get("synced")
        moved = not old or synced != old["synced"]
        new = {
            "synced": synced,
            "since": newest.isoformat() if newest else old.get("since"),
            "etag": reply.etag,
            "unsettled": moved and own is not None and own == newest and self._is_coarse(own),
        }
        if moved or old["unsettled"]:
            return Page(next=self.listing({"limit": self.limit}, new))
        return Page(checkpoint=self._checkpoint(new))

    def _is_this(self, entry: Synced) -> bool:
        return entry.table_name == self.table_name or (entry.category, entry.api_table_name) == self.api_name

    def remedy(self, step: Step, refusal: Refusal, checkpoint: Checkpoint | None, now: float) -> Step | None:
        if refusal.status == 400 and "not ready" in refusal.text.lower():
            raise TryAgainError(refusal.message, hint="Try again later.")
        expired = refusal.status == 400 and "older than" in refusal.text and bool(step.draft)
        lost_cursor = "cursor" in step.request.params and refusal.status in (400, 409)
        return self.first(None, now) if expired or lost_cursor else None
