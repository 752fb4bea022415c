"""The one loop over a run's pages. It fetches the next page while the caller writes this one."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from gapless.errors import GaplessError
from gapless.mirroring.channels import Channel, Delivery
from gapless.mirroring.client import Client, Refusal, Reply, Request, shown
from gapless.mirroring.styles import Step

T = TypeVar("T")

MOST_EMPTY_PAGES = 1000
_TIME_TO_SEND = 0.001  # seconds


class RefusedStep(Exception):
    """The server refused a step of a run. The channel may know a remedy."""

    def __init__(self, step: Step, refusal: Refusal) -> None:
        self.step, self.refusal = step, refusal


def in_background(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread does not keep an interrupted process waiting for a slow server."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def identity(request: Request) -> str:
    return repr((request.url, sorted(request.params.items()), request.etag))


class Pager:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.in_hand: dict[str, Reply] = {}  # long polls' and shared replies, by their request's identity

    def fetch(self, step: Step) -> Reply:
        asked = identity(step.request)
        reply = self.in_hand.pop(asked, None) or self.client.send(step.request)
        if step.shared:
            self.in_hand[asked] = reply
        return reply

    def pages(self, channel: Channel, step: Step) -> Iterator[Delivery]:
        """Each page from `step` to the end of the run."""
        visited = {hash(identity(step.request))}
        arrival: Callable[[], Reply] = partial(self.fetch, step)
        empty_pages = 0
        while True:
            try:
                delivery = channel.read(step, arrival())
            except Refusal as refusal:
                self.in_hand.clear()
                raise RefusedStep(step, refusal) from None
            empty_pages = 0 if any(part.rows or part.deleted for part in delivery.parts.values()) else empty_pages + 1
            if empty_pages > MOST_EMPTY_PAGES:
                message = f"{shown(step.request.url)} sent more than {MOST_EMPTY_PAGES:,} empty pages in a row."
                raise GaplessError(message, hint="The fault is the server's.")
            if delivery.next:
                if (asked := hash(identity(delivery.next.request))) in visited:
                    raise GaplessError(
                        f"{shown(step.request.url)} gave the same cursor twice, so its pages would never end.",
                        hint="The fault is the server's.",
                    )
                visited.add(asked)
                arrival = in_background(partial(self.fetch, delivery.next)).result
                # Decoding a page holds the GIL for long stretches. Let the request go out first, so that the server
                # makes the next page meanwhile.
                time.sleep(_TIME_TO_SEND)
            yield delivery
            if not delivery.next:
                return
            step = delivery.next
