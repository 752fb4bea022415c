"""Bringing a group of tables up to date in one commit: pages in, transactions out."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice

from gapless.errors import GaplessError, TryAgainError
from gapless.mirroring.bookkeeping import Books
from gapless.mirroring.committing import Commit
from gapless.mirroring.copies import Copy
from gapless.mirroring.destinations.base import TooManyTables
from gapless.mirroring.http import Http
from gapless.mirroring.incoming import Incoming
from gapless.mirroring.offers import by_feed
from gapless.mirroring.replacing import Replacing
from gapless.mirroring.results import TableResult
from gapless.mirroring.resuming import Unfinished
from gapless.mirroring.running import Bookmark, Pages, Run
from gapless.mirroring.staging import stage_for

Progress = Callable[[str, int, int | None], None]  # a table, the run's rows received so far, and their total if known

# After saving a first copy's progress we work this many times as long as that took, so a slow disk saves less often.
_WORK_PER_SAVE = 10
_MOST_SECONDS_UNSAVED = 30


class FailedTables(Exception):
    """These tables failed, and the transfer was rolled back. The others may do better without them."""

    def __init__(self, names: Sequence[str], error: GaplessError) -> None:
        self.names, self.error = names, error


class Transfer:
    """One attempt. It counts into `results` as it commits, and raises FailedTables or StaleTables if it cannot."""

    def __init__(
        self,
        books: Books,
        http: Http,
        copies: Sequence[Copy],
        results: Mapping[str, TableResult],
        progress: Progress,
        replacing: Replacing,
    ) -> None:
        self._books, self._destination, self._http, self._results = books, books.destination, http, results
        self._progress, self._replacing = progress, replacing
        self._tables = {copy.name: Incoming(copy, stage_for(copy)) for copy in copies}
        self._groups = [[offer.name for offer in group] for group in by_feed([copy.offer for copy in copies])]
        self._runs = deque(map(self._new_run, self._groups))  # the first is under way
        self._unfinished = Unfinished(books)
        self._transaction, self._is_open = ExitStack(), False
        self._next_save = 0.0
        self._working_on: str | None = None  # the table to blame for an error in the destination

    def _new_run(self, names: Sequence[str], bookmark: Bookmark | None = None) -> Run:
        return Run(self._http, self._tables, names, self._begin, bookmark)

    def run(self, *, accept_stale: bool = False) -> None:
        try:
            with self._transaction:
                self._resume()
                while self._runs:
                    self._follow(self._runs[0], accept_stale)
                    self._runs.popleft()
                self._apply(is_last=True)
        except GaplessError as error:
            # A busy destination is no one table's fault, and to go on without one would break the instant.
            culprit = None if isinstance(error, TryAgainError | TooManyTables) else self._working_on
            raise FailedTables([culprit] if culprit else list(self._tables), error) from None

    def _begin(self) -> None:
        """A transaction starts only once there is something to write, and not while we wait for the first page."""
        if not self._is_open:
            self._transaction.enter_context(self._destination.transaction())
            self._is_open = True

    def _commit(self) -> None:
        self._is_open = False
        self._transaction.close()

    def _resume(self) -> None:
        """Finish the run that was interrupted. The usual runs come after it, and catch up before the commit."""
        if not any(table.copy.is_first for table in self._tables.values()):
            return
        with self._destination.transaction():
            bookmark = self._unfinished.restore(self._tables)
        if bookmark and (names := [name for name, table in self._tables.items() if table.receiving]):
            self._runs.appendleft(self._new_run(names, bookmark))

    def _follow(self, run: Run, accept_stale: bool) -> None:
        arriving = run.pages(accept_stale=accept_stale)
        while True:
            try:
                pages = next(arriving, None)
            except GaplessError as error:
                raise FailedTables(run.names, error) from None
            if pages is None:
                return
            self._take(run, pages)
            if self._may_commit(pages):
                self._apply(is_last=False)
            elif bookmark := self._bookmark(run, pages):
                self._save(run, bookmark)

    def _take(self, run: Run, pages: Pages) -> None:
        for name, page in pages.items():
            if page.rows or page.deleted:
                self._begin()
            self._working_on = name
            self._tables[name].take(page)
            self._working_on = None
            if page.rows:
                self._progress(name, run.received, run.total)
            if not self._tables[name].receiving:
                self._run_again(name)

    def _run_again(self, name: str) -> None:
        """A table that drops its rows needs another run. All that share its feed take part, to end at one instant."""
        if all(name not in run.names for run in islice(self._runs, 1, None)):
            self._runs.append(self._new_run(next(names for names in self._groups if name in names)))

    def _may_commit(self, pages: Pages) -> bool:
        """A table that is copied alone keeps its changes at each checkpoint. A read of every row must end first."""
        if len(self._tables) > 1 or len(self._runs) > 1:
            return False
        [(name, table)] = self._tables.items()
        return pages[name].checkpoint is not None and not table.whole and not table.stage.is_empty

    def _bookmark(self, run: Run, pages: Pages) -> Bookmark | None:
        """Where to go on from, if this is a good moment to save."""
        # Saving drops the other tables' temporary stages. A few changes are cheap to fetch again, but a rebuild is not.
        rebuilding = any(table.whole and not table.copy.is_first for table in self._tables.values())
        if rebuilding or time.monotonic() < self._next_save:
            return None
        for name, page in pages.items():
            # A checkpoint will do only for a table that is alone, since a bookmark is for all that share the feed.
            place = page.checkpoint if page.bookmark is None and len(self._tables) == 1 else page.bookmark
            if place is not None and page.rows and self._tables[name].copy.is_first and name in run.whole:
                return Bookmark(place, run.received)
        return None

    def _save(self, run: Run, bookmark: Bookmark) -> None:
        started = time.monotonic()
        for name, table in self._tables.items():
            if not table.copy.is_first:
                if not table.stage.is_empty:
                    table.start_over()
                    self._run_again(name)
                table.stage.drop()
        first_copies = {name: table for name, table in self._tables.items() if table.copy.is_first}
        self._unfinished.save(first_copies, run.names, bookmark)
        self._commit()
        took = time.monotonic() - started
        self._next_save = started + took + min(took * _WORK_PER_SAVE, _MOST_SECONDS_UNSAVED)

    def _apply(self, *, is_last: bool) -> None:
        """Move the stages into their tables, and commit."""
        self._begin()
        commit = Commit(self._books, self._tables, self._results)
        for name in self._tables:
            self._working_on = name
            commit.write_rows(name, self._replacing)
        self._working_on = None
        commit.write_notes(is_last=is_last)
        self._unfinished.finish()
        self._commit()
        commit.report()
        for name, table in self._tables.items():
            self._tables[name] = Incoming(table.copy, stage_for(table.copy))
            self._tables[name].receiving = True  # its run may go on
