"""Threads and processes on virtual time. One thread runs at a time, until it waits, and time passes only in waits."""

import asyncio
import heapq
import itertools

from greenlet import getcurrent, greenlet

EPOCH = 1_800_000_000  # what the wall clock shows at the start


class Process:
    def __init__(self, name):
        self.name = name
        self.pid = next(kernel.serials)
        self.is_dead = False
        self.frozen_until = 0
        self.connections = []  # to SQLite, which its death must close
        self.ended = Signal()

    def __str__(self):
        return self.name


class Task(greenlet):
    """A thread of a process."""

    def __init__(self, process, work):
        super().__init__(work, kernel.hub)
        self.process = process
        self.ident = next(kernel.serials)
        self.turn = None  # the one entry of the agenda that may resume it
        self.event_loop = None
        self.is_in_sqlite = False
        self.thread = None  # what `threading` knows it as


class Signal:
    """Something that tasks can wait for."""

    def __init__(self):
        self._waiting = []

    def wait(self, timeout=None):
        """Returns whether the signal came in time."""
        task = kernel.task
        self._waiting.append(task)
        kernel.pause(timeout)
        if timed_out := task in self._waiting:
            self._waiting.remove(task)
        return not timed_out

    def send(self):
        while self._waiting:
            kernel.schedule(self._waiting.pop(0), kernel.now)


class Kernel:
    def __init__(self):
        self.hub = getcurrent()
        self._tasks = []  # Python would unwind a forgotten one, and a killed process runs no `finally`
        self.reset()

    def reset(self):
        self.now = 1000.0  # monotonic
        self.clock_error = 0.0  # how far the wall clock has been set
        self.latest_wall = 0.0  # that it had shown when it was last set
        self.shortest_timer = (
            0.0  # timers are coarse, as on a busy machine. That spares us most turns of a polling loop.
        )
        self.serials = itertools.count(1)
        self.task = None
        self._agenda = []

    @property
    def wall(self):
        return EPOCH + self.now + self.clock_error

    def spawn(self, work, process=None):
        task = Task(process or self.task.process, work)
        self._tasks.append(task)
        self.schedule(task, self.now)
        return task

    def schedule(self, task, time):
        task.turn = next(self.serials)
        heapq.heappush(self._agenda, (time, task.turn, task))

    def pause(self, seconds=None):
        """Let the other tasks run, for so long or until this one is scheduled."""
        task = self.task
        if seconds is not None:
            time, agenda = self.now + seconds, self._agenda
            if agenda and time < agenda[0][0] and not task.process.is_dead:  # it would be next anyway
                self.now = time
                return
            self.schedule(task, time)
        self.hub.switch()

    def timer(self, seconds):
        """How long a wait of Gapless's own takes."""
        return seconds and max(seconds, self.shortest_timer)

    def run(self, main):
        """Until `main` returns, or any task raises."""
        first = self.spawn(main, Process("simulator"))
        try:
            while not first.dead:
                time, turn, task = heapq.heappop(self._agenda)
                # A killed task never runs again, except to get out of SQLite, whose connection cannot be closed before.
                if turn != task.turn or (task.process.is_dead and not task.is_in_sqlite):
                    continue
                if time < task.process.frozen_until:
                    self.schedule(task, task.process.frozen_until)
                    continue
                self.now, self.task, task.turn = time, task, None
                asyncio._set_running_loop(task.event_loop)
                task.switch()
                task.event_loop = asyncio._get_running_loop()
        finally:
            self.task = None
            asyncio._set_running_loop(None)

    def kill(self, process):
        """As `kill -9`. If it is the caller's own process, this does not return."""
        if not process.is_dead:
            process.is_dead, process.frozen_until = True, 0
            self.spawn(lambda: self._bury(process), Process("kernel"))
        if self.task.process is process:
            self.pause()
        process.ended.wait(0.001)

    def _bury(self, process):
        while inside := [task for task in self._tasks if task.process is process and task.is_in_sqlite]:
            for task in inside:
                self.schedule(task, self.now)
            self.pause(0)
        for connection in [*process.connections]:
            connection.abandon()
        process.ended.send()


kernel = Kernel()
