"""Timing calls and commands, and watching their memory."""

import os
import re
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from glob import glob
from pathlib import Path
from typing import NamedTuple

from bench.lab import LIFETIME
from support.site import kill


def seconds(work, *args):
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def take_turns(contenders):
    """Takes {name: (repeats, measure)} and gives each name's samples. Turns spread the machine's moods over all."""
    samples = {name: [] for name in contenders}
    for turn in range(max(repeats for repeats, _ in contenders.values())):
        for name, (repeats, measure) in contenders.items():
            if turn < repeats:
                samples[name].append(measure())
    return samples


def in_turns(repeats, measure, subjects):
    """`take_turns` with one measure, which is called with each of the subjects in {name: subject}."""
    return take_turns({name: (repeats, partial(measure, subject)) for name, subject in subjects.items()})


def _family(pid):
    """The ids of a process and its descendants. Any of them, or of their threads, may end at any moment."""
    yield pid
    children = []
    for path in glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError):
            children += Path(path).read_text().split()
    for child in children:
        yield from _family(int(child))


def _status(pid, name, file="status"):
    total = 0
    for each in _family(pid):
        with suppress(OSError):
            total += sum(map(int, re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{each}/{file}").read_text())))
    return total


def peak_memory(pid):
    """In MB: the sum of the peak resident sizes of a process and its descendants."""
    return _status(pid, "VmHWM") * 1024 / 1e6


def megabytes_written(pid):
    """By a process and its descendants, whether or not they reached the disk."""
    return _status(pid, "wchar", "io") / 1e6


def cpu_seconds(pid):
    """What a process and its descendants have used so far, in user and system mode. Those that have ended count too."""
    used = 0
    for each in _family(pid):
        with suppress(OSError):
            ticks_of_the_ended = Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()[13:15]
            used += sum(map(int, ticks_of_the_ended)) / os.sysconf("SC_CLK_TCK")
            # Ticks are too coarse for an idle server. This is the clock that Linux's clock_getcpuclockid gives.
            used += time.clock_gettime(~each << 3 | 2)
    return used


class Finished(NamedTuple):
    seconds: float
    memory: float
    output: str


def command(*args, cwd=None, env=None, watch_memory=False):
    """Run a command to its end. Its time includes its start-up."""
    os.sync()  # so that it does not wait for the disk on account of the one before
    peaks, began = [0.0], time.perf_counter()
    with running(*args, cwd=cwd, env=env, stdout=subprocess.PIPE) as process:
        if watch_memory:
            threading.Thread(target=_watch, args=(process, peaks), daemon=True).start()
        output, _ = process.communicate()
        took = time.perf_counter() - began
    if process.returncode:
        raise RuntimeError(f"{args} exited with {process.returncode}:\n{output[-3000:]}")
    return Finished(took, max(peaks), output)


def _watch(process, peaks):
    # The usage that wait4 reports would count this process's own memory, which the child had until its exec.
    while process.returncode is None:
        time.sleep(0.02)
        peaks.append(peak_memory(process.pid))


@contextmanager
def running(*args, cwd=None, env=None, stdout=subprocess.DEVNULL):
    """A process that is killed, with its children, at the end of the block or of its lifetime."""
    process = subprocess.Popen(
        list(map(str, args)),
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    watchdog = threading.Timer(LIFETIME, kill, [process])
    watchdog.daemon = True
    watchdog.start()
    try:
        yield process
    finally:
        watchdog.cancel()
        kill(process)
