"""Making a copy, and running again with nothing new. The peers read today's server, and a release its own."""

import tempfile
import time
from functools import partial
from pathlib import Path

from bench import flights
from bench.lab import OURS, PEERS, ROOT
from bench.measuring import command, take_turns
from bench.report import Sample

_DLT, _SCRIPT = "dlt", "a plain script"
_PEERS = {
    _DLT: (PEERS / "python", "-P", ROOT / "bench/peers/mirror_with_dlt.py"),
    _SCRIPT: (PEERS / "python", "-P", ROOT / "bench/peers/mirror_with_script.py"),
}


def copy(server, dest, program=None, **options):
    """By default with the mirror of the server's own version."""
    program = program or (*server.command, "mirror")
    return command(*program, server.url, dest, env={"GAPLESS_API_KEY": server.secret}, **options)


def run(lab, report):
    with lab.each_version() as servers, lab.folder() as folder:
        time.sleep(2)  # past the second of the rows' stamps, which a client with only a watermark would get again
        latest = {}  # each client's copy

        def again(client):
            return copy(servers.get(client, servers[OURS]), latest[client], _PEERS.get(client)).seconds

        def first_copy(new_dest, client):
            latest[client] = new_dest()
            return again(client)

        def new_file(name):
            return Path(tempfile.mkdtemp(dir=folder)) / name

        def compare(work, measure, repeats, peers, goal):
            """`peers` has each one's repeats."""
            clients = dict.fromkeys(servers, repeats) | peers
            times = take_turns({client: (count, partial(measure, client)) for client, count in clients.items()})
            for client in clients:
                flights.check(client, flights.read(latest[client]), lab.flights)
            for peer in peers:
                report.compare(work, peer, times[OURS], times[peer])
            report.compare_versions(work, times, goal)
            return times[OURS]

        into_sqlite, into_duckdb = (partial(first_copy, partial(new_file, name)) for name in ("copy.db", "copy.duckdb"))
        compare("First mirror into SQLite", into_sqlite, 5, {_SCRIPT: 2, _DLT: 1}, 1.5)
        again(_DLT)  # its first merge changes its schema
        compare("A mirror run with nothing new", again, 7, {_DLT: 2}, 0.9)
        compare("First mirror into DuckDB", into_duckdb, 5, {_DLT: 1}, 1.5)
        with report.unless_unavailable("the mirror into PostgreSQL"), lab.cluster() as cluster:
            work = "First mirror into PostgreSQL"
            times = compare(work, partial(first_copy, cluster.create_database), 3, {}, 1.5)
            report.note(f"A first mirror into PostgreSQL takes {Sample(times, 's')}.")
