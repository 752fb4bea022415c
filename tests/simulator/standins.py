"""Puts the kernel under Python's time, threads and event loops, and a seed under its randomness.

Conditions, queues, futures and thread pools are the standard library's own, on top of this `Lock` and `Thread`.
"""

import _thread
import _threading_local
import asyncio
import concurrent.futures
import os
import queue
import random
import threading
import time

from simulator.kernel import Signal, kernel

entropy = random.Random()


class Lock:
    def __init__(self):
        self._is_held = False
        self._released = None

    def acquire(self, blocking=True, timeout=-1):
        if self._is_held:
            if not blocking:
                return False
            self._released = self._released or Signal()
            deadline = None if timeout < 0 else kernel.now + kernel.timer(timeout)
            while self._is_held:
                if not self._released.wait(deadline and max(0, deadline - kernel.now)):
                    return False
        self._is_held = True
        return True

    __enter__ = acquire

    def release(self, *_):
        if not self._is_held:
            raise RuntimeError("release unlocked lock")
        self._is_held = False
        if self._released:
            self._released.send()

    __exit__ = release

    def locked(self):
        return self._is_held

    def _at_fork_reinit(self):
        self.__init__()


class Thread:
    def __init__(self, group=None, target=None, name=None, args=(), kwargs=None, *, daemon=None):
        self.name, self.daemon, self.ident = name, daemon, None
        self._work = lambda: target(*args, **(kwargs or {}))
        self._is_alive = False
        self._ended = Signal()

    def start(self):
        task = kernel.spawn(self._live)
        task.thread, self.ident, self._is_alive = self, task.ident, True

    def run(self):
        self._work()

    def _live(self):
        self.run()  # an exception ends the simulation
        self._is_alive = False
        self._ended.send()

    def join(self, timeout=None):
        if self._is_alive:
            self._ended.wait(kernel.timer(timeout))

    def is_alive(self):
        return self._is_alive


def _current_thread():
    if not (task := kernel.task):
        return threading.main_thread()
    task.thread = task.thread or Thread(name="MainThread")
    return task.thread


class EventLoop(asyncio.BaseEventLoop):
    """One with no sockets, which waits only for its timers and for other threads."""

    def __init__(self):
        super().__init__()
        self._selector = self
        self._woken = Signal()

    def select(self, timeout):
        if timeout != 0:
            self._woken.wait(kernel.timer(timeout))

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        self._woken.send()


def _hash_by_first_use(self):
    """An object's usual hash is its address, so the order of a set of them would differ from run to run."""
    try:
        return self._simulator_hash
    except AttributeError:
        self._simulator_hash = next(kernel.serials)
        return self._simulator_hash


def install():
    """Call it before Gapless is imported. There is no way back."""
    time.monotonic = time.perf_counter = threading._time = queue.time = lambda: kernel.now
    time.monotonic_ns = time.perf_counter_ns = lambda: int(kernel.now * 1e9)
    time.time = lambda: kernel.wall
    time.time_ns = lambda: int(kernel.wall * 1e6) * 1000
    time.thread_time = time.process_time = lambda: 0.0
    time.sleep = lambda seconds: kernel.pause(seconds if kernel.task.is_in_sqlite else kernel.timer(seconds))

    threading.Lock = threading._allocate_lock = Lock
    threading._CRLock = None
    threading.Thread = Thread
    threading.get_ident = lambda: kernel.task.ident if kernel.task else _thread.get_ident()
    threading.current_thread = _threading_local.current_thread = _current_thread
    threading.local = _threading_local.local
    queue.SimpleQueue = queue._PySimpleQueue
    asyncio.new_event_loop = asyncio.events.new_event_loop = EventLoop
    for kind in (asyncio.Event, concurrent.futures.Future):
        kind.__hash__ = _hash_by_first_use

    real_pid = os.getpid
    os.getpid = lambda: kernel.task.process.pid if kernel.task else real_pid()
    os.urandom = random._urandom = entropy.randbytes


def seed(number):
    entropy.seed(number)
    random.seed(number)
