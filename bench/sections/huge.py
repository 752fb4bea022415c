"""Ninety times the flights, which makes 30 million rows. It needs 15 GB of disk, and runs only when it is named."""

import os

import duckdb

from bench import flights
from bench.measuring import peak_memory, seconds
from bench.sections.mirror import copy

_TIMES = 90
_TOTALS = "SELECT count(*), sum(id), sum(dep_delay), sum(length(carrier)), count(tailnum) FROM flights"


def run(lab, report):
    with lab.sqlite(_TIMES) as source, lab.site(source) as server:
        expected = _totals(source)
        report.note(f"The table has {expected[0]:,} rows.")
        report.figure("The source's size", [_megabytes(server.source.url)], "MB")

        report.figure("Reading in", [seconds(server.start)], "s")
        report.figure("Reading in: the server's peak memory", [peak_memory(server.server.pid)], "MB")
        report.figure("The store's size", [_megabytes(*(server.folder / server.store).iterdir())], "MB")

        for engine, name in {"SQLite": "copy.db", "DuckDB": "copy.duckdb"}.items():
            server.kill()  # a server's lifetime is too short for all of this
            server.start()
            with lab.folder() as folder:
                finished, what = copy(server, folder / name, watch_memory=True), f"A first mirror into {engine}"
                report.figure(what, [finished.seconds], "s")
                report.figure(f"{what}: its peak memory", [finished.memory], "MB")
                report.figure(f"{what}: the copy's size", [_megabytes(folder / name)], "MB")
                if (found := _totals(folder / name)) != expected:
                    raise flights.WrongRowsError(f"The copy's totals are {found}, and the source's {expected}.")


def _megabytes(*paths):
    return sum(map(os.path.getsize, paths)) / 1e6


def _totals(database):
    with duckdb.connect(database) if str(database).endswith(".duckdb") else flights.connect(database) as db:
        return db.execute(_TOTALS).fetchone()
