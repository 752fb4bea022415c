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


class Shared(Struct, dict=True):
    document: dict[str, Any]  # the file, with a hash in place of the tokens' secret
    specs: list[Spec]  # what it comes to, which another release may work out differently

    @classmethod
    def of(cls, config: Config) -> "Shared":
        document = {name: copy.deepcopy(value) for name, value in config.document.items() if name not in _OWN}
        if secret := _secret_of(config):
            document["auth"]["jwt"]["secret"] = _hashed(secret)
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
    jwt, secret = document.get("auth", {}).get("jwt", {}), _secret_of(own)
    lacks_secret = jwt.get("secret") not in (None, secret and _hashed(secret))
    if "secret" in jwt:
        jwt["secret"] = secrets.token_hex() if lacks_secret else secret
    config = parse_config(document, Path(own.file))
    if Shared(shared.document, Shared.of(config).specs).digest != digest:
        raise ConfigError("They are those of another release of Gapless, which renders the tables differently.")
    return Adopted(config, lacks_secret)


def _secret_of(config: Config) -> str | None:
    return config.auth.jwt.secret if config.auth.jwt else None


def _hashed(secret: str) -> str:
    return hashlib.sha256(b"gapless settings " + secret.encode()).hexdigest()
