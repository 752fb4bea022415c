"""What capture costs the application: one connection that updates one random flight in each commit."""

import random
import re
import time
from contextlib import ExitStack
from functools import partial

from bench import flights
from bench.measuring import command, take_turns

_SECONDS, _REPEATS = 1, 9
_UPDATE = "UPDATE flights SET minute = minute + 1 WHERE id = :id"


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


def _postgres_commits(lab, pgbench, url):
    script = lab.home / "update.sql"
    script.write_text(f"\\set id random(1, {lab.rows})\n{_UPDATE};\n")
    output = command(
        pgbench, "--no-vacuum", "--protocol=prepared", f"--time={_SECONDS}", f"--file={script}", url
    ).output
    return float(re.search(r"tps = ([\d.]+)", output)[1])


def _compare(lab, report, work, commits, sources, goal):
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
        rates = take_turns({source: (_REPEATS, measure) for source, measure in turns.items()})
    report.compare(work, "no triggers", rates[captured], rates[plain], goal, "/s")
    report.compare(f"{work}, while served", "no triggers", rates[served], rates[plain], None, "/s")


def run(lab, report):
    for durable in (True, False):
        work = "One-row commits on {}" + ("" if durable else ", fsync off")
        with ExitStack() as stack:
            sources = [stack.enter_context(lab.sqlite()) for _ in range(3)]
            commits = partial(_sqlite_commits, lab, durable=durable)
            _compare(lab, report, work.format("SQLite"), commits, sources, 0.65 if durable else None)
        with report.unless_unavailable(work.format("PostgreSQL")), lab.cluster(fsync=durable) as cluster:
            sources = [lab.fill(cluster) for _ in range(3)]
            commits = partial(_postgres_commits, lab, cluster.tools / "pgbench")
            _compare(lab, report, work.format("PostgreSQL"), commits, sources, 0.75 if durable else None)
