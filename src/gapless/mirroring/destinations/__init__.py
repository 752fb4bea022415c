"""The databases that hold a copy. Only this package knows which engine is which."""

import os

from gapless.db import is_postgres, without_secrets
from gapless.errors import ConfigError, needs_extra
from gapless.mirroring.destinations.base import Destination


def open_destination(location: str | os.PathLike[str], *, create: bool = True) -> Destination:
    """Nothing is opened, locked or created until the destination is first used."""
    location = os.fspath(location)
    if is_postgres(location):
        with needs_extra("postgres", "A PostgreSQL destination"):
            from gapless.mirroring.destinations.postgres import Postgres
        return Postgres(location)
    if "://" in location or "password=" in location or location in ("", ":memory:") or os.path.isdir(location):
        shown = "That" if "password=" in without_secrets(location) else repr(without_secrets(location))
        raise ConfigError(
            f"{shown} cannot be a destination.", "Give a SQLite file, a .duckdb file or a postgresql:// URL."
        )
    if not os.path.isdir(os.path.dirname(location) or "."):
        raise ConfigError(f"The folder of {location} does not exist.", hint="Create it, or check the path.")
    if not create and not os.path.exists(location):
        raise ConfigError(f"{location} does not exist.", hint="Make the copy with `gapless mirror` first.")
    if location.lower().endswith(".duckdb"):
        with needs_extra("duckdb", "A DuckDB destination"):
            from gapless.mirroring.destinations.duckdb import DuckDB
        return DuckDB(location)
    from gapless.mirroring.destinations.sqlite import SQLite

    return SQLite(location)
