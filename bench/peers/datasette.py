"""Datasette, on an immutable file, with large pages."""

from contextlib import contextmanager

from bench.client import PAGE, Feed, target, wait_until_up
from bench.lab import PEERS
from bench.measuring import running
from support.ports import free_port

_QUERY = f"SELECT * FROM flights WHERE id > :after ORDER BY id LIMIT {PAGE}"


@contextmanager
def serving(lab):
    port = free_port()
    settings = ("--setting", "max_returned_rows", PAGE, "--setting", "sql_time_limit_ms", 60_000)
    with running(PEERS / "datasette", "serve", "--immutable", lab.flights, "--port", port, *settings):
        wait_until_up(port, "/-/versions.json")
        yield port


def query_feed(port):
    """Its fastest JSON: a query of our own, and rows as arrays, which are about a third of the bytes."""
    return Feed(
        port,
        page=lambda after: target("/flights.json", sql=_QUERY, after=after or 0, _shape="arrays"),
        cursor=_last_id,
        rows=lambda page: map(tuple, page["rows"]),
    )


def _last_id(body):
    end = body.rfind(b']], "truncated"')
    return None if end < 0 else int(body[body.rindex(b"[", 0, end) + 1 : end].partition(b",")[0])
