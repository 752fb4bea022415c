"""What capture costs the application: commits of one row each, and statements of 100,000 rows."""

import os
import random
import re
import time
from contextlib import contextmanager
from functools import partial

from bench import flights
from bench.lab import FEED, MYSQLS
from bench.measuring import command, in_turns, seconds, take_turns
from bench.report import TIMES, Comparison, Sample, progress

ROWS = 100_000
TABLES = f"{FEED}[tables.bulk.watermark]"
POSTGRES_BULK = "CREATE TABLE bulk (LIKE flights INCLUDING ALL) WITH (autovacuum_enabled = false)"
KINDS = ("insert", "update", "delete")
_SECONDS, _REPEATS = 1, 3
_UPDATE = "UPDATE flights SET minute = minute + 1 WHERE id = :id"

# Without fsync a commit is mostly its round trip, which takes several times as long between two cores as within one.
# A busy Gapless crowds both ends onto one core, and so would seem to speed commits up. Hence they always share one.
_PGBENCH = r"""
\if :first
SELECT pg_backend_pid() AS backend \gset
\shell taskset -pc {core} :backend
\set first 0
\endif
\set id random(1, {rows})
{update};
"""


def _sqlite_commits(lab, path, durable):
    with flights.connect(path) as db:
        db.pragma("journal_mode", "WAL")  # with and without triggers: it is the faster mode for both
        db.pragma("synchronous", "FULL" if durable else "OFF")
        # Until a new log has reached its full size, each commit must also sync the file's growth. With triggers that
        # ends sooner, which would flatter them.
        db.executemany(_UPDATE, [(random.randint(1, lab.rows),) for _ in range(db.pragma("wal_autocheckpoint") + 100)])
        ids = [(random.randint(1, lab.rows),) for _ in range(100)]
        commits, began = 0, time.perf_counter()
        while (took := time.perf_counter() - began) < _SECONDS:
            db.executemany(_UPDATE, ids)  # outside a transaction, so each is a commit
            commits += len(ids)
            ids = [(id_ * 31 % lab.rows + 1,) for (id_,) in ids]
    return commits / took


def postgres_commits(lab, cluster, url):
    script, core = lab.home / "update.sql", min(os.sched_getaffinity(0))
    script.write_text(_PGBENCH.format(core=core, rows=lab.rows, update=_UPDATE))
    options = ("--no-vacuum", "--protocol=prepared", "--define=first=1", f"--time={_SECONDS}", f"--file={script}")
    output = command("taskset", "-c", core, cluster.tools / "pgbench", *options, url).output
    return float(re.search(r"tps = ([\d.]+)", output)[1])


def _mysql_commits(lab, mysql, url):
    """Through the server's own client, since a driver in Python would hide some of the cost."""
    ids = [random.randint(1, lab.rows) for _ in range(500)]
    script = "".join(f"{_UPDATE.replace(':id', str(id_))};\n" for id_ in ids)
    return len(ids) / seconds(partial(mysql.client, "mysql", url, script=script))


def with_bulk_table(lab, database_server, create):
    """A new source that has the flights, and an empty table like theirs."""
    with flights.connect(source := lab.fill(database_server)) as db:
        db.execute(create)
    return source


def bulk_statements(url):
    """The seconds that each kind of statement takes, with its commit. Each turn starts from an empty table."""
    statements = "INSERT INTO bulk SELECT * FROM flights", "UPDATE bulk SET minute = minute + 1", "DELETE FROM bulk"
    with flights.connect(url) as db:
        db.execute("TRUNCATE bulk")
        return {kind: seconds(db.execute, statement) for kind, statement in zip(KINDS, statements, strict=True)}


def catch_up(server, table="flights"):
    """So that a server's last pass does not fall into another's turn."""
    while "Gapless-Stale-Since" in server.get(f"/{table}", server.secret, limit=1).raise_for_status().headers:
        time.sleep(0.1)


def _record(report, work, engine, with_triggers, without, unit):
    row = Comparison(work, "no triggers", Sample(with_triggers, unit), Sample(without, unit), None)
    progress(f"{work}, on {engine}: {row.ours} with triggers, and {row.theirs} without")
    report.figure(work, [row.ratio], TIMES, engine)


def _compare_commits(report, work, engine, commits, plain, server):
    """`plain` is like the server's source, but has no triggers."""

    def while_served():
        rate = commits(server.source.url)
        catch_up(server)
        return rate

    rates = take_turns({"served": (_REPEATS, while_served), "plain": (_REPEATS, partial(commits, plain))})
    _record(report, work, engine, rates["served"], rates["plain"], "/s")


def _compare_bulk(lab, report, engine, plain, server, repeats=_REPEATS):
    """It stops the server, and measures the triggers alone."""
    server.kill()
    turns = in_turns(repeats, bulk_statements, {"triggers": server.source.url, "plain": plain})
    for kind in KINDS:
        times = ([turn[kind] for turn in sample] for sample in turns.values())
        _record(report, f"One {kind} of {lab.rows:,} rows", engine, *times, "s")


@contextmanager
def _plain_and_served(lab, database_server, create_bulk):
    """A source with no triggers, and the server of another like it."""
    plain, served = (with_bulk_table(lab, database_server, create_bulk) for _ in range(2))
    with lab.gapless(served, TABLES) as server:
        yield plain, server


def run(lab, report):
    lab = lab.first(ROWS)
    for work, durable in (("One-row commits", True), ("One-row commits with fsync off", False)):
        with lab.sqlite() as plain, lab.sqlite() as served, lab.gapless(served) as server:
            _compare_commits(report, work, "SQLite", partial(_sqlite_commits, lab, durable=durable), plain, server)
        with (
            report.unless_unavailable("PostgreSQL"),
            lab.cluster(fsync=durable) as cluster,
            _plain_and_served(lab, cluster, POSTGRES_BULK) as (plain, server),
        ):
            _compare_commits(report, work, "PostgreSQL", partial(postgres_commits, lab, cluster), plain, server)
            if durable:
                _compare_bulk(lab, report, "PostgreSQL", plain, server)
    for engine in MYSQLS:
        with (
            report.unless_unavailable(engine),
            lab.mysql(engine.lower()) as mysql,
            _plain_and_served(lab, mysql, "CREATE TABLE bulk LIKE flights") as (plain, server),
        ):
            _compare_commits(report, "One-row commits", engine, partial(_mysql_commits, lab, mysql), plain, server)
            _compare_bulk(lab, report, engine, plain, server, repeats=1)
