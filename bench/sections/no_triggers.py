"""Capture without triggers, on PostgreSQL: what a poll and a start cost, beside a rescan. `log` has the other rows."""

import itertools
from contextlib import closing, contextmanager

from bench import flights
from bench.lab import FEED
from bench.measuring import seconds, take_turns
from bench.sections import log
from gapless.config import read_config
from gapless.sequencer import Sequencer, starting
from gapless.sequencer.passes import rescans
from gapless.site import Site


def run(lab, report):
    with report.unless_unavailable("capture without triggers"):
        with lab.cluster(logical=True) as cluster:
            _polls(lab, report, lab.fill(cluster))
        log.run(lab, report)


@contextmanager
def _started(server):
    """The server's passes alone, in this process, so that no interval and no start of Python is timed."""
    with closing(Sequencer(Site(read_config(server.config)))) as sequencer:
        starting.check(sequencer.site)
        starting.install_capture(sequencer.site)
        sequencer.site.source.listen([sequencer.passes["flights"].spec], lambda: None)  # as its scheduler would
        yield sequencer.passes["flights"]


def _polls(lab, report, source):
    with lab.site(source, f'poll = "1s"\n{FEED}') as server, flights.connect(source) as db:
        turns = itertools.count(1)

        def change(rows, statement="UPDATE flights SET minute = coalesce(minute, 0) + 1"):
            """Each in a transaction of its own, all over the table. Returns how many there were."""
            keys = range(next(turns), lab.rows, lab.rows // rows)[:rows]
            return sum(db.execute(f"{statement} WHERE id = {key}").rowcount for key in keys)

        def publish(passes, changed, forced=None):
            nonlocal published
            before, published = published, passes.run(wait=60, forced=forced).changes
            if published - before != changed:
                raise flights.WrongRowsError(f"A pass published {published - before} changes, and not {changed}.")

        def start(changed):
            with _started(server) as passes:
                publish(passes, changed)

        db.execute("VACUUM ANALYZE flights")
        with _started(server) as passes:
            published = passes.run(wait=60).changes
            samples = take_turns(
                {
                    "poll": (5, lambda: seconds(publish, passes, change(10))),
                    "deleted": (3, lambda: seconds(publish, passes, change(10, "DELETE FROM flights"))),
                    "rescan": (3, lambda: seconds(publish, passes, change(10), rescans.AFTER_FAILURE)),
                }
            )
        starts = [seconds(start, change(1000)) for _ in range(3)]
        server.configure(log.LOG + FEED)
        start(0)
        starts_on_log = [seconds(start, change(1000)) for _ in range(3)]

    rescan = samples["rescan"]
    report.compare("A poll with 10 rows changed", "a rescan", samples["poll"], rescan)
    report.compare("A poll with 10 rows deleted", "a rescan", samples["deleted"], rescan)
    report.compare("A start on polls, after 1,000 writes", "a rescan", starts, rescan)
    report.compare("A start on the log, after 1,000 writes", "a rescan", starts_on_log, rescan)
