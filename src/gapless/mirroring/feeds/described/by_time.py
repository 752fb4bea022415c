"""A feed from a list that can only be asked what has changed since a time.

A change commits within `settle` of the time that it bears. So up to an *edge*, that long before the run began by the
server's clock, the list can gain no rows. Each run reads from the last edge on. It keeps the new edge as its *mark*
only if it has skipped nothing before it. The newer rows are copied too, and read again by the next run.
"""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from gapless.mirroring.feeds import Expired, Page
from gapless.mirroring.feeds.described.answers import Answer
from gapless.mirroring.feeds.described.counting import EVER, MOST_KEYS, Counts
from gapless.mirroring.feeds.described.endpoint import Checkpoint
from gapless.mirroring.feeds.described.entries import Key, comparable
from gapless.mirroring.feeds.described.listing import Listing
from gapless.mirroring.feeds.described.model import Since
from gapless.mirroring.feeds.described.windows import Timeline, Window
from gapless.mirroring.held import Held

_FEW_ROWS = 10


class TimeRun:
    def __init__(self, listing: Listing, since: Since, held: Held, start: Checkpoint) -> None:
        self._listing, self._since, self._held, self._state = listing, since, held, start
        self._timeline = Timeline(listing, since)
        self._copy = held.by_time(since.field, self._timeline.per_second)
        self._edge = 0
        self._recent: set[Key] = set()  # the keys that came with a time from the edge on, up to MOST_KEYS

    def pages(self) -> Iterator[Page]:
        if self._state.unread and self._state.mark:
            yield from self._finish_first_copy(self._state.mark, *self._state.unread)
            return
        table, is_whole = self._listing.table, self._held.checkpoint is None
        is_complete = yield from self._catch_up(is_whole)
        yield self._checkpoint()
        if not is_complete:
            return
        if table.total and not (is_whole or table.deleted_when or table.skip_when or self._held.is_filtered):
            is_exact = yield from self._remove_deleted()
        else:
            is_exact = is_whole or bool(table.deleted_when or table.deleted)
        yield self._checkpoint(exact_at=self._edge if is_exact else None)

    def _checkpoint(self, exact_at: int | None = None) -> Page:
        return Page(checkpoint=replace(self._state, knows_rows=self._listing.knows_rows), exact_at=exact_at)

    def _catch_up(self, is_whole: bool) -> Generator[Page, None, bool]:
        """Returns whether the mark could be moved to the edge."""
        low = None if self._state.mark is None else self._state.mark - 1
        first = self._timeline.ask(low, None)
        response = first.response
        began = response.asked_at if response.date is None else response.date - (time.time() - response.asked_at)
        self._edge = edge = math.floor(began - self._since.settle) - 1
        self._timeline.times(first)  # which refuses rows that have none, before a window can leave them out
        yield Page(total=first.total)
        if self._since.until is None or self._timeline.is_only_page(first):
            window = Window(self._timeline, low, None, first)
            yield from self._rows(window)
        else:
            window = Window(self._timeline, low if low is None else min(low, edge), edge)
            for answer in window:
                pages = list(self._rows([answer]))
                if is_whole and window.unread:
                    pages[-1].bookmark = replace(self._state, mark=edge, unread=window.unread)
                yield from pages
            yield from self._newest()
        if window.is_complete:
            self._state = replace(self._state, mark=edge)
        return window.is_complete

    def _finish_first_copy(self, edge: int, skipped: int, stride: int) -> Iterator[Page]:
        """A settled window only loses rows, however long ago we left off. The next run brings the newer ones."""
        window = Window(self._timeline, None, edge)
        for answer in window.backwards(skipped, stride):
            pages = self._listing.endpoint.entries.pages(answer)
            pages[-1].bookmark = replace(self._state, unread=window.unread)
            yield from pages
        self._state = replace(self._state, unread=None)
        yield self._checkpoint()

    def _newest(self) -> Generator[Page, None, bool]:
        """The rows from the edge on. Returns whether it skipped none."""
        low = self._edge - 1
        first: Answer | None = self._timeline.ask(low, None)
        windows = []
        if self._since.until and first and not self._timeline.is_only_page(first):
            # On a busy server a long list never holds still. All but its last seconds can gain only late commits.
            now = math.floor(self._listing.http.now()) - 1
            windows, low, first = [Window(self._timeline, low, max(now, low))], now - 1, None
        windows.append(Window(self._timeline, low, None, first))
        for window in windows:
            yield from self._rows(window)
        return all(window.is_complete for window in windows)

    def _rows(self, answers: Iterable[Answer]) -> Iterator[Page]:
        for answer in answers:
            if len(self._recent) < MOST_KEYS:
                self._recent.update(key for key, time in self._timeline.times(answer) if time >= self._edge)
            yield from self._listing.endpoint.entries.pages(answer)

    def _remove_deleted(self) -> Generator[Page, None, bool]:
        """Returns whether the counts then prove that the copy has just the server's rows, up to the edge."""
        held = self._copy.count(-EVER, EVER)
        if self._since.until is None:  # with no way to narrow it down
            total = self._timeline.ask(None, None).total or 0
            if held > total:
                raise Expired("Rows have been deleted.")
            # A new row could be hiding a deleted one in the count.
            known, self._recent = self._recent, set()
            return held == total and (yield from self._newest()) and self._recent <= known
        counts = Counts(self._timeline, self._copy, self._state.until_includes)
        surplus = counts.surplus(self._edge)
        if not held:  # so too at the end of a first copy that was resumed, whose rows are not yet committed
            return not surplus
        missing: dict[Key, Any] = {}
        if len(self._recent) < MOST_KEYS:
            missing |= self._held_keys(self._edge, EVER)
            for key in self._recent:
                missing.pop(key, None)
        for low, high in counts.uneven_stretches(self._edge, surplus):
            yield from self._compare(low, high, missing)
        self._state = replace(self._state, until_includes=counts.until_includes)
        if missing:  # a row that has left its time may only have been edited
            self._recent = set()
            if not (yield from self._newest()) or len(self._recent) >= MOST_KEYS:
                return False
            gone = [key for name, key in missing.items() if name not in self._recent]
            if len(gone) > held / 2 and held > _FEW_ROWS:
                raise Expired("Most rows seem to have been deleted.")  # a whole read is guarded against bad answers
            yield Page(deleted=gone)
        yield self._checkpoint()
        return not (surplus and counts.surplus(self._edge))

    def _compare(self, low: int | None, high: int, missing: dict[Key, Any]) -> Iterator[Page]:
        """Read a stretch again, and add the keys that only the copy has there to `missing`."""
        lacking = self._held_keys(-EVER if low is None else low, high)
        window = Window(self._timeline, None if low is None else low - 1, min(high + 1, self._edge))
        for answer in window:
            for key, _ in self._timeline.times(answer):
                lacking.pop(key, None)
            yield from self._rows([answer])
        if window.is_complete:
            missing |= lacking
        if len(missing) > MOST_KEYS:
            raise Expired("Many rows have been deleted.")

    def _held_keys(self, low: float, high: float) -> dict[Key, Any]:
        if self._copy.count(low, high) > MOST_KEYS:
            raise Expired("Too many rows share a time to compare their keys.")
        return {comparable(key): key for key in self._copy.keys(low, high)}
