"""Each Python process that a test starts imports this first, since the folder is on its path."""

import os
import runpy
import sys
import time
from pathlib import Path

if _error := int(os.environ.get("WRONG_CLOCK_SECONDS", 0)):
    _true_time, _true_time_ns = time.time, time.time_ns
    time.time, time.time_ns = lambda: _true_time() + _error, lambda: _true_time_ns() + _error * 10**9

if "serve" in sys.orig_argv:
    runpy.run_path(str(Path(__file__).parents[1] / "patience.py"))["lengthen"]()
