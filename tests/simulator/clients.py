"""Clients of the styles that follow one table, written from the manual."""

from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from simulator.checkers import content
from simulator.kernel import kernel
from simulator.world import DAY


class PutOffError(Exception):
    """The server cannot answer for now. The client is as it was before the request."""


class Client:
    """`turn` makes one request. It returns the answer's window if the client is now up to date, and else None."""

    def __init__(self, run, name, reader, tables):
        self.run, self.judge, self.rng = run, run.judge, run.rng(name)
        self.name, self.reader, self.tables, self.filters = name, reader, tables, {}
        self.table = tables[0]
        self.rows = {}
        self.limit = self.rng.choice([3, 100, 100])
        self.waits = self.rng.random() < 0.2  # whether it makes long polls

    def __str__(self):
        return f"{self.name}:{type(self).__name__}({self.reader}, {'+'.join(self.tables)})"

    def follow(self, pause):
        """Until the run calms down. Most requests come just after a commit, where the races are."""
        rng, run = self.rng, self.run
        while not run.calm.is_set():
            if self._try_turn() is False and rng.random() < 0.9:
                kernel.pause(rng.uniform(0, 0.02))
            elif not run.calm.wait(rng.uniform(0, 2 * pause) * rng.choice([1] * 19 + [8])) and rng.random() < 0.7:
                run.application.committed.wait(pause)
                kernel.pause(rng.uniform(0, rng.choice([0.002, 0.05])))

    def catch_up(self):
        self.waits, self.limit = False, 100
        self.judge.heals_itself(self, any((window := self._try_turn()) and not window.stale for _ in range(8)))

    def _try_turn(self):
        """None if there was no answer, and False if there is more to ask."""
        if self.run.world.absent.issuperset(self.tables):
            return None
        try:
            return self.turn() or False
        except (ConnectionError, PutOffError):
            return None

    def ask(self, path, statuses, query, *, about=None, **request):
        answer = self.run.deployment.request(self, path, query, **request)
        self.run.tally["requests"] += 1
        is_put_off = answer.status == 503 or (answer.status == 400 and "synced" in answer.text)
        if is_put_off or answer.stale_since:
            self.judge.stale_for_a_reason(self, about or self.tables, answer)
        if is_put_off:
            raise PutOffError
        self.judge.answered(self, answer, *statuses)
        return answer

    def get(self, path, statuses, **query):
        answer = self.ask(path, statuses, query)
        return answer, self.judge.one_table_window(self, answer)

    def wait(self):
        return {"wait": 1} if self.waits else {}

    def received(self, answer, rows, ids=()):
        """The rows' content, by id."""
        self.judge.owners_apart(self, self.table, answer, rows, ids)
        return {row["id"]: content(row) for row in rows}


def _is_expired(answer):
    return answer.status == 400 and answer.body["error"]["code"] == "sync_window_expired"


class Glance(Client):
    """Keeps nothing, and reads the classic list or one row."""

    def turn(self):
        if self.rng.random() < 0.5:
            answer, window = self.get(f"/{self.table}", [200], limit=100)
            self.judge.one_instant(self, {self.table: self.received(answer, answer.body["data"])}, window)
        else:
            answer, window = self.get(f"/{self.table}/{(id_ := self.rng.randint(1, 6))}", [200, 404])
            rows = self.received(answer, [answer.body] if answer.status == 200 else [])
            self.judge.fresh_row(self, self.table, id_, rows.get(id_), window)
        return window


class Watermark(Client):
    """Knows only the integer watermark."""

    kept = ()  # what else it sends back

    def __init__(self, *args):
        super().__init__(*args)
        self._position, self._since, self._cursor = {"updated_after": 0}, None, {}

    def turn(self):
        statuses = [200, *[400] * bool(self._since), *[404] * bool(self._cursor)]
        query = self._position | (self._cursor or self.wait())
        answer, window = self.get(f"/{self.table}", statuses, limit=self.limit, **query)
        if answer.status != 200:
            return self._refused(answer)
        is_first, page = not self._cursor, answer.body
        if is_first:
            self._began, self._draft = window, dict(self.rows if self._since else {})
        self._apply(answer, window)
        self._cursor = {"starting_after": page["next_cursor"]} if page["has_more"] else {}
        if page["has_more"]:
            return None
        self.rows, self._since = self._draft, self._began
        self._position = {"updated_after": page["watermark"], **{name: page[name] for name in self.kept}}
        if is_first:
            self.judge.no_gaps(self, {self.table: self.rows}, window)
            return window
        if not self.judge.may_have_lost_its_instant(self, self._began):
            self.judge.one_instant(self, {self.table: self.rows}, self._began)
        return None

    def _apply(self, answer, window):
        rows = answer.body["data"]
        contents = self.received(answer, rows)
        if self._since:
            again = None if self.kept else self._position["updated_after"]  # the watermark's own second
            new = [row for row in rows if row["updated_at"] != again]
            ids, deleted = ([row["id"] for row in new if row["deleted"] is is_deleted] for is_deleted in (False, True))
            self.judge.only_real_changes(self, self.table, ids, deleted, self._since, window)
        for row in rows:
            self._draft.pop(row["id"], None)
            if not row["deleted"]:
                self._draft[row["id"]] = contents[row["id"]]

    def _refused(self, answer):
        self._cursor = {}
        if _is_expired(answer):
            self.judge.needed_rebuild(self, self.table, self._since)
            self._position, self._since = {"updated_after": 0}, None
        else:
            self.judge.answered(self, answer, 404)
            self.judge.needed_restart(self, self._began)


class ExactWatermark(Watermark):
    kept = ("checkpoint",)


class Position(Client):
    """Lists, then follows the changes from the list's `next_since`."""

    def __init__(self, *args):
        super().__init__(*args)
        self._handle, self._cursor = None, {}

    def start_of(self, answer, window):
        """Where to follow from, and the window since which all that is sent must have changed, if there is one."""
        return answer.body["next_since"], window

    def turn(self):
        return self._follow() if self._handle and not self._cursor else self._list()

    def _list(self):
        answer, window = self.get(f"/v1/me/{self.table}/items", [200], limit=self.limit, **self._cursor)
        page = answer.body
        if not self._cursor:
            self.rows, self._oldest = {}, window
            self._handle, self._since = self.start_of(answer, window)
        self.rows |= self.received(answer, page["data"])
        self._cursor = {"cursor": page["next_cursor"]} if page["has_more"] else {}

    def _follow(self):
        query = {"since": self._handle, "limit": self.limit, **self.wait()}
        answer, window = self.get(f"/v1/me/{self.table}/changes", [200, 400], **query)
        if _is_expired(answer):
            self.judge.needed_rebuild(self, self.table, self._oldest)
            self._handle = None
            return None
        self.judge.answered(self, answer, 200)
        page = answer.body["data"]
        updated = self.received(answer, page["updated"], page["deleted"])
        if self._since:
            self.judge.only_real_changes(self, self.table, updated, page["deleted"], self._since, window)
        self.rows = {id_: row for id_, row in self.rows.items() if id_ not in page["deleted"]} | updated
        self._handle = page["next_since"]
        if page["has_more"]:
            return None
        self._since = self._oldest = window
        self.judge.no_gaps(self, {self.table: self.rows}, window)
        return window


class DatedPosition(Position):
    """Follows from the `Date` of the list's first page."""

    def start_of(self, answer, window):
        return parsedate_to_datetime(answer.headers["date"]).isoformat(), None


class Tables(Client):
    """Asks which tables have changed, and reads its own again if that is one."""

    def __init__(self, *args):
        super().__init__(*args)
        self._newest, self._etag, self._asked = None, {}, None
        self._cursor = None  # a dict while it is reading

    def turn(self):
        return self._ask_for_changes() if self._cursor is None else self._read()

    def _ask_for_changes(self):
        since = self._newest or f"{datetime.fromtimestamp(kernel.wall - 30 * DAY, UTC):%FT%T}"
        query = {"since": f"{since}Z", **self.wait()}
        answer = self.ask("/v1/changes", [200, 304], query, about=[*self.run.world.tables], headers=self._etag)
        window = self.judge.one_table_window(self, answer)
        listed = {table["table_name"]: table["last_sync_at"] for table in answer.body or ()}
        if not self._newest or self.table in listed:
            self._cursor = {}
            if self._newest:
                self.judge.own_change_time(self, self.table, self._asked, window)
        else:
            self.judge.no_gaps(self, {self.table: self.rows}, window)
        self._newest, self._asked = max([since, *listed.values()]), window
        self._etag = {"if-none-match": answer.headers["etag"]}
        return window if self._cursor is None else None

    def _read(self):
        statuses = [200, 409] if self._cursor else [200]
        answer, window = self.get(f"/v1/operations/{self.table}", statuses, limit=self.limit, **self._cursor)
        if answer.status == 409:
            self.judge.needed_restart(self, self._began)
            self._cursor = {}
            return
        page = answer.body
        if not self._cursor:
            self._began, self._draft, self._total = window, {}, page["total"]
        self._draft |= self.received(answer, page["data"])
        self._cursor = {"cursor": page["next_cursor"]} if page["next_cursor"] else None
        if self._cursor is None:
            self.rows = self._draft
            self.judge.one_instant(self, {self.table: self.rows}, self._began)
            self.judge.own_count(self, self._total, self.rows)


STYLES = (Glance, Watermark, ExactWatermark, Position, DatedPosition, Tables)
