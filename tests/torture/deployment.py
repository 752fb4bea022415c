"""Real `gapless serve` processes on one store, and a real `gapless mirror` that follows the first of them."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from support.site import Site, kill
from torture.backups import FolderBackup, PostgresBackup
from torture.clock import DAY, Clock
from torture.history import EVERYONE, MEMBER, READERS, TABLES

WORKERS = 2
SNAPSHOT_TTL = 4  # seconds, so that old versions are pruned all the time
RETENTION = {"accounts": 45 * DAY, "entries": 15}

PATIENCE = 2  # seconds
LIFETIME = 1800  # seconds. On a busy machine, that long may pass between two upsets that kill a server.

_CONFIG = f"""
snapshot_ttl = "{SNAPSHOT_TTL}s"

[references]
"splits.entry_id" = "entries.id"

[[members]]
table = "shares"
owner_column = "company_id"
member_column = "login"
deleted_when = "revoked IS NOT NULL"

[tables.accounts]
category = "accounting"
owner_column = "company_id"
hidden = ["secret"]
tombstones = "row"
columns = "all"
[tables.accounts.watermark]
[tables.accounts.position]

[tables.entries]
category = "accounting"
owner_column = "account_id.company_id"
hidden = ["secret"]
columns = "all"
deleted_when = "deleted_at IS NOT NULL"
filters = ["account_id"]
retention = "{RETENTION["entries"]}s"
[tables.entries.fields]
account_note = "account_id.note"
splits = {{ children = "splits.entry_id", columns = ["id", "share"], order = ["-share"] }}
[tables.entries.watermark]
[tables.entries.position]
"""


class Deployment:
    """One server on a SQLite store or, given a store's URL, two whose machines disagree about the time."""

    def __init__(
        self, folder, source, cluster=None, store_url=None, tampering=("shrink_thresholds",), capture="triggers"
    ):
        poll = 0.3 if store_url else 0.05  # seconds. Four workers that poll as often would leave no CPU for the rest.
        setting = {"triggers": "", "log": 'capture = "log"', "poll": f'poll = "{poll}s"'}[capture]
        self.lateness = poll + PATIENCE if capture == "poll" else 0
        self.cluster = cluster
        self.clock = Clock(folder, store_url)
        self.sites = []
        self._store_url, self._store_folder = store_url, folder / "store"
        self._copy = folder / "mirror.db"
        self._mirror = None
        self._turns = {}
        for n in range(2 if store_url else 1):
            (folder / f"server{n}").mkdir()
            site = Site(folder / f"server{n}", source, store_url or str(self._store_folder))
            site.configure(setting + _CONFIG)
            site.env = self.clock.environment(error=-3600 * n) | {"TORTURE_TAMPERING": " ".join(tampering)}
            if n:  # so that it shares no stream of the log with the first
                site.env["TMPDIR"] = str(site.folder)
            self.sites.append(site)
        self.keys = {reader: self._key(reader) for reader in READERS}

    def _key(self, reader):
        scopes = [flag for table in TABLES for flag in ("--scope", f"{table}:read")]
        owner = f"{'login' if reader == MEMBER else 'company_id'}={reader}"
        owned = ["--category", "accounting", "--owner", owner, *scopes]
        return self.sites[0].key(*(["--type", "raw"] if reader == EVERYONE else owned))

    @property
    def running(self):
        return [site for site in self.sites if site.server]

    def start(self):
        stopped = [site for site in self.sites if not site.server]
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda site: site.start("--workers", WORKERS, lifetime=LIFETIME), stopped))

    def kill(self):
        for site in self.sites:
            site.kill()

    def get(self, asker, reader, path, headers=None, **params):
        return self._next_site(asker).get(path, self.keys[reader], {"Connection": "close", **(headers or {})}, **params)

    def post(self, asker, reader, path, **body):
        headers = {"Connection": "close", "X-API-Key": self.keys[reader]}
        return self._next_site(asker).http.post(path, json=body, headers=headers)

    def _next_site(self, asker):
        """Each request goes to the asker's next server, on a new connection, and so to any of its workers."""
        turn = self._turns[asker] = self._turns.get(asker, 0) + 1
        return self.running[turn % len(self.running)]

    def back_up_store(self):
        return PostgresBackup(self.cluster, self._store_url) if self._store_url else FolderBackup(self._store_folder)

    def start_mirror(self):
        """Its long polls make the server begin a pass right after each commit, so that passes race all else."""
        site = self.sites[0]
        if not self._mirror:
            with (site.folder / "mirror.log").open("a") as log:
                arguments = ("mirror", site.url, self._copy, "--follow", "--together")
                self._mirror = site.spawn(*arguments, key=self.keys[EVERYONE], stdout=log, stderr=log)

    def kill_mirror(self):
        if self._mirror:
            kill(self._mirror)
            self._mirror = None

    def run_mirror(self):
        run = self.sites[0].run(
            "mirror", self.sites[0].url, self._copy, "--together", key=self.keys[EVERYONE], code=None
        )
        assert run.returncode in (0, 75), run.stderr

    def mirrored(self):
        """The mirror's rows by table and id, as one read of its file finds them. None before its first commit."""
        if not self._copy.exists():
            return None
        with closing(sqlite3.connect(self._copy, timeout=60)) as db:
            db.row_factory = sqlite3.Row
            db.execute("BEGIN")
            if not db.execute("SELECT 1 FROM sqlite_schema WHERE name = '_gapless_mirror'").fetchone():
                return None
            copy = {table: {row["id"]: dict(row) for row in db.execute(f"SELECT * FROM {table}")} for table in TABLES}
        for entry in copy["entries"].values():
            entry["splits"] = json.loads(entry["splits"])
        return copy

    def logs(self):
        logs = [self.sites[0].folder / "mirror.log", *(site.log for site in self.sites)]
        return "\n".join(log.read_text() for log in logs if log.exists())

    def close(self):
        self.kill_mirror()
        for site in self.sites:
            site.close()
