"""One seed's run: the application writes, clients follow and things go wrong. Then all calms down, and must heal."""

import hashlib
import importlib
import logging
import os
import random
import sys
import threading
import traceback
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

from gapless import GaplessError
from simulator import standins
from simulator.checkers import Judge, ViolationError
from simulator.clients import STYLES
from simulator.deployment import Deployment
from simulator.deploys import deploy
from simulator.history import History
from simulator.kernel import kernel
from simulator.seams import seams
from simulator.sync_clients import NewSync, Shape, Sync
from simulator.troubles import Troubles
from simulator.upsets import UPSETS, routine_rescan
from simulator.workload import Application
from simulator.world import ANN, BALLAST_ROWS, BALLAST_SECONDS, BOB, RAW, TEAM, World
from torture.clockwork.tampering import THRESHOLDS

COMMITS = 190  # on average
SECONDS = 20  # over which they are spread
DEPLOYS = 0.1  # the share of runs that have one, which makes a run three times as long
# These take other paths for many owners or rows. Every fifth seed lowers their thresholds, so that its few reach them.
SHRUNK = ("gapless.access.rules.audiences", "gapless.reading.merged_rows", "gapless.reading.timeline")


class Run:
    def __init__(self, seed, ignored=(), upsets=(), rules=None):
        """Unless `rules` says, the seed decides whether there are any, and whether all tables are polled."""
        kernel.reset()
        standins.seed(seed)
        if seed % 5 == 4:  # it has a process of its own
            for name in SHRUNK:
                vars(importlib.import_module(name)).update(THRESHOLDS[name])
        self.seed = seed
        self.journal = []
        self.tally = Counter()
        self.world = World(self.rng("world"))
        if self.rng("has rules").random() < 0.5 if rules is None else rules:
            self.world.add_rules(self.rng("rules"))
        if rules is None and self.rng("is polled").random() < 0.15:
            self.world.poll_together(self.rng("poll"))
        self.history = History(self.world)
        self.troubles = Troubles()
        self.judge = Judge(self, ignored)
        chosen = {upset: weight for upset, weight in {**UPSETS, deploy: 1}.items() if upset.__name__ in upsets}
        self._upsets = chosen or UPSETS
        self.calm = threading.Event()
        self.migrating, self.setting_clock = threading.Lock(), threading.Lock()
        self._jumps = []  # of the wall clock: when, and by how much
        self._folder = os.getcwd()
        self._logged = None  # the first error of Gapless's that it did not expect

    def rng(self, name):
        """Each actor has its own, so that a change to one, or to Gapless, leaves the others' choices alone."""
        return random.Random(f"{self.seed} {name}")

    def note(self, event):
        self.journal.append(f"{kernel.now:.3f} {event}".replace(self._folder, "."))

    def set_clock(self, seconds):
        self.note(f"the clock jumps by {seconds} s")
        self._jumps.append((kernel.now, seconds))
        kernel.latest_wall = max(kernel.latest_wall, kernel.wall)
        kernel.clock_error += seconds

    @property
    def clock_has_gone_back(self):
        return any(seconds < 0 for _, seconds in self._jumps)

    def clock_moved(self, since):
        """Seconds that have passed since then, with the clock's jumps forward."""
        return kernel.now - since + sum(max(0, seconds) for time, seconds in self._jumps if time >= since)

    def earliest_wall(self, since):
        """The wall clock has shown nothing earlier since then."""
        return kernel.wall - self.clock_moved(since)

    def play(self):
        """Returns what went wrong, or None."""
        log = logging.getLogger("gapless")
        log.handlers, log.propagate = [_Log(self)], False
        log.setLevel(logging.INFO)
        try:
            with redirect_stdout(_Output(self)), redirect_stderr(sys.stdout):
                kernel.run(self._main)
        except ViolationError as violation:
            return self._logged or str(violation)
        except Exception as error:
            return self._logged or f"Uncaught {error!r}\n{traceback.format_exc()}"
        finally:
            self.tally["commits"] = self.history.latest
        return self._logged

    def digest(self):
        return hashlib.sha256("\n".join(self.journal).encode()).hexdigest()[:16]

    def _main(self):
        rng = self.rng("plan")
        kernel.shortest_timer = rng.choice([0.01, 0.03, 0.05])
        seams.reset(self.rng("steps"), hiccups=rng.choice([0, 0.001, 0.005]))
        self.note(f"seed {self.seed}: {self.world}")
        if large := self.world.large:
            seams.seconds_per_row = lambda name: (
                (self.world.source_name(name) == large) * BALLAST_SECONDS / BALLAST_ROWS
            )
        self.application = Application(self)
        self.deployment = Deployment(self)
        clients = self._pick_clients(rng)
        for client in clients:
            self.deployment.create_key(client.reader)
        self.deployment.start()
        kernel.pause(0 if rng.random() < 0.1 else self.judge.time_to_heal())

        followers = _start(partial(client.follow, pause=rng.choice([1, 2, 3])) for client in clients)
        upsets = rng.choices([*self._upsets], self._upsets.values(), k=rng.randint(1, 5))
        if self.world.large:
            upsets[:3] = [routine_rescan]
        if self._upsets is UPSETS and self.rng("deploys").random() < DEPLOYS:
            upsets.append(deploy)
        upsetting = _start(partial(self._upset, upset, self.rng(f"upset{n}")) for n, upset in enumerate(upsets))
        self.application.work(COMMITS, SECONDS)
        while any(thread.is_alive() for thread in upsetting):
            self.application.burst(10, after=3)
        self.judge.stays_small()
        self.calm.set()
        for thread in followers:
            thread.join()

        self.note("all is quiet")
        kernel.pause(self.judge.time_to_heal())
        for client in clients:
            client.catch_up()
        self.judge.stays_small()

    def _pick_clients(self, rng):
        tables, readers = [*self.world.tables], [TEAM if self.world.large else RAW, TEAM, ANN, ANN, BOB]
        likely = [*tables, "tasks", self.world.plain[0]]
        if self.world.has_rules:
            likely += [table for table in tables if table != "projects"]
        kinds = [Sync, rng.choice([Sync, NewSync]), *rng.sample([*STYLES, Shape], 3)]
        clients = []
        for n, kind in enumerate(kinds):
            several = rng.choice([tables, rng.sample(tables, 2)])
            held = several if issubclass(kind, Sync) else [rng.choice(likely)]
            clients.append(kind(self, f"client{n}", rng.choice(readers), held))
        return clients

    def _upset(self, upset, rng):
        kernel.pause(rng.uniform(0, SECONDS * 0.8))
        self.tally["upsets"] += 1
        upset(self, rng)


def _start(actors):
    threads = [threading.Thread(target=actor) for actor in actors]
    for thread in threads:
        thread.start()
    return threads


class _Log(logging.Handler):
    """Puts Gapless's log into the journal. An exception that is not one of its own errors fails the run."""

    def __init__(self, run):
        super().__init__()
        self._run = run

    def emit(self, record):
        self._run.note(f"{kernel.task.process} logs: {record.getMessage()}")
        error = record.exc_info and record.exc_info[1]
        if error and not isinstance(error, GaplessError) and not kernel.task.process.is_dead:
            self._run._logged = self._run._logged or f"Logged {error!r}\n{''.join(traceback.format_exception(error))}"


class _Output:
    """Puts what commands print into the journal."""

    def __init__(self, run):
        self._run = run

    def write(self, text):
        if text.strip():
            self._run.note(f"{kernel.task.process} prints: {text.strip()}")

    def flush(self):
        pass
