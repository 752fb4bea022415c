"""The application: writers whose transactions overlap, and end in the order that the seed chooses."""

import sqlite3
import threading
import zlib
from contextlib import contextmanager

import psycopg
import pymysql
from pymysql.constants import ER

from torture import writes
from torture.history import TABLES

LOCK_WAIT = 10  # seconds. Nothing but Gapless can hold a lock that the application wants, but for this one:

# InnoDB checks keys with shared locks, which turn into locks on gaps when it purges their rows. So now and then one
# lane waits for another, as often without our triggers as with them.
_BEHIND_A_GAP = """
    SELECT 1 FROM information_schema.innodb_lock_waits
    JOIN information_schema.innodb_locks ON lock_id = blocking_lock_id
    WHERE LOCATE(DATABASE(), lock_table) AND NOT LOCATE('_gapless_', lock_table)
        AND (lock_mode = 'S,GAP' OR lock_mode = 'S' AND lock_data = 'supremum pseudo-record')
"""


class Application:
    def __init__(self, source, judge, random, *, overlap=True):
        self.source, self.judge, self.random = source, judge, random
        self.engine = source.engine
        self.tables = TABLES  # those that it may touch
        self.checksum = 0  # of every statement so far, which shows that a replay took the same steps
        self._at_once = writes.LANES if overlap and self.engine != "sqlite" else 1
        self._open = {}  # for each lane in a transaction, how many savepoints it has
        source.execute(*writes.schema(self.engine))
        self.connect()
        self.record()

    def connect(self):
        self._observer = self._connection()
        self._writers = [self._connection() for _ in range(self._at_once)]
        self.db = self._writers[0]
        for db in self._writers[::2] if self.engine == "postgres" else ():
            db.execute("SET synchronous_commit = off")  # its commits can be seen before they are in the log on disk

    def _connection(self):
        db = self.source.connect()
        if self.engine == "postgres":
            db.prepare_threshold = None
            db.execute(f"SET lock_timeout = '{LOCK_WAIT}s'")
        elif self.engine == "mysql":  # at the default level, the lanes would wait for each other's locks on gaps
            db.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            db.execute(f"SET lock_wait_timeout = {LOCK_WAIT}, innodb_lock_wait_timeout = {LOCK_WAIT}")
        else:
            for pragma in ("foreign_keys = ON", "synchronous = OFF", f"busy_timeout = {LOCK_WAIT * 1000}"):
                db.execute(f"PRAGMA {pragma}")
        return db

    def close(self):
        for db in (self._observer, *self._writers):
            db.close()

    def record(self):
        self.judge.history.record(self._observer, self.tables)

    def execute(self, *statements, lane=0):
        for statement in statements:
            self.judge.note(f"lane {lane}: {statement}")
            self.checksum = zlib.crc32(f"{lane} {statement}".encode(), self.checksum)
            try:
                with self._unless_innodb_blocks_it():
                    self._writers[lane % self._at_once].execute(statement)
            except (sqlite3.Error, psycopg.Error, pymysql.Error) as error:
                self.judge.does_no_harm(f"{statement!r} failed: {error}")
            else:
                self.judge.does_no_harm(None)

    @contextmanager
    def _unless_innodb_blocks_it(self):
        """A statement that times out _BEHIND_A_GAP is left undone."""
        if self.engine != "mysql":
            yield
            return
        found, database = [], self.source.url.rpartition("/")[2]
        look = threading.Timer(LOCK_WAIT / 4, lambda: found.extend(self.source.server.admin(_BEHIND_A_GAP, database)))
        look.start()
        try:
            yield
        except pymysql.OperationalError as error:
            if not (found and error.args[0] == ER.LOCK_WAIT_TIMEOUT):
                raise
            self.judge.tally["statements that InnoDB's own locks stopped"] += 1
        finally:
            look.cancel()

    def step(self):
        """One writer begins, writes, sets or returns to a savepoint, or ends. Returns whether it committed."""
        lane = self.random.randrange(writes.LANES)
        if lane not in self._open and len(self._open) == self._at_once:
            lane = self.random.choice(sorted(self._open))
        if lane not in self._open:
            self._begin(lane)
            self._write(lane)
            return False
        # The last lane dawdles, so that its commits come long after later ones.
        ends = 0.1 if lane == writes.LANES - 1 and self._at_once > 1 else 0.5
        if self.random.random() < ends:
            return self._end(lane, commit=self.random.random() < 0.85)
        if self._open[lane] and self.random.random() < 0.5:
            mark, undo = f"mark{self._open[lane]}", self.random.random() < 0.6
            self._open[lane] -= 1
            self.execute(*[f"ROLLBACK TO {mark}"] * undo, f"RELEASE SAVEPOINT {mark}", lane=lane)
            self.judge.tally["savepoints rolled back"] += undo
        else:
            if self.random.random() < 0.4:
                self._open[lane] += 1
                self.execute(f"SAVEPOINT mark{self._open[lane]}", lane=lane)
            self._write(lane)
        return False

    def _begin(self, lane):
        self.execute("BEGIN IMMEDIATE" if self.engine == "sqlite" else "BEGIN", lane=lane)
        self._open[lane] = 0

    def _write(self, lane):
        everything = writes.BY_ENGINE[self.engine]
        for _ in range(self.random.randint(1, 3)):
            templates = everything if "entries" in self.tables else writes.OF_ACCOUNTS
            self.execute(*writes.draw(self.random, templates, lane, self.engine), lane=lane)

    def _end(self, lane, *, commit=True):
        self.execute("COMMIT" if commit else "ROLLBACK", lane=lane)
        self.judge.tally["commits" if commit else "rollbacks"] += 1
        self.judge.tally["commits that overtook an earlier transaction"] += commit and lane != next(iter(self._open))
        del self._open[lane]
        if commit:
            self.record()
        return commit

    def end_all(self):
        for lane in self.random.sample(sorted(self._open), len(self._open)):
            self._end(lane)

    def commit(self, *statements):
        """Run statements, or else some random writes, in a transaction that has the database to itself."""
        self.end_all()
        lane = 0 if statements else self.random.randrange(writes.LANES)
        self._begin(lane)
        if statements:
            self.execute(*statements)
        else:
            self._write(lane)
        self._end(lane)

    def migrate(self, *statements):
        """In one transaction, where the engine allows DDL in one."""
        if self.engine != "mysql":
            self.commit(*statements)
            return
        for statement in statements:
            self.commit(statement)

    def touch(self, *statements):
        """Commit a change to each table that no earlier state can be taken for, with these statements."""
        mark = f"'touched {self.judge.history.latest}'"
        self.commit(
            f"UPDATE accounts SET note = {mark} WHERE id = 0",
            f"INSERT INTO entries (id, account_id, memo) VALUES (0, 0, {mark})"
            " ON CONFLICT (id) DO UPDATE SET memo = excluded.memo, deleted_at = NULL",
            *statements,
        )

    def foreign_commits(self):
        """On SQLite, a number that moves when anyone but the application commits."""
        return self.db.execute("PRAGMA data_version").fetchone()[0] if self.engine == "sqlite" else None
