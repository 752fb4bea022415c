"""Rows dealt in turn to 5,000 owners: what so many owners cost, and how the work grows with ten times the rows."""

import time
from collections import defaultdict
from contextlib import closing, contextmanager

from bench import flights
from bench.client import PAGE, Client, present
from bench.lab import FEED
from bench.measuring import command, cpu_seconds, megabytes_written, seconds

_FEW, _MANY = 10, 5000
_ROWS = 100_000  # and ten times as many
_SETTINGS = f'[tables.flights]\nowner_column = "team"\n{FEED}'
_CHECKED = 7  # the owner whose rows are compared with the source's


def run(lab, report):
    lab = lab.first(lab.scaled(_ROWS))
    small, large, few = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(2):
        for times, samples in ((1, small), (10, large), (1, small)):
            with _read_in(lab, times, _MANY, samples) as server:
                samples["A rescan"].append(command(*server.command, "rescan", cwd=server.folder).seconds)
                samples["An update of every row"].append(_update_all(server))
                _check(server)
        with _read_in(lab, 10, _FEW, few):
            pass

    for work, unit in (("CPU", "s"), ("Bytes written", "MB")):
        what = f"{work} to read in {10 * lab.rows:,} rows, from {_FEW} owners to {_MANY:,}"
        report.grow(what, few[work], large[work], 1.5 if work == "CPU" else None, unit)
    for work in ("Reading in", "A rescan", "An update of every row"):
        report.grow(f"{work}, from {lab.rows:,} rows to {10 * lab.rows:,}", small[work], large[work], 12)


@contextmanager
def _read_in(lab, times, owners, samples):
    """Gives the running server, and adds what its start took to `samples`."""
    with lab.sqlite(times) as source:
        with flights.connect(source) as db:
            db.execute(f"ALTER TABLE flights ADD team integer; UPDATE flights SET team = id % {owners}")
        with lab.site(source, _SETTINGS) as server:
            samples["Reading in"].append(seconds(server.start))
            samples["CPU"].append(cpu_seconds(server.server.pid))
            samples["Bytes written"].append(megabytes_written(server.server.pid))
            yield server


def _update_all(server):
    """Seconds from the commit until the feed shows it. It shows all at once."""
    with closing(Client(server.port, server.headers)) as client, flights.connect(server.source.url) as db:
        before = present(client)
        db.execute("UPDATE flights SET minute = minute + 1")
        client.close()  # the server may have dropped an idle connection
        began = time.perf_counter()
        while not client.json("/flights", **before, limit=1, wait=60)["data"]:
            pass  # until the server's lifetime ends, at the worst
        return time.perf_counter() - began


def _check(server):
    key = server.key("--scope", "flights:read", "--owner", f"team={_CHECKED}")
    with closing(Client(server.port, {"X-API-Key": key})) as client, flights.connect(server.source.url) as db:
        found = sorted(map(flights.as_row, client.json("/flights", updated_after=0, limit=PAGE)["data"]))
        query = f"SELECT {', '.join(flights.COLUMNS)} FROM flights WHERE team = {_CHECKED} ORDER BY id"
        if found != db.execute(query).fetchall():
            raise flights.WrongRowsError("After the update, an owner's rows were not the source's.")
