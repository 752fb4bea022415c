"""The rows of `no_triggers` for capture from the log: what it costs the application, and how it compares with triggers.

The others have a cluster of their own, since a slot decodes all that its cluster writes.
"""

import random
import time
from contextlib import closing
from functools import partial

from bench import flights
from bench.client import Client, present
from bench.lab import FEED
from bench.measuring import cpu_seconds, take_turns
from bench.sections.capture import captured
from bench.sections.polls import polled_gapless, wake
from bench.sections.triggers import BULK_ROWS, bulk_statements, postgres_commits

LOG = 'capture = "log"\n'
_BULK = "CREATE TABLE bulk (LIKE flights INCLUDING ALL) WITH (autovacuum_enabled = false)"
_WAIT = 6  # seconds


def run(lab, report):
    with lab.cluster(fsync=False) as plain, lab.cluster(fsync=False, logical=True) as logical:
        other, source = lab.fill(plain), lab.fill(logical)
        for url in (other, source):
            with flights.connect(url) as db:
                db.execute(_BULK)
                db.execute("VACUUM ANALYZE flights")
        with lab.gapless(source, f"{LOG}{FEED}[tables.bulk.watermark]") as server:
            _writes(lab, report, server, other, plain.tools / "pgbench")
            with lab.gapless(other) as with_triggers:
                _against_triggers(report, server, with_triggers)


def _writes(lab, report, server, other, pgbench):
    def while_served(measure):
        result = measure(server.source.url)
        _catch_up(server)  # its last pass must not fall into the other's turn
        return result

    def turns(repeats, measure):
        ours, theirs = partial(while_served, measure), partial(measure, other)
        return take_turns({"ours": (repeats, ours), "theirs": (repeats, theirs)}).values()

    rates = turns(7, partial(postgres_commits, lab, pgbench))
    report.compare("One-row commits with fsync off, while served from the log", "no capture", *rates, 0.9, "/s")
    rows = min(BULK_ROWS, lab.rows)
    samples = turns(5, partial(bulk_statements, rows=rows))
    for kind in ("insert", "update", "delete"):
        times = ([turn[kind] for turn in sample] for sample in samples)
        report.compare(f"One {kind} of {rows:,} rows, while served from the log", "no capture", *times, 0.9)


def _catch_up(server):
    for path in ("/flights", "/bulk"):
        while "Gapless-Stale-Since" in server.get(path, server.secret, limit=1).headers:
            time.sleep(0.1)
    with flights.connect(server.source.url) as db:
        behind = "SELECT FROM pg_stat_replication WHERE pg_current_wal_flush_lsn() - sent_lsn > 100000"
        while db.execute(behind).rowcount:
            time.sleep(0.1)


def _against_triggers(report, ours, theirs):
    def turns(repeats, measure, contenders=(ours, theirs)):
        return take_turns({n: (repeats, partial(measure, one)) for n, one in enumerate(contenders)}).values()

    rates = turns(5, lambda server: captured(server, server.source.url))
    report.compare("Changes captured from the log", "triggers", *rates, 0.9, "/s")

    with polled_gapless(ours) as one, polled_gapless(theirs) as other:
        # Triggers are looked at most often for a second after a change, so both cases count.
        for what, repeats, pause in (("after a quiet second", 11, 1.1), ("in a burst", 50, 0.03)):
            delays = turns(repeats, lambda polled, pause=pause: _wake_after(polled, pause), (one, other))
            report.compare(f"From a commit to a waiting client by the log, {what}", "triggers", *delays, 1.5)

    for name, server in (("the log", ours), ("triggers", theirs)):
        report.figure(f"CPU with one client waiting and no writes, on {name}", [_idle_cpu(server)], "% of a core")


def _wake_after(polled, pause):
    return wake(polled, waiters=1, settle=pause + random.uniform(0, 0.03))


def _idle_cpu(server):
    with closing(Client(server.port, server.headers)) as client:
        time.sleep(1)
        asked, before = present(client), cpu_seconds(server.server.pid)
        client.json("/flights", **asked, wait=_WAIT)
        return 100 * (cpu_seconds(server.server.pid) - before) / _WAIT
