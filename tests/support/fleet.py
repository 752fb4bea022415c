"""Several servers on one store, and a client that asks them in turn, as a load balancer would have it."""

import itertools
import os
import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

from support.database import Database
from support.site import GAPLESS, Site, eventually

BIRDS = """
[tables.birds]
category = "property"
{settings}
[tables.birds.watermark]
[tables.birds.position]
"""


class Fleet:
    """Serves the table `birds`, which starts with ids 1 to 5."""

    def __init__(self, folder, source, store):
        self.folder, self.source, self.store = folder, Database(source), store
        self.sites = []
        self.key = None
        self.source.execute(
            "CREATE TABLE birds (id int PRIMARY KEY, name text, nest text)",
            "INSERT INTO birds SELECT n, 'wren', 'hidden in oak ' || n FROM generate_series(1, 5) AS n",
        )

    def add(self, settings="", *, top="", clock_error=0, command=GAPLESS):
        """A server in a folder of its own, not yet started. Its machine's clock is wrong by `clock_error` seconds."""
        folder = self.folder / f"server{len(self.sites)}"
        folder.mkdir()
        site = Site(folder, self.source, store=self.store).configure(top + BIRDS.format(settings=settings))
        site.command = command
        site.env["WRONG_CLOCK_SECONDS"] = str(clock_error)  # for startup/sitecustomize.py
        self.sites.append(site)
        self.key = self.key or site.key("--type", "raw")
        return site

    def get(self, site, path, **params):
        response = site.get(path, self.key, **params)
        assert response.status_code == 200, response.text
        return response.json()

    @contextmanager
    def holding_up_passes(self):
        """Passes wait where they index the birds, or replace one. Yields a function that returns once one does.

        A lock on the whole table could catch the scheduler as it prunes, and so hold up everything.
        """
        store, versions = Database(self.store), "gapless_store.versions_1"

        def one_waits():
            assert store.query(f"SELECT FROM pg_stat_activity WHERE {holder} = ANY (pg_blocking_pids(pid))")

        with store.connect() as db, db.transaction():
            holder = db.info.backend_pid
            db.execute(f"LOCK TABLE {versions} IN ROW EXCLUSIVE MODE")
            db.execute(f"SELECT FROM {versions} WHERE replaced IS NULL FOR UPDATE")
            yield lambda: eventually(one_waits)

    def freeze_outside_locks(self, site):
        """Nobody can take a SQLite store's locks from a frozen server."""
        while True:
            freeze(site)
            if not any(map(_is_locked, Path(self.store).glob("*.db"))):
                return
            thaw(site)

    def close(self):
        for site in self.sites:
            site.close()


class Copy:
    """What a client of the watermark style holds. It sends each request to the next of its servers."""

    def __init__(self, fleet, *sites):
        self.rows, self.position = {}, {"updated_after": 0}
        self._fleet, self._sites = fleet, itertools.cycle(sites)

    def sync(self, *sites):
        """Follow one run to its end, and return the rows in it."""
        turns, cursor, sent = itertools.cycle(sites) if sites else self._sites, {}, []
        while True:
            page = self._fleet.get(next(turns), "/birds", limit=2, **self.position, **cursor)
            sent += page["data"]
            if not page["has_more"]:
                break
            cursor = {"starting_after": page["next_cursor"]}
        for row in sent:
            if row["deleted"]:
                self.rows.pop(row["id"], None)
            else:
                self.rows[row["id"]] = row["name"]
        self.position = {"updated_after": page["watermark"], "checkpoint": page["checkpoint"]}
        return sent

    def catch_up(self, *sites):
        self.sync(*sites)
        assert self.rows == dict(self._fleet.source.query("SELECT id, name FROM birds"))


def _is_locked(path):
    with closing(sqlite3.connect(path, timeout=0.05)) as db:
        try:
            db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def freeze(site):
    os.killpg(site.server.pid, signal.SIGSTOP)


def thaw(site):
    os.killpg(site.server.pid, signal.SIGCONT)
