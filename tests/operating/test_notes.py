"""The notes of many workers in one store."""

from contextlib import closing

import pytest

from gapless.access.keys import api_keys
from gapless.clock import HOUR, SECOND, system_clock
from gapless.config import Config, Table
from gapless.status import checkpoints, counters, history
from gapless.status.checkpoints import Checkpoint, Checkpoints
from gapless.status.recorder import tidy
from gapless.store import open_store
from gapless.store.model import ApiKey

CONFIG = Config(source="unused", tables={"birds": Table()})
SERIES = ("requests", "/birds", 200)


@pytest.fixture
def clock():
    return [system_clock()]


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, make_database, tmp_path, clock):
    location = str(tmp_path / "store") if request.param == "sqlite" else make_database("postgres").url
    with closing(open_store(location, lambda: clock[0])) as opened:
        yield opened


def test_counts_stay_exact_and_notes_stay_few_as_workers_come_and_go(store, clock):
    lasting, sleeper = counters.Counters(store), counters.Counters(store)
    for hour in range(12):
        for worker in (lasting, counters.Counters(store), *([sleeper] if hour in (0, 11) else [])):
            worker.counts[SERIES] += 1
            worker.flush()
        before = counters.totals(store)
        tidy(store, CONFIG)
        assert counters.totals(store) == before
        assert len(store.notes.get("counters")) <= 6
        clock[0] += HOUR

    assert counters.totals(store) == {SERIES: 26}


def test_history_keeps_one_hour(store, clock):
    for _ in range(400):
        clock[0] += 10 * SECOND
        history.sample_if_due(store, CONFIG)

    times = [sample.time for sample in history.read(store)]
    assert (len(store.notes.get("history")), round(times[-1] - times[0])) == (360, 3590)


def test_latest_checkpoint_wins_whichever_worker_writes_last(store, clock):
    key, _ = api_keys.create(store, "acme")
    slow, quick = Checkpoints(store), Checkpoints(store)
    slow.see(key, Checkpoint("birds", "watermark", 0, 1, 1))
    clock[0] += 1
    quick.see(key, Checkpoint("birds", "watermark", 1, 2, 2))

    quick.flush()
    slow.flush()

    assert [checkpoint.rows for checkpoint in checkpoints.read(store)] == [2]


def test_tokens_deleted_keys_and_dropped_tables_leave_no_checkpoint(store):
    (kept, _), (deleted, _) = api_keys.create(store, "kept"), api_keys.create(store, "deleted")
    worker = Checkpoints(store)
    token = ApiKey(id="jwt:1", name="a token")
    for key, table in ((kept, "birds"), (kept, "dropped"), (deleted, "birds"), (token, "birds")):
        worker.see(key, Checkpoint(table, "watermark", 0, 1, 1))
    worker.flush()
    assert len(list(checkpoints.read(store))) == 3

    store.keys.remove(deleted)
    tidy(store, CONFIG)

    assert [(c.key_id, c.table) for c in checkpoints.read(store)] == [(kept.id, "birds")]
