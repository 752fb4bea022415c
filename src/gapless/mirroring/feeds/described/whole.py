"""A list that is read whole in every run, since its server cannot say what has changed.

Where pages go by position, a row is skipped if one before it goes meanwhile, and the copy would take it for deleted.
So unless the count has stood still, the list is read again until the same rows are on the same pages.
"""

import time
from collections.abc import Iterator
from urllib.parse import parse_qsl, urlsplit

from gapless.mirroring.feeds import Page
from gapless.mirroring.feeds.described.answers import Answer
from gapless.mirroring.feeds.described.endpoint import Step
from gapless.mirroring.feeds.described.listing import Listing, ended_short

_MOST_READS = 3


def read_whole(listing: Listing) -> Iterator[Page]:
    began, before, may_shift = time.time(), list[int](), False
    for _ in range(_MOST_READS):
        pages, totals, received = list[int](), set[int](), 0
        for number, (answer, following) in enumerate(listing.walk(Step())):
            totals |= {answer.total} if answer.total is not None else set()
            received += len(answer.entries)
            may_shift |= number == 0 and following is not None and _goes_by_position(listing, answer, following)
            pages.append(hash(tuple(listing.keys(answer))) if may_shift else 0)
            if pages[number:] != before[number : number + 1]:
                yield Page(total=answer.total)
                yield from listing.endpoint.entries.pages(answer)
        if not may_shift or totals == {received} or (before and pages[:-1] == before[:-1]):
            if received < (promised := min(totals, default=0)):
                raise ended_short(answer, received, promised)
            yield Page(exact_at=began)
            return
        before = pages


def _goes_by_position(listing: Listing, first: Answer, second: Step) -> bool:
    """A link does if it holds the second page's number or offset."""
    values = {value for _, value in parse_qsl(urlsplit(second.link or "").query)}
    return bool(listing.table.pages.counter or values & {"2", str(len(first.entries))})
