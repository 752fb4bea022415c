"""Pauses a key's webhook, and resumes it."""

from msgspec.structs import replace

from gapless.store.interface import Keys
from gapless.store.model import ApiKey


def pause_webhook(keys: Keys, key: ApiKey, why: str | None) -> None:
    """None resumes it. A webhook that has been set anew since `key` was read is left alone."""
    while (now := keys.named(key.name)) and now.webhook and now.webhook == key.webhook:
        if keys.replace(now, replace(now, webhook=replace(now.webhook, paused=why))):
            return
