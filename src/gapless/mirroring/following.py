"""Keeping a copy up to date until interrupted: by long poll where the server offers it, and within its rate limit."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from gapless.errors import GaplessError, TryAgainError
from gapless.mirroring.http import Request, Response
from gapless.mirroring.job import STALE_PAUSES, Agenda, Job
from gapless.mirroring.offers import Offer, by_feed
from gapless.mirroring.results import TableResult, raise_failures

_POLL_SECONDS = 5.0  # between rounds where there is no long poll, and after a failure
_RETRY_SECONDS = 30  # before a table that failed or was stale is tried again, if others are doing well
_ASK_AGAIN_SECONDS = 300  # between looks for new tables
_LONG_POLL_SECONDS = 50  # under the minute at which many proxies give up
_BUSY_PAUSE = 0.2  # lets a burst of changes gather, and gives others a turn at a DuckDB file
_IDLE_PAUSE = 1.0  # in case something on the way cuts long polls short

Polls = dict[str, Future[Response]]  # the long polls under way, by their request's identity


def follow(job: Job) -> Iterator[list[TableResult] | TryAgainError]:
    """Yield each round's results, or the outage that prevented it. Raises when no table can make progress."""
    polls: Polls = {}
    agenda = job.agenda()  # at the start, a wrong URL or a second mirror is not worth waiting out
    while True:
        yield from _rounds(job, agenda, polls)
        while True:
            try:
                agenda = job.agenda()
                break
            except TryAgainError as outage:
                job.destination.release()
                yield outage
                time.sleep(_POLL_SECONDS)


def _rounds(job: Job, agenda: Agenda, polls: Polls) -> Iterator[list[TableResult]]:
    """Follow these tables until it is time to ask the server again what it offers."""
    ask_again_at = time.monotonic() + _ASK_AGAIN_SECONDS
    due = healthy = agenda.offers
    results = _round(job, agenda)
    _raise_if_hopeless(results)
    while True:
        yield results
        requests = len(by_feed(due))
        if troubled := {result.name for result in results if result.error or result.status == "pending"}:
            if job.keeps_together(agenda.offers) and any(result.error for result in results):
                healthy = []
            healthy = [offer for offer in healthy if offer.name not in troubled]  # until the next agenda, made early
            requests += len(STALE_PAUSES) + 3  # the new tries, the two halves of the group, and that agenda
            ask_again_at = min(ask_again_at, time.monotonic() + (_RETRY_SECONDS if healthy else _POLL_SECONDS))
        busy = any(result.has_news for result in results)
        pause = max(requests * job.http.seconds_per_request(), _BUSY_PAUSE if busy else _IDLE_PAUSE)
        due = _await_changes(job, healthy, polls, pause, ask_again_at)
        if not due:
            return
        results = _round(job, Agenda(due, [], agenda.named))


def _round(job: Job, agenda: Agenda) -> list[TableResult]:
    results = job.run(agenda)
    job.destination.release()
    return results


def _raise_if_hopeless(results: list[TableResult]) -> None:
    """Stop if a table that the user named is gone, or if every table has a fault that waiting will not mend."""
    raise_failures(result for result in results if result.status == "gone")
    offered = [result for result in results if result.status != "gone"]
    if all(result.error and not isinstance(result.error, TryAgainError) for result in offered):
        raise_failures(offered)


def _await_changes(job: Job, offers: list[Offer], polls: Polls, pause: float, until: float) -> list[Offer]:
    """The offers worth a run, or none at `until`. A long poll's reply becomes the first page of its run."""
    http, groups = job.http, by_feed(offers)
    requests: dict[str, Request] = {}
    request_of: dict[str, str] = {}  # each table's
    for group in groups:
        checkpoints = {offer.name_in_feed: job.books.records[offer.name].checkpoint for offer in group}
        if request := group[0].feed.long_poll(checkpoints, http.now()):
            requests[request.identity] = request
            request_of |= {offer.name: request.identity for offer in group}
    if not requests or len(request_of) < len(offers):
        time.sleep(max(_POLL_SECONDS, pause, len(groups) * http.seconds_per_request()))
        return offers if time.monotonic() < until else []

    time.sleep(pause)
    if (left := until - time.monotonic()) <= 0:
        return []
    for outdated in polls.keys() - requests.keys():
        del polls[outdated]
    seconds = min(math.ceil(left), _LONG_POLL_SECONDS)  # so that no request is still held when the next agenda is made
    for asked in requests.keys() - polls.keys():
        polls[asked] = http.start(requests[asked], wait=seconds)
    wait(polls.values(), return_when=FIRST_COMPLETED)
    answered = {asked for asked, poll in polls.items() if poll.done()}
    for asked in answered:
        try:
            http.in_hand[asked] = polls.pop(asked).result()
        except GaplessError:  # the run will meet the same fault, and knows what to do about it
            time.sleep(_POLL_SECONDS / len(answered))
    return [offer for offer in offers if request_of[offer.name] in answered]
