"""Real `gapless serve` processes on one store, and a real `gapless mirror` that follows the first of them."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from support.site import Site, kill
from torture.backups import FolderBackup, PostgresBackup
from torture.clock import DAY, Clock
from torture.history import EVERYONE, READERS, TABLES

WORKERS = 2
SNAPSHOT_TTL = 4  # seconds, so that old versions are pruned all the time
RETENTION = {"accounts": 45 * DAY, "entries": 15}

_CONFIG = f"""
snapshot_ttl = "{SNAPSHOT_TTL}s"

[tables.accounts]
category = "accounting"
owner_column = "company_id"
hidden = ["secret"]
[tables.accounts.watermark]
[tables.accounts.position]

[tables.entries]
category = "accounting"
owner_column = "account_id.company_id"
hidden = ["secret"]
deleted_when = "deleted_at IS NOT NULL"
retention = "{RETENTION["entries"]}s"
[tables.entries.watermark]
[tables.entries.position]
"""


class Deployment:
    """One server on a SQLite store or, given a store's URL, two whose machines disagree about the time."""

    def __init__(self, folder, source, cluster=None, store_url=None):
        self.cluster = cluster
        self.clock = Clock(folder, store_url)
        self.sites = []
        self._store_url, self._store_folder = store_url, folder / "store"
        self._copy = folder / "mirror.db"
        self._mirror = None
        self._turns = {}
        for n in range(2 if store_url else 1):
            (folder / f"server{n}").mkdir()
            site = Site(folder / f"server{n}", source, store_url or str(self._store_folder)).configure(_CONFIG)
            site.env = self.clock.environment(error=-3600 * n)
            self.sites.append(site)
        self.keys = {reader: self._key(reader) for reader in READERS}

    def _key(self, reader):
        scopes = [flag for table in TABLES for flag in ("--scope", f"{table}:read")]
        owned = ["--category", "accounting", "--owner", f"company_id={reader}", *scopes]
        return self.sites[0].key(*(["--type", "raw"] if reader == EVERYONE else owned))

    @property
    def running(self):
        return [site for site in self.sites if site.server]

    def start(self):
        stopped = [site for site in self.sites if not site.server]
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda site: site.start("--workers", WORKERS), stopped))

    def kill(self):
        for site in self.sites:
            site.kill()

    def get(self, asker, reader, path, headers=None, **params):
        """Each request goes to the asker's next server, on a new connection, and so to any of its workers."""
        turn = self._turns[asker] = self._turns.get(asker, 0) + 1
        site = self.running[turn % len(self.running)]
        return site.get(path, self.keys[reader], {"Connection": "close", **(headers or {})}, **params)

    def back_up_store(self):
        return PostgresBackup(self.cluster, self._store_url) if self._store_url else FolderBackup(self._store_folder)

    def start_mirror(self):
        """Its long polls make the server begin a pass right after each commit, so that passes race all else."""
        site = self.sites[0]
        if not self._mirror:
            with (site.folder / "mirror.log").open("a") as log:
                arguments = ("mirror", site.url, self._copy, "--follow")
                self._mirror = site.spawn(*arguments, key=self.keys[EVERYONE], stdout=log, stderr=log)

    def kill_mirror(self):
        if self._mirror:
            kill(self._mirror)
            self._mirror = None

    def mirrored(self):
        """Run the mirror once, and return its rows by table and id."""
        self.sites[0].run("mirror", self.sites[0].url, self._copy, key=self.keys[EVERYONE])
        with closing(sqlite3.connect(self._copy)) as db:
            db.row_factory = sqlite3.Row
            return {table: {row["id"]: dict(row) for row in db.execute(f"SELECT * FROM {table}")} for table in TABLES}

    def logs(self):
        return "\n".join(site.log.read_text() for site in self.sites if site.log.exists())

    def close(self):
        self.kill_mirror()
        for site in self.sites:
            site.close()
