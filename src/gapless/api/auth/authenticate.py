"""Who is calling, and whether they have requests left this hour."""

import math
import time
from collections.abc import Mapping

from gapless.access.keys import api_keys
from gapless.api.auth.rates import RateCounter
from gapless.api.request.batching import Batcher
from gapless.api.request.errors import ApiError, unauthorized, unavailable
from gapless.api.request.service import Service
from gapless.clock import SECOND, system_clock
from gapless.errors import GaplessError, TryAgainError
from gapless.store.model import ApiKey, Usage

_TRUSTED_FOR = 0.5  # seconds, so that a change to a key takes effect quickly on every worker


def credential(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return headers.get("x-api-key") or (token.strip() if scheme.lower() == "bearer" else "")


def rate_headers(key: ApiKey, usage: Usage) -> dict[str, str]:
    if key.rate_limit is None:
        return {}
    return {
        "X-RateLimit-Limit": str(key.rate_limit),
        "X-RateLimit-Remaining": str(max(0, key.rate_limit - usage.used)),
        "X-RateLimit-Reset": str(-(-usage.resets // SECOND)),
    }


class Authenticator:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._tokens = None
        if service.config.auth.jwt:
            from gapless.api.auth.jwt import Tokens

            self._tokens = Tokens(service.config.auth.jwt)
        self._recent: dict[str, ApiKey] = {}
        self._recent_until = 0.0
        self._versions: object = None  # of the stored keys and the signing keys
        self._rates = RateCounter(service)
        self._counts = Batcher(self._count_together)

    async def identify(self, secret: str, *, cached: bool = True) -> ApiKey:
        if not secret:
            raise unauthorized("Send an API key, as X-API-Key or as a bearer token.", 401, "API key required")
        if time.monotonic() > self._recent_until:
            self._recent, self._recent_until = {}, time.monotonic() + _TRUSTED_FOR
        recent = self._recent
        key = recent.get(secret) if cached else None
        if not key or self.seconds_left(key) <= 0:
            key = recent[secret] = await self._look_up(secret)
        if not key.is_token and self.seconds_left(key) <= 0:
            raise unauthorized("This API key has expired.", 401, "API key required")
        if key.disabled:
            raise unauthorized("This API key is disabled.", 403, "API key is disabled")
        return key

    def seconds_left(self, key: ApiKey) -> float:
        """Until it expires. A token goes by this machine's clock, and a stored key by the store's."""
        if key.expires is None:
            return math.inf
        return (key.expires - (system_clock() if key.is_token else self._service.store.now())) / SECOND

    async def may_have_changed(self) -> bool:
        """Whether, since the last call, anything but an expiry may have changed what `identify` says of some secret."""
        before, service = self._versions, self._service
        try:
            stored = await service.lookup(api_keys.version, service.store)
            self._versions = stored, self._tokens.version if self._tokens else 0
        except GaplessError:
            self._versions = None
        if before and before == self._versions:
            return False
        self._recent = {}
        return True

    async def _look_up(self, secret: str) -> ApiKey:
        reason = "too short to be a key" if len(secret) < api_keys.SHORTEST_SECRET else None
        refusal: Exception = unauthorized("This API key is not known.", 403, "Invalid API key", reason)
        if self._tokens and secret.count(".") == 2:
            try:
                if self._service.opening.lacks_secret:
                    raise unavailable("This server cannot check tokens during a deploy. Please retry.")
                return self._tokens.recall(secret) or await self._service.checking_token(self._tokens.verify, secret)
            except (ApiError, TryAgainError) as error:  # an imported key may look like a token
                refusal = error
        # A key that was imported by its hash has had no check of its length.
        if not reason and (key := await self._service.lookup(self._service.store.keys.find, api_keys.digest(secret))):
            return key
        raise refusal

    async def count(self, key: ApiKey) -> Usage:
        """Count a request, and refuse it if that is one too many."""
        usage: Usage = await self._counts.join(key.id, None)
        if key.rate_limit is not None and usage.used > key.rate_limit:
            seconds_left = max(1, -((usage.last_request - usage.resets) // SECOND))
            headers = {**rate_headers(key, usage), "Retry-After": str(seconds_left)}
            raise ApiError(429, "rate_limited", f"Rate limit exceeded: {key.rate_limit} per 1 hour", headers=headers)
        return usage

    async def give_back(self, key: ApiKey, counted: Usage) -> Usage:
        """Take a request off the count again, unless its hour is over."""
        return await self._rates.count(key.id, -1) if self._service.store.now() < counted.resets else counted

    async def _count_together(self, subject: str, requests: list[None]) -> list[Usage]:
        used, *times = await self._rates.count(subject, len(requests))
        return [Usage(used - later, *times) for later in reversed(range(len(requests)))]
