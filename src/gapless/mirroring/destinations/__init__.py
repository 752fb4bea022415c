"""The databases that hold a copy. Only this package knows which engine is which."""

import os
import re

from gapless.db import is_postgres, without_secrets
from gapless.errors import ConfigError, needs_extra
from gapless.mirroring.destinations.base import Destination
from gapless.sqlite_process import holds_open

_ENDINGS = (".db", ".db3", ".sqlite", ".sqlite3", ".duckdb")
_CHOICES = "Give a SQLite file (.db, .db3, .sqlite or .sqlite3), a DuckDB file (.duckdb) or a postgresql:// URL."
_SCHEME = re.compile(r"[a-zA-Z][\w+]+:")  # such as MotherDuck's `md:`, but not a drive's letter


def open_destination(location: str | os.PathLike[str], *, create: bool = True) -> Destination:
    """Nothing is opened, locked or created until the destination is first used."""
    location = os.fspath(location)
    if is_postgres(location):
        with needs_extra("postgres", "A PostgreSQL destination"):
            from gapless.mirroring.destinations.postgres import Postgres
        return Postgres(location)
    exists = os.path.isfile(location) and os.path.getsize(location) > 0  # then SQLite can tell if it is a database
    is_well_named = location.lower().endswith(_ENDINGS) and not _SCHEME.match(location) and "password=" not in location
    if not (exists or is_well_named) or os.path.isdir(location):
        shown = "That" if "password=" in without_secrets(location) else repr(without_secrets(location))
        raise ConfigError(f"{shown} cannot be a destination.", _CHOICES)
    if not os.path.isdir(os.path.dirname(location) or "."):
        raise ConfigError(f"The folder of {location} does not exist.", hint="Create it, or check the path.")
    if not create and not os.path.exists(location):
        raise ConfigError(f"{location} does not exist.", hint="Make the copy with `gapless mirror` first.")
    if location.lower().endswith(".duckdb"):
        with needs_extra("duckdb", "A DuckDB destination"):
            from gapless.mirroring.destinations.duckdb import DuckDB
        return DuckDB(location)
    if holds_open(location):
        from gapless.mirroring.destinations.out_of_process import SQLiteInChild

        return SQLiteInChild(location)
    from gapless.mirroring.destinations.sqlite import SQLite

    return SQLite(location)
