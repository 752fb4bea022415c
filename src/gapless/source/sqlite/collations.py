"""Collations that the application registers on its own connections, and that we therefore lack."""

from typing import NoReturn

import apsw

from gapless.errors import ConfigError

BUILT_IN = ("BINARY", "NOCASE", "RTRIM")


def stand_in(db: apsw.Connection, name: str) -> None:
    """SQLite asks for a collation even to count a table that has an index on it, and then never calls it.

    A stand-in lets such statements run. It must not guess at an order: a look-up in the application's index would
    miss rows, and a write would corrupt that index.
    """

    def refuse(left: str, right: str) -> NoReturn:
        raise ConfigError(
            f"That needs a comparison under the collation {name!r}, which only the application has.",
            hint="Gapless can publish such a column, but not join on it, sort by it or write to its index. "
            "In a condition, add COLLATE BINARY or COLLATE NOCASE.",
        )

    if name.upper() not in BUILT_IN:  # in a UTF-16 database, SQLite asks for those too
        db.create_collation(name, refuse)
