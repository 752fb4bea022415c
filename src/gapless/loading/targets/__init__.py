"""The source's side of a load.

A `Database` is one transaction on the source, and each engine has its own. A `Target` is one table within it, and is
the same for every engine.
"""

from contextlib import AbstractContextManager

from gapless.db import is_postgres
from gapless.errors import ConfigError, needs_extra
from gapless.loading.targets.database import Batch, Database, RejectedError
from gapless.loading.targets.target import Target

__all__ = ["Batch", "Database", "RejectedError", "Target", "open_database"]


def open_database(source: str) -> AbstractContextManager[Database]:
    """What is done to it takes effect if the block ends well, and otherwise not at all."""
    if is_postgres(source):
        with needs_extra("postgres", "A PostgreSQL source"):
            from gapless.loading.targets.postgres import open_postgres

        return open_postgres(source)
    if "://" in source:
        raise ConfigError("Files can be loaded only into a SQLite or PostgreSQL source.")
    from gapless.loading.targets.sqlite import open_sqlite

    return open_sqlite(source)
