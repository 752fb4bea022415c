"""Keeps a worker serving under the settings in force, and lets it sleep while nobody needs it.

Both come to the same: the whole service is closed, and later another is opened. Requests wait in between.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress

from gapless.api.request.pipeline import Pipeline
from gapless.api.request.routes import Routes
from gapless.api.request.service import Opening, Service
from gapless.config import Config
from gapless.config.shared import Adopted, Shared, adopt
from gapless.config.spec import Spec
from gapless.errors import ConfigError, GaplessError
from gapless.sequencer import Sequencer
from gapless.sequencer.roll import LOOK, Roll
from gapless.sequencer.scheduling.requests import Request
from gapless.sequencer.starting import CaptureRemover, install_capture
from gapless.site import Site

log = logging.getLogger("gapless")

_DRAIN = 5.0  # seconds that the requests under way have, before their service is closed
_BRIEFLY = 0.5  # seconds for which all requests may be held up for the sake of a round


class Keeper:
    def __init__(self, config: Config, open_site: Callable[[], Site]) -> None:
        self.config = config  # as it was last in force
        self.routes = Routes(config, {})
        self.pipeline: Pipeline | None = None
        self.is_asleep = False
        self._own, self._shared = config, Shared.of(config)
        self._open_site = open_site
        self._stopped = threading.Event()

        # One thread makes all changes, and has these to itself.
        self._changes = ThreadPoolExecutor(1, "gapless keeper")
        self._site: Site | None = None  # under our own settings. Its store outlasts the services.
        self._roll: Roll | None = None
        self._remover: CaptureRemover | None = None
        self._digest = ""  # of the settings that were last opened
        self._last_served: dict[str, Spec] = {}
        self._was_healthy = self._is_waking = False
        self._failure: str | None = None

        self._guard = threading.Lock()  # for these, and for taking the pipeline away
        self._next_change: Future[None] | None = None
        self._borrowers = self._requests = 0
        self._needed_at = time.monotonic()

    @contextmanager
    def staying_awake(self) -> Iterator[None]:
        with self._guard:
            self._requests += 1
        try:
            yield
        finally:
            with self._guard:
                self._requests, self._needed_at = self._requests - 1, time.monotonic()

    async def current(self, *, in_doubt: bool = False) -> Pipeline | None:
        """The pipeline, once it is known that its settings are in force. None if there can be none at present."""
        asked = time.monotonic()
        if (in_doubt or not self._is_current(asked)) and not self._stopped.is_set():
            await asyncio.shield(asyncio.wrap_future(self._ask_for_change()))
        return self.pipeline if self._is_current(asked) else None

    def _is_current(self, ticks: float) -> bool:
        roll = self._roll
        return bool(self.pipeline and roll and roll.is_known_at(ticks) and roll.in_force == self._digest)

    @contextmanager
    def borrowing(self, pipeline: Pipeline) -> Iterator[bool]:
        """Keeps it open. Gives False if it is too late for that."""
        with self._guard:
            self._borrowers += (is_lent := pipeline is self.pipeline)
        try:
            yield is_lent
        finally:
            with self._guard:
                self._borrowers -= is_lent

    def _ask_for_change(self) -> "Future[None]":
        """Whoever asks before it begins shares it."""
        with self._guard:
            self._next_change = self._next_change or self._changes.submit(self._change)
            return self._next_change

    def _watch(self, roll: Roll, remover: CaptureRemover) -> None:
        while not self._stopped.wait(LOOK):
            with suppress(GaplessError):  # the store is out of reach, which the passes report
                roll.look()
            is_due = not self._is_current(time.monotonic()) or self._is_idle() or remover.is_due
            if is_due and not self.is_asleep:
                with suppress(RuntimeError):  # the process is ending
                    self._ask_for_change()

    def _change(self) -> None:
        with self._guard:
            self._next_change = None
        try:
            if not (self._stopped.is_set() or self._sleep_if_idle()):
                self._serve()
            self._failure = None
        except Exception as error:
            if self._failure != str(error):
                log.error("Cannot serve: %s", error, exc_info=not isinstance(error, GaplessError))
            self._failure = str(error)

    def _serve(self) -> None:
        self._is_waking |= self.is_asleep
        self.is_asleep = False
        site = self._site = self._site or self._open_site()
        if not (self._roll and self._remover):
            self._roll = Roll(site.store, self._shared)
            self._remover = CaptureRemover(self._roll)
            threading.Thread(target=self._watch, args=[self._roll, self._remover], daemon=True).start()
        roll, remover = self._roll, self._remover
        if not roll.is_present:
            roll.join()
        digest = roll.read()
        if digest != self._digest:
            self._close_service()
        if not self.pipeline:
            config, lacks_secret = self._adopt(roll, digest)
            sequencer = Sequencer(site.under(config), is_in_force=lambda: roll.read() == digest)
            self._open_service(sequencer, digest, remover, Opening(self._was_healthy, self._is_waking, lacks_secret))
            self._is_waking = False
        if self.pipeline and remover.is_due:
            remover.remove(self.pipeline.service.site)

    def _open_service(self, sequencer: Sequencer, digest: str, remover: CaptureRemover, opening: Opening) -> None:
        site = sequencer.site
        with ExitStack() as on_failure:
            on_failure.callback(sequencer.close)
            sequencer.note_start()
            if digest != self._digest:
                remover.note_stored(site)
                install_capture(site)
            routes = Routes(site.config, self._last_served)
            service = on_failure.enter_context(closing(Service(sequencer, routes.tables, opening)))
            pipeline = Pipeline(service, routes)
            on_failure.pop_all()
        if digest not in (self._digest, self._shared.digest):
            log.info("Another server has newer settings. This one answers by those, for as long as that one lives.")
        elif self._digest not in ("", digest):
            log.info("No server with newer settings is left, so this one's own are in force.")
        sequencer.start()
        # A run's later pages wait for no round, so before the first they would all be called stale.
        sequencer.scheduler.ask(first := Request(frozenset(sequencer.passes), move_horizons=False))
        wait([first.done], _BRIEFLY)
        self.config, self.routes, self._digest, self.pipeline = site.config, routes, digest, pipeline

    def _adopt(self, roll: Roll, digest: str) -> Adopted:
        if digest == self._shared.digest:
            return Adopted(self._own)
        try:
            return adopt(self._own, roll.settings(digest), digest)
        except ConfigError as error:
            problem = f"Another server has newer settings, which this one cannot follow. {error.message}"
            raise ConfigError(problem, hint="Replace this server with one like that.") from None

    def _close_service(self) -> None:
        with self._guard:
            pipeline, self.pipeline = self.pipeline, None
        if not pipeline:
            return
        service = pipeline.service
        pipeline.long_polls.release()
        self._wait_for_borrowers(_BRIEFLY)
        self._was_healthy, self._last_served = service.has_started, service.last_served()
        service.sequencer.scheduler.stop()  # some may be waiting for a pass that only the next settings can make
        self._wait_for_borrowers(_DRAIN)
        service.close()

    def _wait_for_borrowers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._borrowers and time.monotonic() < deadline and not self._stopped.is_set():
            time.sleep(0.01)

    def _is_idle(self) -> bool:
        limit = self._own.idle_after
        return bool(limit and not self._requests and time.monotonic() - self._needed_at >= limit)

    def _sleep_if_idle(self) -> bool:
        """Returns whether it is asleep."""
        if self.is_asleep:
            return not self._requests
        if not (self._is_idle() and self._is_current(time.monotonic())):
            return False
        assert self.pipeline and self._roll
        if self.pipeline.service.has_duties():
            self._needed_at = time.monotonic()
            return False
        self._roll.sleep()
        self.is_asleep = True
        self._close_service()
        return not self._requests

    async def close(self) -> None:
        self._stopped.set()
        if self.pipeline:
            self.pipeline.long_polls.close()
        await asyncio.wrap_future(self._changes.submit(self._leave))
        self._changes.shutdown(wait=False)

    def _leave(self) -> None:
        self._close_service()
        if self._roll:
            self._roll.leave()
        if self._site:
            self._site.close()
