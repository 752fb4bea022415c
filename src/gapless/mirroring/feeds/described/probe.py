"""`--probe`: a few requests that show whether the server heeds what a description says. Many ignore a misspelt name."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Literal, NamedTuple

from gapless.errors import ConfigError, GaplessError, TryAgainError, nearest
from gapless.mirroring.feeds import Restart
from gapless.mirroring.feeds.described.answers import Answer
from gapless.mirroring.feeds.described.by_token import first_step, step_with_token
from gapless.mirroring.feeds.described.endpoint import Step
from gapless.mirroring.feeds.described.feed import DescribedFeed
from gapless.mirroring.feeds.described.listing import Listing
from gapless.mirroring.feeds.described.model import Since
from gapless.mirroring.feeds.described.reading import Described
from gapless.mirroring.feeds.described.windows import Timeline
from gapless.mirroring.http import Http


class Finding(NamedTuple):
    setting: str
    verdict: Literal["works", "is ignored", "is wrong", "was not tried"]
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.verdict in ("is ignored", "is wrong")

    def __str__(self) -> str:
        return f"{self.setting} {self.verdict}{f': {self.detail}' if self.detail else ''}"


def probe(described: Described, tables: Sequence[str] = ()) -> Iterator[tuple[str, Finding]]:
    for name in tables:
        if name not in described.feeds:
            raise ConfigError(f"The description has no table {name!r}.", nearest(name, described.feeds))
    with closing(Http(described.url, headers=described.headers)) as http:
        for name in tables or described.feeds:
            try:
                for finding in _probe_table(described.feeds[name], http):
                    yield name, finding
            except TryAgainError:
                raise
            except (GaplessError, Restart) as error:
                yield name, Finding("the description", "is wrong", str(error))


def _probe_table(feed: DescribedFeed, http: Http) -> Iterator[Finding]:
    endpoint, table = feed.endpoint, feed.endpoint.table
    endpoint.prepare(http)
    listing, step = Listing(endpoint, http, knows_rows=False), first_step(table.token)
    first = listing.ask(step)
    endpoint.entries.pages(first)
    if feed.identity(http):
        yield Finding("identity", "works")
    if not first.entries:
        yield Finding("the description", "was not tried", "the first page has no rows")
        return
    yield Finding("rows", "works", f"the first page has {len(first.entries):,}")
    next_page = listing.next_page(listing.at(step, 0), first, len(first.entries))
    yield _probe_pages(listing, first, next_page)
    if table.token:
        yield _probe_token(listing, first, next_page)
    if table.since:
        yield from _probe_since(Timeline(listing, table.since), table.since, first)
    elif first.total is not None:
        yield _probe_total(first, [])


def _probe_pages(listing: Listing, first: Answer, next_page: Step | None) -> Finding:
    pages = listing.table.pages
    setting = f"pages ({pages.counter or pages.param or pages.place or 'the Link header'})"
    if next_page is None:
        if (first.total or 0) > len(first.entries) and not first.has_more:
            return Finding(setting, "is wrong", f"there are {first.total:,} rows, and no next page")
        return Finding(setting, "was not tried", "the first page names no next one")
    second = listing.endpoint.ask(listing.http, next_page)
    if listing.keys(second) == listing.keys(first):
        return Finding(setting, "is ignored", "the second page is the same as the first")
    return Finding(setting, "works")


def _probe_token(listing: Listing, first: Answer, next_page: Step | None) -> Finding:
    token = listing.table.token
    assert token is not None
    setting = f"token ({token.param or token.place})"
    if next_page is None:
        first.require("token.from", token.place)
    if (step := step_with_token(listing.endpoint, first)) is None:
        return Finding(setting, "was not tried", "the first page gives none")
    if listing.keys(listing.ask(step)) == listing.keys(first):
        return Finding(setting, "is ignored", "the same rows come with it as without")
    return Finding(setting, "works")


def _probe_since(timeline: Timeline, since: Since, first: Answer) -> Iterator[Finding]:
    """Each filter is given a time that must leave out the whole first page."""
    if not (times := [time for _, time in timeline.times(first)]):
        yield Finding("since", "was not tried", "the first page has no live rows")
        return
    oldest, newest = math.floor(min(times)), math.ceil(max(times))
    trials = [("since", since.param, timeline.step(newest + 2, None), timeline.step(oldest - 2, None))]
    if since.until:
        trials.append(("until", since.until, timeline.step(None, oldest - 2), timeline.step(None, newest + 2)))
    narrowed = []
    for setting, param, excluding, including in trials:
        answer = timeline.listing.ask(excluding)
        if any(oldest <= time <= newest for _, time in timeline.times(answer)):
            yield Finding(f"{setting} ({param})", "is ignored", "rows come that it should leave out")
        elif not timeline.listing.ask(including).entries:
            yield Finding(f"{setting} ({param})", "is wrong", "it leaves out rows that should come. Check `format`")
        else:
            narrowed.append(answer)
            yield Finding(f"{setting} ({param})", "works")
    if first.total is not None:
        yield _probe_total(first, narrowed)


def _probe_total(first: Answer, narrowed: list[Answer]) -> Finding:
    total = first.total or 0
    if total < len(first.entries):
        return Finding("total", "is wrong", f"it is {total:,}, and the first page alone has more")
    if any((answer.total or 0) >= total for answer in narrowed):
        return Finding("total", "is wrong", "it ignores the filter, and counts rows that do not match")
    return Finding("total", "works", f"{total:,} in all")
