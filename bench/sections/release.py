"""Today's code beside release 0.1.0, at each kind of work."""

import random
from contextlib import ExitStack, contextmanager
from functools import partial

from bench import flights
from bench.client import watermark_feed
from bench.lab import release
from bench.measuring import command, seconds, take_turns
from bench.sections.capture import captured
from bench.sections.load import load_file
from bench.sections.mirror import copy
from bench.sections.polls import WAITERS, allow_many_files, polled_gapless, polls_a_second, wake
from support.site import GAPLESS

_NO_SLOWER = 0.85  # the goal for work that was not meant to get faster, with room for the machine's drift


def run(lab, report):
    programs = GAPLESS, release()
    allow_many_files()

    def compare(work, measure, pair, repeats, goal=_NO_SLOWER, unit="s"):
        """`pair` holds what to measure, today's and then the release's."""
        samples = take_turns({side: (repeats, partial(measure, each)) for side, each in enumerate(pair)})
        report.compare(work, "release 0.1.0", samples[0], samples[1], goal, unit)

    for engine, new_source in lab.engines.items():
        with report.unless_unavailable(f"the release on {engine}"):
            compare(f"Reading in from {engine}", partial(_read_in, lab, new_source), programs, 3)
            with _serving(lab, programs, new_source) as servers:
                _capturing(compare, engine, servers)

    with _serving(lab, programs, lab.sqlite) as servers:
        _reading(compare, "Read a whole feed", servers)
        _mirroring(compare, lab, servers)
        with polled_gapless(servers[0]) as ours, polled_gapless(servers[1]) as theirs:
            with report.unless_unavailable("the release's idle polls"):
                compare("Idle polls", polls_a_second, (ours, theirs), 5, unit="/s")
            compare(f"Waking {WAITERS:,} long polls", wake, (ours, theirs), 5)

    with (
        report.unless_unavailable("the release's PostgreSQL store"),
        lab.cluster() as cluster,
        _serving(lab, programs, lab.sqlite, cluster.create_database) as servers,
    ):
        _reading(compare, "Read a whole feed from the PostgreSQL store", servers)

    with lab.folder() as folder:
        flights.write_csv(file := folder / "flights.csv", flights.read(lab.flights))
        compare("Load a CSV file", partial(_load, lab, file), programs, 3)


@contextmanager
def _serving(lab, programs, new_source, new_store=lambda: "gapless-store"):
    """A server of each program, on a source of its own."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(lab.gapless(stack.enter_context(new_source()), store=new_store(), command=program))
            for program in programs
        ]


def _read_in(lab, new_source, program):
    with new_source() as source, lab.site(source, command=program) as server:
        return seconds(server.start)


def _capturing(compare, engine, servers):
    def delay(polled):
        return wake(polled, waiters=1, settle=random.uniform(0.03, 0.06))

    def changes_a_second(server):
        return captured(server, server.source.url)

    def rescan(server):
        return command(*server.command, "rescan", cwd=server.folder).seconds

    with polled_gapless(servers[0]) as ours, polled_gapless(servers[1]) as theirs:
        compare(f"From a commit on {engine} to a waiting client", delay, (ours, theirs), 101, goal=1.5)
    compare(f"A rescan on {engine}", rescan, servers, 3)
    compare(f"Changes captured from {engine}", changes_a_second, servers, 5, goal=1.5, unit="/s")


def _reading(compare, work, servers):
    feeds = [watermark_feed(server.port, server.headers) for server in servers]
    for server, feed in zip(servers, feeds, strict=True):
        feed.check(server.command[0], server.source.url)  # which also warms it up
    compare(work, lambda feed: feed.seconds(), feeds, 9)


def _mirroring(compare, lab, servers):
    def first_copy(name, server):
        with lab.folder() as folder:
            took = copy(server, folder / name).seconds
            flights.check(server.command[0], flights.read(folder / name), server.source.url)
            return took

    def kept_copy(server):
        return copy(server, server.folder / "copy.db").seconds

    compare("First mirror into SQLite", partial(first_copy, "copy.db"), servers, 3)
    compare("First mirror into DuckDB", partial(first_copy, "copy.duckdb"), servers, 3)
    for server in servers:
        kept_copy(server)
    compare("A mirror run with nothing new", kept_copy, servers, 5)


def _load(lab, file, program):
    with lab.folder() as folder, lab.site(database := folder / "loaded.db", command=program) as site:
        database.touch()
        took = load_file(site, file).seconds
        flights.check(program[0], flights.read(database), lab.flights)
        return took
