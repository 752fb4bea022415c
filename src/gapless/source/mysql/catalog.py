"""What a MySQL or MariaDB database says about its tables."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import pymysql

from gapless.config.references import Reference
from gapless.db import literal, quote
from gapless.db.mysql import Connection, is_transient
from gapless.db.mysql_rows import Row
from gapless.source.mysql import replication
from gapless.source.mysql.types import NativeType, column_type
from gapless.source.plan import Relation
from gapless.source.references import by_column

OURS = "_gapless_"  # begins the name of each of our tables and triggers

# Each query begins with the table's name, and has a plain condition on it, so that MariaDB opens no other table.
_DEFINITIONS = """
    SELECT table_name, table_type, engine, CONCAT(create_time), DATABASE()
    FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name {named};

    SELECT table_name, column_name, data_type, column_type, collation_name, COALESCE(generation_expression, ''),
        is_nullable
    FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name {named} ORDER BY ordinal_position;

    SELECT table_name, index_name, column_name, non_unique FROM information_schema.statistics
    WHERE table_schema = DATABASE() AND table_name {named} AND index_type = 'BTREE' ORDER BY index_name, seq_in_index;

    SELECT table_name, constraint_name, column_name,
        referenced_table_schema, referenced_table_name, referenced_column_name
    FROM information_schema.key_column_usage
    WHERE table_schema = DATABASE() AND table_name {named} AND referenced_table_name IS NOT NULL
    ORDER BY constraint_name, ordinal_position;

    SELECT table_name, constraint_name, delete_rule, update_rule FROM information_schema.referential_constraints
    WHERE constraint_schema = DATABASE() AND table_name {named};

    SELECT table_name, COALESCE(subpartition_name, partition_name) FROM information_schema.partitions
    WHERE table_schema = DATABASE() AND table_name {named} AND partition_name IS NOT NULL ORDER BY 2;

    SELECT event_object_table, trigger_name, event_object_table, LEFT(action_statement, 40), CONCAT(created), definer
    FROM information_schema.triggers WHERE event_object_schema = DATABASE() AND event_object_table {named}
    AND definer IS NOT NULL ORDER BY 2;

    SELECT NULL, NULL FROM DUAL WHERE FALSE /*M! UNION ALL SELECT table_name, constraint_name
    FROM information_schema.check_constraints WHERE constraint_schema = DATABASE() AND table_name {named}
    AND level = 'Column' AND check_clause LIKE 'json_valid(%' */
"""

_NAME, _RULE = '(?:"[^"]*")+', "(CASCADE|SET NULL|NO ACTION|RESTRICT)"
_FOREIGN_KEY = re.compile(
    rf'^  CONSTRAINT ({_NAME}) FOREIGN KEY (?:"[^"]*"|[^"\n])*\)(?: ON DELETE {_RULE})?(?: ON UPDATE {_RULE})?,?$',
    re.MULTILINE,
)


class Index(NamedTuple):
    name: str
    columns: list[str]
    unique: bool


class Constraint(NamedTuple):
    """A foreign key."""

    columns: list[str]
    parent: str
    targets: list[str]
    on_delete: str  # CASCADE, SET NULL, RESTRICT or NO ACTION
    on_update: str
    is_local: bool  # whether the parent is in the same database

    @property
    def acts(self) -> bool:
        return not {self.on_delete, self.on_update}.isdisjoint(("CASCADE", "SET NULL"))


class FoundTrigger(NamedTuple):
    name: str
    table: str
    beginning: str  # of its body
    created: str
    definer: str


@dataclass(frozen=True)
class MySqlRelation(Relation):
    name: str
    engine: str | None  # None for a view
    created: str | None
    native: dict[str, NativeType]
    indexes: list[Index]
    constraints: list[Constraint]
    partitions: list[str]
    triggers: list[FoundTrigger]  # ours, for whichever served table
    digest: str  # the SQL that settles the order of children where nothing else does, given a child's JSON

    def column_named(self, name: str) -> str:
        """A column as the table spells it, which a foreign key need not."""
        return next((column for column in self.columns if column.lower() == name.lower()), name)

    def with_key(self, key: Collection[str]) -> "MySqlRelation":
        """A TINYINT(1) that names a row is a number, and no boolean."""
        numbers = {c: t._replace(kind="integer") for c, t in self.native.items() if c in key and t.kind == "boolean"}
        return replace(self, native=self.native | numbers, columns=self.columns | dict.fromkeys(numbers, "integer"))


def names(db: Connection) -> list[str]:
    return sorted(name for name in all_names(db) if not name.startswith(OURS))


def all_names(db: Connection) -> set[str]:
    return {name for name, kind in db.query("SHOW FULL TABLES") if kind != "SEQUENCE"}


def describe(db: Connection, name: str) -> MySqlRelation | None:
    if not name or "\0" in name or max(name) > "\uffff":  # no table can be named so, and asking would be an error
        return None
    found = describe_all(db, [name])
    return found.get(name) or next(iter(found.values()), None)  # a server may be set to ignore the case of names


def describe_all(db: Connection, names: Collection[str]) -> dict[str, MySqlRelation]:
    """Those of these tables that exist, in one round trip."""
    listed = ", ".join(map(literal, names))
    results = db.execute(_DEFINITIONS.replace("{named}", f"= {listed}" if len(names) == 1 else f"IN ({listed})"))
    by_table = [_by_first(map(_decoded, rows)) for rows in results]
    tables, columns, *_ = by_table
    obstacle = replication.obstacle(db)
    return {name: _relation(db, name, [rows[name] for rows in by_table], obstacle) for name in tables if columns[name]}


def _relation(db: Connection, name: str, results: list[list[Row]], of_server: str | None) -> MySqlRelation:
    tables, columns, index_parts, key_parts, rules, partitions, triggers, json_columns = results
    kind, engine, created, database = tables[0]
    types = {column: column_type(*rest, holds_json=(column,) in json_columns) for column, *rest, _ in columns}
    # Each key of a system-versioned table ends in a column, perhaps hidden, that is the same for all rows that we see.
    ending = {column for column, *_, expression, _ in columns if expression == "ROW END"}
    indexes = _indexes([part for part in index_parts if not (part[1] in ending and int(part[2]) == 0)])
    primary_key = [c for index in indexes if index.name == "PRIMARY" for c in index.columns if c in types]
    if key_parts and not rules:
        rules = _rules_as_declared(db, name)
    constraints = _constraints(key_parts, rules, database)
    obstacle = _obstacle(kind, engine, constraints) or of_server
    return MySqlRelation(
        sql=quote(name),
        columns={column: type_.published for column, type_ in types.items()},
        primary_key=primary_key,
        references=by_column(Reference(c.columns, c.parent, c.targets) for c in constraints if c.is_local),
        watchable=not obstacle,
        obstacle=obstacle,
        not_null=[column for column, *_, nullable in columns if engine and nullable == "NO"],
        name=name,
        engine=engine,
        created=created,
        native=types,
        indexes=indexes,
        constraints=constraints,
        partitions=[partition for (partition,) in partitions],
        triggers=[FoundTrigger(*row) for row in triggers if row[0].startswith(OURS)],
        # MySQL 9.6 has no MD5. Elsewhere, another digest would reorder published lists, and so send their rows again.
        digest="MD5({})" if db.is_mariadb or db.version < (9, 6) else "SHA2({}, 256)",
    ).with_key([*primary_key, *(column for constraint in constraints for column in constraint.columns)])


def columns_of_partitioned_tables(db: Connection) -> list[list[str]]:
    partitioned = db.query(
        "SELECT table_name FROM information_schema.tables"
        " WHERE table_schema = DATABASE() AND create_options LIKE '%partitioned%'"
    )
    described = describe_all(db, [name for (name,) in map(_decoded, partitioned)]) if partitioned else {}
    return [list(table.columns) for table in described.values()]


def our_triggers(db: Connection) -> list[FoundTrigger]:
    """On any table: renaming a table takes its triggers along."""
    rows = db.query(
        "SELECT trigger_name, event_object_table, LEFT(action_statement, 40), CONCAT(created), definer"
        " FROM information_schema.triggers WHERE event_object_schema = DATABASE() AND definer IS NOT NULL ORDER BY 1"
    )
    return [FoundTrigger(*row) for row in map(_decoded, rows) if row[0].startswith(OURS)]


def _decoded(row: Row) -> Row:
    """MySQL declares some of its catalog's text as binary."""
    return tuple(value.decode() if isinstance(value, bytes) else value for value in row)


def _by_first(rows: Iterable[Row]) -> defaultdict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[0]].append(row[1:])
    return groups


def _indexes(parts: list[Row]) -> list[Index]:
    return [
        Index(name, [column for column, _ in rows], unique=not int(rows[0][1]))
        for name, rows in _by_first(parts).items()
    ]


def _rules_as_declared(db: Connection, table: str) -> list[Row]:
    """MariaDB's catalog shows what foreign keys do only to a user who may do more than read the whole database."""
    try:
        [(_, definition)] = db.query(f"SET STATEMENT sql_quote_show_create = 1 FOR SHOW CREATE TABLE {quote(table)}")
    except pymysql.Error as error:
        if is_transient(error):
            raise
        return []
    return [
        (name[1:-1].replace('""', '"'), on_delete or "RESTRICT", on_update or "RESTRICT")
        for name, on_delete, on_update in _FOREIGN_KEY.findall(definition)
    ]


def _constraints(parts: list[Row], rules: list[Row], database: str) -> list[Constraint]:
    found = []
    for name, rows in _by_first(parts).items():
        columns, schemas, parents, targets = map(list, zip(*rows, strict=True))
        # To take rules that we cannot see for cascades loses nothing.
        on_delete, on_update = next((row[1:] for row in rules if row[0] == name), ("CASCADE", "CASCADE"))
        found.append(Constraint(columns, parents[0], targets, on_delete, on_update, schemas[0] == database))
    return found


def _obstacle(kind: str, engine: str | None, constraints: list[Constraint]) -> str | None:
    if kind == "VIEW":
        return "it is a view"
    if engine != "InnoDB":
        return f"its engine is {engine}, and only InnoDB commits a write together with its triggers'"
    if any(constraint.acts and not constraint.is_local for constraint in constraints):
        return "a foreign key cascades to it from another database"
    return None


def native(relation: Relation) -> MySqlRelation:
    assert isinstance(relation, MySqlRelation)
    return relation
