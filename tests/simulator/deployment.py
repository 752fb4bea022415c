"""Gapless's workers and commands, each a process of the kernel. They are reached as a user would reach them."""

import asyncio
import sys
from datetime import datetime
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec

import gapless
from simulator.kernel import Process, Signal, kernel
from simulator.standins import Lock
from simulator.troubles import Kind
from simulator.world import RAW

_GRACE = 8  # seconds
_command_line = entry_points(group="console_scripts")["gapless"].load()


class Answer(NamedTuple):
    status: int
    headers: dict
    text: str
    body: Any
    sent: float  # monotonic
    wall: float  # the same by the wall clock
    latest: int  # the source's state when it arrived

    @property
    def stale_since(self):
        header = self.headers.get("gapless-stale-since")
        return header and datetime.fromisoformat(header).timestamp()


class Worker:
    def __init__(self, name, settings):
        self.process = Process(name)
        self._settings = settings
        self.is_serving = False
        self.started = Signal()
        self._calls = 0  # under way
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        kernel.spawn(self._live, self.process)

    def _live(self):
        self._loop.run_until_complete(self._serve())
        kernel.kill(self.process)

    async def _serve(self):
        self._app = gapless.create_app(self._settings)
        async with self._app:
            self.is_serving = True
            self.started.send()
            await self._stopping.wait()

    def stop(self):
        """As on SIGTERM: it takes no more requests, and has a while to answer those that it has."""
        self.is_serving, deadline = False, kernel.now + _GRACE
        while self._calls and kernel.now < deadline:
            kernel.pause(0.1)
        if not self._calls:
            self._loop.call_soon_threadsafe(self._stopping.set)
            self.process.ended.wait(_GRACE)
        kernel.kill(self.process)

    def request(self, scope, body):
        """The messages that it sent in answer. None if it was killed first."""
        incoming, outgoing = [{"type": "http.request", "body": body}], []

        async def receive():
            return incoming.pop() if incoming else await self._loop.create_future()

        async def send(message):
            outgoing.append(message)

        answered = Signal()
        call = asyncio.run_coroutine_threadsafe(self._app(scope, receive, send), self._loop)
        call.add_done_callback(lambda _: answered.send())
        self._calls += 1
        while not call.done() and not self.process.is_dead:
            answered.wait(0.5)
        self._calls -= 1
        if not call.done():
            return None
        call.result()  # an exception ends the simulation
        return outgoing


class Deployment:
    def __init__(self, run):
        self._run = run
        self.workers = []
        self.operator = Lock()  # held by whoever starts and stops the workers, or needs the settings to stay
        self._names = (f"worker{n}" for n in range(1, 1000))
        self.keys = {}
        self.configure()

    def configure(self):
        Path("gapless.toml").write_text(self._run.world.settings())

    def create_key(self, reader):
        grants = {"type": "raw"}
        if reader != RAW:
            grants = {
                "owners": {"user_id": reader.user} if reader.user else {"team_id": reader.team},
                "scopes": [f"{table}:read" for table in self._run.world.tables],
                "categories": ["operations"],
            }
        if reader not in self.keys:
            self.keys[reader] = gapless.Keys("gapless.toml").create(reader.name, rate_limit=None, **grants)

    def new_worker(self, settings="gapless.toml", suffix=""):
        return Worker(next(self._names) + suffix, settings)

    def start(self):
        """As many workers as are missing."""
        self.workers = [worker for worker in self.workers if not worker.process.is_dead]
        with self._run.troubles.during(Kind.BROKEN), self._run.troubles.during(Kind.SCHEMA):
            self.workers += [self.new_worker() for _ in range(self._run.world.workers - len(self.workers))]
            for worker in self.workers:
                if not worker.is_serving:
                    worker.started.wait()
                    self._run.note(f"{worker.process} has started")

    def stop(self, *, gently):
        self._run.note(f"the workers are {'stopped' if gently else 'killed'}")
        for worker in self.workers:
            worker.stop() if gently else kernel.kill(worker.process)

    def command(self, *words):
        """Run `gapless WORDS`. Returns its exit code, or None if it was killed."""
        process, code = Process(f"gapless {words[0]}"), None

        def main():
            nonlocal code
            sys.argv = ["gapless", *words]
            try:
                _command_line()
            except SystemExit as end:
                code = end.code or 0
            kernel.kill(process)

        self._run.note(f"gapless {' '.join(words)}")
        kernel.spawn(main, process)
        process.ended.wait()
        self._run.note(f"gapless {words[0]} {'was killed' if code is None else f'exits with {code}'}")
        return code

    def request(self, client, path, query, body=None, headers=None, worker=None):
        """Ask a worker, by default any. Raises ConnectionError if none answers."""
        serving = [worker for worker in self.workers if worker.is_serving and not worker.process.is_dead]
        if not (worker or serving):
            raise ConnectionError
        worker, sent, wall = worker or client.rng.choice(serving), kernel.now, kernel.wall
        headers = {"x-api-key": self.keys[client.reader], **(headers or {})}
        scope = {
            "type": "http",
            "method": "POST" if body else "GET",
            "path": path,
            "query_string": urlencode(query).encode(),
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }
        if not (messages := worker.request(scope, msgspec.json.encode(body) if body else b"")):
            raise ConnectionError
        start, *parts = messages
        text = b"".join(part.get("body", b"") for part in parts).decode()
        headers = {name.decode(): value.decode() for name, value in start["headers"]}
        answer = Answer(
            start["status"], headers, text, text and msgspec.json.decode(text), sent, wall, self._run.history.latest
        )
        stale = f", stale by {wall - answer.stale_since:.2f} s" if answer.stale_since else ""
        self._run.note(
            f"{client} asked {worker.process} at {sent:.3f} for {path} {[*query]}: {answer.status}{stale} {text}"
        )
        return answer
