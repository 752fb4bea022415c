"""The store's size against its source's: fresh, and after a tenth of the rows have been updated at random."""

import random
import time
from contextlib import closing
from functools import partial

from bench import flights
from bench.client import Client, present
from bench.lab import FEED
from bench.report import TIMES
from support.site import eventually

_SETTINGS = f'snapshot_ttl = "1s"\n{FEED}'  # so that the replaced rows go soon
_ROWS_IN_A_COMMIT = 25


def run(lab, report):
    lab = lab.first(100_000)
    with lab.sqlite() as source, lab.gapless(source, _SETTINGS) as server:
        folder = server.folder / server.store
        [file] = folder.glob("table-*.db")
        sizes = partial(_sqlite_sizes, folder, lab.flights)
        _measure(lab, report, "SQLite", server, sizes, partial(_await_pruning, file, "versions"))

    with report.unless_unavailable("the PostgreSQL store's size"), lab.cluster() as cluster:
        source, store = lab.fill(cluster), cluster.create_database()
        with lab.gapless(source, _SETTINGS, store) as server:
            sizes = partial(_postgres_sizes, store, source)
            _measure(
                lab, report, "PostgreSQL", server, sizes, partial(_await_pruning, store, "gapless_store.versions_1")
            )


def _measure(lab, report, engine, server, sizes, await_pruning):
    """`sizes` gives the store's bytes and the source's."""
    stored, source = sizes()
    report.figure("The store's size, against the source's", [stored / source], TIMES, engine)

    _update_a_tenth(server, lab.rows)
    await_pruning()
    stored, source = sizes()
    report.figure("After a tenth of the rows changed", [stored / source], TIMES, engine)


def _update_a_tenth(server, rows):
    ids = random.Random(1).sample(range(1, rows + 1), rows // 10)
    with closing(Client(server.port, server.headers)) as client, flights.connect(server.source.url) as db:
        for start in range(0, len(ids), _ROWS_IN_A_COMMIT):
            chosen = ", ".join(map(str, ids[start : start + _ROWS_IN_A_COMMIT]))
            db.execute(f"UPDATE flights SET minute = minute + 1 WHERE id IN ({chosen})")
            present(client)  # so that each commit has a pass of its own


def _await_pruning(store, versions):
    """And the compressing of what the small passes have left, which ends with fewer than 256 rows."""

    def is_done():
        with flights.connect(store) as db:
            [(replaced, loose)] = db.execute(f"SELECT count(replaced), count(*) - count(place) FROM {versions}")
        assert replaced == 0 and loose < 300

    eventually(is_done, 300)
    time.sleep(2)  # a file then shrinks


def _sqlite_sizes(folder, source):
    """Without the write-ahead logs, which are emptied into the files."""
    for path in folder.glob("*.db"):
        with flights.connect(path) as db:
            db.pragma("wal_checkpoint", "TRUNCATE")
    return sum(path.stat().st_size for path in folder.glob("*.db")), source.stat().st_size


def _postgres_sizes(store, source):
    """Tables with their indexes, and with whatever dead rows they hold."""
    query = (
        "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relkind = 'r' AND relnamespace = %s::regnamespace"
    )
    with flights.connect(store) as ours, flights.connect(source) as theirs:
        return [
            int(db.execute(query, [schema]).fetchone()[0])
            for db, schema in ((ours, "gapless_store"), (theirs, "public"))
        ]
