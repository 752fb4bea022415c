"""Reading the rows of a stretch of time from a list that changes meanwhile, and knowing that none was skipped.

A row is skipped when one before it leaves the list between two pages. There are three ways to rule that out:

- The list has one page.
- The window has settled, so it can only lose rows. A row then only moves forward, and pages that are read from the
  last to the first cannot miss it. If they cannot be read so, a count that stays the same shows that none left.
- A second look finds the same rows on the same pages.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

from gapless.errors import GaplessError
from gapless.mirroring.feeds.described.answers import Answer
from gapless.mirroring.feeds.described.endpoint import Step
from gapless.mirroring.feeds.described.entries import Key
from gapless.mirroring.feeds.described.listing import Listing, ended_short
from gapless.mirroring.feeds.described.model import Since
from gapless.mirroring.feeds.described.places import Fields, value_of


class Timeline:
    """A list that is asked by time. Servers differ on whether they include either end, so callers leave a margin."""

    def __init__(self, listing: Listing, since: Since) -> None:
        self.listing, self.since = listing, since
        self.per_second = 1000 if since.format == "milliseconds" else 1

    def step(self, low: int | None, high: int | None) -> Step:
        step = Step()
        for name, second in ((self.since.param, low), (self.since.until, high)):
            if name and second is not None:
                as_text = f"{datetime.fromtimestamp(second, UTC):%Y-%m-%dT%H:%M:%SZ}"
                step = step.plus(name, as_text if self.since.format == "iso" else second * self.per_second)
        return step

    def ask(self, low: int | None, high: int | None, skipped: int = 0) -> Answer:
        """One page. A row from after `high` may have been edited as the page was made, but then it does not stay."""
        step = self.step(low, high)
        answer = self.listing.ask(step, skipped)
        if high is not None and (late := self._later_than(high, answer)):
            answer = self.listing.ask(step, skipped)
            if late & self._later_than(high, answer):
                hint = "Check `until` and `format` in `since`, or leave `until` out."
                raise answer.error(f"has rows from after the time in {self.since.until!r}", hint)
        return answer

    def _later_than(self, high: int, answer: Answer) -> set[tuple[Key, float]]:
        return {(key, time) for key, time in self.times(answer) if time >= high + 1}

    def times(self, answer: Answer) -> list[tuple[Key, float]]:
        entries = self.listing.endpoint.entries
        return [(entries.key(entry), self._time(entry)) for entry in entries.live(answer)]

    def _time(self, entry: Fields) -> float:
        field, format_ = self.since.field, self.since.format
        value = value_of(self.listing.endpoint.entries.field("since.field", field, entry))
        if isinstance(value, int | Decimal) and (seconds := float(value) / self.per_second) < 1e11:
            return seconds
        if isinstance(value, str):
            with suppress(ValueError, OverflowError):
                moment = datetime.fromisoformat(value)
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        hint = f"`since.field` needs ISO 8601 or a number in every row, and `format` is {format_!r}."
        raise GaplessError(
            f"A row has {'null' if value is None else repr(str(value)[:40])} for its time {field!r}.", hint
        )

    def is_only_page(self, first: Answer) -> bool:
        return self.listing.next_page(Step(), first, len(first.entries)) is None


class Window:
    """Iterate over its answers. It `is_complete` afterwards if they had every row that stayed in it all along."""

    def __init__(self, timeline: Timeline, low: int | None, high: int | None, first: Answer | None = None) -> None:
        self._timeline, self._listing, self._low, self._high, self._first = timeline, timeline.listing, low, high, first
        self.is_complete = False
        self.unread: tuple[int, int] | None = None  # how to go on from the latest answer, in another process

    def __iter__(self) -> Iterator[Answer]:
        first = self._first or self._ask(0)
        if self._high is not None and self._listing.table.pages.counter and not self._timeline.is_only_page(first):
            return self._from_the_end(first)
        return self._from_the_start(first)

    def _ask(self, skipped: int) -> Answer:
        return self._timeline.ask(self._low, self._high, skipped)

    def _from_the_end(self, first: Answer) -> Iterator[Answer]:
        size = max(len(first.entries), 1)  # the server may give fewer than were asked for
        stride = 1 if self._listing.table.pages.number else size
        last = self._last_page(first, stride) if first.total is None else (first.total - 1) // size
        received = 0
        for answer in self.backwards(max(last, 0) * stride, stride, first.total):
            received += len(answer.entries)
            yield answer
        if self.is_complete and received < (answer.total or 0):
            raise ended_short(answer, received, answer.total or 0)

    def backwards(self, skipped: int, stride: int, total: int | None = None) -> Iterator[Answer]:
        later, has_grown = None, False
        for position in range(skipped, -1, -stride):
            answer = self._ask(position)
            if later:
                self._refuse_repeat(later, answer, position + stride, position)
            has_grown |= (answer.total or 0) > (total if total is not None else math.inf)  # by a late commit
            later, total, self.unread = answer, answer.total, (position - stride, stride)
            yield answer
        self.is_complete = not has_grown

    def _last_page(self, first: Answer, stride: int) -> int:
        """Found by doubling, then halving. It may be too high by the time that it is used, but never too low."""
        full, empty = 0, None
        while empty is None or empty - full > 1:
            page = full * 2 + 1 if empty is None else (full + empty) // 2
            answer = self._ask(page * stride)
            self._refuse_repeat(first, answer, 0, page * stride)
            full, empty = (page, empty) if answer.entries else (full, page)
            if answer.entries and answer.has_more is False:
                break
        return full

    def _refuse_repeat(self, one: Answer, other: Answer, *positions: int) -> None:
        step = self._timeline.step(self._low, self._high)
        self._listing.refuse_repeat(one, other, *(self._listing.at(step, position) for position in positions))

    def _from_the_start(self, first: Answer) -> Iterator[Answer]:
        step, received, pages = self._timeline.step(self._low, self._high), 0, []
        for answer, _ in self._listing.walk(step, first):
            received += len(answer.entries)
            pages.append(self._digest(answer))
            yield answer
        pages.pop()  # no row is skipped on account of one on the last page
        promised = min(first.total or 0, answer.total or 0)
        lost_none = self._high is not None and first.total == answer.total == received
        if pages and not lost_none:
            again = (self._digest(answer) for answer, _ in self._listing.walk(step))
            if not all(digest == next(again, None) for digest in pages):
                return
        if received < promised:
            raise ended_short(answer, received, promised)
        self.is_complete = True

    def _digest(self, answer: Answer) -> int:
        times = self._timeline.times(answer)
        return hash(tuple(times)) if len(times) == len(answer.entries) else answer.fingerprint
