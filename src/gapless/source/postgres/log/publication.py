"""The publication, which is all that the log puts in the source. It holds only tables that it cannot harm."""

from collections.abc import Collection, Iterable
from importlib.resources import files
from typing import NamedTuple

from gapless.db import quote
from gapless.db.postgres import Connection
from gapless.errors import GaplessError
from gapless.source.postgres.fingerprint import oid_array
from gapless.source.postgres.triggers import block

NAME = "gapless"
CREATE = f"CREATE PUBLICATION {NAME}"
DROP = f"DROP PUBLICATION IF EXISTS {NAME}"

_IS_SOUND = "(pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot AND NOT puballtables)"
_SOUND_ONE = f"SELECT FROM pg_publication WHERE pubname = '{NAME}' AND {_IS_SOUND}"
_PUBLISHED = files(__package__).joinpath("published.sql").read_text("utf-8")
_LISTED = f"pg_publication AS p LEFT JOIN pg_publication_rel AS r ON prpubid = p.oid WHERE pubname = '{NAME}'"

# A value that changes with the publication or its list of tables.
VERSION = f"SELECT concat(max(p.oid), ' ', max(p.xmin::text), ' ', count(r.oid), ' ', sum(r.oid::int8)) FROM {_LISTED}"


class Published(NamedTuple):
    """A table, as the publication has it."""

    sql: str  # its quoted name
    leaves: list[int]  # the oids under which the log names its rows: its own, or its partitions'
    obstacle: str | None  # why it must not be published. It follows the table's name.
    is_listed: bool
    identity: str  # it stays the same for as long as every write is published, and is empty if they are not

    @property
    def mending(self) -> list[str]:
        """The statements that put it in the publication, or take it out, as it should be."""
        if self.identity:
            return []
        adding = f"ALTER PUBLICATION {NAME} ADD TABLE ONLY {self.sql}"
        return [self.dropping] * self.is_listed + [adding] * (not self.obstacle)

    @property
    def dropping(self) -> str:
        return f"ALTER PUBLICATION {NAME} DROP TABLE ONLY {self.sql}"


def read(db: Connection, oids: Iterable[int]) -> dict[int, Published]:
    query = _PUBLISHED.replace("{roots}", oid_array(oids)).replace("{name}", NAME).replace("{is_sound}", _IS_SOUND)
    return {oid: Published(quote(schema, name), *rest) for oid, schema, name, *rest in db.execute(query)}


def listed(db: Connection) -> set[int]:
    return {oid for (oid,) in db.execute(f"SELECT prrelid FROM {_LISTED}") if oid}


def exists(db: Connection) -> bool:
    return bool(db.execute(f"SELECT FROM pg_publication WHERE pubname = '{NAME}'").rowcount)


def is_sound(db: Connection) -> bool:
    return bool(db.execute(_SOUND_ONE).rowcount)


def require(db: Connection) -> None:
    if not is_sound(db):
        raise GaplessError(f"The publication {NAME!r} is missing, or has been altered.", hint="Run `gapless install`.")


def mending(db: Connection, oids: Collection[int]) -> list[str]:
    """The statements that make the publication as it should be for these tables."""
    tables = read(db, oids).values()
    if is_sound(db):
        return [statement for table in tables for statement in table.mending]
    adding = [statement for table in tables for statement in table._replace(is_listed=False).mending]
    return [DROP] * exists(db) + [CREATE, *adding]


def script(db: Connection, oids: Collection[int]) -> list[str]:
    """Statements that publish these tables and no others, whatever was published before."""
    tables = [f"ONLY {table.sql}" for table in read(db, oids).values() if not table.obstacle]
    if not tables:
        return [DROP, CREATE]
    return [
        block(f" BEGIN IF NOT EXISTS ({_SOUND_ONE}) THEN\n    {DROP}; {CREATE};\nEND IF; END "),
        f"ALTER PUBLICATION {NAME} SET TABLE {', '.join(sorted(tables))}",
    ]


def primary_key(db: Connection, oid: int) -> list[str]:
    query = "SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)"
    return [name for (name,) in db.execute(f"{query} WHERE conrelid = $1 AND contype = 'p'", (oid,))]
