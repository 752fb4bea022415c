"""Bringing a group of tables up to date in one commit: pages in, transactions out."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice

from gapless.db.merge import Changes
from gapless.errors import GaplessError, TryAgainError
from gapless.mirroring.applying import apply
from gapless.mirroring.bookkeeping import Record, write_records
from gapless.mirroring.changelog import Changelog
from gapless.mirroring.channels import Channel, Delivery, channels_for
from gapless.mirroring.copies import Copy
from gapless.mirroring.destinations.base import Destination, TooManyTables
from gapless.mirroring.incoming import Bookmark, Incoming, Run
from gapless.mirroring.paging import Pager
from gapless.mirroring.replacing import Replacing, check_whole_read
from gapless.mirroring.results import TableResult
from gapless.mirroring.resuming import Unfinished
from gapless.mirroring.staging import new_table_stage, temporary_stage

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
        destination: Destination,
        pager: Pager,
        copies: Sequence[Copy],
        results: Mapping[str, TableResult],
        progress: Progress,
        replacing: Replacing,
    ) -> None:
        self._replacing = replacing
        self._destination, self._pager, self._results, self._progress = destination, pager, results, progress
        self._tables = {copy.name: self._incoming(copy) for copy in copies}
        self._channels = channels_for([copy.feed for copy in copies])
        self._runs = deque(Run(pager, channel, self._tables) for channel in self._channels)  # the first is under way
        self._unfinished = Unfinished(destination)
        self._next_save = 0.0
        self._working_on: str | None = None  # the table to blame for an error in the destination

    def _incoming(self, copy: Copy) -> Incoming:
        return Incoming(copy, (new_table_stage if copy.is_new else temporary_stage)(self._destination))

    def run(self, *, accept_stale: bool = False) -> None:
        try:
            self._resume()
            pages = self._pages(accept_stale)
            for first in pages:  # a transaction starts only once there is something to write
                self._write(chain([first], pages))
        except GaplessError as error:
            # A busy destination is no one table's fault, and to go on without one would break the instant.
            culprit = None if isinstance(error, TryAgainError | TooManyTables) else self._working_on
            raise FailedTables([culprit] if culprit else list(self._tables), error) from None

    def _resume(self) -> None:
        """Finish the run that was interrupted. The usual runs come after it, and catch up before the commit."""
        if not any(table.copy.is_new for table in self._tables.values()):
            return
        with self._destination.transaction():
            bookmark = self._unfinished.restore(self._tables)
        for channel in self._channels:
            if bookmark and any(self._tables[name].receiving for name in channel.names):
                self._runs.appendleft(Run(self._pager, channel, self._tables, bookmark))

    def _pages(self, accept_stale: bool) -> Iterator[Delivery]:
        while self._runs:
            try:
                yield from self._runs[0].pages(accept_stale=accept_stale)
            except GaplessError as error:
                raise FailedTables(self._runs[0].channel.names, error) from None
            self._runs.popleft()

    def _write(self, pages: Iterator[Delivery]) -> None:
        """One transaction. It ends when the tables are complete, or when it is time to save a first copy's progress."""
        applied = None
        with self._destination.transaction():
            for delivery in pages:
                self._take(delivery)
                if self._is_complete(delivery):
                    applied = self._apply()
                    break
                if bookmark := self._bookmark(delivery):
                    started = time.monotonic()
                    self._save(bookmark)
                    break
            else:
                raise GaplessError("The run ended without a checkpoint.")
        if applied is None:
            took = time.monotonic() - started
            self._next_save = started + took + min(took * _WORK_PER_SAVE, _MOST_SECONDS_UNSAVED)
        else:
            self._committed(applied)

    def _take(self, delivery: Delivery) -> None:
        run = self._runs[0]
        for name, part in delivery.parts.items():
            self._working_on = name
            self._tables[name].take(part)
            if part.rows:
                self._progress(name, run.received, run.total)
        self._working_on = None
        if not all(self._tables[name].receiving for name in delivery.parts):
            self._run_again(run.channel)

    def _run_again(self, channel: Channel) -> None:
        """A table that drops its rows needs another run. All of its channel takes part, to end at one instant."""
        if all(run.channel is not channel for run in islice(self._runs, 1, None)):
            self._runs.append(Run(self._pager, channel, self._tables))

    def _is_complete(self, delivery: Delivery) -> bool:
        return len(self._runs) == 1 and all(part.checkpoint for part in delivery.parts.values())

    def _bookmark(self, delivery: Delivery) -> Bookmark | None:
        """Where to go on from, if this is a good moment to save."""
        step = delivery.next
        if not (step and step.whole and time.monotonic() >= self._next_save):
            return None
        brought_new_rows = any(part.rows and self._tables[name].copy.is_new for name, part in delivery.parts.items())
        # Saving drops the other tables' temporary stages. A few changes are cheap to fetch again, but a rebuild is not.
        rebuilding = any(table.whole and not table.copy.is_new for table in self._tables.values())
        if brought_new_rows and not rebuilding:
            return Bookmark(step.request.params, step.draft, self._runs[0].received)
        return None

    def _save(self, bookmark: Bookmark) -> None:
        for channel in self._channels:
            for table in (self._tables[name] for name in channel.names if not self._tables[name].copy.is_new):
                if not table.stage.is_empty:
                    table.start_over()
                    self._run_again(channel)
                table.stage.drop()
        new_tables = {name: table for name, table in self._tables.items() if table.copy.is_new}
        self._unfinished.save(new_tables, self._runs[0].channel.names, bookmark)

    def _apply(self) -> dict[str, Changes]:
        changelog, applied, records = Changelog(self._destination), {}, {}
        for name, table in self._tables.items():
            self._working_on = name
            if table.whole and table.saw_rows:
                table.copy.check_filters(table.shape)
            applied[name] = apply(table.copy, table.stage, table.shape, changelog, whole=table.whole)
            if table.whole:
                check_whole_read(table.copy, applied[name], self._replacing)
            if (record := _record(table)) != table.copy.record:
                records[name] = record
        self._working_on = None
        write_records(self._destination, records)
        self._unfinished.finish()
        return applied

    def _committed(self, applied: Mapping[str, Changes]) -> None:
        for name, changes in applied.items():
            table, result = self._tables[name], self._results[name]
            if table.whole and not table.copy.always_comes_whole and result.status == "current":
                result.status = "created" if table.copy.is_new else "rebuilt"
            result.added += changes.added
            result.changed += changes.changed
            result.removed += changes.removed
            table.copy.committed(_record(table))
            # A position feed has a checkpoint on every page, so its run may go on.
            self._tables[name] = self._incoming(table.copy)
            self._tables[name].begin_run()


def _record(table: Incoming) -> Record:
    assert table.checkpoint is not None
    feed = table.copy.feed
    return Record(feed.recipe, feed.origin, table.copy.credential, table.shape, table.checkpoint, feed.numbered_from)
