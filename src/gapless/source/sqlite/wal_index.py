"""Shows a commit to a SQLite file in WAL mode, with no connection and no lock.

A commit becomes visible when the header of the `-shm` file is rewritten: https://sqlite.org/walformat.html.
"""

import os
import threading

_HEADER = 48  # bytes
_FRAMES = slice(16, 20)  # how many pages the log holds

# Closing any descriptor of a file drops all this process's locks on it. So these stay open until it is deleted.
_descriptors: dict[tuple[int, int], int] = {}
_lock = threading.Lock()


def log_position(database: str) -> bytes | None:
    """A value that each commit changes. It is None if there is no log, or that is empty."""
    with _lock:
        try:
            header = os.pread(_descriptor(f"{database}-shm"), _HEADER, 0)
        except FileNotFoundError:
            return None
        except OSError:  # anything may have been committed
            return os.urandom(_HEADER)
    return header if any(header[_FRAMES]) else None


def _descriptor(path: str) -> int:
    stat = os.stat(path)
    if (known := _descriptors.get((stat.st_dev, stat.st_ino))) is not None:
        return known
    for file, descriptor in list(_descriptors.items()):
        if not os.fstat(descriptor).st_nlink:
            os.close(_descriptors.pop(file))
    descriptor = os.open(path, os.O_RDONLY)
    stat = os.fstat(descriptor)
    _descriptors[stat.st_dev, stat.st_ino] = descriptor
    return descriptor
