"""Running a section in a network namespace that has only loopback, for a peer that listens on every address."""

import ctypes
import fcntl
import multiprocessing
import os
import socket
import struct
import traceback
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def is_closed():
    """Whether no other machine can reach this process's sockets."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def run_inside(work, lab, report):
    """Call `work(lab, report)` in a child process. That has a namespace of its own, if the system allows one."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(work, lab, report, sender))
    child.start()
    sender.close()
    try:
        results, error = receiver.recv()
    except KeyboardInterrupt:
        child.terminate()  # which it takes for an interrupt, so it stops its servers
        raise
    finally:
        child.join()
    for name in report.__struct_fields__:
        setattr(report, name, getattr(results, name))
    if error:
        raise error


def _child(work, lab, report, sender):
    os.setpgid(0, 0)  # Ctrl-C comes through the parent, since a second interrupt would cut the tidying short
    try:
        _enter()
        work(lab, report)
    except Exception as error:
        error.add_note(traceback.format_exc())
        sender.send((report, error))
    else:
        sender.send((report, None))


def _enter():
    """Root needs no user namespace, and could not become `postgres` in one. Anyone else keeps their ids in theirs."""
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if user else 0)) != 0:
        return
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
