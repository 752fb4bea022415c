"""A deploy that adds a table, another that withholds some of it, and a rollback. The clients must notice none of them.

A guest reads the new table. Each release also changes the clients' settings, in ways that leave their rows as they are.
"""

import random
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import gapless
from gapless import processes
from simulator.kernel import kernel
from simulator.troubles import Kind
from simulator.world import MEMBERSHIPS, Reader

ROLLBACK = 15  # seconds from the end of the last newer server until the older settings are in force
_WITHHELD = "team_id"
_ELSEWHERE = "-elsewhere"  # ends the name of a worker in a container of its own

_EXTRAS = """
[tables.extras]
from = "{table}"
category = "extra"
shared = true
columns = ["id", "team_id"]
"""
_WAYS_TO_WITHHOLD = (
    lambda extras: extras.replace(', "team_id"', ""),
    lambda extras: extras.replace("shared = true", ""),
    lambda extras: "",
)
_HARMLESS_CHANGES = (
    ('filters = ["state"]', 'filters = ["note", "state"]'),
    ('"trashed = 1"', '"trashed > 0"'),
    ('"revoked + spare > 0"', '"spare + revoked > 0"'),
    ('snapshot_ttl = "', 'idle_after = "1s"\nsnapshot_ttl = "'),
    (
        "[tables.projects]",
        f'[[members]]\ntable = "{MEMBERSHIPS}"\nowner_column = "team_id"\nmember_column = "spare"\n[tables.projects]',
    ),
)

_on_this_machine = {}  # processes by id


def install():
    """A server can tell that another has ended, unless that one is in a container of its own."""

    def this_server():
        process = _on_this_machine[kernel.task.process.pid] = kernel.task.process
        return processes.Process("elsewhere" if process.name.endswith(_ELSEWHERE) else "here", process.pid, "")

    processes.this_server = this_server
    processes.has_ended = lambda other: other.machine == "here" and _on_this_machine[other.id].is_dead


class _Guest(NamedTuple):
    rng: random.Random
    reader = Reader("guest", team=1)

    def __str__(self):
        return "guest"


class _Release:
    def __init__(self, file, settings=None):
        self.file = file
        self.workers = []
        if settings:
            Path(file).write_text(settings)
        # Nobody could tell that a server in another container was killed in its sleep: a limit of the manual.
        self.may_be_elsewhere = bool(settings) and "idle_after" not in settings


def deploy(run, rng):
    """Once in a run at most, since it takes so long."""
    with run.deployment.operator:
        if _Guest.reader not in run.deployment.keys:
            with run.troubles.during(Kind.SCHEMA), ExitStack() as stack:
                if run.world.large:  # new settings have it read whole, which takes seconds: a limit of G2
                    stack.enter_context(run.troubles.during(Kind.SLOW, [run.world.large]))
                _Rollout(run, rng).play()


class _Rollout:
    def __init__(self, run, rng):
        self._run, self._rng, self._deployment, self._guest = run, rng, run.deployment, _Guest(rng)
        self._is_withheld = False
        self._began = kernel.now
        self._own_troubles = []  # which excuse the clients' stale answers, and nothing here

    def play(self):
        rng, extras = self._rng, _EXTRAS.format(table=self._run.world.plain[0])
        first = _Release("gapless.toml")
        first.workers = [worker for worker in self._deployment.workers if not worker.process.is_dead]
        second = _Release("second.toml", self._changed_settings() + extras)
        third = _Release("third.toml", self._changed_settings() + rng.choice(_WAYS_TO_WITHHOLD)(extras))
        self._create_key(second)

        self._start(second)
        self._mingle(first, lambda worker: self._require_offer(worker, is_offered=True))
        self._end(first)

        self._start(third)
        self._is_withheld = True
        self._mingle(second, self._read)
        self._is_withheld = False
        self._end(third)
        self._wait_for_rollback()
        for worker in second.workers:
            self._require_offer(worker, is_offered=True)

        for _ in range(self._run.world.workers):
            self._start(first)
        self._end(second)
        self._wait_for_rollback()
        for worker in first.workers:
            self._require_offer(worker, is_offered=False)
        self._require_no_capture()

    def _changed_settings(self):
        settings = self._run.world.settings()
        for change in self._rng.sample(_HARMLESS_CHANGES, self._rng.randint(0, 3)):
            settings = settings.replace(*change)
        return settings + f'[api]\ntitle = "{self._rng.getrandbits(32)}"\n'

    def _create_key(self, release):
        reader = self._guest.reader
        self._deployment.keys[reader] = gapless.Keys(release.file).create(
            reader.name, rate_limit=None, categories=["extra"], owners={"team_id": reader.team}
        )

    def _start(self, release):
        """As behind a load balancer, it gets requests once it is healthy."""
        is_elsewhere = release.may_be_elsewhere and self._rng.random() < 0.5
        worker = self._deployment.new_worker(release.file, suffix=_ELSEWHERE * is_elsewhere)
        self._run.note(f"{worker.process} starts with {release.file}")
        worker.started.wait()
        began = kernel.now
        while self._ask(worker, "/_gapless/health").status != 200:
            self._require("G5", "becomes_healthy", kernel.now < began + 5 or self._is_troubled(), worker)
            kernel.pause(0.3)
        release.workers.append(worker)
        self._deployment.workers.append(worker)

    def _end(self, release, workers=None):
        for worker in workers or [*release.workers]:
            release.workers.remove(worker)
            self._deployment.workers.remove(worker)
            self._run.note(f"{worker.process} ends")
            if self._rng.random() < 0.5:
                worker.stop()
            else:
                with self._run.troubles.during(Kind.BROKEN) as trouble:  # it may be in the middle of a round
                    self._own_troubles.append(trouble)
                    kernel.kill(worker.process)

    def _mingle(self, older, check):
        """The older servers are restarted and frozen while the newer one lives."""
        rng = self._rng
        for _ in range(rng.randint(1, 3)):
            for worker in self._deployment.workers:
                check(worker)
            worker, luck = rng.choice(older.workers), rng.random()
            if luck < 0.3:
                self._end(older, [worker])
                self._start(older)
            elif luck < 0.45:
                with self._run.troubles.during(Kind.BROKEN):
                    worker.process.frozen_until = kernel.now + rng.uniform(1, 12)
                    self._run.note(f"{worker.process} is frozen until {worker.process.frozen_until:.3f}")
                    check(worker)
            else:
                kernel.pause(rng.uniform(0, 3))
        for worker in self._deployment.workers:
            check(worker)

    def _wait_for_rollback(self):
        end = kernel.now + ROLLBACK
        while kernel.now < end:
            kernel.pause(min(self._rng.uniform(0, 4), end - kernel.now))
            self._read(self._rng.choice(self._deployment.workers))

    def _ask(self, worker, path):
        return self._deployment.request(self._guest, path, {}, worker=worker)

    def _is_troubled(self, seconds=0):
        troubles = self._run.troubles.since(kernel.now - seconds - self._run.judge.recovery(), Kind.SLOW, Kind.BROKEN)
        return any(trouble not in self._own_troubles for trouble in troubles)

    def _require(self, guarantee, checker, holds, worker):
        self._run.judge._require(guarantee, checker, holds, lambda: f"see the last answer of {worker.process}")

    def _read(self, worker):
        answer = self._ask(worker, "/v1/extra/extras")
        self._require("G2", "answers_in_a_deploy", answer.status in (200, 403, 404) or self._is_troubled(), worker)
        self._require("G7", "stays_withheld", not (self._is_withheld and _WITHHELD in answer.text), worker)

    def _require_offer(self, worker, *, is_offered):
        answer = self._ask(worker, "/_gapless/feeds")
        holds = answer.status == 200 and (f'"name":"{_WITHHELD}"' in answer.text) == is_offered
        self._require("G5", "settings_in_force", holds or self._is_troubled(ROLLBACK), worker)

    def _require_no_capture(self):
        with self._run.application.turn:
            query = "SELECT name FROM sqlite_schema WHERE name LIKE '%gapless%extras%'"
            left = self._run.application.db.execute(query).fetchall()
        holds = not left or self._is_troubled(kernel.now - self._began)  # a restore of the source brings them back
        self._run.judge._require("G6", "capture_removed", holds, lambda: f"the source still has {left}")
