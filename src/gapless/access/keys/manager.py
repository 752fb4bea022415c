"""Managing keys. `gapless.Keys`, `gapless key` and `/_gapless/keys` all come here."""

import logging
import os
import secrets
from base64 import b64encode
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from getpass import getuser
from itertools import islice
from typing import Any, get_args

from msgspec.structs import replace

from gapless.access.keys import api_keys, key_settings
from gapless.access.keys.api_keys import KeyState, KeyType, NoSuchKeyError, key_state, key_type
from gapless.access.keys.key_settings import BadSettingError, Owners, owner_pairs
from gapless.clock import DAY, to_datetime
from gapless.config import Config, read_config
from gapless.config.model import DEFAULT_RATE_LIMIT
from gapless.store import open_store
from gapless.store.interface import Store
from gapless.store.model import ApiKey, Webhook
from gapless.store.webhooks import pause_webhook

log = logging.getLogger("gapless")

_BATCH = 1000  # keys that a list reads at a time
_BOTH_SECRETS_SIGN_FOR = DAY


@dataclass(frozen=True)
class KeyInfo:
    """An API key, without its secrets."""

    name: str
    type: KeyType
    state: KeyState
    owners: Owners
    scopes: list[str]
    categories: list[str]
    tables: list[str]
    expires: datetime | None
    rate_limit: int | None
    webhook: str | None  # its URL
    last_request: datetime | None


class KeyManager:
    """Keys of the given `types`; the others do not exist for it. Each change is logged as made by `actor`."""

    def __init__(
        self,
        config: Config,
        opened: Callable[[], AbstractContextManager[Store]],
        actor: str,
        types: Collection[KeyType] = get_args(KeyType),
    ) -> None:
        self._config = config
        self._opened = opened
        self._actor = actor
        self._types = types

    def create(
        self,
        name: str,
        *,
        type: KeyType = "transformed",
        owners: Mapping[str, object] | None = None,
        scopes: Collection[str] = (),
        categories: Collection[str] = (),
        tables: Collection[str] = (),
        expires: str | datetime | timedelta | None = None,
        rate_limit: int | None = DEFAULT_RATE_LIMIT,
        secret: str | None = None,
        sha256: str | None = None,
    ) -> str:
        """Create a key, and return its secret. Only a hash of that is kept.

        To import a key from another API, give its `secret`, or its `sha256` in hexadecimal. The latter returns "".
        """
        if type not in self._types:
            raise BadSettingError("type", f"Must be {' or '.join(map(repr, self._types))}.")
        name, owners = key_settings.name(name), key_settings.owners({} if owners is None else owners)
        grants = {"scopes": scopes, "categories": categories, "tables": tables}
        given = {**grants, "expires": expires, "rate_limit": rate_limit}
        with self._opened() as store:
            fields = key_settings.changeable(given, self._config, store.now())
            fields |= {"raw": type == "raw", "admin": type == "admin", "owners": owners}
            if secret is None and sha256 is None:
                key, secret = api_keys.create(store, name, self._config.key_prefix, **fields)
                self._log(key, f"created, of type {type},")
            else:
                key = api_keys.add(store, name, key_settings.imported_digest(secret, sha256), **fields)
                self._log(key, f"imported, of type {type},")
            self._warn(store, key)
        return secret or ""

    def get(self, name: str) -> KeyInfo:
        with self._opened() as store:
            return _described(store, [self._find(store, name)])[0]

    def list(
        self, *, owners: Mapping[str, object] | None = None, starting_after: str = "", limit: int | None = None
    ) -> list[KeyInfo]:
        """The keys that have all of these owners, in the order of their names."""
        wanted = set(owner_pairs(key_settings.owners({} if owners is None else owners)))
        with self._opened() as store:
            visible = (key for key in _all(store, starting_after) if key_type(key) in self._types)
            matching = (key for key in visible if wanted.issubset(owner_pairs(key.owners)))
            return _described(store, [*islice(matching, limit)])

    def update(self, name: str, /, **settings: Any) -> None:
        """Replace any of `scopes`, `categories`, `tables`, `expires`, `rate_limit` and `disabled`."""
        with self._opened() as store:
            key = self._find(store, name)
            fields = key_settings.changeable(settings, self._config, store.now())
            key = api_keys.update(store, self._config, key, **fields)
            self._log(key, f"updated, with {', '.join(f'{field}={value!r}' for field, value in settings.items())},")
            if fields.keys() - {"disabled"}:
                self._warn(store, key)

    def disable(self, name: str) -> None:
        self.update(name, disabled=True)

    def enable(self, name: str) -> None:
        self.update(name, disabled=False)

    def delete(self, name: str) -> None:
        with self._opened() as store:
            key = self._find(store, name)
            api_keys.remove(store, key)
            self._log(key, "deleted")

    def rotate(self, name: str, *, grace: str | timedelta = "0s") -> str:
        """Return a new secret. The earlier ones work until `grace` ends, at the latest."""
        with self._opened() as store:
            key = self._find(store, name)
            secret = api_keys.rotate(store, key, key_settings.grace(grace), self._config.key_prefix)
            self._log(key, f"rotated, with a grace of {grace},")
        return secret

    def set_webhook(self, name: str, url: str | None) -> str | None:
        """Return a new signing secret. The last one signs too, for a day. None as the URL removes the webhook."""
        from gapless.access.keys.addresses import checked_url  # it imports the HTTP library

        with self._opened() as store:
            key, webhook, change = self._find(store, name), None, "left with no webhook"
            if url is not None:
                host = checked_url(url, allow_private=self._config.webhooks.allow_private).host
                webhook = Webhook(url, f"whsec_{b64encode(secrets.token_bytes(32)).decode()}", store.syncs.latest())
                if key.webhook:
                    until = store.now() + _BOTH_SECRETS_SIGN_FOR
                    webhook = replace(webhook, former_secret=key.webhook.secret, former_until=until)
                change = f"given a webhook at {host!r}"  # the rest of the URL may hold a secret
            api_keys.update(store, self._config, key, webhook=webhook)
            self._log(key, change)
        return webhook.secret if webhook else None

    def resume_webhooks(self, *names: str) -> int:
        """Call the paused webhooks of these keys again, or of all keys. Returns how many there were."""
        with self._opened() as store:
            keys = [self._find(store, name) for name in names] or store.keys.with_webhooks()
            paused = [key for key in keys if key_type(key) in self._types and key.webhook and key.webhook.paused]
            for key in paused:
                pause_webhook(store.keys, key, None)
                self._log(key, "given its webhook back")
        return len(paused)

    def _find(self, store: Store, name: str) -> ApiKey:
        if not isinstance(name, str):
            raise BadSettingError("name", "Must be text.")
        key = api_keys.find(store, name)
        if key_type(key) not in self._types:
            raise NoSuchKeyError(name)
        return key

    def _log(self, key: ApiKey, change: str) -> None:
        log.info("Key %r was %s by %s.", key.name, change, self._actor)

    def _warn(self, store: Store, key: ApiKey) -> None:
        for warning in api_keys.warnings(key, self._config, store.now()):
            log.warning("%s", warning)


class Keys(KeyManager):
    """The API keys of the installation that a configuration file describes. No server need be running.

    Each call opens the store and closes it again, so one instance can be kept over threads and forks.
    """

    def __init__(self, config: str | os.PathLike[str] | None = None) -> None:
        settings = read_config(config)
        super().__init__(settings, lambda: closing(open_store(settings.store)), _system_user())


def _system_user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return f"the system user {getuser()!r}"
    return "a system user with no name"


def _all(store: Store, after: str) -> Iterator[ApiKey]:
    while keys := store.keys.all(after, _BATCH):
        yield from keys
        after = keys[-1].name


def _described(store: Store, keys: list[ApiKey]) -> list[KeyInfo]:
    now, usage = store.now(), store.keys.usage([key.id for key in keys])
    return [
        KeyInfo(
            name=key.name,
            type=key_type(key),
            state=key_state(key, now),
            owners=dict(key.owners),
            scopes=key.scopes,
            categories=key.categories,
            tables=key.tables,
            expires=None if key.expires is None else to_datetime(key.expires),
            rate_limit=key.rate_limit,
            webhook=key.webhook.url if key.webhook else None,
            last_request=to_datetime(usage[key.id].last_request) if key.id in usage else None,
        )
        for key in keys
    ]
