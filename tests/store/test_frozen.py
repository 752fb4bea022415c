"""A process that is frozen loses its locks in the PostgreSQL store, and one that is only slow keeps them."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from gapless.store.interface import PassRunningError
from gapless.store.model import State
from gapless.store.postgres.locks import LONGEST_SILENCE
from support import busy_store
from support.database import Database
from support.site import eventually
from support.versions import stored, version

pytestmark = pytest.mark.parametrize("location", ["postgres", "pgbouncer"], indirect=True)

# What PostgreSQL shows of a session whose client has stopped at each point.
STALLS = {
    "idle": "state = 'idle in transaction'",
    "copy": "state = 'active' AND wait_event = 'ClientRead' AND query LIKE 'COPY%'",
    "result": "state = 'active' AND wait_event = 'ClientWrite'",
}


@pytest.fixture
def busy(location):
    with ExitStack() as stack:

        def start(activity):
            command = [sys.executable, "-P", busy_store.__file__, location, activity]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            assert process.stdout.readline() == "ready\n"
            return process

        yield start


def freeze(process, database, stall):
    def try_now():
        process.send_signal(signal.SIGCONT)
        time.sleep(0.02)
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        assert database.query(f"SELECT FROM pg_stat_activity WHERE datname = current_database() AND {stall}")

    eventually(try_now, seconds=60)


def test_frozen_holder_loses_its_lock_and_publishes_nothing_and_a_slow_one_keeps_it(store, location, opened, busy):
    database, frozen = Database(location), {}
    name = location.rpartition("/")[2]
    database.execute(f"ALTER DATABASE {name} SET idle_in_transaction_session_timeout = '2s'")  # a pass must lift it
    for activity, stall in STALLS.items():
        frozen[activity] = busy(activity)
        freeze(frozen[activity], database, stall)

    with opened(location).write("slow", 0) as slow:
        with pytest.raises(PassRunningError), store.write("slow", LONGEST_SILENCE + 2):
            pass
        slow.append([version(1)])
    assert stored(store, "slow") == [1]

    for activity, process in frozen.items():
        with store.write(activity, 3) as writer:
            writer.save(State(horizon=1))
        process.send_signal(signal.SIGCONT)
        assert process.stdout.readline() == "TryAgainError\n"
        with store.read(activity) as view:
            assert view.state == State(horizon=1)
        assert stored(store, activity) == []


def test_killed_holder_frees_its_lock_at_once(store, busy):
    busy("idle").kill()

    with store.write("idle", LONGEST_SILENCE / 2) as writer:
        assert writer.state == State()


@pytest.mark.timeout(60)  # a row that stayed locked would show as a hang
def test_frozen_process_holds_up_neither_rate_counts_nor_sync_times(store, busy):
    process, counts = busy("count"), []

    for _ in range(40):
        process.send_signal(signal.SIGCONT)
        time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        store.syncs.record("birds", [b"7"])
        counts.append(store.keys.count("ann").used)

    assert counts == sorted(set(counts))
    assert counts[-1] > 40
