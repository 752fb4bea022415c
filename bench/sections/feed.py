"""Reading a whole feed: from Gapless with each store, and from Datasette."""

import os

from bench.client import watermark_feed
from bench.lab import OURS
from bench.measuring import take_turns
from bench.peers import datasette

_WORK = "Read a whole feed"


def run(lab, report):
    with lab.each_version() as servers, datasette.serving(lab) as port:
        times = time_feeds(lab, {**feeds_of(servers, 15), "Datasette": (2, datasette.query_feed(port))})
    report.compare(_WORK, "Datasette", times[OURS], times["Datasette"])
    report.compare_versions(_WORK, times, 1.3)

    with report.unless_unavailable("the PostgreSQL store"), lab.cluster() as cluster:
        with lab.each_version(cluster.create_database) as servers:
            shared = time_feeds(lab, feeds_of(servers, 7))
        work = f"{_WORK} from the PostgreSQL store"
        report.compare(work, "Datasette", shared[OURS], times["Datasette"])
        report.compare_versions(work, shared)


def feeds_of(servers, repeats):
    return {name: (repeats, watermark_feed(server.port, server.headers)) for name, server in servers.items()}


def time_feeds(lab, feeds):
    """Takes {name: (repeats, feed)}, and gives each name's times."""
    for name, (_, feed) in feeds.items():
        feed.check(name, lab.flights)  # which also warms it up
    os.sync()
    return take_turns({name: (repeats, feed.seconds) for name, (repeats, feed) in feeds.items()})
