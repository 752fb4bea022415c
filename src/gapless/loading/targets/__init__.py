"""The source's side of a load. `base` holds the steps, and each engine supplies the SQL in which it differs."""

from contextlib import AbstractContextManager

from gapless.db import is_postgres
from gapless.errors import needs_extra
from gapless.loading.targets.base import Batch, Changes, RejectedError, Target

__all__ = ["Batch", "Changes", "RejectedError", "Target", "open_target"]


def open_target(source: str, table: str) -> AbstractContextManager[Target]:
    """What is done to the target takes effect if the block ends well, and otherwise not at all."""
    if is_postgres(source):
        with needs_extra("postgres", "A PostgreSQL source"):
            from gapless.loading.targets.postgres import open_postgres

        return open_postgres(source, table)
    from gapless.loading.targets.sqlite import open_sqlite

    return open_sqlite(source, table)
