"""API keys: making and changing them."""

import hashlib
import secrets
from collections.abc import Iterator
from typing import Any, get_args

from msgspec.structs import replace

from gapless.access.permissions import READ_ALL, Way, readable, scope_for
from gapless.config import Config
from gapless.config.checks import check_scopes
from gapless.config.model import DEFAULT_RATE_LIMIT as DEFAULT_RATE_LIMIT
from gapless.errors import ConfigError, nearest
from gapless.sequencer.syncs import key_audience
from gapless.store.interface import Store
from gapless.store.model import ApiKey

PREFIX = "gl_"


def digest(secret: str) -> bytes:
    """A secret is 256 random bits, so a fast hash guards it well enough."""
    return hashlib.sha256(secret.encode()).digest()


def warnings(key: ApiKey, config: Config, now: int) -> Iterator[str]:
    """What is probably a mistake, though the key or the configuration may be about to change."""
    tables = config.tables.values()
    scopes = {READ_ALL} | {scope for table in tables for way in get_args(Way) if (scope := scope_for(table, way))}
    categories = {table.category for table in tables if table.category}
    for kind, given, known in (("scope", key.scopes, scopes), ("category", key.categories, categories)):
        for name in sorted(set(given) - known):
            yield f"no table has the {kind} {name!r}. {nearest(name, sorted(known))}"
    if key.expires is not None and key.expires <= now:
        yield "this key has expired, so it can read nothing."
    elif _reads_nothing(key, config):
        yield (
            "this key can read nothing. It needs a --scope, --category or --table that the configuration has, "
            "and for tables with an owner_column an --owner."
        )


def _reads_nothing(key: ApiKey, config: Config) -> bool:
    return not (
        readable(key, config, "tables") or readable(key, config, "watermark") or readable(key, config, "position")
    )


def create(store: Store, config: Config, name: str, **settings: Any) -> tuple[ApiKey, str]:
    """Returns the key and its secret, which is not kept."""
    key = ApiKey(id=secrets.token_hex(8), name=name, **settings)
    if not name.strip() or len(name) > 200:
        raise ConfigError("A key's name must have 1 to 200 characters.")
    config.select(key.tables)
    _check(key)
    secret = PREFIX + secrets.token_urlsafe(32)
    if not store.keys.add(key, digest(secret)):
        raise ConfigError(f"There is a key named {name!r} already.", hint="Pick another name, or delete that key.")
    return key, secret


def find(store: Store, name: str) -> ApiKey:
    keys = {key.name: key for key in store.keys.all()}
    if name not in keys:
        raise ConfigError(f"There is no key named {name!r}.", hint=nearest(name, keys))
    return keys[name]


def update(store: Store, config: Config, name: str, **settings: Any) -> ApiKey:
    config.select(settings.get("tables", ()))
    while True:  # so as not to undo another command's change, such as a disable
        before = find(store, name)
        key = replace(before, **settings)
        _check(key)
        if store.keys.replace(before, key):
            break
    # After the key: whoever sees the new time then also sees the grant.
    for table in set(readable(key, config, "tables")) - set(readable(before, config, "tables")):
        store.syncs.record(table, [key_audience(key.id)])
    return key


def _check(key: ApiKey) -> None:
    check_scopes(key.scopes)
    if key.raw and (key.categories or key.tables or key.owners):
        raise ConfigError(
            "A raw key reads everything, so it takes no category, table or owner.", hint="Use a transformed key."
        )
