"""What the sections share: the flights, a folder, the installed peers, and Gapless as its users run it."""

import itertools
import shutil
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

from bench import flights
from support import mysql
from support.postgres import Cluster, find_tools
from support.site import GAPLESS, Site

ROOT = Path(__file__).parent.parent
TOOLS = ROOT / ".venv-bench"
PEERS = TOOLS / "peers/bin"
LIFETIME = 900  # seconds after which any server is killed, whatever has gone wrong

OURS, RELEASE = "Gapless", "release 0.2.0"
ENGINES, MYSQLS = ("SQLite", "PostgreSQL"), ("MySQL", "MariaDB")
ALL_FLIGHTS = 336_776
FEED = "[tables.flights.watermark]\n"
_RATE_LIMIT = 10**9  # every request is counted against it, and none is refused


class UnavailableError(Exception):
    """A program that a measurement needs is not installed."""


def program(name, remedy):
    """A program from the benchmark's conda-forge environments, or else from PATH."""
    if found := shutil.which(name, path=TOOLS / name / "bin") or shutil.which(name):
        return found
    raise UnavailableError(f"{name} is not installed; {remedy}")


class Lab:
    def __init__(self, folder, rows=ALL_FLIGHTS, share=None):
        self.home, self.rows = folder, rows
        self.share = share or rows / ALL_FLIGHTS  # below 1 in a run on a sample
        self.flights = folder / "flights.db"  # never changed, and never given triggers
        flights.write_sqlite(self.flights, flights.unpack(TOOLS / "data/nycflights13/data/flights.csv.zip", rows))
        self._numbers = itertools.count()

    def first(self, rows):
        """A lab with only so many of the flights, for work that more would only make longer."""
        return Lab(Path(tempfile.mkdtemp(dir=self.home)), rows, self.share) if rows < self.rows else self

    def scaled(self, amount, least=1):
        """A number of generated rows, or of seconds. A sample shrinks it as it does the flights."""
        return max(least, round(amount * self.share))

    @property
    def versions(self):
        """The commands that run today's code and the last release, which a shallow clone does without."""
        folder = TOOLS / RELEASE.replace(" ", "-")
        release = {RELEASE: [str(folder / "bin/python"), "-m", "gapless"]} if (folder / "installed").exists() else {}
        return {OURS: GAPLESS, **release}

    @contextmanager
    def folder(self):
        folder = self.home / str(next(self._numbers))
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder)

    @contextmanager
    def sqlite(self, times=1):
        """A new SQLite source that holds the flights."""
        with self.folder() as folder:
            path = shutil.copy(self.flights, folder)
            flights.multiply(path, times)
            yield path

    @contextmanager
    def cluster(self, *, fsync=True, logical=False):
        if not find_tools():
            raise UnavailableError("PostgreSQL is not installed; put its initdb on PATH")
        cluster = Cluster(fsync=fsync, logical=logical)
        try:
            yield cluster
        finally:
            cluster.remove()

    @contextmanager
    def mysql(self, engine):
        """A server of "mysql" or "mariadb"."""
        if not mysql.find_server(engine):
            raise UnavailableError(mysql.HINTS[engine])
        server = mysql.Server(engine, fsync=True)
        try:
            yield server
        finally:
            server.remove()

    def fill(self, server):
        url = server.create_database()
        write = flights.write_mysql if url.startswith("mysql") else flights.write_postgres
        write(url, flights.read(self.flights))
        return url

    @contextmanager
    def site(self, source, tables=FEED, store="gapless-store", command=GAPLESS):
        """Gapless, not yet started. With no `tables`, `gapless init` configures it."""
        with self.folder() as folder, closing(Server(folder, SimpleNamespace(url=str(source)), store)) as server:
            server.command = command
            if tables:
                server.configure(tables)
            else:
                server.run("init", source)
            server.secret = server.key("--type", "raw")
            yield server

    @contextmanager
    def gapless(self, source, tables=FEED, store="gapless-store", command=GAPLESS):
        with self.site(source, tables, store, command) as server:
            yield server.start()

    @contextmanager
    def each_version(self, new_store=lambda: "gapless-store"):
        """A running server of each of the `versions`, on a SQLite source of its own."""
        with ExitStack() as stack:
            yield {
                name: stack.enter_context(self.gapless(stack.enter_context(self.sqlite()), FEED, new_store(), command))
                for name, command in self.versions.items()
            }


class Server(Site):
    """One worker, and a key with a rate limit."""

    def start(self):
        return super().start(lifetime=LIFETIME)

    def key(self, *flags):
        return super().key(*flags, limit=_RATE_LIMIT)

    @property
    def headers(self):
        return {"X-API-Key": self.secret}
