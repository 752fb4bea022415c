"""The thread that runs one table's passes: in the background, and for requests that need the table fresh."""

import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from gapless.clock import SECOND
from gapless.config import Config
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.sequencer.passes import Passes, StoppedError
from gapless.source.interface import Source
from gapless.source.plan import MissingTableError
from gapless.store.interface import PassRunningError, Store

log = logging.getLogger("gapless")

PATIENCE = 2.0  # how long a request waits for a pass before it is answered from the last good state
_TICK, _EAGER_TICK = 1.0, 0.01  # between looks at the source: without and with long polls waiting
_QUIET = 30.0  # between passes over a source in which nothing is committed


class Follower:
    def __init__(self, config: Config, passes: Passes, source: Source, store: Store) -> None:
        self.passes = passes
        self.reported = False  # whether the table has been read in, or its fault is known
        self._source = source
        self._store = store
        self._poll = config.tables[passes.table].poll
        self._quiet = min(_QUIET, self._poll / 10) if self._poll else _QUIET
        self._prune_every = min(60.0, config.snapshot_ttl / 2)
        self._wake = threading.Condition()
        self._next: Future[None] | None = None
        self._rescan = False
        self._listeners = 0
        self._busy_since: float | None = None
        self._settled: tuple[object, int | None] | None = None  # the last good pass's pulse, and second if asked for
        self._passed_at = self._retry_at = self._prune_at = 0.0
        self._fault: str | None = None
        self._thread = threading.Thread(target=self._loop, name=f"gapless {passes.table}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._wake:
            self.passes.stopped = True
            self._wake.notify()

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def listen(self, more: int) -> None:
        """Count the long polls that wait on this table."""
        with self._wake:
            self._listeners += more
            if self._listeners == more:
                self._wake.notify()

    def request(self, *, rescan: bool = False) -> tuple[Future[None], float] | None:
        """A pass that starts after now, and how long to wait for it. None if there is no need to wait, or no use."""
        if not rescan and self._is_fresh():
            return None
        now = time.monotonic()
        with self._wake:
            self._rescan |= rescan
            running = None if self._busy_since is None else now - self._busy_since
            if (running or 0) > PATIENCE or self._retry_at > now + PATIENCE / 2 or self.passes.stopped:
                return None
            if not self._next:
                self._next = Future()
                self._next.set_running_or_notify_cancel()  # it is shared, so no one waiter may cancel it
                self._wake.notify()
            return self._next, PATIENCE + (max(0, self._retry_at - now) if running is None else PATIENCE - running)

    def _is_fresh(self) -> bool:
        try:
            return bool(self._source.local or self._poll) and self._settled == self._reading()
        except GaplessError:
            return False

    def _reading(self) -> tuple[object, int]:
        return None if self._poll else self._source.pulse(), self._store.now() // SECOND

    def _loop(self) -> None:
        rest = 0.0
        while not self.passes.stopped:
            with self._wake:
                if not self._next and not self.passes.stopped:
                    self._wake.wait(rest)
                while (pause := self._retry_at - time.monotonic()) > 0 and not self.passes.stopped:
                    self._wake.wait(pause)
                waiting, self._next = self._next, None
                rescan, self._rescan = self._rescan, False
                began = time.monotonic()
                self._busy_since = self._busy_since or began
            self._step(began, asked=waiting is not None, rescan=rescan)
            if waiting:
                waiting.set_result(None)
            more = self._prune()
            eager = self._listeners and not (self._fault or self._poll)
            rest = max(time.monotonic() - began, _EAGER_TICK if eager or more else min(_TICK, self._quiet))
            if self._busy_since:  # behind another worker's pass: no request waits for us until we have had our turn
                rest = _EAGER_TICK

    def _step(self, began: float, *, asked: bool, rescan: bool) -> None:
        try:
            self._pass(began, asked=asked, rescan=rescan)
        except StoppedError:
            return
        except PassRunningError:  # another worker's: we stay busy, so that requests do not each wait for it anew
            self._rescan |= rescan
            with suppress(GaplessError), self._store.read(self.passes.table) as view:
                self.reported |= view.state.spec == self.passes.spec_for(view.state) or bool(view.state.fault)
            return
        except Exception as error:  # whatever went wrong, the table keeps its last state and we try again
            transient = isinstance(error, TryAgainError)
            # An entry in the queue may be what fails, and a rescan reads none.
            self._rescan |= rescan or not transient
            # Requests do not wait out a long rest, so it is only for failures that may have cost a whole rescan.
            cheap = transient or isinstance(error, ConfigError | MissingTableError)
            self._retry_at = time.monotonic() + min(4 * (time.monotonic() - began), 0.9 if cheap else 300)
            self._settled = None
            if self._fault != str(error):
                self._fault = str(error)
                log.warning("Table %r: %s", self.passes.table, error, exc_info=not isinstance(error, GaplessError))
        self.reported = True
        self._busy_since = None

    def _pass(self, began: float, *, asked: bool, rescan: bool) -> None:
        try:
            pulse, second = self._reading()
        except GaplessError:  # the pass will meet the same failure, and note it in the store
            pulse, second = object(), 0
        unmoved = self._settled is not None and self._settled[0] == pulse and not rescan
        if unmoved and (self._settled == (pulse, second) if asked else began - self._passed_at < self._quiet):
            return
        state = self.passes.run(wait=PATIENCE, rescan=rescan, idle=SECOND if asked else int(_QUIET) * SECOND)
        if self._fault or not self.reported:
            log.info("Table %r is up to date, with %d rows.", self.passes.table, state.rows)
        self._settled, self._passed_at, self._fault = (pulse, second if asked else None), began, None

    def _prune(self) -> bool:
        if time.monotonic() < self._prune_at or self.passes.stopped:
            return False
        with suppress(GaplessError):  # the store is busy or out of reach, which the passes report
            if self.passes.prune():
                return True
        self._prune_at = time.monotonic() + self._prune_every
        return False
