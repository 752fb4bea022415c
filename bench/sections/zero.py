"""Members of projects, beside Zero and the last release: delays, idle CPU, a first sync, many changes, and memory.

Each contender has a PostgreSQL cluster of its own. A slot decodes all that its cluster writes, and the cluster's CPU
counts as the contender's, since Zero keeps its clients' state there and triggers have their queue there.
"""

import asyncio
import gc
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from bench import namespace, projects
from bench.followers import follow_gapless, following
from bench.lab import OURS, RELEASE
from bench.measuring import cpu_seconds, peak_memory
from bench.peers import zero

LOG, TRIGGERS, ZERO = "log", "triggers", "Zero"

_PROJECTS, _ISSUES_EACH = 1000, 200
_SMALL, _MEDIUM, _LARGE = 1, 250, 900  # three users, each named for the number of projects that it is in
_IDLE = range(1000, 1500)  # users with one project each, five to a project
_MEMBERSHIPS = [
    *((user, project) for user in (_SMALL, _MEDIUM, _LARGE) for project in range(1, user + 1)),
    *((user, 1 + user % 100) for user in _IDLE),
]

_EDIT = "UPDATE issues SET rev = rev + 1 WHERE id = 1"
_EDIT_MANY = f"UPDATE issues SET rev = rev + 1 WHERE project_id <= {_MEDIUM}"
_GRANT = f"INSERT INTO members VALUES ({_SMALL}, {_PROJECTS})"
_REVOKE = f"DELETE FROM members WHERE user_id = {_SMALL} AND project_id = {_PROJECTS}"

_QUIET = 1.1  # seconds between a contender's commits: triggers are looked at more often for a second after a change
_IDLE_WINDOW = 6  # seconds


@dataclass
class Contender:
    name: str
    tracker: projects.Tracker
    follow: Callable
    server_pid: int
    pids: list[int]  # the server, and all that works for it

    def cpu_seconds(self):
        return sum(map(cpu_seconds, self.pids))

    async def delay(self, statement, copy):
        """From a commit until the user's copy has it."""
        committed = self.tracker.commit(statement)
        arrived = await copy.next_update()
        self.tracker.check(self.name, copy)
        return arrived - committed


def run(lab, report):
    namespace.run_inside(measure, lab, report)


def measure(lab, report):
    gc.disable()  # in this child process only. It would stop the clients in the midst of a large answer.
    with ExitStack() as stack:
        race = Race(report, _PROJECTS * lab.scaled(_ISSUES_EACH))
        names = [LOG, TRIGGERS, *lab.versions.keys() - {OURS}]
        with report.unless_unavailable(ZERO):
            zero.require()
            names.append(ZERO)
        with ThreadPoolExecutor() as pool:
            race.contenders = list(pool.map(lambda name: _start(name, race.issues, lab, stack), names))
        os.sync()
        for step in (race.delays, race.idle_cpu, race.first_sync, race.many_changes, race.memory):
            asyncio.run(step())


def _start(name, issues, lab, stack):
    cluster = stack.enter_context(lab.cluster(logical=name in (LOG, ZERO)))
    tracker = stack.enter_context(closing(projects.Tracker(cluster, issues, _PROJECTS, _MEMBERSHIPS)))
    postgres = projects.postmaster(cluster)
    if name == ZERO:
        port, pid, endpoint = stack.enter_context(zero.serving(lab, cluster, tracker.url))
        return Contender(name, tracker, partial(zero.follow, port), pid, [pid, endpoint, postgres])
    settings = (projects.LOG if name == LOG else "") + projects.SETTINGS
    command = lab.versions[RELEASE if name == RELEASE else OURS]
    site = stack.enter_context(lab.gapless(tracker.url, settings, command=command))
    pid = site.server.pid
    return Contender(name, tracker, partial(follow_gapless, site.port), pid, [pid, postgres])


class Race:
    def __init__(self, report, issues):
        self.report, self.issues = report, issues
        self.contenders = []

    async def delays(self):
        async def delay(statement, contender):
            await asyncio.sleep(_QUIET / len(self.contenders) + random.uniform(0, 0.05))  # in step with no timer
            return await contender.delay(statement, copies[contender.name])

        async with following() as join:
            copies = await self._join(join, _SMALL)
            for contender in self.contenders:  # Node.js compiles only what has run for a while
                for statement in (_EDIT, _GRANT, _REVOKE) * 15:
                    await contender.delay(statement, copies[contender.name])
            await self._settle()
            [edits] = await self._take_turns(13, partial(delay, _EDIT))
            grants, revocations = await self._take_turns(7, partial(delay, _GRANT), partial(delay, _REVOKE))
        self._compare("From a commit to a waiting member", edits, {LOG: 1})
        self._compare("A membership granted", grants, {LOG: 1})
        self._compare("A membership revoked", revocations, {LOG: 1})

    async def idle_cpu(self):
        """The contenders are idle at the same time, since each has its own processes."""
        samples = {contender.name: [] for contender in self.contenders}
        async with following() as join:
            for contender in self.contenders:
                for copy in await join(contender.follow, _IDLE):
                    contender.tracker.check(contender.name, copy)
            await self._settle()
            for _ in range(3):
                began, before = time.perf_counter(), [contender.cpu_seconds() for contender in self.contenders]
                await asyncio.sleep(_IDLE_WINDOW)
                for contender, used in zip(self.contenders, before, strict=True):
                    share = (contender.cpu_seconds() - used) / (time.perf_counter() - began)
                    samples[contender.name].append(100 * share)
        work = f"CPU of {len(_IDLE)} idle members"
        self._compare(work, samples, {LOG: 1, TRIGGERS: 0.5}, "% of a core")

    async def first_sync(self):
        async def first_sync(contender):
            await self._settle()
            async with following() as join:
                began = time.perf_counter()
                [copy] = await join(contender.follow, [_LARGE])
                took = time.perf_counter() - began
            contender.tracker.check(contender.name, copy)
            return took

        [times] = await self._take_turns(3, first_sync)
        self._compare(f"First sync of {_LARGE} projects", times, {LOG: 7, TRIGGERS: 7})

    async def many_changes(self):
        async def delay(contender):
            await self._settle()
            return await contender.delay(_EDIT_MANY, copies[contender.name])

        async with following() as join:
            copies = await self._join(join, _MEDIUM)
            [times] = await self._take_turns(3, delay)
        changes = self.issues * _MEDIUM // _PROJECTS
        self._compare(f"{changes:,} changes to a member", times, {LOG: 4, TRIGGERS: 4})

    async def memory(self):
        peaks = {contender.name: [peak_memory(contender.server_pid)] for contender in self.contenders}
        self._compare("Peak memory", peaks, {}, "MB")

    async def _join(self, join, user):
        return {contender.name: (await join(contender.follow, [user]))[0] for contender in self.contenders}

    async def _take_turns(self, repeats, *measures):
        """Gives each measure's samples, by the contenders' names."""
        results = [{contender.name: [] for contender in self.contenders} for _ in measures]
        for _ in range(repeats):
            for measure, samples in zip(measures, results, strict=True):
                for contender in self.contenders:
                    samples[contender.name].append(await measure(contender))
        return results

    async def _settle(self):
        """Wait for up to ten seconds, so that what one contender still has to do does not slow the next."""
        pause = 0.25
        for _ in range(40):
            before = [contender.cpu_seconds() for contender in self.contenders]
            await asyncio.sleep(pause)
            used = (contender.cpu_seconds() - then for contender, then in zip(self.contenders, before, strict=True))
            if max(used) < pause / 2:
                return

    def _compare(self, work, samples, goals, unit="s"):
        for ours in (LOG, TRIGGERS):
            if ZERO in samples:
                self.report.compare(f"{work} ({ours})", ZERO, samples[ours], samples[ZERO], goals.get(ours), unit)
            else:
                self.report.figure(work, samples[ours], unit, ours.capitalize())
        if RELEASE in samples:
            self.report.compare(f"{work} ({TRIGGERS})", RELEASE, samples[TRIGGERS], samples[RELEASE], 0.9, unit)
