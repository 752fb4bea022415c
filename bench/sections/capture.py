"""From each source engine: `init`, `serve` and `mirror` make an exact copy, and how fast changes come through."""

import random
import time
from contextlib import closing
from statistics import quantiles

from bench import flights
from bench.client import Client, present
from bench.measuring import seconds
from bench.sections.mirror import copy
from bench.sections.polls import polled_gapless, wake

_BULK = 50_000  # rows in one transaction, which a SQLite queue holds without overflowing
_CHURN = (
    "UPDATE flights SET dep_delay = dep_delay + 1, tailnum = NULL WHERE id % 50 = 7",
    "UPDATE flights SET id = -id WHERE id % 1000 = 3",
    "DELETE FROM flights WHERE id % 100 = 11",
)


def run(lab, report):
    for engine, new_source in lab.engines.items():
        with report.unless_unavailable(engine), new_source() as source:
            from_source(lab, report, engine, source)


def from_source(lab, report, engine, source):
    with lab.site(source, tables=None) as server:
        report.figure(f"Reading in from {engine}", [lab.rows / seconds(server.start)], "rows/s")
        _copy_exactly(server, source)
        report.note(
            f"From {engine}, `init`, `serve` and `mirror` copied exactly, and again after updates and deletions."
        )

        report.figure(f"Changes captured from {engine}", [captured(server, source) for _ in range(3)], "/s")
        with polled_gapless(server) as polled:
            delays = [wake(polled, waiters=1, settle=random.uniform(0.03, 0.06)) for _ in range(100)]
        what = f"From a commit on {engine} to a waiting client"
        report.figure(f"{what}, median", delays, "s")
        report.figure(f"{what}, 95th percentile", quantiles(delays, n=20)[-1:], "s")


def _copy_exactly(server, source):
    dest = server.folder / "copy.db"
    for statements in ((), _CHURN):
        with flights.connect(source) as db:
            for statement in statements:
                db.execute(statement)
        for _ in range(10):  # a request waits only so long for a pass
            if copy(server, dest).output != "flights: 0 added, 0 changed, 0 removed\n":
                break
        flights.check("The mirror", flights.read(dest), source)


def captured(server, source):
    """Rows a second, from the commit of a large update until the feed shows it. It shows all at once."""
    with closing(Client(server.port, server.headers)) as client, flights.connect(source) as db:
        [(rows,)] = db.execute(f"SELECT count(*) FROM flights WHERE id <= {_BULK}")
        before = present(client)
        db.execute(f"UPDATE flights SET minute = minute + 1 WHERE id <= {_BULK}")
        began = time.perf_counter()
        if not client.json("/flights", **before, limit=1, wait=60)["data"]:
            raise flights.WrongRowsError("The feed did not show an update within a minute.")
        return rows / (time.perf_counter() - began)
