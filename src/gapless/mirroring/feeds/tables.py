"""The tables style: ask `/v1/changes` which tables have synced, and read each of those whole."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import Raw, Struct

from gapless.errors import TryAgainError
from gapless.mirroring.feeds import Expired, Feed, Page
from gapless.mirroring.feeds.paging import Marks, follow_cursor, is_bookmark, tallied
from gapless.mirroring.http import Http, Params, Refusal, Request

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
    return Request(f"{root}/v1/changes", list[Synced], {"since": f"{since}T00:00:00Z"}, shared=True)


class Tables(Feed):
    """A checkpoint holds the table's own time (`synced`), the newest time of any table (`since`) and the ETag.

    Where times are whole seconds, a table may sync again under the same time. So we ask from a second earlier,
    and a table read in the newest second is `unsettled` until it has been read once more.
    """

    def __init__(
        self,
        root: str,
        url: str,
        table_name: str | None,  # unknown if only the catalog names the table
        api_name: tuple[str, str] | None = None,  # with its category
        limit: int = 10_000,
        *,
        discovered: bool = False,  # on a Gapless server, whose times are exact and whose discovery names the owner
        listed_as_fresh: bool = False,  # by that discovery
    ) -> None:
        super().__init__(self._read, key=())
        self._root, self._url, self._table_name, self._api_name, self._limit = root, url, table_name, api_name, limit
        self._discovered, self._listed_as_fresh = discovered, listed_as_fresh

    def knows_owner(self, checkpoint: Marks) -> bool:
        return self._discovered

    def long_poll(self, checkpoints: Mapping[str, Any], now: float) -> Request | None:
        [marks] = checkpoints.values()
        return self._changes_request(marks, now) if self._discovered else None

    def _changes_request(self, marks: Marks, now: float) -> Request:
        if marks.get("since") is None:
            return recent_changes(self._root, now)
        since = datetime.fromisoformat(marks["since"])
        if self._is_coarse(since):
            since -= timedelta(seconds=1)
        params = {"since": f"{since.isoformat()}Z"}
        return Request(f"{self._root}/v1/changes", list[Synced], params, etag=marks["etag"], shared=True)

    def _is_coarse(self, time: datetime) -> bool:
        return not self._discovered and time.microsecond == 0

    def _read(self, http: Http, checkpoint: Any) -> Iterator[Page]:
        try:
            if is_bookmark(checkpoint):
                yield from self._list(http, checkpoint["params"], checkpoint["draft"], checkpoint["tally"])
            else:
                yield from self._list_if_changed(http, checkpoint or {})
        except Refusal as refusal:
            if refusal.status == 400 and "not ready" in refusal.text.lower():
                raise TryAgainError(refusal.message, hint="Try again later.") from None
            expired = refusal.status == 400 and "older than" in refusal.text and checkpoint is not None
            if expired or ("cursor" in refusal.params and refusal.status in (400, 409)):
                raise Expired(refusal.message) from None
            raise

    def _list_if_changed(self, http: Http, old: Marks) -> Iterator[Page]:
        response = http.send(self._changes_request(old, http.now()))
        listed: list[Synced] = response.body or []
        newest = max((entry.at for entry in listed), default=None)
        own = max((entry.at for entry in listed if self._is_this(entry)), default=None)
        synced = own.isoformat() if own else old.get("synced")
        moved = not old or synced != old["synced"]
        new = {
            "synced": synced,
            "since": newest.isoformat() if newest else old.get("since"),
            "etag": response.etag,
            "unsettled": moved and own is not None and own == newest and self._is_coarse(own),
        }
        must_list = moved or old["unsettled"]
        # An answer that many tables share is stale if any of them is, so discovery has the better word on this one.
        stale = response.stale and not self._listed_as_fresh
        yield Page(checkpoint=None if must_list else new, stale=stale, exact_at=response.asked_at)
        if must_list:
            yield from self._list(http, {"limit": self._limit}, new, None)

    def _is_this(self, entry: Synced) -> bool:
        return entry.table_name == self._table_name or (entry.category, entry.api_table_name) == self._api_name

    def _list(self, http: Http, params: Params, draft: Marks, tally: Marks | None) -> Iterator[Page]:
        for response, following in follow_cursor(http, Request(self._url, _Body, params), "cursor", _cursor_in):
            body: _Body = response.body
            tally = tallied(tally, response, is_last=not following, is_snapshot=True)
            bookmark = following and {"params": following, "draft": draft, "tally": tally}
            yield Page(body.data, (), None if following else draft, whole=True, bookmark=bookmark, total=body.total)


def _cursor_in(body: _Body) -> tuple[bool, object]:
    return body.next_cursor not in (None, ""), body.next_cursor
