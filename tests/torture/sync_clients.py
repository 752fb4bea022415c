"""Clients of `POST /_gapless/sync`, written from the protocol alone. Each holds every table."""

import time

from torture.history import EVERYONE, MEMBER, TABLES


class Sync:
    """`turn(limit)` is one request, and returns whether that ended a run."""

    def __init__(self, servers, judge, reader, filters=None):
        self.servers, self.judge, self.reader, self.filters = servers, judge, reader, filters or {}
        self.tables = {table: {} for table in TABLES}  # rows by id, as of the last run that ended
        self._checkpoints, self._cursor = {}, None
        self._since = None  # the first page of the last run that was fresh

    def __str__(self):
        return f"Sync({self.reader}, {self.filters or 'all'})"

    def _request(self, limit):
        tables = {
            table: {"checkpoint": self._checkpoints.get(table), "filters": self.filters.get(table)} for table in TABLES
        }
        return self.servers.post(self, self.reader, "/_gapless/sync", tables=tables, limit=limit, cursor=self._cursor)

    def _apply(self, page):
        if not self._cursor:
            self._draft = {table: {} if table in page["reset"] else dict(self.tables[table]) for table in TABLES}
        for table, changes in page["changes"].items():
            for id_ in changes["deleted"]:
                self._draft[table].pop(id_, None)
            self._draft[table] |= {row["id"]: row for row in changes["rows"]}
        self._cursor = page["next_cursor"] if page["has_more"] else None
        if not page["has_more"]:
            self.tables, self._checkpoints = self._draft, page["checkpoints"]

    def run_unjudged(self):
        """A whole run, for a thread that may be ahead of the history. Returns its first page, if it can be judged."""
        pages, self._cursor = [], None
        while not pages or self._cursor:
            response = self._request(limit=1000)
            if response.status_code == 503:
                return None
            self._apply(response.raise_for_status().json())
            pages.append(response.json())
        is_stale_member = self.reader == MEMBER and any(page["stale"] for page in pages)
        return None if is_stale_member else pages[0]

    def turn(self, limit):
        judge, asked = self.judge, time.monotonic()
        response = self._request(limit)
        judge.tally["requests"] += 1
        judge.note(f"{self}: {response.status_code} in {time.monotonic() - asked:.2f} s, {response.text[-150:]}")
        judge.answered(self, response, 200, 503, *[404] * bool(self._cursor))
        if response.status_code == 503:
            judge.was_put_off()
            return True
        if response.status_code == 404:
            judge.needed_restart(self, self._began, self._since and self._passes_since)
            self._cursor = None
            return False

        page = response.json()
        if not self._cursor:
            self._began, self._was_fresh = judge.now(asked), not page["stale"]
            self._passes = judge.last_seen_passes()
        self._judge_page(response, page)
        self._apply(page)
        if page["has_more"]:
            return False
        if self.reader == MEMBER and page["stale"]:
            self._was_fresh = False
        last_fresh = self._since.earliest if self._since else 0
        if self._was_fresh or self.reader != MEMBER or not judge.history.has_joined_or_left(after=last_fresh):
            judge.same_instant(self, self.tables, self._began.earliest if self._was_fresh else 0)
        if self._was_fresh:
            self._since, self._passes_since = self._began, self._passes
        else:
            judge.was_put_off()
        return True

    def _judge_page(self, response, page):
        for table in TABLES:
            changes, part = page["changes"].get(table, {"rows": [], "deleted": []}), _OneTable(self, table)
            self.judge.owners_apart(part, response, changes["rows"], changes["deleted"])
            if self._since and table not in page["reset"]:
                ids = [row["id"] for row in changes["rows"]] + changes["deleted"]
                self.judge.only_real_changes(part, ids, self._since, self.judge.now(time.monotonic()))
            elif self._since and not self._cursor:
                self.judge.needed_rebuild(part, self._passes_since[table])


class _OneTable:
    """A client, as the checkers of one table see it."""

    def __init__(self, client, table):
        self._client, self.table, self.reader = client, table, client.reader

    def __str__(self):
        return f"{self._client} in {self.table}"


class Mirror:
    """The real `gapless mirror`, as the checker of instants sees it."""

    def __init__(self):
        self.reader, self.filters = EVERYONE, {}

    def __str__(self):
        return "The mirror"
