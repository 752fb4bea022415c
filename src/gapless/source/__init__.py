"""The source: the application's database, and the triggers and queues that say which of its rows may have changed."""

from pathlib import Path

from gapless.db import is_mysql, is_postgres
from gapless.db.shares import UNCAPPED, Shares
from gapless.errors import needs_extra
from gapless.source.interface import Source


def open_source(location: str, *, guest: bool = False, shares: Shares = UNCAPPED) -> Source:
    """Connects on first use. `guest` says that this process is another program's."""
    if is_postgres(location):
        with needs_extra("postgres", "A PostgreSQL source"):
            from gapless.source.postgres import PostgresSource
        return PostgresSource(location, shares)
    if is_mysql(location):
        with needs_extra("mysql", "A MySQL source"):
            from gapless.source.mysql import MySqlSource
        return MySqlSource(location, shares)
    if guest:
        from gapless.source.sqlite.out_of_process import OutOfProcessSource

        return OutOfProcessSource(Path(location))
    from gapless.source.sqlite import SqliteSource

    return SqliteSource(Path(location))
