"""The rows of `no_triggers` for capture from the log: what it costs the application, and how it compares with triggers.

The others have a cluster of their own, since a slot decodes all that its cluster writes.
"""

import random
import time
from functools import partial

from bench import flights
from bench.measuring import in_turns, take_turns
from bench.sections import triggers
from bench.sections.capture import captured
from bench.sections.polls import polled_gapless, wake

LOG = 'capture = "log"\n'


def run(lab, report):
    lab = lab.first(triggers.ROWS)
    with lab.cluster(fsync=False) as plain, lab.cluster(fsync=False, logical=True) as logical:
        other, source = (triggers.with_bulk_table(lab, each, triggers.POSTGRES_BULK) for each in (plain, logical))
        with lab.gapless(source, LOG + triggers.TABLES) as server:
            _writes(lab, report, server, other, plain)
            with lab.gapless(other) as with_triggers:
                _against_triggers(report, {"log": server, "triggers": with_triggers})


def _writes(lab, report, server, other, cluster):
    def while_served(measure):
        result = measure(server.source.url)
        _catch_up(server)
        return result

    def turns(repeats, measure):
        ours, theirs = partial(while_served, measure), partial(measure, other)
        return take_turns({"ours": (repeats, ours), "theirs": (repeats, theirs)}).values()

    rates = turns(5, partial(triggers.postgres_commits, lab, cluster))
    report.compare("The log: one-row commits", "no capture", *rates, unit="/s")
    samples = turns(3, triggers.bulk_statements)
    for kind in triggers.KINDS:
        times = ([turn[kind] for turn in sample] for sample in samples)
        report.compare(f"The log: one {kind} of {lab.rows:,} rows", "no capture", *times)


def _catch_up(server):
    for table in ("flights", "bulk"):
        triggers.catch_up(server, table)
    with flights.connect(server.source.url) as db:
        behind = "SELECT FROM pg_stat_replication WHERE pg_current_wal_flush_lsn() - sent_lsn > 100000"
        while db.execute(behind).rowcount:
            time.sleep(0.1)


def _against_triggers(report, servers):
    report.compare("The log: changes captured", "triggers", *in_turns(3, captured, servers).values(), unit="rows/s")
    with polled_gapless(servers["log"]) as one, polled_gapless(servers["triggers"]) as other:
        # Triggers are looked at most often for a second after a change, so both cases count.
        for what, repeats, pause in (("after a quiet second", 7, 1.1), ("in a burst", 31, 0.03)):
            delays = in_turns(repeats, partial(_wake_after, pause), {"log": one, "triggers": other})
            report.compare(f"The log: commit to client, {what}", "triggers", *delays.values())


def _wake_after(pause, polled):
    return wake(polled, waiters=1, settle=pause + random.uniform(0, 0.03))
