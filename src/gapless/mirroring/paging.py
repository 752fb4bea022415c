"""The one loop over a run's pages. It fetches the next page while the caller writes this one."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from gapless.errors import GaplessError
from gapless.mirroring.client import Client, Refusal, Reply, Request, shown
from gapless.mirroring.styles import Checkpoint, Page, Step, Style

T = TypeVar("T")


class StartAgain(Exception):
    """Drop what the run has not committed, and start from `step`."""

    def __init__(self, step: Step, reason: str) -> None:
        self.step, self.reason = step, reason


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
        self.known: dict[str, Reply] = {}  # replies in hand, by their request's identity; cleared between rounds

    def fetch(self, step: Step) -> Reply:
        asked = identity(step.request)
        reply = self.known.pop(asked, None) or self.client.get(step.request)
        if step.shared:
            self.known[asked] = reply
        return reply

    def pages(self, style: Style, step: Step, checkpoint: Checkpoint | None) -> Iterator[tuple[Step, Page]]:
        """Each page from `step` to the end of the run. Raises StartAgain if the style knows a remedy."""
        visited = {hash(identity(step.request))}
        arrival: Callable[[], Reply] = partial(self.fetch, step)
        while True:
            try:
                page = style.read(step, arrival())
            except Refusal as refusal:
                if start := style.remedy(step, refusal, checkpoint, self.client.now()):
                    self.known.clear()
                    raise StartAgain(start, refusal.message) from None
                raise
            if page.next:
                if (asked := hash(identity(page.next.request))) in visited:
                    raise GaplessError(
                        f"{shown(step.request.url)} gave the same cursor twice, so its pages would never end.",
                        hint="The fault is the server's.",
                    )
                visited.add(asked)
                arrival = in_background(partial(self.fetch, page.next)).result
            yield step, page
            if not page.next:
                return
            step = page.next
