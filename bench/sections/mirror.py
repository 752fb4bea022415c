"""Making a copy, and running again with nothing new. Every client reads the same Gapless server."""

import time
from functools import partial

from bench import flights
from bench.lab import PEERS, ROOT
from bench.measuring import command, take_turns

_PEERS = {
    "dlt": (PEERS / "python", "-P", ROOT / "bench/peers/mirror_with_dlt.py"),
    "script": (PEERS / "python", "-P", ROOT / "bench/peers/mirror_with_script.py"),
}
_REPEATS = {"Gapless": 5, "script": 3, "dlt": 2}


def copy(server, dest, client="Gapless", **options):
    dest.parent.mkdir(exist_ok=True)
    program = _PEERS.get(client) or (*server.command, "mirror")  # of the server's own version
    return command(*program, server.url, dest, env={"GAPLESS_API_KEY": server.secret}, **options)


def run(lab, report):
    with lab.sqlite() as source, lab.gapless(source) as server, lab.folder() as folder:
        time.sleep(2)  # past the second of the rows' stamps, which a client with only a watermark would get again

        def first_copies(name, clients):
            """Each client's first copy is checked, and kept."""

            def first_copy(client):
                kept = folder / client / name
                with lab.folder() as scratch:
                    return copy(server, scratch / name if kept.exists() else kept, client).seconds

            times = take_turns({client: (_REPEATS[client], partial(first_copy, client)) for client in clients})
            for client in clients:
                flights.check(client, flights.read(folder / client / name), source)
            return times

        times = first_copies("copy.db", ("Gapless", "dlt", "script"))
        report.compare("First mirror into SQLite", "dlt's REST source", times["Gapless"], times["dlt"], 12)
        report.compare("First mirror into SQLite", "a plain script", times["Gapless"], times["script"], 2)

        def again(client):
            return copy(server, folder / client / "copy.db", client).seconds

        again("dlt")  # its first merge changes its schema
        times = take_turns({client: (5, partial(again, client)) for client in ("Gapless", "dlt")})
        report.compare("A mirror run with nothing new", "dlt's REST source", times["Gapless"], times["dlt"], 6)
        for client in times:
            flights.check(client, flights.read(folder / client / "copy.db"), source)
            (folder / client).rename(folder / f"{client}-sqlite")

        times = first_copies("copy.duckdb", ("Gapless", "dlt"))
        report.compare("First mirror into DuckDB", "dlt's REST source", times["Gapless"], times["dlt"], 8)
