"""Ports that are still free when a server gets round to listening, or is started again.

The system hands out ports from 32768 up to whoever asks, so these are below that. Each process has a block of its own.
"""

import itertools
import socket
from functools import cache

_FIRST, _END, _BLOCK = 20_000, 32_000, 200


@cache
def _block():
    """A UDP socket on a block's first port, which tells other processes that it is taken, and its ports in turn."""
    claim = socket.socket(type=socket.SOCK_DGRAM)
    for first in range(_FIRST, _END, _BLOCK):
        try:
            claim.bind(("127.0.0.1", first))
        except OSError:
            continue
        return claim, itertools.cycle(range(first, first + _BLOCK))
    raise RuntimeError("Every block of ports is taken.")


def free_port():
    _, ports = _block()
    for port in itertools.islice(ports, _BLOCK):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
    raise RuntimeError("Every port of this process's block is in use.")
