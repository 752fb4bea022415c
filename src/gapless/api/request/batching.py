"""Group commit, for requests: those that need the same work in one turn of the event loop have it done once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

K = TypeVar("K")
A = TypeVar("A")
R = TypeVar("R")

_LARGEST = 32  # requests in a batch, so that none waits long for the others' share


class Batcher(Generic[K, A, R]):
    """`work` takes a subject and what each request asked, and gives each its result or its own failure.

    A batch's work begins after its last request has joined, so whatever it reads is as fresh as if each had read alone.
    """

    def __init__(self, work: Callable[[K, list[A]], Awaitable[Sequence[R | Exception]]]) -> None:
        self._work = work
        self._open: dict[K, dict[asyncio.Future[R], A]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # the loop itself holds them only weakly

    def join(self, subject: K, asked: A) -> asyncio.Future[R]:
        loop = asyncio.get_running_loop()
        members = self._open.get(subject)
        if members is None or len(members) == _LARGEST:
            members = self._open[subject] = {}
            self._tasks.add(task := loop.create_task(self._run(subject, members)))
            task.add_done_callback(self._tasks.remove)
        members[answer := loop.create_future()] = asked
        return answer

    async def _run(self, subject: K, members: dict[asyncio.Future[R], A]) -> None:
        if self._open.get(subject) is members:
            del self._open[subject]
        outcomes: Sequence[R | Exception]
        try:
            outcomes = await self._work(subject, list(members.values()))
        except asyncio.CancelledError:
            for answer in members:
                answer.cancel()
            raise
        except Exception as error:
            outcomes = [error] * len(members)
        for answer, outcome in zip(members, outcomes, strict=True):
            if answer.cancelled():
                continue
            if isinstance(outcome, Exception):
                answer.set_exception(outcome)
            else:
                answer.set_result(outcome)
