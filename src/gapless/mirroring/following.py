"""Keeping a copy up to date until interrupted: by long poll where the server offers it, and within its rate limit."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from gapless.errors import GaplessError, TryAgainError
from gapless.mirroring.client import Reply
from gapless.mirroring.feeds import Feed, Recipe
from gapless.mirroring.job import Job
from gapless.mirroring.paging import identity, in_background
from gapless.mirroring.results import TableResult, raise_failures

_POLL_SECONDS = 5.0  # between rounds where there is no long poll, and after a failure
_REPLAN_SECONDS = 300  # between looks for new tables
_LONG_POLL_SECONDS = 50  # under the minute at which many proxies give up
_MOST_LONG_POLLS = 50
_BUSY_PAUSE = 0.2  # lets a burst of changes gather, and gives others a turn at a DuckDB file
_IDLE_PAUSE = 1.0  # in case something on the way cuts long polls short


def follow(job: Job, recipe: Recipe, tables: Sequence[str]) -> Iterator[list[TableResult] | TryAgainError]:
    """Yield each round's results, or the outage that prevented it. Raises when no table can make progress."""
    polls: dict[str, Future[Reply]] = {}
    feeds, gone = job.plan(recipe, tables)  # at the start, a wrong URL or a second mirror is not worth waiting out
    while True:
        yield from _rounds(job, feeds, gone, polls)
        while True:
            try:
                feeds, gone = job.plan(recipe, tables)
                break
            except TryAgainError as outage:
                job.destination.release()
                yield outage
                time.sleep(_POLL_SECONDS)


def _rounds(
    job: Job, feeds: list[Feed], gone: list[str], polls: dict[str, Future[Reply]]
) -> Iterator[list[TableResult]]:
    """Follow these feeds until it is time to ask the server again what it offers."""
    replan_at = time.monotonic() + _REPLAN_SECONDS
    due, notices, healthy = feeds, [TableResult(name, "gone") for name in gone], {feed.name for feed in feeds}
    while True:
        results = [job.sync(feed) for feed in due]
        job.pager.known.clear()
        job.destination.release()
        if due is feeds and all(result.error and not isinstance(result.error, TryAgainError) for result in results):
            raise_failures(results)
        yield results + notices
        notices = []
        if troubled := {result.name for result in results if result.status in ("failed", "pending")}:
            healthy -= troubled  # they are tried again after the next plan, which comes early
            patience = 6 * _POLL_SECONDS if healthy else _POLL_SECONDS
            replan_at = min(replan_at, time.monotonic() + patience)
        busy = any(result.added or result.changed or result.removed for result in results)
        pause = max(len(due) * job.pager.client.seconds_per_request(), _BUSY_PAUSE if busy else _IDLE_PAUSE)
        due = _await_changes(job, [feed for feed in feeds if feed.name in healthy], polls, pause, replan_at)
        if not due:
            return


def _await_changes(
    job: Job, feeds: list[Feed], polls: dict[str, Future[Reply]], pause: float, until: float
) -> list[Feed]:
    """The feeds worth a run, or none at `until`. A long poll's reply becomes the first page of its run."""
    client, checkpoints = job.pager.client, [job.records[feed.name].checkpoint for feed in feeds]
    steps = [feed.style.first(checkpoint, client.now()) for feed, checkpoint in zip(feeds, checkpoints, strict=True)]
    asked = [identity(step.request) for step in steps]
    requests = dict(zip(asked, (step.request for step in steps), strict=True))
    if not 0 < len(requests) <= _MOST_LONG_POLLS or not all(checkpoint["vouched"] for checkpoint in checkpoints):
        time.sleep(max(_POLL_SECONDS, pause, len(requests) * client.seconds_per_request()))
        return feeds if time.monotonic() < until else []

    time.sleep(pause)
    for stale in polls.keys() - requests.keys():
        del polls[stale]
    for name in requests.keys() - polls.keys():
        polls[name] = in_background(partial(client.get, requests[name], wait=_LONG_POLL_SECONDS))
    if (patience := until - time.monotonic()) <= 0:
        return []
    wait(polls.values(), patience, FIRST_COMPLETED)
    answered = {name for name, poll in polls.items() if poll.done()}
    for name in answered:
        try:
            job.pager.known[name] = polls.pop(name).result()
        except GaplessError:  # the run will meet the same fault, and knows what to do about it
            time.sleep(_POLL_SECONDS / len(answered))
    return [feed for feed, name in zip(feeds, asked, strict=True) if name in answered]
