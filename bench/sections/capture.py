"""From each source engine: how fast rows and changes come through, and whether a copy is exact."""

import random
import time
from contextlib import ExitStack, closing
from statistics import quantiles

from bench import flights
from bench.client import Client, present
from bench.lab import MYSQLS, OURS
from bench.measuring import command, in_turns, peak_memory, seconds
from bench.sections.mirror import copy
from bench.sections.polls import polled_gapless, wake

_BULK = 50_000  # rows in one transaction, which a SQLite queue holds without overflowing
_CHURN = (
    "UPDATE flights SET dep_delay = dep_delay + 1, tailnum = NULL WHERE id % 50 = 7",
    "UPDATE flights SET id = -id WHERE id % 1000 = 3",
    "DELETE FROM flights WHERE id % 100 = 11",
)


def run(lab, report):
    with ExitStack() as stack:
        _measure(lab, report, "SQLite", {name: stack.enter_context(lab.sqlite()) for name in lab.versions})
    with report.unless_unavailable("PostgreSQL"), lab.cluster() as cluster:
        _measure(lab, report, "PostgreSQL", {name: lab.fill(cluster) for name in lab.versions})
    lab = lab.first(100_000)
    for engine in MYSQLS:
        with report.unless_unavailable(engine), lab.mysql(engine.lower()) as mysql:
            _measure(lab, report, engine, {OURS: lab.fill(mysql)}, repeats=1)


def _measure(lab, report, engine, sources, repeats=3):
    """`sources` has one for each version that is to be measured."""

    def record(work, samples, unit):
        report.figure(work, samples[OURS], unit, engine)
        report.compare_versions(f"{work}, on {engine}", samples, unit=unit)

    def read_in(name):
        if earlier := servers.get(name):
            earlier.kill()
            earlier.run("uninstall")  # so that a new store can claim the source
        servers[name] = stack.enter_context(lab.site(sources[name], tables=None, command=lab.versions[name]))
        return lab.rows / seconds(servers[name].start)

    def rescan(server):
        return lab.rows / command(*server.command, "rescan", cwd=server.folder).seconds

    with ExitStack() as stack:
        servers = {}
        record("Reading in", in_turns(repeats, read_in, {name: name for name in sources}), "rows/s")
        report.figure("The server's memory", [peak_memory(servers[OURS].server.pid)], "MB", engine)
        record("A rescan", in_turns(repeats, rescan, servers), "rows/s")

        polled = {name: stack.enter_context(polled_gapless(server)) for name, server in servers.items()}
        delays = in_turns(20 * repeats + 20, lambda one: wake(one, 1, settle=random.uniform(0.03, 0.06)), polled)
        record("From a commit to a waiting client", delays, "s")
        report.figure("Its 95th percentile", quantiles(delays[OURS], n=20)[-1:], "s", engine)

        record("Changes captured", in_turns(repeats + 2, captured, servers), "rows/s")
        _copy_exactly(servers[OURS], sources[OURS])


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


def captured(server):
    """Rows a second, from the commit of a large update until the feed shows it. It shows all at once."""
    with closing(Client(server.port, server.headers)) as client, flights.connect(server.source.url) as db:
        [(rows,)] = db.execute(f"SELECT count(*) FROM flights WHERE id <= {_BULK}")
        before = present(client)
        db.execute(f"UPDATE flights SET minute = minute + 1 WHERE id <= {_BULK}")
        began = time.perf_counter()
        if not client.json("/flights", **before, limit=1, wait=60)["data"]:
            raise flights.WrongRowsError("The feed did not show an update within a minute.")
        return rows / (time.perf_counter() - began)
