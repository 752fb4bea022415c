"""Tells whether a process has ended, which only Linux can, and only for one on the same machine."""

import multiprocessing
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    machine: str  # a container is one of its own. Empty if that is not known.
    id: int
    started: str


def this_server() -> Process:
    """For a worker that is its parent, which would replace it."""
    pid = getattr(multiprocessing.parent_process(), "pid", None) or os.getpid()
    try:
        return Process(_machine(), pid, _status(pid)[1])
    except OSError:
        return Process("", pid, "")


def has_ended(process: Process) -> bool:
    """False unless that is certain."""
    with suppress(OSError):
        if process.machine == _machine():
            try:
                os.kill(process.id, 0)  # sends nothing. Unlike /proc, it knows of every user's processes.
            except ProcessLookupError:
                return True
            is_zombie, started = _status(process.id)
            return is_zombie or started != process.started
    return False


def is_running(process: Process) -> bool:
    """False unless that is certain."""
    with suppress(OSError):
        return process.machine == _machine() and _status(process.id) == (False, process.started)
    return False


def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"


def _status(pid: int) -> tuple[bool, str]:
    """Whether it is a zombie, and when it started. See proc_pid_stat(5)."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return fields[0] == b"Z", fields[19].decode()
