"""API keys as the store has them: making, finding and changing one. `manager` is the way in for users' values."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, get_args

from msgspec.structs import replace

from gapless.access.rules.permissions import READ_ALL, Way, may_read, readable, scope_for
from gapless.config import Config
from gapless.config.members import stray_owners
from gapless.config.model import DEFAULT_KEY_PREFIX
from gapless.config.model import DEFAULT_RATE_LIMIT as DEFAULT_RATE_LIMIT
from gapless.errors import ConfigError, GaplessError, nearest
from gapless.sequencer.restarts import note_start
from gapless.sequencer.sync_times import key_audience
from gapless.store.interface import Store
from gapless.store.model import ApiKey

KeyType = Literal["raw", "transformed", "admin"]
KeyState = Literal["active", "disabled", "expired"]

SHORTEST_SECRET = 20  # characters. A wrong key costs its sender nothing, so a shorter one could be guessed.
_KEYS, _VERSION = "keys", "version"  # the kind and the name of a note


class NoSuchKeyError(ConfigError):
    def __init__(self, name: str) -> None:
        super().__init__(f"There is no key named {name!r}.")
        self.name = name


class NameTakenError(ConfigError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"There is a key named {name!r} already.", hint="Pick another name, or rotate that key to get a new secret."
        )


def digest(secret: str) -> bytes:
    """Our secrets are 256 random bits, so a fast hash guards them well enough."""
    return hashlib.sha256(secret.encode()).digest()


def key_type(key: ApiKey) -> KeyType:
    return "admin" if key.admin else "raw" if key.raw else "transformed"


def key_state(key: ApiKey, now: int) -> KeyState:
    return "disabled" if key.disabled else "expired" if key.expires is not None and key.expires <= now else "active"


def readable_tables(key: ApiKey, config: Config) -> set[str]:
    """The tables that a key may read in any style."""
    return {name for name, table in config.tables.items() if may_read(key, name, table)}


def unknown_grants(key: ApiKey, config: Config) -> Iterator[str]:
    tables = config.tables.values()
    scopes = {READ_ALL} | {scope for table in tables for way in get_args(Way) if (scope := scope_for(table, way))}
    categories = {table.category for table in tables if table.category}
    for kind, given, known in (("scope", key.scopes, scopes), ("category", key.categories, categories)):
        for name in sorted(set(given) - known):
            yield f"No table has the {kind} {name!r}. {nearest(name, sorted(known))}"


def warnings(key: ApiKey, config: Config, now: int) -> Iterator[str]:
    """What is probably a mistake, though the key or the configuration may be about to change."""
    yield from unknown_grants(key, config)
    yield from stray_owners(key.owners, config)
    if key.expires is not None and key.expires <= now:
        yield f"Key {key.name!r} has expired, so it can read nothing."
    elif not (key.admin or readable_tables(key, config)):
        yield (
            f"Key {key.name!r} can read nothing. It needs a scope, category or table that the configuration has, "
            "and for tables with an owner_column an owner. A table with none must be `shared`, or granted by its name."
        )


def create(store: Store, name: str, prefix: str = DEFAULT_KEY_PREFIX, **settings: Any) -> tuple[ApiKey, str]:
    """Returns the key and its secret, which is not kept."""
    secret = _new_secret(prefix)
    return add(store, name, digest(secret), **settings), secret


def add(store: Store, name: str, secret_digest: bytes, **settings: Any) -> ApiKey:
    key = ApiKey(id=secrets.token_hex(8), name=name, **settings)
    _check(key)
    # A key's former secrets count too, and no unique index knows of those.
    if not store.keys.find(secret_digest) and store.keys.add(key, secret_digest):
        return key
    if (holder := store.keys.find(secret_digest)) and holder.name != name:
        raise ConfigError(f"That is a secret of the key {holder.name!r} already.", hint="Each key needs its own.")
    raise NameTakenError(name)


def find(store: Store, name: str) -> ApiKey:
    if key := "\0" not in name and store.keys.named(name):  # PostgreSQL takes no NUL in text
        return key
    raise NoSuchKeyError(name)


def update(store: Store, config: Config, key: ApiKey, **settings: Any) -> ApiKey:
    before = key
    while True:  # so as not to undo another command's change, such as a disable
        after = replace(before, **settings)
        _check(after)
        if store.keys.replace(before, after):
            break
        before = find(store, key.name)
        if before.id != key.id:  # deleted and made anew, perhaps as a type that the caller may not change
            raise NoSuchKeyError(key.name)
    # After the key: whoever sees the new time then also sees the grant.
    granted = set(readable(after, config, "tables")) - set(readable(before, config, "tables"))
    granted |= readable_tables(after, config) - readable_tables(before, config)
    if granted:
        note_start(store, config.tables)
    for table in granted:
        store.syncs.record(table, [key_audience(key.id)])
    _note_change(store)
    return after


def rotate(store: Store, key: ApiKey, grace: int, prefix: str) -> str:
    """The key keeps its id, and with that its rate count, its lag and its webhook."""
    secret = _new_secret(prefix)
    if not store.keys.rotate(key, digest(secret), until=store.now() + grace):
        raise NoSuchKeyError(key.name)
    _note_change(store)
    return secret


def remove(store: Store, key: ApiKey) -> None:
    store.keys.remove(key)
    _note_change(store)


def version(store: Store) -> bytes | None:
    """It changes whenever a key has been updated, rotated or removed."""
    return store.notes.get(_KEYS, [_VERSION]).get(_VERSION)


def _note_change(store: Store) -> None:
    """It ends the key's long polls. If it is lost they last their time, but show nothing: each read checks the key."""
    with suppress(GaplessError):
        store.notes.put(_KEYS, {_VERSION: secrets.token_bytes(8)})


def _new_secret(prefix: str) -> str:
    return prefix + secrets.token_urlsafe(32)


def _check(key: ApiKey) -> None:
    if key.raw and (key.categories or key.tables or key.owners):
        raise ConfigError(
            "A raw key reads everything, so it takes no category, table or owner.", hint="Use a transformed key."
        )
    if key.admin and (key.categories or key.tables or key.owners or key.scopes or key.webhook):
        raise ConfigError(
            "An admin key reads no rows, so it takes no category, table, owner, scope or webhook.",
            hint="Use a transformed key.",
        )
