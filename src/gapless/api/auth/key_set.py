"""The signing keys at `jwks_url`."""

import logging
import math
import threading
import time
from contextlib import suppress

import jwt

from gapless.errors import TryAgainError

log = logging.getLogger("gapless")

_KEPT_FOR = 300.0  # seconds
_KEPT_IN_OUTAGE = 6 * 3600.0  # while they cannot be fetched
_RETRY_IN_OUTAGE = 30.0  # so that few tokens wait for a key server that hangs
_PAUSE = 1.0  # between fetches, so that neither bad tokens nor a failing key server cause one for each request


class KeySet:
    def __init__(self, url: str) -> None:
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=5)
        self._fetching = threading.Lock()
        self._keys: list[jwt.PyJWK] = []
        self._version = 0
        self._got_at = self._tried_at = -math.inf
        self._paused_until = 0.0
        self._failure: str | None = None

    @property
    def version(self) -> int | None:
        """It changes with the keys, and is None while they are due to be fetched. It never blocks."""
        now = time.monotonic()
        is_resting = self._failure and now < self._tried_at + _RETRY_IN_OUTAGE
        return None if now > self._got_at + (_KEPT_IN_OUTAGE if is_resting else _KEPT_FOR) else self._version

    def cached(self) -> list[jwt.PyJWK]:
        """It waits for no fetch while the keys are recent. While the key server is down, the last ones will do."""
        if time.monotonic() > self._got_at + _KEPT_IN_OUTAGE:
            return self.fetched()
        if self.version is None:
            with suppress(TryAgainError):
                return self.fetched()
        return self._keys

    def fetched(self) -> list[jwt.PyJWK]:
        with self._fetching:
            if time.monotonic() >= self._paused_until:
                self._fetch()
                self._paused_until = time.monotonic() + _PAUSE
            if self._failure:
                raise TryAgainError(f"Cannot get the signing keys from jwks_url: {self._failure}.")
            return self._keys

    def _fetch(self) -> None:
        self._tried_at = time.monotonic()
        try:
            # The library's get_signing_keys() would drop a key that has no kid.
            keys = [key for key in self._client.get_jwk_set().keys if key.public_key_use in ("sig", None)]
        except (jwt.PyJWTError, ValueError, OSError) as error:
            if self._keys and not self._failure:
                log.warning("Cannot get the signing keys from jwks_url: %s. The last ones serve for six hours.", error)
            self._failure = str(error) or type(error).__name__
        else:
            are_new = [(key.key_id, key.key) for key in keys] != [(key.key_id, key.key) for key in self._keys]
            self._keys = keys  # first, so that no token is checked with older keys than the version says
            self._version += are_new
            self._failure, self._got_at = None, time.monotonic()
