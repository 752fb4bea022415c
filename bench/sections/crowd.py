"""Many waiting members on two servers that share a PostgreSQL store: idle CPU, memory and delays.

There are 2,000, or as many as in `make bench ARGS=crowd CROWD=10000`, whose first syncs take minutes on 2 cores.
"""

import asyncio
import gc
import os
import random
import resource
import time
from contextlib import closing
from functools import partial

from bench import namespace, projects
from bench.followers import follow_gapless, following
from bench.lab import Server, UnavailableError
from bench.measuring import cpu_seconds, peak_memory

_IDLE = 10  # seconds


def run(lab, report):
    members = lab.scaled(int(os.environ.get("CROWD", 2000)), least=20)
    namespace.run_inside(partial(measure, members=members), lab, report)


def measure(lab, report, members):
    """Each user has a project of its own, and a tenth of them share one more. A project has one issue."""
    gc.disable()  # in this child process only
    _allow_sockets(members + 1000)
    users, shared = range(1, members + 1), members + 1
    team = users[: members // 10]
    memberships = [*((user, user) for user in users), *((user, shared) for user in team)]
    settings = projects.LOG + projects.SETTINGS
    with (
        lab.cluster(logical=True) as cluster,
        closing(projects.Tracker(cluster, shared, shared, memberships)) as tracker,
        lab.gapless(tracker.url, settings, cluster.create_database()) as one,
        lab.folder() as folder,
        closing(Server(folder, one.source, one.store)) as other,
    ):
        other.configure(settings).start()
        servers, postgres = (one.server.pid, other.server.pid), projects.postmaster(cluster)

        def figure(what, values, unit):
            report.figure(what, values, unit, f"{members:,} waiting members on two servers")

        async def delay(issue, readers):
            await asyncio.sleep(random.uniform(0.2, 0.3))
            committed = tracker.commit(f"UPDATE issues SET rev = rev + 1 WHERE id = {issue}")
            return max([await copy.next_update() for copy in readers]) - committed

        async def trial():
            async with following() as join:
                copies = await join(lambda copy: follow_gapless((one, other)[copy.user % 2].port, copy), users)
                await asyncio.sleep(2)
                *ours, theirs = await _shares_of_a_core(*servers, postgres)
                figure("CPU of both servers while idle", [sum(ours)], "% of a core")
                figure("PostgreSQL's CPU meanwhile", [theirs], "% of a core")
                delays = [await delay(copy.user, [copy]) for copy in random.sample(copies, 15)]
                figure("From a commit to one member", delays, "s")
                delays = [await delay(shared, copies[: len(team)]) for _ in range(3)]
                figure(f"From a commit to the last of {len(team):,}", delays, "s")
                figure("Peak memory of both servers", [sum(map(peak_memory, servers))], "MB")
                figure("Answers of 503, which were retried", [sum(copy.refusals for copy in copies)], "in all")
            return copies

        for copy in asyncio.run(trial()):
            tracker.check("Gapless", copy)


def _allow_sockets(count):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < count:
        raise UnavailableError(f"it needs {count:,} open files; raise `ulimit -Hn`")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


async def _shares_of_a_core(*pids):
    began, before = time.perf_counter(), list(map(cpu_seconds, pids))
    await asyncio.sleep(_IDLE)
    took = time.perf_counter() - began
    return [100 * (cpu_seconds(pid) - used) / took for pid, used in zip(pids, before, strict=True)]
