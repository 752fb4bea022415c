"""Clients of the three styles, written from the protocols alone. Each turn is one request, so runs are interleaved."""

import time
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from torture.clock import DAY
from torture.history import MEMBER

_OF_THE_PROTOCOL = ("deleted", "updated_at", "object")


def content(row):
    return {name: value for name, value in row.items() if name not in _OF_THE_PROTOCOL}


def _error_code(response):
    return response.json()["error"]["code"] if response.is_error else None


class PutOffError(Exception):
    """A member got 503, since its memberships were behind. Its client is as it was before the request."""


class Client:
    """`turn(limit)` returns whether the client has been told that it is up to date."""

    def __init__(self, servers, judge, table, reader):
        self.servers, self.judge, self.table, self.reader = servers, judge, table, reader
        self.rows = {}
        self.fresh = 0  # the last state in which it was known to hold the source's rows

    def __str__(self):
        return f"{type(self).__name__}({self.table}, {self.reader})"

    def get(self, path, statuses, headers=None, **params):
        asked = time.monotonic()
        response = self.servers.get(self, self.reader, path, headers, **params)
        self.judge.tally["requests"] += 1
        self.judge.note(f"{self}: {response.status_code} in {time.monotonic() - asked:.2f} s for {path} {[*params]}")
        said_stale = "Gapless-Stale-Since" in response.headers
        if self.reader == MEMBER and response.status_code == 503 and said_stale:
            self.judge.was_put_off()
            raise PutOffError
        self.judge.answered(self, response, *statuses)
        moment = self.judge.moment(self.table, asked, said_stale=said_stale, reader=self.reader, last_fresh=self.fresh)
        return response, moment


class Glance(Client):
    """Keeps nothing, and reads the present."""

    def whole(self):
        asked = time.monotonic()
        response, moment = self.get(f"/{self.table}", [200], limit=1000)
        assert not response.json()["has_more"], "the table has outgrown the PAGE_BYTES of `tampering`"
        rows = {row["id"]: content(row) for row in response.json()["data"]}
        self.judge.owners_apart(self, response, rows.values())
        return rows, moment, asked

    def row(self, id_):
        response, moment = self.get(f"/{self.table}/{id_}", [200, 404])
        self.judge.fresh_row(self, id_, None if response.is_error else content(response.json()), moment)


class Watermark(Client):
    """Knows only the integer watermark."""

    kept = ()  # what else it sends back

    def __init__(self, *args):
        super().__init__(*args)
        self._position, self._since, self._cursor = {"updated_after": 0}, None, {}

    def turn(self, limit):
        statuses = [200, *[400] * bool(self._since), *[404] * bool(self._cursor)]
        response, moment = self.get(f"/{self.table}", statuses, limit=limit, **self._position, **self._cursor)
        if response.is_error:
            return self._refused(response)
        if not self._cursor:
            self._began, self._draft = moment, dict(self.rows if self._since else {})
        page = response.json()
        self.judge.owners_apart(self, response, map(content, page["data"]))
        if self._since:
            again = None if self.kept else self._position["updated_after"]  # the watermark's own second
            ids = [row["id"] for row in page["data"] if row["updated_at"] != again]
            self.judge.only_real_changes(self, ids, self._since, self._began)
        for row in page["data"]:
            self._draft.pop(row["id"], None)
            if not row["deleted"]:
                self._draft[row["id"]] = content(row)

        in_one_page = not (self._cursor or page["has_more"])
        self._cursor = {"starting_after": page["next_cursor"]} if page["has_more"] else {}
        if not page["has_more"]:
            self.rows, self._since = self._draft, self._began
            self._position = {"updated_after": page["watermark"], **{name: page[name] for name in self.kept}}
            if in_one_page:
                self.judge.no_gaps(self, moment)
            else:
                self.judge.one_instant(self, self.rows, self._began)
        return in_one_page

    def _refused(self, response):
        self._cursor = {}
        if _error_code(response) == "sync_window_expired":
            self.judge.needed_rebuild(self, self._since)
            self._position, self._since = {"updated_after": 0}, None
        else:
            self.judge.answered(self, response, 404)
            self.judge.needed_restart(self, self._began)
        return False


class ExactWatermark(Watermark):
    kept = ("checkpoint",)


class Position(Client):
    """Lists, then follows the changes from the list's next_since."""

    def __init__(self, *args):
        super().__init__(*args)
        self._handle, self._cursor = None, {}

    def start_of(self, response, moment):
        """Where to follow from, and the moment since which all that is sent must have changed, if there is one."""
        return response.json()["next_since"], moment

    def turn(self, limit):
        return self._follow(limit) if self._handle and not self._cursor else self._list(limit)

    def _list(self, limit):
        response, moment = self.get(f"/v1/me/{self.table}/items", [200], limit=limit, **self._cursor)
        page = response.json()
        if not self._cursor:
            self.rows, self._handed = {}, moment
            self._handle, self._since = self.start_of(response, moment)
        self.judge.owners_apart(self, response, map(content, page["data"]))
        self.rows |= {row["id"]: content(row) for row in page["data"]}
        self._cursor = {"cursor": page["next_cursor"]} if page["has_more"] else {}
        return False

    def _follow(self, limit):
        response, moment = self.get(f"/v1/me/{self.table}/changes", [200, 400], since=self._handle, limit=limit)
        if _error_code(response) == "sync_window_expired":
            self.judge.needed_rebuild(self, self._handed)
            self._handle = None
            return False
        self.judge.answered(self, response, 200)
        page = response.json()["data"]
        updated = {row["id"]: content(row) for row in page["updated"]}
        self.judge.owners_apart(self, response, updated.values(), page["deleted"])
        if self._since:
            self.judge.only_real_changes(self, [*updated, *page["deleted"]], self._since, moment)
        self.rows = {id_: row for id_, row in (self.rows | updated).items() if id_ not in page["deleted"]}
        self._handle, self._handed = page["next_since"], moment
        if not page["has_more"]:
            self._since = moment
            self.judge.no_gaps(self, moment)
        return not page["has_more"]


class DatedPosition(Position):
    """Follows from the Date of the list's first page."""

    def start_of(self, response, moment):
        return parsedate_to_datetime(response.headers["Date"]).isoformat(), None


class Tables(Client):
    """Asks which tables have changed, and reads its own again if that is one."""

    def __init__(self, *args):
        super().__init__(*args)
        self._newest, self._etag, self._asked = None, {}, None
        self._cursor = None  # a dict while it is reading

    def turn(self, limit):
        return self._ask() if self._cursor is None else self._read(limit)

    def _ask(self):
        since = self._newest or f"{datetime.fromtimestamp(self.servers.clock.now() - 100 * DAY, UTC):%FT%T}"
        statuses = [200, 304, 400] if self._newest else [200]
        response, moment = self.get("/v1/changes", statuses, self._etag, since=f"{since}Z")
        if response.is_error:
            self.judge.needed_rebuild(self, self._asked, window=60 * DAY)
            self._newest = None
            return False
        listed = {} if response.status_code == 304 else {t["table_name"]: t["last_sync_at"] for t in response.json()}
        if not self._newest or self.table in listed:
            self._cursor = {}
            if self._newest:
                self.judge.own_change_time(self, self._asked, moment)
        else:
            self.judge.no_gaps(self, moment)
        self._newest, self._asked = max([since, *listed.values()]), moment
        self._etag = {"If-None-Match": response.headers["ETag"]}
        return self._cursor is None

    def _read(self, limit):
        statuses = [200, 409] if self._cursor else [200]
        response, moment = self.get(f"/v1/accounting/{self.table}", statuses, limit=limit, **self._cursor)
        if response.is_error:
            self.judge.needed_restart(self, self._began)
            self._cursor = {}
            return False
        page = response.json()
        if not self._cursor:
            self._began, self._draft, self._total = moment, [], page["total"]
        self.judge.owners_apart(self, response, page["data"])
        self._draft += page["data"]
        self._cursor = {"cursor": page["next_cursor"]} if page["next_cursor"] else None
        if self._cursor is None:
            self.rows = {row["id"]: row for row in self._draft}
            self.judge.one_instant(self, self.rows, self._began, always=True)
            self.judge.own_count(self, self._total, self._draft)
        return False


STYLES = (Watermark, ExactWatermark, Position, DatedPosition, Tables)
