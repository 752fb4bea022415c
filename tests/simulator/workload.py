"""The application. Its tables are small, so that writes keep meeting."""

import itertools
from contextlib import contextmanager

import apsw

from simulator.kernel import Signal, kernel
from simulator.rules import MEMBERSHIPS, RULED_COLUMNS
from simulator.standins import Lock
from simulator.world import BALLAST_ROWS, STATES, TEAMS, USERS

_IDS = {"projects": 4, "tasks": 12, "labels": 8}  # the greatest in each table
_OTHER_IDS = 6


class Application:
    def __init__(self, run):
        self._run, self._rng, self._world = run, run.rng("application"), run.world
        self.db = apsw.Connection("app.db")
        self.db.set_busy_timeout(0)  # Gapless must never be in its way
        self.db.execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA foreign_keys = ON").fetchall()
        self.turn = Lock()  # for the connection, which the upsets use too
        self.committed = Signal()
        self._notes = (f"<{n:05}>" for n in itertools.count())  # too long for a file to spell by chance
        self._data_version = None
        self._last_commit = kernel.now
        self._writes = self._WRITES | (self._WRITES_FOR_RULES if self._world.has_rules else {})
        self._weights = [self._rng.choice([1, 3]) * weight for weight in self._writes.values()]
        with self.transaction("creates its tables"):
            for name, columns in self._world.columns().items():
                self.db.execute(f"CREATE TABLE {name} ({columns})")
            self.db.execute("CREATE INDEX by_project ON tasks (project_id); CREATE INDEX by_task ON labels (task_id)")
        with self.transaction("fills them"):
            for table in self._world.sources:
                for _ in range(_IDS.get(table, _OTHER_IDS)):
                    self.upsert(table)
            for _ in range(3):
                self.join()
            for _ in range(4 * self._world.has_rules):
                self.link()
            if large := self._world.large:
                self.db.executemany(f"INSERT INTO {large} (id, team_id) VALUES (?, 9)", zip(range(-BALLAST_ROWS, 0)))
                if large == MEMBERSHIPS:
                    self.db.execute(f"UPDATE {large} SET user_id = id % 100 - 1 WHERE id < 0")

    @contextmanager
    def transaction(self, what):
        """Gives a list, for the journal, of what is done in it."""
        with self.turn, self.harmlessly():
            self.db.execute("BEGIN IMMEDIATE")
            yield (done := [what] if what else [])
            self.db.execute("COMMIT")
            self.record("; ".join(done))

    @contextmanager
    def harmlessly(self):
        try:
            yield
        except apsw.Error as error:
            self._run.judge.does_no_harm(error)

    def record(self, what):
        """Call it after each commit, before any time passes."""
        run = self._run
        run.history.record(self.db)
        run.note(f"commit {run.history.latest}: {what}")
        before, self._data_version = self._data_version, self.db.execute("PRAGMA data_version").get
        if before not in (None, self._data_version):
            run.judge.only_repairs_write(self._last_commit)
        self._last_commit = kernel.now
        self.committed.send()

    def work(self, commits, seconds):
        """Commit in bursts, spread over about so long."""
        bursts = self._rng.choice([8, 12, 20])
        for _ in range(bursts):
            self.burst(commits // bursts, after=seconds / bursts)

    def burst(self, commits, *, after):
        """About so many commits, after about so many seconds."""
        rng = self._rng
        kernel.pause(rng.uniform(0, 2 * after))
        gap = rng.choice([0, 0, 0, 0.0005, 0.004])
        for _ in range(rng.randint(1, 2 * commits)):
            self._transact()
            kernel.pause(rng.uniform(0, gap))

    def _transact(self):
        rng = self._rng
        with self.transaction(None) as done:
            self.db.execute("SAVEPOINT start")
            done += [write(self) for write in rng.choices([*self._writes], self._weights, k=rng.choice([1, 1, 2, 4]))]
            if rng.random() < 0.02:
                kernel.pause(rng.uniform(0, 1))
            if rng.random() < 0.03:
                self.db.execute("ROLLBACK TO start")
                done.append("rolls back")

    def touch(self, tables):
        """One transaction that changes each of these tables."""
        with self.transaction(None) as done:
            done += [self.link(table) if table in self._world.links else self.upsert(table) for table in tables]

    def _write(self, sql, *values):
        self.db.execute(sql, values)
        return f"{sql.partition(' (')[0].partition(' WHERE')[0]} {values}"

    def _table(self):
        return self._rng.choice(
            ["projects", "tasks", "tasks", self._world.plain[0], self._rng.choice(self._world.plain)]
        )

    def _id(self, table):
        return self._rng.randint(1, _IDS.get(table, _OTHER_IDS))

    def _present_id(self, table):
        return self._rng.choice([id_ for (id_,) in self.db.execute(f"SELECT id FROM {table}")] or [None])

    def upsert(self, table=None):
        table = table or self._table()
        row = {"id": self._id(table), "note": next(self._notes)}
        if table == "tasks":
            row |= {"project_id": self._present_id("projects"), "state": self._rng.choice(STATES), "trashed": 0}
            if not row["project_id"]:
                return self.upsert("projects")
        else:
            row["team_id"] = self._rng.choice(TEAMS)
        if table == "projects":
            row["title"] = next(self._notes)
        if self._world.has_rules:
            row |= {column: self._rng.choice(values) for column, values in self._ruled_columns(table).items()}
        updates = ", ".join(f"{column} = excluded.{column}" for column in row)
        marks = ", ".join("?" * len(row))
        sql = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks}) ON CONFLICT DO UPDATE SET {updates}"
        return self._write(sql, *row.values())

    def edit(self):
        table = self._table()
        return self._write(f"UPDATE {table} SET note = ? WHERE id = ?", next(self._notes), self._id(table))

    def delete(self):
        table = self._table()
        return self._write(f"DELETE FROM {table} WHERE id = ?", self._id(table))

    def move(self):
        table = self._rng.choice(["projects", *self._world.plain])
        return self._write(f"UPDATE {table} SET team_id = ? WHERE id = ?", self._rng.choice(TEAMS), self._id(table))

    def change_key(self):
        table = self._rng.choice(["tasks", *self._world.plain])
        return self._write(f"UPDATE OR IGNORE {table} SET id = ? WHERE id = ?", self._id(table), self._id(table))

    def trash_or_recover(self):
        return self._write("UPDATE tasks SET trashed = 1 - trashed WHERE id = ?", self._id("tasks"))

    def rename_project(self):
        return self._write("UPDATE projects SET title = ? WHERE id = ?", next(self._notes), self._id("projects"))

    def label(self):
        values = self._id("labels"), self._present_id("tasks"), self._rng.choice(["red", "green", "blue"])
        return self._write("REPLACE INTO labels (id, task_id, word) VALUES (?, ?, ?)", *values)

    def change_nothing(self):
        return self._write(f"UPDATE {self._table()} SET note = note, secret = secret || '!' WHERE id >= 0")

    def join(self):
        return self.link(MEMBERSHIPS)

    def leave(self):
        return self.unlink(MEMBERSHIPS)

    def _some_link(self, table):
        """A table of memberships, its two columns and a value for each."""
        link = self._world.links[table or self._rng.choice([*self._world.links])]
        values = self._rng.choice(TEAMS), self._rng.choice(USERS if link.member == "user_id" else TEAMS)
        return link.table, link.owner_column, link.member, values

    def link(self, table=None):
        table, owner, member, values = self._some_link(table)
        return self._write(f"INSERT INTO {table} ({owner}, {member}) VALUES (?, ?)", *values)

    def unlink(self, table=None):
        how = self._rng.choice(["DELETE FROM {}", "UPDATE {} SET revoked = 1"])
        table, owner, member, values = self._some_link(table)
        return self._write(f"{how.format(table)} WHERE {owner} = ? AND {member} = ?", *values)

    def relink(self):
        return f"{self.unlink()}; {self.unlink()}; {self.link()}"

    def _ruled_columns(self, table):
        return RULED_COLUMNS | ({"project_id": (1, 2, 3, 4, None)} if table in self._world.plain else {})

    def change_readers(self):
        """Half of the time the content changes too, so that those who lose the row could be shown too much."""
        rng, table = self._rng, self._table()
        column, values = rng.choice([*self._ruled_columns(table).items(), ("level", RULED_COLUMNS["level"])])
        note = rng.choice([None, next(self._notes)])
        sql = f"UPDATE {table} SET {column} = ?, note = coalesce(?, note) WHERE id = ?"
        return self._write(sql, rng.choice(values), note, self._id(table))

    _WRITES = {  # noqa: RUF012
        upsert: 6,
        edit: 4,
        delete: 2,
        move: 1,
        change_key: 0.5,
        trash_or_recover: 1,
        rename_project: 1,
        label: 1,
        change_nothing: 0.5,
        join: 0.7,
        leave: 0.7,
    }
    _WRITES_FOR_RULES = {link: 0.7, unlink: 0.7, relink: 0.7, change_readers: 5}  # noqa: RUF012
