"""The thread that fills a journal from the stream, and opens another whenever that is lost."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from gapless.db.pool import Pool
from gapless.db.postgres import Connection, translating
from gapless.errors import GaplessError
from gapless.source.postgres.log import publication, relay
from gapless.source.postgres.log.journal import Journal
from gapless.source.postgres.log.stream import Feed, Stream

log = logging.getLogger("gapless")

_READ_WAIT = 0.2  # seconds, and so how long it takes to notice that it must stop
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0  # seconds between attempts
# Under a flood of commits, reading each as it comes would take a core. So reads are paced, after a few that are not.
_PACE, _BURST = 0.005, 0.05  # seconds


class Follower:
    """It runs from when it is made until it is closed. `wake` is called whenever the stream brings a change."""

    def __init__(self, url: str, others: Pool[Connection], wake: Callable[[], None]) -> None:
        self.journal: Journal | None = None  # while there is a stream
        self.has_tried = threading.Event()  # set once the first stream has opened, or failed to
        self._url = url
        self._others = others
        self._wake = wake
        self._failure: str | None = None  # the last that was logged
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gapless log", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        pause, take_over = 0.0, False
        while not self._stopped.wait(pause):
            began = time.monotonic()
            try:
                with translating("the source"):
                    feed = relay.shared(self._url, partial(Stream, self._url, self._others), take_over=take_over)
                    with closing(feed):
                        self._follow(feed)
            except Exception as error:
                take_over = isinstance(error, relay.FrozenHolderError)
                if not isinstance(error, relay.HolderGoneError):
                    self._report(error)
            is_new_trouble = time.monotonic() > began + _LONGEST_PAUSE
            pause = _FIRST_PAUSE if is_new_trouble else min(2 * pause + _FIRST_PAUSE, _LONGEST_PAUSE)

    def _report(self, error: Exception) -> None:
        self.has_tried.set()
        if self._failure != str(error) and not self._stopped.is_set():
            self._failure, is_a_bug = str(error), not isinstance(error, GaplessError)
            log.warning("Tables are scanned until the log can be read: %s", error, exc_info=is_a_bug)

    def _follow(self, feed: Feed) -> None:
        due = 0.0
        try:
            while not self._stopped.is_set():
                news = feed.read(_READ_WAIT)
                if news.server:
                    self.journal = self.journal or self._begin(news.server)
                    self.journal.add(news)
                    self.has_tried.set()
                if news.written:
                    self._wake()
                now = time.monotonic()
                due = max(due, now - _BURST) + _PACE
                if due > now:
                    time.sleep(due - now)
        finally:
            if self.journal:
                self.journal.close()
                self.journal = None
                self._wake()

    def _begin(self, server: str) -> Journal:
        """It keeps every published table at once, so that the next scan can be the last."""
        journal = Journal(server)
        with self._others.connection() as db:
            tables = publication.read(db, publication.listed(db)).values()
            journal.keep(
                {oid: one.identity for one in tables if one.identity for oid in one.leaves}, partial(new_xid, db)
            )
        if self._failure:
            self._failure = None
            log.info("The source's log can be read again.")
        return journal

    def close(self) -> None:
        self._stopped.set()
        self._thread.join(2)


def new_xid(db: Connection) -> int:
    [(xid,)] = db.execute("SELECT pg_current_xact_id()::text")
    return int(xid)
