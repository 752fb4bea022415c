"""1,000 tables on each engine: what a waiting client and a busy application cost, and how soon a change arrives."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from bench import flights
from bench.client import Client
from bench.measuring import cpu_seconds, peak_memory
from bench.sections.polls import polled_gapless, wake
from support.site import GAPLESS

TABLES = 1000
_FEW_FILES = ["prlimit", "--nofile=1024:1024", *GAPLESS]
_WATCHED = 5  # seconds
_WRITES_A_SECOND = 5


def run(lab, report):
    with lab.folder() as folder:
        _measure(lab, report, "SQLite", folder / "many.db")
    with report.unless_unavailable("PostgreSQL"), lab.cluster() as cluster:
        _measure(lab, report, "PostgreSQL", cluster.create_database(), cluster)


def _measure(lab, report, engine, source, cluster=None):
    with _serving(lab, source, lab.scaled(TABLES)) as server:
        pid = server.server.pid
        with _waiting(server) as write:
            before = cpu_seconds(pid)
            _write_elsewhere(server)
            report.figure("The server's CPU", [100 * (cpu_seconds(pid) - before) / _WATCHED], "% of a core", engine)
            report.figure("Its memory", [peak_memory(pid)], "MB", engine)
            if cluster:
                report.figure("Statements to the source", [_statements(cluster, server)], "/s", engine)
            write()
        report.figure("From a commit to one table's feed", _feed_delay(server), "s", engine)
        report.figure("From a commit to a sync of all tables", _sync_delay(server), "s", engine)


@contextmanager
def _serving(lab, source, count):
    """So many tables of ten rows, and one more that is not served."""
    names = ["flights", *(f"table_{n}" for n in range(1, count))]
    rows = ", ".join(f"({n}, 'N{n}')" for n in range(1, 11))
    with flights.connect(source) as db:
        db.execute("BEGIN")
        for name in (*names, "elsewhere"):
            db.execute(f"CREATE TABLE {name} (id integer PRIMARY KEY, tailnum text); INSERT INTO {name} VALUES {rows}")
        db.execute("COMMIT")
    with lab.gapless(source, "".join(f"[tables.{name}.watermark]\n" for name in names), command=_FEW_FILES) as server:
        server.names = names
        yield server


def _sync(client, checkpoints, wait=0):
    """A whole run. Returns its new checkpoints, and whether it brought anything."""
    body = {"tables": {name: {"checkpoint": at} for name, at in checkpoints.items()}, "limit": 10_000, "wait": wait}
    page = client.post("/_gapless/sync", body)
    while page["has_more"]:
        page = client.post("/_gapless/sync", body | {"cursor": page["next_cursor"]})
    if page["stale"]:
        raise flights.WrongRowsError(f"{len(page['stale'])} tables were stale.")
    return page["checkpoints"], bool(page["changes"])


@contextmanager
def _waiting(server):
    """A client waits for all tables. This gives the write that ends its wait, which returns the seconds that took."""
    with closing(Client(server.port, server.headers)) as client, ThreadPoolExecutor(1) as thread:
        checkpoints, _ = _sync(client, getattr(server, "checkpoints", None) or dict.fromkeys(server.names))
        answer = thread.submit(_sync, client, checkpoints, wait=60)
        with flights.connect(server.source.url) as db:
            db.execute("SELECT count(*) FROM flights")
            time.sleep(random.uniform(0.2, 0.25))

            def write():
                began = time.perf_counter()
                db.execute("UPDATE flights SET tailnum = tailnum || 'x' WHERE id = 2")
                server.checkpoints, has_changes = answer.result()
                if not has_changes:
                    raise flights.WrongRowsError("A waiting sync was not given the changed row.")
                return time.perf_counter() - began

            yield write


def _write_elsewhere(server):
    with flights.connect(server.source.url) as db:
        began = time.monotonic()
        for number in range(1, _WATCHED * _WRITES_A_SECOND + 1):
            db.execute(f"UPDATE elsewhere SET tailnum = '{number}' WHERE id = 1")
            time.sleep(max(0, began + number / _WRITES_A_SECOND - time.monotonic()))


def _statements(cluster, server):
    """How many the server sends in a second, by PostgreSQL's own log."""
    log = cluster.home / "log"
    cluster.admin("ALTER SYSTEM SET log_statement = 'all'")
    cluster.admin("SELECT pg_reload_conf()")
    start = log.stat().st_size
    _write_elsewhere(server)
    lines = log.read_bytes()[start:].splitlines()
    cluster.admin("ALTER SYSTEM RESET log_statement")
    cluster.admin("SELECT pg_reload_conf()")
    sent = [line for line in lines if b"LOG:  statement: " in line or b"LOG:  execute " in line]
    return sum(b"UPDATE elsewhere" not in line for line in sent) / _WATCHED


def _feed_delay(server):
    with polled_gapless(server) as polled:
        return [wake(polled, waiters=1, settle=random.uniform(0.1, 0.15)) for _ in range(15)]


def _sync_delay(server):
    delays = []
    for _ in range(15):
        with _waiting(server) as write:
            delays.append(write())
    return delays
