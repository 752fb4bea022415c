"""What a SQLite database says about its tables."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import apsw

from gapless.config.spec import ColumnType, Spec
from gapless.db import quote
from gapless.source.plan import Plan, Relation, bad_condition, make_plan

# In the order of SQLite's own rules of affinity. A type is only what the column tends to hold.
_TYPES: list[tuple[str, ColumnType]] = [
    ("INT", "integer"),
    ("CHAR", "text"),
    ("CLOB", "text"),
    ("TEXT", "text"),
    ("BLOB", "bytes"),
    ("REAL", "float"),
    ("FLOA", "float"),
    ("DOUB", "float"),
    ("NUMERIC", "decimal"),
    ("DECIMAL", "decimal"),
]


@dataclass(frozen=True)
class SqliteRelation(Relation):
    comparisons: dict[str, tuple[ColumnType, str]]  # type and collation, by the column's name in lower case

    def compares_like(self, column: str, parent: Relation, target: str) -> bool:
        assert isinstance(parent, SqliteRelation)
        return self.comparisons.get(column.lower()) == parent.comparisons.get(target.lower())


def _type(declared: str) -> ColumnType:
    if declared in ("BOOL", "BOOLEAN"):
        return "boolean"
    return next((type_ for part, type_ in _TYPES if part in declared), "any")


def names(db: apsw.Connection) -> list[str]:
    found = db.execute(
        "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type <> 'shadow'"
        " AND name NOT GLOB 'sqlite_*' AND name NOT GLOB '_gapless_*' ORDER BY name"
    )
    return [name for (name,) in found]


def describe(db: apsw.Connection, name: str) -> Relation | None:
    found = db.execute(
        "SELECT name, rootpage FROM sqlite_schema WHERE type IN ('table', 'view') AND name = ? COLLATE NOCASE", (name,)
    ).get
    if not found:
        return None
    name, stored = found  # views and virtual tables have no pages, and take no triggers
    columns: list[Any] = db.execute(
        "SELECT name, upper(type), pk FROM pragma_table_xinfo(?) WHERE hidden <> 1", (name,)
    ).fetchall()
    references = db.execute(
        'SELECT "from", "table", "to" FROM pragma_foreign_key_list(?) GROUP BY id HAVING count(*) = 1', (name,)
    )
    return SqliteRelation(
        sql=quote(name),
        columns={column: _type(declared) for column, declared, _ in columns},
        primary_key=[column for column, _, place in sorted(columns, key=lambda column: column[2]) if place],
        references={column: (parent, target) for column, parent, target in references},
        watchable=bool(stored),
        comparisons={
            column.lower(): (_type(declared), db.column_metadata("main", name, column)[1].upper())
            for column, declared, _ in columns
            if stored
        },
    )


def can_evict(db: apsw.Connection, plan: Plan) -> bool:
    """Whether REPLACE can remove a row whose key is not the one written. No trigger fires for that row."""
    if plan.taps[0].columns != plan.table.primary_key:
        return True
    if any(column.type in ("any", "bytes") for column in plan.layout.key):  # there 1 and 1.0 are one key
        return True
    return bool(
        db.execute(
            "SELECT 1 FROM pragma_index_list(?) AS list, pragma_index_xinfo(list.name)"
            " WHERE \"unique\" AND key AND (origin <> 'pk' OR upper(coll) <> 'BINARY') LIMIT 1",
            (plan.spec.table,),
        ).get
    )


def plan(db: apsw.Connection, spec: Spec) -> Plan:
    made = make_plan(spec, partial(describe, db))
    if spec.deleted_when is not None:
        try:
            db.execute(f"SELECT 1 FROM {made.live} LIMIT 0")
        except (apsw.SQLError, apsw.BindingsError) as error:
            raise bad_condition(spec, str(error)) from None
    return made
