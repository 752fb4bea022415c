"""Large tables that fall behind: how old an instant gets, how the store grows, and which answers are stale."""

import itertools
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager

from bench import flights
from bench.client import Client
from bench.lab import ENGINES
from bench.measuring import running
from bench.report import TIMES
from support.site import GAPLESS

_PASSES = 6  # the heavy writer goes on for as long as so many take
_SETTINGS = """
[references]
"items.rate" = "rates.id"
[tables.clock.watermark]
[tables.items]
filters = ["id"]
fields.price = "rate.price"
watermark = {}
"""
_BOTH = {"tables": {"clock": {}, "items": {"filters": {"id": 1}}}}


def run(lab, report):
    for engine in ENGINES:
        with report.unless_unavailable(f"falling behind on {engine}"):
            with _shop(lab, engine, lab.scaled(150_000)) as server:
                _heavy_writer(report, engine, server)
            with _shop(lab, engine, lab.scaled(500_000)) as server:
                _routine_rescan(report, engine, server)
                _refills(report, engine, server, lab.scaled(10, least=3))


@contextmanager
def _shop(lab, engine, rows):
    """Many items with a field from a table of one row, and another such table. The store has the source's engine."""
    with ExitStack() as stack:
        if engine == "PostgreSQL":
            cluster = stack.enter_context(lab.cluster())
            source, store = cluster.create_database(), cluster.create_database()
        else:
            source, store = stack.enter_context(lab.folder()) / "shop.db", "gapless-store"
        with flights.connect(source) as db:
            db.execute(f"""
                CREATE TABLE rates (id integer PRIMARY KEY, price integer); INSERT INTO rates VALUES (1, 0);
                CREATE TABLE clock (id integer PRIMARY KEY, tick integer); INSERT INTO clock VALUES (1, 0);
                CREATE TABLE items (id integer PRIMARY KEY, rate integer, stock integer, name text);
                WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
                INSERT INTO items SELECT i, 1, 0, 'the item with the number ' || i FROM n;
                CREATE INDEX items_rate ON items (rate)
            """)
        server = stack.enter_context(lab.gapless(source, _SETTINGS, store))
        server.rows = rows
        yield server


@contextmanager
def _repeating(source, work, seconds):
    """Call `work` with a connection, in a thread, at this interval."""

    def repeat():
        with flights.connect(source) as db:
            while not done.wait(seconds):
                work(db)

    done, thread = threading.Event(), threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _heavy_writer(report, engine, server):
    commits = []  # the time of each

    def rename(db):
        db.execute("BEGIN; UPDATE rates SET price = price + 1; UPDATE clock SET tick = tick + 1; COMMIT")
        commits.append(time.monotonic())

    def commits_shown():
        changes = client.post("/_gapless/sync", _BOTH)["changes"]
        [item], [clock] = changes["items"]["rows"], changes["clock"]["rows"]
        if item["price"] != clock["tick"]:
            raise flights.WrongRowsError("A sync showed two instants.")
        return clock["tick"]

    with closing(Client(server.port, server.headers)) as client:
        sizes, ages, passes = [_store_size(server)], [0.0], []
        with flights.connect(server.source.url) as db:
            for _ in range(3):
                rename(db)
                while commits_shown() < len(commits):
                    time.sleep(0.02)
                passes.append(time.monotonic() - commits[-1])
        one_pass = sorted(passes)[1]
        end = time.monotonic() + max(_PASSES * one_pass, 3)
        with _repeating(server.source.url, rename, 1):
            while time.monotonic() < end:
                if (shown := commits_shown()) < len(commits):
                    ages.append(time.monotonic() - commits[shown])  # since the first commit that it lacks
                sizes.append(_store_size(server))
                time.sleep(0.2)

    report.figure(f"Renaming the parent of {server.rows:,} rows: one pass", passes, "s", engine)
    report.figure("Doing so every second: an instant's greatest age", [max(ages) / one_pass], "passes", engine)
    report.figure("Meanwhile: the store at its largest, against its first size", [max(sizes) / sizes[0]], TIMES, engine)


def _store_size(server):
    """Without either engine's log."""
    if "://" not in server.store:
        return sum(file.stat().st_size for file in (server.folder / server.store).glob("*.db"))
    with flights.connect(server.store) as db:
        tables = "pg_class WHERE relnamespace = 'gapless_store'::regnamespace AND relkind = 'r'"
        return int(db.execute(f"SELECT sum(pg_total_relation_size(oid)) FROM {tables}").fetchone()[0])


def _count_stale(report, what, engine, server, goes_on):
    """Write to a row and read it back, five times a second."""
    stale = []
    with flights.connect(server.source.url) as db:
        for stock in itertools.takewhile(lambda _: goes_on(), itertools.count(1)):
            db.execute(f"UPDATE items SET stock = {stock} WHERE id = 1")
            answer = server.get("/items/1", server.secret)
            stale.append("Gapless-Stale-Since" in answer.headers)
            if not stale[-1] and answer.json()["stock"] != stock:
                raise flights.WrongRowsError("An answer that was called fresh lacked a write.")
            time.sleep(0.2)
    report.figure(f"{what}: stale answers", [sum(stale)], f"of {len(stale)}", engine)


def _routine_rescan(report, engine, server):
    what, held, began = f"A routine rescan of {server.rows:,} rows under writes", [0.0], time.monotonic()
    watch = _oldest_transaction if engine == "PostgreSQL" else _wait_for_readers
    with (
        running(*GAPLESS, "rescan", "items", cwd=server.folder, stdout=subprocess.DEVNULL) as rescan,
        _repeating(server.source.url, lambda db: held.append(watch(db)), 0.05),
    ):
        _count_stale(report, what, engine, server, lambda: rescan.poll() is None)
    if rescan.returncode:
        raise RuntimeError(f"`gapless rescan` exited with {rescan.returncode}.")
    report.figure("Its longest snapshot", [max(held)], "s", engine)
    report.figure("Its whole time", [time.monotonic() - began], "s", engine)


def _oldest_transaction(db):
    others = "pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"
    return float(
        db.execute(f"SELECT extract(epoch FROM max(clock_timestamp() - xact_start)) FROM {others}").fetchone()[0]
    )


def _wait_for_readers(db):
    """A checkpoint cannot pass a commit until the snapshots from before it have ended."""
    db.execute("UPDATE clock SET tick = tick + 1")
    began, (_, written, _) = time.monotonic(), db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    while True:
        is_busy, now_written, copied = db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        if not is_busy and (copied >= written or now_written < written):  # a shorter log has been started afresh
            return time.monotonic() - began
        time.sleep(0.01)


def _refills(report, engine, server, seconds):
    empty, end = "TRUNCATE" if engine == "PostgreSQL" else "DELETE FROM", time.monotonic() + seconds
    refill = f"BEGIN; {empty} rates; INSERT INTO rates VALUES (1, 0); COMMIT"
    what = "Refilling those rows' lookup table every 2 s"
    with _repeating(server.source.url, lambda db: db.execute(refill), 2):
        _count_stale(report, what, engine, server, lambda: time.monotonic() < end)
