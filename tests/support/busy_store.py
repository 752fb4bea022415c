"""A process that does one thing to a store over and over, for a test to freeze: busy_store.py URL ACTIVITY.

It prints a line once it is under way, and then the error that stopped it.
"""

import itertools
import sys
import time
from collections import deque

from gapless.errors import GaplessError
from gapless.store import open_store
from gapless.store.model import State
from gapless.store.postgres.database import _translating

BODY = b"x" * 20_000  # too large to be compressed
# A result with an end might fit in the sockets' buffers, which grow with use. PostgreSQL would then never wait.
ENDLESS = "SELECT repeat('x', 7000), generate_series(1, 1e15::bigint)"


def copy(writer, first):
    writer.append([(stamp, b"%d" % stamp, None, False, None, BODY) for stamp in range(first, first + 700)])


def hold_lock(store, activity):
    with store.write(activity, 5) as writer:
        writer.save(State(fault="stale"))
        print("ready", flush=True)
        for turn in itertools.count():
            if activity == "copy":
                copy(writer, turn * 2000)
            elif activity == "result":
                with _translating(db := writer._transaction._db):
                    deque(db.cursor().stream(ENDLESS), maxlen=0)
            else:
                writer.fetch([1])
            time.sleep(0.05 if activity == "idle" else 0)


def count(store):
    print("ready", flush=True)
    while True:
        store.keys.count("ann")
        store.syncs.record("birds", [b"%d" % owner for owner in range(50)])


if __name__ == "__main__":
    store, activity = open_store(sys.argv[1]), sys.argv[2]
    try:
        count(store) if activity == "count" else hold_lock(store, activity)
    except GaplessError as error:
        print(type(error).__name__)
