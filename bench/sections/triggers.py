"""What capture costs the application: commits of one row each, and on PostgreSQL statements of 100,000 rows."""

import random
import re
import time
from contextlib import ExitStack
from functools import partial

from bench import flights
from bench.measuring import command, seconds, take_turns

_SECONDS, _REPEATS = 1, 9
_UPDATE = "UPDATE flights SET minute = minute + 1 WHERE id = :id"
BULK_ROWS, _BULK_REPEATS = 100_000, 7
_BULK_GOALS = {"insert": 0.6, "update": 0.6, "delete": 0.3}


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


def postgres_commits(lab, pgbench, url):
    script = lab.home / "update.sql"
    script.write_text(f"\\set id random(1, {lab.rows})\n{_UPDATE};\n")
    output = command(
        pgbench, "--no-vacuum", "--protocol=prepared", f"--time={_SECONDS}", f"--file={script}", url
    ).output
    return float(re.search(r"tps = ([\d.]+)", output)[1])


def compare_commits(lab, report, work, commits, sources, goal=None, repeats=_REPEATS):
    """`sources` are three equal databases: one to leave alone, one to give triggers, and one to serve as well."""
    plain, captured, served = sources
    with lab.gapless(captured):
        pass
    with lab.gapless(served):

        def while_served():
            rate = commits(served)
            time.sleep(1)  # its last pass must not fall into the next one's turn
            return rate

        turns = {plain: partial(commits, plain), captured: partial(commits, captured), served: while_served}
        for measure in turns.values():
            measure()  # to warm it up
        rates = take_turns({source: (repeats, measure) for source, measure in turns.items()})
    report.compare(work, "no triggers", rates[captured], rates[plain], goal, "/s")
    report.compare(f"{work}, while served", "no triggers", rates[served], rates[plain], None, "/s")


def bulk_statements(url, rows):
    """The seconds that each kind of statement takes, with its commit. Each turn starts from an empty table."""
    statements = {
        "insert": f"INSERT INTO bulk SELECT * FROM flights WHERE id <= {rows}",
        "update": "UPDATE bulk SET minute = minute + 1",
        "delete": "DELETE FROM bulk",
    }
    with flights.connect(url) as db:
        db.execute("TRUNCATE bulk")
        return {kind: seconds(db.execute, statement) for kind, statement in statements.items()}


def compare_bulk(lab, report, engine, cluster, create, goals, repeats=_BULK_REPEATS):
    rows = min(BULK_ROWS, lab.rows)
    plain, captured = sources = lab.fill(cluster), lab.fill(cluster)
    for source in sources:
        with flights.connect(source) as db:
            db.execute(create)
    with lab.gapless(captured, "[tables.bulk.watermark]"):
        pass
    turns = take_turns({source: (repeats, partial(bulk_statements, source, rows)) for source in sources})
    for kind in _BULK_GOALS:
        ours, theirs = ([turn[kind] for turn in turns[source]] for source in (captured, plain))
        report.compare(f"One {kind} of {rows:,} rows on {engine}", "no triggers", ours, theirs, goals.get(kind))


def run(lab, report):
    with report.unless_unavailable("large statements on PostgreSQL"), lab.cluster() as cluster:
        create = "CREATE TABLE bulk (LIKE flights INCLUDING ALL) WITH (autovacuum_enabled = false)"
        compare_bulk(lab, report, "PostgreSQL", cluster, create, _BULK_GOALS)
    for durable in (True, False):
        work = "One-row commits on {}" + ("" if durable else ", fsync off")
        with ExitStack() as stack:
            sources = [stack.enter_context(lab.sqlite()) for _ in range(3)]
            commits = partial(_sqlite_commits, lab, durable=durable)
            compare_commits(lab, report, work.format("SQLite"), commits, sources, 0.65 if durable else None)
        with report.unless_unavailable(work.format("PostgreSQL")), lab.cluster(fsync=durable) as cluster:
            sources = [lab.fill(cluster) for _ in range(3)]
            commits = partial(postgres_commits, lab, cluster.tools / "pgbench")
            compare_commits(lab, report, work.format("PostgreSQL"), commits, sources, 0.75 if durable else None)
