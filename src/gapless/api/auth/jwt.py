"""The application's own tokens, which stand in for a transformed key."""

import hashlib
import re
import time
from collections.abc import Iterator
from typing import Any

import jwt

from gapless.access.rules.cache import Cache
from gapless.access.rules.permissions import has_scope
from gapless.api.auth.key_set import KeySet
from gapless.api.request.errors import unauthorized
from gapless.clock import LAST_SECOND, SECOND, system_clock
from gapless.config import Jwt
from gapless.store.model import ApiKey

Claims = dict[str, Any]

_SHARED = ["HS256", "HS384", "HS512"]
_PUBLIC = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_CLOCK_SKEW = 60  # seconds by which the issuer's clock may be ahead of ours
_REMEMBERED = 2**23  # characters of tokens, in one worker


class Tokens:
    def __init__(self, settings: Jwt) -> None:
        self._settings = settings
        self._key_set = KeySet(settings.jwks_url) if settings.jwks_url else None
        self._verified = Cache[tuple[int, ApiKey]](_REMEMBERED)  # with the version of the signing keys

    @property
    def version(self) -> int | None:
        """See `KeySet.version`."""
        return self._key_set.version if self._key_set else 0

    def recall(self, token: str) -> ApiKey | None:
        """What `verify` would give, if that is known. It never blocks."""
        version, key = self._verified.get(token) or (None, None)
        return key if key and version == self.version and system_clock() < (key.expires or 0) else None

    def verify(self, token: str) -> ApiKey:
        """May block on the key server."""
        version = self.version
        try:
            claims = self._decode(token)
            self._check(claims)
        except (jwt.PyJWTError, TypeError, ValueError, OverflowError, RecursionError) as error:
            message = "This token is invalid or has expired."
            raise unauthorized(message, 401, "API key required", reason=str(error)) from None
        owners = {
            owner: values
            for owner, name in self._settings.owners.items()
            if (values := _owner_values(_claim(claims, name))) is not None
        }
        subject = hashlib.sha256(ascii(str(claims["sub"])).encode()).hexdigest()[:32]
        key = ApiKey(
            id=f"jwt:{subject}",
            name="a token",
            scopes=self._scopes(claims),
            owners=owners,
            expires=min(int(claims["exp"]), LAST_SECOND) * SECOND,
            rate_limit=self._settings.rate_limit,
        )
        if version is not None:
            self._verified.put(token, (version, key), len(token))
        return key

    def _decode(self, token: str) -> Claims:
        for key in self._possible_keys(token):
            try:
                return jwt.decode(
                    token,
                    key,
                    algorithms=_PUBLIC if self._key_set else _SHARED,
                    leeway=_CLOCK_SKEW,
                    options={"require": ["exp", "sub"], "verify_sub": False, "verify_iat": False, "verify_aud": False},
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):  # another key, or kind of key
                continue
        raise jwt.InvalidTokenError(f"It is not signed with {'a key from jwks_url' if self._key_set else 'the secret'}")

    def _check(self, claims: Claims) -> None:
        issuer, audience = self._settings.issuer, self._settings.audience
        # The library's leeway is meant for nbf here, but it would also let a token outlive its exp.
        if int(claims["exp"]) <= time.time():
            raise jwt.InvalidTokenError("It has expired")
        if issuer is not None and claims.get("iss") != issuer:
            raise jwt.InvalidTokenError(f"Its iss is {claims.get('iss')!r}, and the issuer is {issuer!r}")
        if audience not in (meant_for := _audiences(claims)):
            raise jwt.InvalidTokenError(f"Its aud, client_id or azp is {meant_for!r}, and the audience is {audience!r}")

    def _possible_keys(self, token: str) -> Iterator[Any]:
        if not self._key_set:
            yield self._settings.secret
            return
        key_id = jwt.get_unverified_header(token).get("kid")
        # The second turn is for a key that the issuer has added since the last fetch.
        for keys in (self._key_set.cached, self._key_set.fetched):
            found = keys()
            if key_id is not None and (named := [key.key for key in found if key.key_id == key_id]):
                yield from named
                return
            yield from (key.key for key in found if key_id is None or key.key_id is None)

    def _scopes(self, claims: Claims) -> list[str]:
        allowed = self._settings.scopes
        if self._settings.scope_claim is None:
            return allowed
        claim = _claim(claims, self._settings.scope_claim)
        named = claim.split() if isinstance(claim, str) else claim if isinstance(claim, list) else []
        return [scope for scope in named if isinstance(scope, str) and has_scope(allowed, scope)]


def _audiences(claims: Claims) -> list[Any]:
    """Some logins leave `aud` out of a token, and name only the application that it was issued to."""
    if (aud := claims.get("aud")) is not None:
        return aud if isinstance(aud, list) else [aud]
    return [claims[name] for name in ("client_id", "azp") if name in claims]


def _owner_values(claim: Any) -> str | list[str] | None:
    """A list stays a list even with one item or none, since its next token may have others."""
    if type(claim) is list and all(map(_is_owner, claim)):
        return sorted(set(map(str, claim)))
    return str(claim) if _is_owner(claim) else None


def _is_owner(value: Any) -> bool:
    """JSON can hold half a surrogate pair, which no database can."""
    return type(value) is int or (type(value) is str and not re.search("[\\ud800-\\udfff]", value))


def _claim(claims: Claims, name: str) -> Any:
    """The claim of that very name, which may be a URL with dots in it. Failing that, the name is a path."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for step in name.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value
