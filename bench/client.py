"""The one HTTP client that reads from every server. It does as little as it can, so that servers set the pace."""

import http.client
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from urllib.parse import urlencode

import msgspec

from bench import flights

PAGE = 10_000


class Client:
    def __init__(self, port, headers=None):
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        self._headers = headers or {}

    def request(self, method, path, body=None):
        headers = self._headers if method == "GET" else {**self._headers, "Content-Type": "application/json"}
        self._connection.request(method, path, body and msgspec.json.encode(body), headers)
        response = self._connection.getresponse()
        content = response.read()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path} gave {response.status}: {content[:500]}")
        return content

    def get(self, path, **params):
        return self.request("GET", target(path, **params))

    def json(self, path, **params):
        return msgspec.json.decode(self.get(path, **params))

    def post(self, path, body):
        return msgspec.json.decode(self.request("POST", path, body))

    def close(self):
        self._connection.close()


def target(path, **params):
    query = urlencode({name: value for name, value in params.items() if value is not None})
    return f"{path}?{query}" if query else path


def despite_resets(work, tries):
    """Call `work` until its server does not break the connection, but at most `tries` times."""
    for _ in range(tries - 1):
        with suppress(ConnectionError, http.client.IncompleteRead):
            return work()
        time.sleep(1)
    return work()


def wait_until_up(port, path):
    for _ in range(600):
        with suppress(OSError, RuntimeError), closing(Client(port)) as client:
            client.get(path)
            return
        time.sleep(0.1)
    raise RuntimeError(f"Nothing answered on port {port} within a minute.")


def last_field(body, name):
    """A string, number or null that follows a page's rows, found without parsing them."""
    value = body[body.rindex(b'"%s":' % name.encode()) + len(name) + 3 :]
    return msgspec.json.decode(value.partition(b",")[0].rstrip(b"}\n"))


@dataclass
class Feed:
    """How to read all rows from a server."""

    port: int
    page: Callable  # from a cursor, or None, to a page's path
    cursor: Callable  # from a page's body to the next cursor, or None
    rows: Callable  # from a decoded page to its rows as tuples
    headers: dict = field(default_factory=dict)
    tries: int = 1  # a read that is cut off starts again, and its time does not count

    def pages(self):
        with closing(Client(self.port, self.headers)) as client:
            cursor = None
            while True:
                yield (body := client.get(self.page(cursor)))
                if (cursor := self.cursor(body)) is None:
                    return

    def drain(self):
        for _ in self.pages():
            pass

    def seconds(self):
        """How long it takes to fetch every page."""

        def timed():
            began = time.perf_counter()
            self.drain()
            return time.perf_counter() - began

        return despite_resets(timed, self.tries)

    def check(self, system, source):
        bodies = despite_resets(lambda: list(self.pages()), self.tries)
        rows = [row for body in bodies for row in self.rows(msgspec.json.decode(body))]
        flights.check(system, sorted(rows), source)


def watermark_feed(port, headers):
    return Feed(
        port,
        page=lambda cursor: target("/flights", updated_after=0, limit=PAGE, starting_after=cursor),
        cursor=lambda body: last_field(body, "next_cursor"),
        rows=lambda page: map(flights.as_row, page["data"]),
        headers=headers,
    )


def resumption(page):
    """The parameters that ask for what has changed since the run that this page belongs to."""
    return {"updated_after": page["watermark"], "checkpoint": page["checkpoint"]}


def present(client):
    """The parameters that ask for what changes from now on."""
    return resumption(client.json("/flights", updated_after=0, limit=1))
