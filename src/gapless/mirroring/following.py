"""Keeping a copy up to date until interrupted: by long poll where the server offers it, and within its rate limit."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from gapless.errors import GaplessError, TryAgainError
from gapless.mirroring.channels import channels_for
from gapless.mirroring.client import Reply, Request
from gapless.mirroring.feeds import Feed, Recipe
from gapless.mirroring.job import STALE_PAUSES, Job, Plan
from gapless.mirroring.paging import identity, in_background
from gapless.mirroring.results import TableResult, raise_failures

_POLL_SECONDS = 5.0  # between rounds where there is no long poll, and after a failure
_RETRY_SECONDS = 30  # before a table that failed or was stale is tried again, if others are doing well
_REPLAN_SECONDS = 300  # between looks for new tables
_LONG_POLL_SECONDS = 50  # under the minute at which many proxies give up
_MOST_LONG_POLLS = 50
_BUSY_PAUSE = 0.2  # lets a burst of changes gather, and gives others a turn at a DuckDB file
_IDLE_PAUSE = 1.0  # in case something on the way cuts long polls short

Polls = dict[str, Future[Reply]]  # the long polls under way, by their request's identity


def follow(job: Job, recipe: Recipe, tables: Sequence[str]) -> Iterator[list[TableResult] | TryAgainError]:
    """Yield each round's results, or the outage that prevented it. Raises when no table can make progress."""
    polls: Polls = {}
    plan = job.plan(recipe, tables)  # at the start, a wrong URL or a second mirror is not worth waiting out
    while True:
        yield from _rounds(job, plan, polls)
        while True:
            try:
                plan = job.plan(recipe, tables)
                break
            except TryAgainError as outage:
                job.destination.release()
                yield outage
                time.sleep(_POLL_SECONDS)


def _rounds(job: Job, plan: Plan, polls: Polls) -> Iterator[list[TableResult]]:
    """Follow these tables until it is time to ask the server again what it offers."""
    client, replan_at = job.pager.client, time.monotonic() + _REPLAN_SECONDS
    due = healthy = plan.feeds
    results = _round(job, plan)
    _raise_if_hopeless(results)
    while True:
        yield results
        requests = len(channels_for(due))
        if troubled := {result.name for result in results if result.error or result.status == "pending"}:
            if job.keeps_together(plan.feeds) and any(result.error for result in results):
                healthy = []
            healthy = [feed for feed in healthy if feed.name not in troubled]  # until the next plan, which comes early
            requests += len(STALE_PAUSES) + 3  # the new tries, the two halves of the group, and that plan
            replan_at = min(replan_at, time.monotonic() + (_RETRY_SECONDS if healthy else _POLL_SECONDS))
        busy = any(result.added or result.changed or result.removed for result in results)
        pause = max(requests * client.seconds_per_request(), _BUSY_PAUSE if busy else _IDLE_PAUSE)
        due = _await_changes(job, healthy, polls, pause, replan_at)
        if not due:
            return
        results = _round(job, Plan(due, [], plan.named))


def _round(job: Job, plan: Plan) -> list[TableResult]:
    results = job.run(plan)
    job.destination.release()
    return results


def _raise_if_hopeless(results: list[TableResult]) -> None:
    """Stop if a table that the user named is gone, or if every table has a fault that waiting will not mend."""
    raise_failures(result for result in results if result.status == "gone")
    offered = [result for result in results if result.status != "gone"]
    if all(result.error and not isinstance(result.error, TryAgainError) for result in offered):
        raise_failures(offered)


def _await_changes(job: Job, feeds: list[Feed], polls: Polls, pause: float, until: float) -> list[Feed]:
    """The feeds worth a run, or none at `until`. A long poll's reply becomes the first page of its run."""
    client = job.pager.client
    checkpoints = {feed.name: job.records[feed.name].checkpoint for feed in feeds}
    requests: dict[str, Request] = {}
    request_of: dict[str, str] = {}  # each table's
    for channel in channels_for(feeds):
        request = channel.first(checkpoints, client.now()).request
        requests[asked := identity(request)] = request
        request_of |= dict.fromkeys(channel.names, asked)
    if not 0 < len(requests) <= _MOST_LONG_POLLS or not all(c.long_polls for c in checkpoints.values()):
        time.sleep(max(_POLL_SECONDS, pause, len(requests) * client.seconds_per_request()))
        return feeds if time.monotonic() < until else []

    time.sleep(pause)
    if (left := until - time.monotonic()) <= 0:
        return []
    for outdated in polls.keys() - requests.keys():
        del polls[outdated]
    seconds = min(math.ceil(left), _LONG_POLL_SECONDS)  # so that no request is still held when the next plan is made
    for asked in requests.keys() - polls.keys():
        polls[asked] = in_background(partial(client.send, requests[asked], wait=seconds))
    wait(polls.values(), return_when=FIRST_COMPLETED)
    answered = {asked for asked, poll in polls.items() if poll.done()}
    for asked in answered:
        try:
            job.pager.in_hand[asked] = polls.pop(asked).result()
        except GaplessError:  # the run will meet the same fault, and knows what to do about it
            time.sleep(_POLL_SECONDS / len(answered))
    return [feed for feed in feeds if request_of[feed.name] in answered]
