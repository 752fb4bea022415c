"""Clients of sync and of shapes, written from the manual."""

import msgspec

from simulator.checkers import content
from simulator.clients import Client
from simulator.world import STATES


class Sync(Client):
    """Holds several tables, and goes on without one that has left the settings."""

    def __init__(self, *args):
        super().__init__(*args)
        if "tasks" in self.tables and self.rng.random() < 0.3:
            self.filters = {"tasks": {"state": self.rng.choice(STATES)}}
        self.limit *= 3
        self.forget()

    def forget(self):
        self._copy = {table: {} for table in self.tables}
        self._checkpoints, self._since, self._cursor, self._named = {}, {}, None, None
        self._is_uneven = False  # whether its checkpoints are of different instants, which a stale run leaves so

    def turn(self):
        named = [table for table in self.tables if table not in self.run.world.absent]
        if named != self._named:
            self._named, self._cursor, self._is_uneven = named, None, bool(self._checkpoints)
        tables = {
            name: {"checkpoint": self._checkpoints.get(name), "filters": self.filters.get(name)} for name in named
        }
        body = {"tables": tables, "limit": self.limit, **({"cursor": self._cursor} if self._cursor else self.wait())}
        answer = self.ask("/_gapless/sync", [200, *[404] * bool(self._cursor)], {}, body=body)
        if answer.status == 404:
            self.judge.needed_restart(self, min(self._began.values()), self._since.values())
            self._cursor = None
            return None
        page, windows = answer.body, {table: self.judge.window(self, table, answer) for table in named}
        if answer.stale_since and not page["changes"]:
            windows = {table: self.judge.stayed_at(self, table, answer) for table in named}
        if self._cursor and page["stale"]:  # it may have gone on to a newer instant, which is not fresh
            windows = {n: one._replace(stale=True, mixed=self.judge.is_member(self, n)) for n, one in windows.items()}
        if not self._cursor:
            self._begin(page, windows)
        for table, changes in page["changes"].items():
            self._apply(table, changes, answer, windows[table])
        self._cursor = page["next_cursor"] if page["has_more"] else None
        if self._cursor:
            return None
        self._copy |= self._draft
        self._checkpoints |= page["checkpoints"]
        self._since |= self._began
        self._judge_run({table: self._began[table].until(windows[table]) for table in named})
        return self._began[named[0]]

    def _begin(self, page, windows):
        self._began, self._whole = windows, page["reset"]
        self._draft = {table: {} if table in self._whole else dict(self._copy[table]) for table in windows}
        for table in self._whole:
            if table in self._since:
                self.judge.needed_rebuild(self, table, self._since[table])

    def _apply(self, table, changes, answer, window):
        self.judge.owners_apart(self, table, answer, changes["rows"], changes["deleted"])
        rows = {row["id"]: content(row) for row in changes["rows"]}
        if table not in self._whole:
            self.judge.only_real_changes(self, table, rows, changes["deleted"], self._since[table], window)
        for id_ in changes["deleted"]:
            self._draft[table].pop(id_, None)
        self._draft[table] |= rows

    def _judge_run(self, windows):
        for table, window in windows.items():
            self.judge.no_gaps(self, {table: self._copy[table]}, window)
        if watched := [table for table in windows if table not in self.run.world.polls]:
            window = min(windows[table] for table in watched)._replace(mixed=any(windows[t].mixed for t in watched))
            self._is_uneven &= window.stale
            if not self._is_uneven:
                self.judge.one_instant(self, {table: self._copy[table] for table in watched}, window)


class NewSync(Sync):
    """Each of its runs is a new client's first."""

    def turn(self):
        if not self._cursor:
            self.forget()
        return super().turn()


class Shape(Client):
    """Electric's protocol. The tables here fit on one page, so only a run that has lost its instant has another."""

    def __init__(self, *args):
        super().__init__(*args)
        self._position, self._since = {"offset": "-1"}, None
        self._began = None  # the window of the first page, while there is more to come

    def turn(self):
        statuses = [200, 409] if self._since or self._began else [200]
        answer, window = self.get("/_gapless/shape", statuses, table=self.table, **self._position)
        if answer.status == 409:
            if self._began:
                self.judge.needed_restart(self, self._began, filter(None, [self._since]))
            else:
                self.judge.needed_rebuild(self, self.table, self._since)
            self._position, self._since, self._began, self.rows = {"offset": "-1"}, None, None, {}
            return None
        types = msgspec.json.decode(answer.headers["electric-schema"])
        is_last = "electric-up-to-date" in answer.headers
        for change in answer.body[:-1] if is_last else answer.body:
            row = {
                name: text if text is None or types[name]["type"] == "text" else msgspec.json.decode(text)
                for name, text in change["value"].items()
            }
            received = self.received(answer, [row])
            is_insert = change["headers"]["operation"] == "insert"
            if self._since:
                ids, deleted = (received, ()) if is_insert else ((), received)
                self.judge.only_real_changes(self, self.table, ids, deleted, self._since, window)
            self.rows.pop(row["id"], None)
            if is_insert:
                self.rows |= received
        self._position = {name: answer.headers[f"electric-{name}"] for name in ("offset", "handle")}
        began = self._began or window
        if not is_last:
            self._began = began
            return None
        self._since, self._began = began, None
        self.judge.no_gaps(self, {self.table: self.rows}, began.until(window))
        return began
