"""The signing keys at `jwks_url`."""

import threading
import time

import jwt

from gapless.errors import TryAgainError

_KEPT_FOR = 300.0  # seconds
_PAUSE = 1.0  # between fetches, so that neither bad tokens nor a failing key server cause one for each request


class KeySet:
    def __init__(self, url: str) -> None:
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=5)
        self._fetching = threading.Lock()
        self._keys: list[jwt.PyJWK] = []
        self._kept_until = self._paused_until = 0.0
        self._failure: str | None = None

    def cached(self) -> list[jwt.PyJWK]:
        """It waits for no fetch while the keys are recent."""
        return self._keys if time.monotonic() < self._kept_until else self.fetched()

    def fetched(self) -> list[jwt.PyJWK]:
        with self._fetching:
            if time.monotonic() >= self._paused_until:
                self._fetch()
                self._paused_until = time.monotonic() + _PAUSE
            if self._failure:
                raise TryAgainError(f"Cannot get the signing keys from jwks_url: {self._failure}.")
            return self._keys

    def _fetch(self) -> None:
        try:
            # The library's get_signing_keys() would drop a key that has no kid.
            self._keys = [key for key in self._client.get_jwk_set().keys if key.public_key_use in ("sig", None)]
        except (jwt.PyJWTError, ValueError, OSError) as error:
            self._failure = str(error) or type(error).__name__
        else:
            self._failure, self._kept_until = None, time.monotonic() + _KEPT_FOR
