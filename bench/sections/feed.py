"""Reading a whole feed: from Gapless with each store, from its peers, and from memory."""

import os
from contextlib import ExitStack

from bench.client import watermark_feed
from bench.measuring import take_turns
from bench.peers import couchdb, datasette, memory

_WORK = "Read a whole feed"


def run(lab, report):
    with ExitStack() as stack:
        gapless = stack.enter_context(lab.gapless(stack.enter_context(lab.sqlite())))
        ours = watermark_feed(gapless.port, gapless.headers)
        port = stack.enter_context(datasette.serving(lab))
        others = {  # each with its repeats and our goal
            "Datasette, rows as objects": (datasette.table_feed(port), 3, 10),
            "Datasette, own SQL, rows as arrays": (datasette.query_feed(port), 3, 14),
        }
        with report.unless_unavailable("CouchDB's feed"):
            couch = stack.enter_context(couchdb.serving(lab, lab.rows, shards=os.cpu_count()))
            others["CouchDB `_changes` with documents"] = couch.feed, 2, 25
        others["the same bytes from memory"] = stack.enter_context(memory.serving(lab, ours)), 9, 0.5
        feeds = {"Gapless": (ours, 9, None), **others}
        with report.unless_unavailable("the PostgreSQL store"):
            store = stack.enter_context(lab.cluster()).create_database()
            shared = stack.enter_context(lab.gapless(stack.enter_context(lab.sqlite()), store=store))
            feeds["the PostgreSQL store"] = watermark_feed(shared.port, shared.headers), 9, 0.5

        for name, (feed, _, _) in feeds.items():
            feed.check(name, lab.flights)  # which also warms it up
        os.sync()
        times = take_turns({name: (repeats, feed.seconds) for name, (feed, repeats, _) in feeds.items()})

    for name, (_, _, goal) in others.items():
        report.compare(_WORK, name, times["Gapless"], times[name], goal)
    if from_postgres := times.get("the PostgreSQL store"):
        report.compare(f"{_WORK} from the PostgreSQL store", "the SQLite store", from_postgres, times["Gapless"], 0.5)
