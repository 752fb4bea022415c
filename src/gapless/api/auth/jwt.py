"""The application's own tokens, which stand in for a transformed key."""

import hashlib
import time
from typing import Any

import jwt

from gapless.access.api_keys import DEFAULT_RATE_LIMIT
from gapless.config import Jwt
from gapless.errors import TryAgainError
from gapless.store.model import ApiKey

_SHARED = ["HS256", "HS384", "HS512"]
_PUBLIC = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_UNKNOWN_OWNER = ""  # names no column, so it opens nothing, and still keeps the token out of unshared tables


class _KeySet(jwt.PyJWKClient):
    """Kept for five minutes, and fetched early, at most once a second, for a key that is not in it."""

    def __init__(self, url: str) -> None:
        super().__init__(url, timeout=5, cooldown_duration=1)
        self._failure, self._retry_at = "", 0.0

    def fetch_data(self) -> Any:
        # The library pauses only after a success, so each queued request would wait out a timeout of its own.
        if time.monotonic() >= self._retry_at:
            try:
                return super().fetch_data()
            except (jwt.PyJWTError, ValueError, OSError) as error:
                self._failure, self._retry_at = str(error), time.monotonic() + self.cooldown_duration
        raise _unfetched(self._failure)


def _unfetched(reason: object) -> TryAgainError:
    return TryAgainError(f"Cannot get the signing keys from jwks_url: {reason}.")


class Tokens:
    def __init__(self, settings: Jwt) -> None:
        self._settings = settings
        self._jwks = _KeySet(settings.jwks_url) if settings.jwks_url else None

    def verify(self, token: str) -> ApiKey | None:
        """May block on the key server."""
        try:
            claims = jwt.decode(
                token,
                self._key_for(token),
                algorithms=_PUBLIC if self._jwks else _SHARED,
                audience=self._settings.audience,
                issuer=self._settings.issuer,
                options={"require": ["exp", "sub"], "verify_sub": False, "verify_iat": False},
            )
        except (jwt.PyJWTError, TypeError, ValueError, OverflowError, RecursionError):
            return None
        owners = {
            column: str(claims[claim])
            for column, claim in self._settings.owners.items()
            if type(claims.get(claim)) in (str, int)
        }
        subject = hashlib.sha256(ascii(str(claims["sub"])).encode()).hexdigest()[:32]
        return ApiKey(
            id=f"jwt:{subject}",
            name="a token",
            scopes=self._settings.scopes,
            owners=owners or ({_UNKNOWN_OWNER: ""} if self._settings.owners else {}),
            rate_limit=DEFAULT_RATE_LIMIT,
        )

    def _key_for(self, token: str) -> Any:
        if not self._jwks:
            return self._settings.secret
        key_id = jwt.get_unverified_header(token).get("kid")
        try:
            keys = self._jwks.get_signing_keys()
        except (jwt.PyJWTError, ValueError) as error:
            raise _unfetched(error) from error
        if key_id is None and len(keys) == 1:
            return keys[0].key
        # get_signing_key() waits for any fetch that is under way, even with the key at hand.
        return (self._jwks.match_kid(keys, str(key_id)) or self._jwks.get_signing_key(str(key_id))).key
