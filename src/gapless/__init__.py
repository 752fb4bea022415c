"""Gapless: a "what changed since?" API for SQLite, PostgreSQL and MySQL tables, and exact mirrors of such APIs.

The names in `__all__` are the whole Python API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gapless.errors import ConfigError, GaplessError, TryAgainError

if TYPE_CHECKING:
    from gapless.access.keys.manager import KeyInfo, Keys
    from gapless.api.app import create_app
    from gapless.commands.erase import EraseResult, erase
    from gapless.loading import LoadResult, load, load_all
    from gapless.mirroring import Expired, Feed, MirrorResult, Page, VerifyResult, mirror, verify

__all__ = [
    "ConfigError",
    "EraseResult",
    "Expired",
    "Feed",
    "GaplessError",
    "KeyInfo",
    "Keys",
    "LoadResult",
    "MirrorResult",
    "Page",
    "TryAgainError",
    "VerifyResult",
    "create_app",
    "erase",
    "load",
    "load_all",
    "mirror",
    "verify",
]

# Imported on first use, so that a mirror run from cron does not pay for the server's libraries.
_HOMES = {
    "create_app": "gapless.api.app",
    "erase": "gapless.commands.erase",
    "EraseResult": "gapless.commands.erase",
    "Expired": "gapless.mirroring",
    "Feed": "gapless.mirroring",
    "Keys": "gapless.access.keys.manager",
    "KeyInfo": "gapless.access.keys.manager",
    "load": "gapless.loading",
    "load_all": "gapless.loading",
    "LoadResult": "gapless.loading",
    "mirror": "gapless.mirroring",
    "MirrorResult": "gapless.mirroring",
    "Page": "gapless.mirroring",
    "verify": "gapless.mirroring",
    "VerifyResult": "gapless.mirroring",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gapless' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
