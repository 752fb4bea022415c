"""The store: rendered rows in the order in which they changed, and beside them keys, rate counts and sync times."""

from pathlib import Path

from gapless.clock import Clock
from gapless.db import is_postgres
from gapless.db.shares import UNCAPPED, Shares
from gapless.errors import needs_extra
from gapless.store.interface import Store


def open_store(location: str, clock: Clock | None = None, shares: Shares = UNCAPPED) -> Store:
    """Open a store, creating or upgrading it if need be. `clock` replaces the store's own."""
    if is_postgres(location):
        with needs_extra("postgres", "A PostgreSQL store"):
            from gapless.store.postgres import PostgresStore
        return PostgresStore(location, clock, shares)
    from gapless.store.sqlite import SqliteStore

    return SqliteStore(Path(location), clock)


def store_exists(location: str) -> bool:
    """It creates nothing."""
    if is_postgres(location):
        with needs_extra("postgres", "A PostgreSQL store"):
            from gapless.store.postgres.database import has_store
        return has_store(location)
    return Path(location, "catalog.db").exists()
