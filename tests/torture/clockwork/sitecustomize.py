"""Python imports this as it starts, if the folder is on its path.

It adds to the clock what a shared file says, and calls the functions of `tampering` that the environment names.
"""

import mmap
import os
import struct
import time

import tampering

with open(os.environ["TORTURE_CLOCK"], "rb") as file:
    _offset = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
_error = int(os.environ["TORTURE_CLOCK_ERROR"])
_true_time_ns = time.time_ns

time.time_ns = lambda: _true_time_ns() + (struct.unpack("q", _offset)[0] + _error) * 10**9
time.time = lambda: time.time_ns() / 10**9

for _name in os.environ.get("TORTURE_TAMPERING", "").split():
    getattr(tampering, _name)()
