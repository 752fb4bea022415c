"""What a PostgreSQL database says about its tables."""

from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

from gapless.config.spec import ColumnType
from gapless.db import quote
from gapless.db.postgres import Connection
from gapless.source.plan import Relation

_FINGERPRINT = files(__package__).joinpath("fingerprint.sql").read_text("utf-8")

TYPES: dict[str, ColumnType] = {
    "int2": "integer",
    "int4": "integer",
    "int8": "integer",
    "float4": "float",
    "float8": "float",
    "numeric": "decimal",
    "bool": "boolean",
    "bytea": "bytes",
    "date": "date",
    "time": "time",
    "timestamp": "timestamp",
    "timestamptz": "timestamptz",
    "json": "json",
    "jsonb": "json",
}

# Follows each column's type down through domains and arrays.
_COLUMNS = """
    WITH RECURSIVE resolved (attnum, attname, declared, type, is_array) AS (
        SELECT attnum, attname, format_type(atttypid, atttypmod), atttypid, false
        FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, attname, declared, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
               is_array OR typtype <> 'd'
        FROM resolved JOIN pg_type ON oid = type WHERE typtype = 'd' OR typinput = 'array_in'::regproc
    )
    SELECT attname, declared, CASE typnamespace WHEN 'pg_catalog'::regnamespace THEN typname ELSE '' END, is_array
    FROM resolved JOIN pg_type ON oid = type WHERE typtype <> 'd' AND typinput <> 'array_in'::regproc ORDER BY attnum
"""

_PRIMARY_KEY = """
    SELECT attname FROM pg_constraint, unnest(conkey) WITH ORDINALITY AS key (number, place), pg_attribute
    WHERE conrelid = $1 AND contype = 'p' AND attrelid = conrelid AND attnum = number ORDER BY place
"""

# Newest first: a reference to a partitioned table comes before its copies for each partition, and so wins.
_REFERENCES = """
    SELECT own.attname, nspname || '.' || relname, target.attname
    FROM pg_constraint AS c
    JOIN pg_attribute AS own ON own.attrelid = conrelid AND own.attnum = conkey[1]
    JOIN pg_attribute AS target ON target.attrelid = confrelid AND target.attnum = confkey[1]
    JOIN pg_class AS parent ON parent.oid = confrelid JOIN pg_namespace AS n ON n.oid = relnamespace
    WHERE conrelid = $1 AND contype = 'f' AND cardinality(conkey) = 1 ORDER BY c.oid DESC
"""


class NativeType(NamedTuple):
    declared: str  # as a cast would name it
    base: str  # of the column or its elements; empty unless it is built in
    is_array: bool


@dataclass(frozen=True)
class PostgresRelation(Relation):
    oid: int
    native: dict[str, NativeType]
    lockable: bool


def names(db: Connection) -> list[str]:
    found = db.execute(
        """
        SELECT CASE WHEN pg_table_is_visible(c.oid) THEN relname::text ELSE nspname || '.' || relname END
        FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition
          AND nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'gapless', 'gapless_store')
          AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
          AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
        ORDER BY 1
        """
    )
    return [name for (name,) in found]


def describe(db: Connection, name: str) -> PostgresRelation | None:
    found = db.execute(
        """
        SELECT c.oid, nspname, relname, relkind, pg_has_role(relowner, 'USAGE')
        FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
        WHERE c.oid = coalesce(to_regclass($1), to_regclass($2)) AND relkind IN ('r', 'p', 'v', 'm', 'f')
        """,
        (quote(name), quote(*name.split(".", 1))),
    ).fetchone()
    if not found:
        return None
    oid, schema, table, kind, owned = found
    native = {column: NativeType(*type_) for column, *type_ in db.execute(_COLUMNS, (oid,))}
    return PostgresRelation(
        sql=quote(schema, table),
        columns={column: "json" if t.is_array else TYPES.get(t.base, "text") for column, t in native.items()},
        primary_key=[column for (column,) in db.execute(_PRIMARY_KEY, (oid,))],
        references={column: (parent, target) for column, parent, target in db.execute(_REFERENCES, (oid,))},
        watchable=owned and kind in "rp",
        oid=oid,
        native=native,
        lockable=kind in "rpv",
    )


def native(relation: Relation) -> PostgresRelation:
    assert isinstance(relation, PostgresRelation)
    return relation


def fingerprint(db: Connection, relations: list[str], triggers: list[str]) -> str:
    [(digest,)] = db.execute(_FINGERPRINT, (relations, triggers))
    return str(digest)
