"""The server inside the test's own process: real HTTP on loopback, a quick start, and a clock that tests can move."""

import asyncio
import decimal
import itertools
import json
import threading
import time
from contextlib import closing

import apsw
import httpx2
from granian.constants import Interfaces
from granian.server.embed import Server

from gapless.access.keys import api_keys
from gapless.api.app import Application
from gapless.clock import DAY, SECOND, micros, system_clock, to_datetime
from gapless.config import read_config
from gapless.errors import TryAgainError
from gapless.sequencer import starting
from gapless.site import Site
from gapless.store import open_store
from support.database import Database
from support.ports import free_port
from support.site import eventually
from support.tidying import prune


class Host:
    """Serves an ASGI application from a thread."""

    def __init__(self, app):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx2.Client(base_url=self.url, timeout=70, verify=False, trust_env=False)
        self._server = Server(app, port=port, interface=Interfaces.ASGI, log_enabled=False, backpressure=512)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._server.serve()], daemon=True)
        self._thread.start()

    def wait_for(self, path):
        def up():
            try:
                assert self.http.get(path).status_code == 200
            except httpx2.TransportError as error:
                raise AssertionError from error

        eventually(up)

    def close(self):
        self.http.close()
        self._loop.call_soon_threadsafe(self._server.stop)
        self._thread.join(30)


class SameLibrary(Database):
    """SQLite through the server's own copy of the library, since two in one process cannot see each other's locks."""

    def connect(self):
        db = apsw.Connection(self.url)
        db.set_busy_timeout(20_000)
        return db


class Api:
    def __init__(self, folder, source, store):
        self.file, self.store_location = folder / "gapless.toml", store
        self.source = SameLibrary(source.url) if source.engine == "sqlite" else source
        self.source.execute("SELECT 1")  # a SQLite file is there from then on
        self.host = None
        self._skew = 0
        self._names = itertools.count()

    def now(self):
        return system_clock() + self._skew

    def travel(self, *, days=0, seconds=0):
        self._skew += int(days * DAY + seconds * SECOND)

    def ago(self, *, days=0, seconds=0):
        return to_datetime(self.now() - int(days * DAY + seconds * SECOND)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

    def serve(self, settings):
        """Start, or start again, with these settings."""
        self.close()
        self.file.write_text(
            f"source = {json.dumps(self.source.url)}\nstore = {json.dumps(self.store_location)}\n{settings}"
        )
        self.config = read_config(self.file)
        self.site = site = Site(self.config, clock=self.now)
        with closing(site):
            starting.check(site, take_over=True)
        self.app = Application(self.config, lambda: site)
        self.host = Host(self.app)
        self.http, self.url = self.host.http, self.host.url
        self.host.wait_for("/_gapless/health")
        return self

    @property
    def pipeline(self):
        return self.app._keeper.pipeline

    @property
    def sequencer(self):
        return self.pipeline.service.sequencer

    def close(self):
        if self.host:
            self.app._release_waiting()
            self.host.close()
            self.host = None

    def _store(self):
        return closing(open_store(self.config.store, self.now))

    def key(self, name=None, **settings):
        with self._store() as store:
            return api_keys.create(store, name or f"key{next(self._names)}", **settings)[1]

    def update_key(self, name, **settings):
        with self._store() as store:
            api_keys.update(store, self.config, api_keys.find(store, name), **settings)
        time.sleep(0.6)  # until no worker trusts what it read before

    def expire(self, table):
        self.sequencer.passes[table].expire(wait=10)

    def prune(self, table):
        eventually(lambda: self._prune(table))

    def _prune(self, table):
        try:
            assert not prune(self.site, table, settled=self.now() - micros(self.config.snapshot_ttl))
        except TryAgainError as error:
            raise AssertionError from error

    def get(self, path, key, headers=None, **params):
        return self.http.get(
            path, params=params or None, headers={**({"X-API-Key": key} if key else {}), **(headers or {})}
        )

    def read(self, path, key, **params):
        """The body of a request that must succeed, with every digit."""
        response = self.get(path, key, **params)
        assert response.status_code == 200, response.text
        return response.json(parse_float=decimal.Decimal)
