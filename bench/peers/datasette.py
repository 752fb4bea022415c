"""Datasette, on an immutable file, with large pages and no counts, facets or suggestions."""

from contextlib import contextmanager

from bench import flights
from bench.client import PAGE, Feed, last_field, target, wait_until_up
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


def table_feed(port):
    """The same JSON objects as the other servers give."""
    options = {"_shape": "objects", "_size": PAGE, "_nocount": 1, "_nofacet": 1, "_nosuggest": 1}
    return Feed(
        port,
        page=lambda cursor: target("/flights/flights.json", _next=cursor, **options),
        cursor=lambda body: last_field(body, "next"),
        rows=lambda page: map(flights.as_row, page["rows"]),
    )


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
