"""What a PostgreSQL database says about its tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gapless.config.references import Reference
from gapless.config.spec import ColumnType
from gapless.db import quote
from gapless.db.postgres import Connection
from gapless.source.interface import SnapshotTooOldError
from gapless.source.plan import ON_STANDBY, ForeignKey, Relation
from gapless.source.references import by_column

_TYPES: dict[str, ColumnType] = {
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

# Follows the type of each of some columns down through domains and arrays.
_RESOLVED = """
    WITH RECURSIVE resolved (attnum, attname, declared, type, arrays, path) AS (
        SELECT attnum, attname, format_type(atttypid, atttypmod), atttypid, 0, ARRAY[atttypid] FROM {}
        UNION ALL
        SELECT attnum, attname, declared, inside, arrays + (typtype <> 'd')::int, path || inside
        FROM resolved JOIN pg_type ON oid = type, LATERAL (
            SELECT CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END
        ) AS next (inside) WHERE typtype = 'd' OR typinput = 'array_in'::regproc
    )
    SELECT attname, declared, CASE typnamespace WHEN 'pg_catalog'::regnamespace THEN typname ELSE '' END, arrays,
        (SELECT typname FROM pg_type WHERE oid = path[1]),
        ARRAY(
            SELECT DISTINCT nspname::text FROM pg_type AS t JOIN pg_namespace AS n ON n.oid = typnamespace
            WHERE t.oid = ANY (path) AND nspname <> 'pg_catalog'
        )
    FROM resolved JOIN pg_type ON oid = type WHERE typtype <> 'd' AND typinput <> 'array_in'::regproc ORDER BY attnum
"""
_COLUMNS = _RESOLVED.format("pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped")
_TYPE = _RESOLVED.format("(VALUES (1, '', $1::oid, -1)) AS one (attnum, attname, atttypid, atttypmod)")

_RELATION = """
    WITH RECURSIVE named (oid) AS (SELECT coalesce(to_regclass($1), to_regclass($2))::oid),
    below (oid) AS (
        SELECT inhrelid FROM pg_inherits JOIN named ON inhparent = named.oid
        UNION SELECT inhrelid FROM pg_inherits JOIN below ON inhparent = below.oid
    ), members AS (
        SELECT relkind, relispartition, nspname::text, relname::text
        FROM pg_class JOIN pg_namespace AS n ON n.oid = relnamespace
        WHERE pg_class.oid = ANY (ARRAY(SELECT oid FROM below))
    )
    SELECT c.oid, nspname, relname, relkind, pg_has_role(relowner, 'USAGE'), pg_is_in_recovery(), relrowsecurity,
        EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid), EXISTS (SELECT FROM members WHERE relkind = 'f'),
        ARRAY(SELECT ARRAY[nspname, relname] FROM members WHERE NOT relispartition ORDER BY 1),
        ARRAY(
            SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND attnotnull AND NOT EXISTS (
                SELECT FROM pg_constraint
                WHERE conrelid = c.oid AND contype = 'n' AND conkey[1] = attnum AND NOT convalidated
            )
        )
    FROM named LEFT JOIN pg_class AS c USING (oid) LEFT JOIN pg_namespace AS n ON n.oid = relnamespace
    WHERE named.oid IS NOT NULL
"""

_KINDS = {"r": "table", "p": "table", "v": "view", "m": "materialized view", "f": "foreign table"}

_PRIMARY_KEY = """
    SELECT attname FROM pg_constraint, unnest(conkey) WITH ORDINALITY AS key (number, place), pg_attribute
    WHERE conrelid = $1 AND contype = 'p' AND attrelid = conrelid AND attnum = number ORDER BY place
"""

# Newest first. A reference to a partitioned table has a copy for each partition, which is left out.
_REFERENCES = """
    SELECT array_agg(own.attname::text ORDER BY place), nspname || '.' || relname,
        array_agg(target.attname::text ORDER BY place)
    FROM pg_constraint AS c CROSS JOIN unnest(conkey, confkey) WITH ORDINALITY AS pair (own, target, place)
    JOIN pg_attribute AS own ON own.attrelid = conrelid AND own.attnum = pair.own
    JOIN pg_attribute AS target ON target.attrelid = confrelid AND target.attnum = pair.target
    JOIN pg_class AS parent ON parent.oid = confrelid JOIN pg_namespace AS n ON n.oid = relnamespace
    WHERE conrelid = $1 AND contype = 'f'
        AND NOT EXISTS (SELECT FROM pg_constraint WHERE oid = c.conparentid AND conrelid = c.conrelid)
    GROUP BY c.oid, nspname, relname ORDER BY c.oid DESC
"""

_FOREIGN_KEYS = """
    SELECT array_agg(own.attname::text ORDER BY place), nspname, relname,
        array_agg(target.attname::text ORDER BY place), confdeltype NOT IN ('a', 'r')
    FROM pg_constraint AS c CROSS JOIN unnest(conkey, confkey) WITH ORDINALITY AS pair (own, target, place)
    JOIN pg_attribute AS own ON own.attrelid = conrelid AND own.attnum = pair.own
    JOIN pg_attribute AS target ON target.attrelid = confrelid AND target.attnum = pair.target
    JOIN pg_class AS parent ON parent.oid = confrelid JOIN pg_namespace AS n ON n.oid = relnamespace
    WHERE conrelid = $1 AND contype = 'f' AND conparentid = 0
    GROUP BY c.oid, nspname, relname, confdeltype ORDER BY c.oid
"""

# A domain's precision is its own, and not the column's.
_RULES = """
    SELECT attname, attnotnull, attgenerated <> '', substring(
        CASE typtype WHEN 'd' THEN format_type(typbasetype, typtypmod) ELSE format_type(atttypid, atttypmod) END
        FROM '^(?:numeric[(][0-9]+,|timestamp[(])([0-9]+)[)]'
    )::int
    FROM pg_attribute JOIN pg_type ON oid = atttypid WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
"""


class ColumnRules(NamedTuple):
    """What a writer must know of a column."""

    required: bool
    generated: bool
    places: int | None  # the decimal places to which it rounds a number, or a time's seconds


class NativeType(NamedTuple):
    declared: str  # as a cast would name it
    base: str  # of the column or its elements; empty unless it is built in
    arrays: int  # how many arrays are around its elements: a domain lets one hold another
    name: str  # with no schema, so the same for every role
    schemas: Sequence[str]  # that hold it, and so its operators, if it is not built in

    @property
    def is_array(self) -> bool:
        return self.arrays > 0

    @property
    def published(self) -> ColumnType:
        return "json" if self.is_array else _TYPES.get(self.base, "text")


@dataclass(frozen=True)
class PostgresRelation(Relation):
    oid: int
    schema: str
    kind: str  # table, view, materialized view or foreign table
    native: dict[str, NativeType]
    owned: bool  # by this role, or one that it is a member of
    has_row_security: bool  # for some roles, at least
    is_partitioned: bool
    has_parent: bool  # as a partition, or by inheritance
    children: list[str]  # the quoted names of the tables that inherit from it, which partitions are not among

    @property
    def has_relatives(self) -> bool:
        return self.is_partitioned or self.has_parent or bool(self.children)


def names(db: Connection) -> list[str]:
    found = db.execute(
        """
        SELECT CASE WHEN pg_table_is_visible(c.oid) THEN relname::text ELSE nspname || '.' || relname END
        FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition
          AND nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'gapless', 'gapless_store')
          AND has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT')
          AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
        ORDER BY 1
        """
    )
    return [name for (name,) in found]


def describe(db: Connection, name: str) -> PostgresRelation | None:
    found = db.execute(_RELATION, (quote(name), quote(*name.split(".", 1)))).fetchone()
    if not found:
        return None
    oid, schema, table, kind, owned, standby, has_row_security, has_parent, has_foreign_member, children, not_null = (
        found
    )
    if oid is None:  # names are looked up in the present, and this one was made after our snapshot
        raise SnapshotTooOldError(name)
    if kind not in _KINDS:
        return None
    obstacle = None
    if _KINDS[kind] != "table":
        obstacle = f"it is a {_KINDS[kind]}"
    elif has_foreign_member:
        obstacle = "one of its partitions or children is a foreign table, whose rows change elsewhere"
    elif standby:
        obstacle = ON_STANDBY
    native = {column: NativeType(*type_) for column, *type_ in db.execute(_COLUMNS, (oid,))}
    return PostgresRelation(
        sql=quote(schema, table),
        columns={column: type_.published for column, type_ in native.items()},
        primary_key=[column for (column,) in db.execute(_PRIMARY_KEY, (oid,))],
        references=by_column(Reference(*key) for key in db.execute(_REFERENCES, (oid,))),
        watchable=not obstacle,
        obstacle=obstacle,
        # A foreign table's constraints are not enforced, and a child may do without its parent's.
        not_null=[] if kind == "f" or has_foreign_member or children else not_null,
        oid=oid,
        schema=schema,
        kind=_KINDS[kind],
        native=native,
        owned=owned,
        has_row_security=has_row_security,
        is_partitioned=kind == "p",
        has_parent=has_parent,
        children=[quote(*child) for child in children],
    )


def column_rules(db: Connection, relation: PostgresRelation) -> dict[str, ColumnRules]:
    return {column: ColumnRules(*rules) for column, *rules in db.execute(_RULES, (relation.oid,))}


def foreign_keys(db: Connection, relation: PostgresRelation) -> list[ForeignKey]:
    """Each names its parent as SQL."""
    return [
        ForeignKey(columns, quote(schema, parent), targets, acts)
        for columns, schema, parent, targets, acts in db.execute(_FOREIGN_KEYS, (relation.oid,))
    ]


def type_of(db: Connection, oid: int) -> NativeType:
    [(_, *described)] = db.execute(_TYPE, (oid,))
    return NativeType(*described)


def native(relation: Relation) -> PostgresRelation:
    assert isinstance(relation, PostgresRelation)
    return relation
