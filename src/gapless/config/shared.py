"""The settings that the servers of one store have in common, in the form in which one hands them to another.

That is the whole file, less what belongs to one machine. So a setting is shared without being named here.
"""

import copy
import hashlib
import secrets
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from gapless.config.members import followed
from gapless.config.model import Config
from gapless.config.reading import parse_config
from gapless.config.spec import Spec
from gapless.errors import ConfigError

_OWN = ("source", "store", "max_connections", "idle_after")
_NO_KEYS = "https://unknown.invalid"  # in place of an address that is another server's secret. It is never fetched.


class Shared(Struct, dict=True):
    document: dict[str, Any]  # the file, with a hash in place of each secret
    specs: list[Spec]  # what it comes to, which another release may work out differently

    @classmethod
    def of(cls, config: Config) -> "Shared":
        document = {name: copy.deepcopy(value) for name, value in config.document.items() if name not in _OWN}
        for name, secret in _secrets_of(config).items():
            document["auth"]["jwt"][name] = _hashed(secret)
        return cls(document, [spec for spec, _ in followed(config).values()])

    @cached_property
    def digest(self) -> str:
        content = msgspec.json.encode([self.document, [spec.digest for spec in self.specs]])
        return hashlib.sha256(content).hexdigest()[:16]


class Adopted(NamedTuple):
    config: Config
    lacks_secret: bool = False  # so that no token can be checked


def adopt(own: Config, shared: Shared, digest: str) -> Adopted:
    """Another server's settings, on this machine. Raises ConfigError unless they mean the same here as there."""
    document = copy.deepcopy(shared.document) | {name: own.document[name] for name in _OWN if name in own.document}
    jwt, known = document.get("auth", {}).get("jwt", {}), {_hashed(one): one for one in _secrets_of(own).values()}
    lacks_secret = False
    for name, stand_in in (("secret", secrets.token_hex()), ("jwks_url", _NO_KEYS)):
        if name in jwt and not jwt[name].startswith(("https://", "http://")):  # then it is a hash
            lacks_secret = jwt[name] not in known
            jwt[name] = known.get(jwt[name], stand_in)
    config = parse_config(document, Path(own.file))
    if Shared(shared.document, Shared.of(config).specs).digest != digest:
        raise ConfigError("They are those of another release of Gapless, which renders the tables differently.")
    return Adopted(config, lacks_secret)


def _secrets_of(config: Config) -> dict[str, str]:
    """By their names in [auth.jwt]. The query of an address may hold a token."""
    jwt = config.auth.jwt
    if jwt and jwt.jwks_url and "?" in jwt.jwks_url:
        return {"jwks_url": jwt.jwks_url}
    return {"secret": jwt.secret} if jwt and jwt.secret else {}


def _hashed(secret: str) -> str:
    return hashlib.sha256(b"gapless settings " + secret.encode()).hexdigest()
