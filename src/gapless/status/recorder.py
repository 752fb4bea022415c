"""A worker's notes. A request only changes a dict; a thread writes to the store every few seconds."""

import logging
import threading
import time
from bisect import bisect_left
from contextlib import suppress

from gapless.clock import DAY, HOUR, micros
from gapless.config import Config
from gapless.errors import GaplessError
from gapless.sequencer import Sequencer
from gapless.status import checkpoints, counters, history
from gapless.store.interface import Store

log = logging.getLogger("gapless")

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0)  # seconds

_FLUSH_EVERY = 2.0
# With thousands of checkpoints a sample is costly. So the next waits this many times as long, up to so many seconds.
_REST, _LONGEST_REST = 30, 40.0


class Recorder:
    def __init__(self, sequencer: Sequencer) -> None:
        store = sequencer.site.store
        self.checkpoints = checkpoints.Checkpoints(store)
        self._counters = counters.Counters(store)
        self._store = store
        self._config = sequencer.site.config
        self._sequencer = sequencer
        self._no_sample_before = 0.0
        self._tidied = 0  # the hour in which this worker last offered to
        self._flushing = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="gapless notes", daemon=True)
        self._thread.start()

    def count(self, route: str, status: int, seconds: float | None) -> None:
        counts = self._counters.counts
        counts["requests", route, status] += 1
        if seconds is not None:
            counts["bucket", route, bisect_left(BUCKETS, seconds)] += 1
            counts["microseconds", route, 0] += micros(seconds)

    def flush(self) -> None:
        with self._flushing:
            self._counters.flush()
            self.checkpoints.flush()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join(timeout=2)

    def _loop(self) -> None:
        while not self._stopped.wait(_FLUSH_EVERY):
            try:
                self.flush()
                self._sample_if_due()
                self._tidy_if_due()
            except GaplessError:  # the store is out of reach, which the passes report; our notes can wait
                continue
            except Exception:
                log.exception("Cannot write this worker's notes.")
        with suppress(GaplessError):
            self.flush()

    def _sample_if_due(self) -> None:
        if time.monotonic() < self._no_sample_before:
            return
        began = time.thread_time()
        history.sample_if_due(self._store, self._config, self._sequencer.known_states(), self._sequencer.stale_tables())
        self._no_sample_before = time.monotonic() + min(_REST * (time.thread_time() - began), _LONGEST_REST)

    def _tidy_if_due(self) -> None:
        now = self._store.now()
        if self._tidied == now // HOUR:
            return
        self._tidied = now // HOUR
        # Rate counts are exact over all servers, so one worker alone is the first of each hour.
        if self._store.keys.count(f"tidying:{now // HOUR}").used == 1:
            tidy(self._store, self._config)


def tidy(store: Store, config: Config) -> None:
    counters.fold(store)
    checkpoints.forget_orphans(store, config)
    store.keys.forget(before=store.now() - DAY)
