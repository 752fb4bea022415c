"""Counts requests. If the store will not take a count, as on a full disk, the request is still answered."""

import logging
import time
from contextlib import suppress
from functools import partial

from gapless.api.request.service import Service
from gapless.clock import HOUR
from gapless.errors import GaplessError, TryAgainError
from gapless.store.model import Usage

log = logging.getLogger("gapless")

_RETRY_AFTER = 1.0  # seconds between attempts to write, while they fail


class RateCounter:
    """While writes fail, each worker adds its own requests to the last stored count, and saves them afterwards."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._keys = service.store.keys
        self._unsaved: dict[str, int] = {}
        self._stored: dict[str, Usage] = {}  # for the subjects that have unsaved requests
        self._retry_at: float | None = None  # None while writes succeed

    async def count(self, subject: str, requests: int) -> Usage:
        if self._retry_at is None or self._retry_at <= time.monotonic():
            try:
                usage = await self._save(subject, requests)
            except GaplessError as error:
                if self._retry_at is None:
                    log.warning("%s Until that is mended, each worker counts requests by itself.", error)
                self._retry_at = time.monotonic() + _RETRY_AFTER
            else:
                self._retry_at = None
                if self._unsaved:  # one more with each request, so that none waits for them all
                    with suppress(GaplessError):
                        await self._save(next(iter(self._unsaved)), 0)
                return usage
        return await self._count_here(subject, requests)

    async def _save(self, subject: str, requests: int) -> Usage:
        earlier = self._unsaved.pop(subject, 0)
        try:
            usage = await self._write(subject, earlier + requests)
        except GaplessError:
            self._unsaved[subject] = self._unsaved.get(subject, 0) + earlier
            raise
        self._stored.pop(subject, None)
        return usage

    async def _write(self, subject: str, requests: int) -> Usage:
        count = partial(self._keys.count, subject, requests)
        if self._service.store.local:
            with suppress(TryAgainError):  # another worker has the lock, and only a thread may wait for it
                return count(wait=False)
        return await self._service.slow_lookup(lambda: count(wait=self._retry_at is None))

    async def _count_here(self, subject: str, requests: int) -> Usage:
        now = self._service.store.now()
        if subject not in self._stored:
            found: dict[str, Usage] = {}
            with suppress(GaplessError):  # if the store cannot even be read, the handler will say so
                found = await self._service.slow_lookup(self._keys.usage, [subject])
            self._stored.setdefault(subject, found.get(subject, Usage(0, now + HOUR, now)))
        if self._stored[subject].resets <= now:
            self._stored[subject], self._unsaved[subject] = Usage(0, now + HOUR, now), 0
        self._unsaved[subject] = self._unsaved.get(subject, 0) + requests
        return Usage(self._stored[subject].used + self._unsaved[subject], self._stored[subject].resets, now)
