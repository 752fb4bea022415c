"""What a SQLite database says about its tables."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import apsw

from gapless.config.references import Reference
from gapless.config.spec import ColumnType
from gapless.db import quote
from gapless.source.plan import ForeignKey, Relation
from gapless.source.references import by_column
from gapless.source.sqlite import collations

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


class Comparison(NamedTuple):
    """What decides whether two values of a column are equal."""

    affinity: str  # numeric, text or none
    collation: str


class Declaration(NamedTuple):
    """What a writer must know of a table."""

    kind: str  # table, view, virtual or shadow
    strict: bool
    types: dict[str, str]  # of its columns, as they were written
    required: set[str]
    generated: set[str]


@dataclass(frozen=True)
class SqliteRelation(Relation):
    name: str
    comparisons: dict[str, Comparison]
    rowid_names: list[str]  # what a statement can call its rowid, if it has one that is not its key

    def compares_like(self, column: str, parent: Relation, target: str) -> bool:
        return self.comparisons[column] == native(parent).comparisons[target]

    def searchable(self, column: str) -> str:
        """Where a key has the application's own collation, we cannot search its index, and scan the table instead."""
        return quote(column) + ("" if self.comparisons[column].collation in collations.BUILT_IN else " COLLATE BINARY")


def _affinity(declared: str) -> str:
    type_ = _type(declared)
    return "text" if type_ == "text" else "none" if type_ == "bytes" or declared in ("", "ANY") else "numeric"


def _type(declared: str) -> ColumnType:
    if declared in ("BOOL", "BOOLEAN"):
        return "boolean"
    return next((type_ for part, type_ in _TYPES if part in declared), "any")


class _Listing(NamedTuple):
    """A schema's tables and views."""

    schema: str
    version: int
    names: dict[str, str]  # by their lower case, as SQLite makes it
    views: set[str]
    virtual: set[str]


_listings: WeakKeyDictionary[apsw.Connection, _Listing] = WeakKeyDictionary()


def _listing(db: apsw.Connection, schema: str) -> _Listing:
    """sqlite_schema has no index, so a search for each of a thousand tables would read it a thousand times.

    A connection keeps its listing for as long as SQLite keeps its own: until the schema_version changes.
    """
    version = db.pragma("schema_version", schema=schema)
    if (known := _listings.get(db)) and (known.schema, known.version) == (schema, version):
        return known
    rows: list[Any] = db.execute(
        f"SELECT lower(name), name, type, rootpage FROM {schema}.sqlite_schema WHERE type IN ('table', 'view')"
    ).fetchall()
    listing = _Listing(
        schema,
        version,
        names={lower: name for lower, name, _, _ in rows},
        views={name for _, name, kind, _ in rows if kind == "view"},
        virtual={name for _, name, kind, root_page in rows if kind == "table" and not root_page},
    )
    if db.txn_state(schema) != apsw.SQLITE_TXN_WRITE:  # after a rollback, another schema could get this version
        _listings[db] = listing
    return listing


def names(db: apsw.Connection) -> list[str]:
    found = db.execute(
        "SELECT name FROM sqlite_schema WHERE type IN ('table', 'view')"
        " AND name NOT GLOB 'sqlite_*' AND name NOT GLOB '_gapless_*' ORDER BY name"
    )
    shadows = shadow_tables(db)
    return [name for (name,) in found if name.lower() not in shadows]


def shadow_tables(db: apsw.Connection, like: str | None = None, schema: str = "main") -> dict[str, str]:
    """The tables in which virtual tables keep their data, in lower case, each with its virtual table.

    A trigger on one makes the whole file unreadable to a connection in defensive mode. Only a module knows which
    tables are its own. So where we lack the module, every table that is named after the virtual one counts.
    With `like`, only the virtual tables that this name could belong to are looked at, which is quicker.
    """
    found: dict[str, str] = {}
    for virtual in sorted(_listing(db, schema).virtual):
        if like and not like.lower().startswith(f"{virtual}_".lower()):
            continue
        named_after = db.execute(
            "SELECT name FROM pragma_table_list WHERE schema = ?3 AND type IN ('shadow', ?2)"
            " AND substr(name, 1, length(?1)) = ?1 COLLATE NOCASE",
            (f"{virtual}_", "table" if _lacks_module(db, virtual) else "shadow", schema),
        )
        found |= {name.lower(): virtual for (name,) in named_after}
    return found


def _lacks_module(db: apsw.Connection, virtual: str) -> bool:
    try:
        db.execute("SELECT count(*) FROM pragma_table_xinfo(?)", (virtual,)).fetchall()
    except apsw.SQLError as error:
        return "no such module" in str(error)
    return False


def describe(db: apsw.Connection, name: str, schema: str = "main") -> SqliteRelation | None:
    listing = _listing(db, schema)
    if (found := listing.names.get(db.execute("SELECT lower(?)", (name,)).get)) is None:
        return None
    name = found
    stored = name not in listing.views and name not in listing.virtual  # those have no pages, and take no triggers
    columns: list[Any] = db.execute(
        "SELECT name, upper(type), pk FROM pragma_table_xinfo(?) WHERE hidden <> 1", (name,)
    ).fetchall()
    # A rowid that is not the key shows in the key's index, as column -1. With no key, there is no such index.
    own_rowid = db.execute(
        "SELECT 1 FROM pragma_index_list(?) AS list, pragma_index_xinfo(list.name) WHERE origin = 'pk' AND cid = -1",
        (name,),
    ).get
    taken = {column.lower() for column, _, _ in columns}
    return SqliteRelation(
        sql=quote(name),
        columns={column: _type(declared) for column, declared, _ in columns},
        primary_key=[column for column, _, place in sorted(columns, key=lambda column: column[2]) if place],
        references=by_column(_references(db, name)),
        watchable=stored,
        not_null=[column for column, _, _ in columns if stored and db.column_metadata(schema, name, column)[2]],
        name=name,
        comparisons={
            column: Comparison(
                _affinity(declared), db.column_metadata(schema, name, column)[1].upper() if stored else "BINARY"
            )
            for column, declared, _ in columns
        },
        rowid_names=[alias for alias in ("_rowid_", "rowid", "oid") if own_rowid and alias not in taken],
    )


def _references(db: apsw.Connection, table: str) -> Iterable[Reference]:
    found: dict[int, Reference] = {}
    listed = 'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id, seq'
    parts: list[Any] = db.execute(listed, (table,)).fetchall()
    for number, parent, column, target in parts:
        key = found.setdefault(number, Reference([], parent, []))
        key.columns.append(column)
        key.targets.extend([target] if target else [])
    return found.values()


def declaration(db: apsw.Connection, relation: SqliteRelation, schema: str) -> Declaration:
    table = (relation.name, schema)
    kind, strict = db.execute("SELECT type, strict FROM pragma_table_list(?) WHERE schema = ?", table).get
    if relation.name.lower() in shadow_tables(db, relation.name, schema):
        kind = "shadow"
    columns: list[Any] = db.execute(
        'SELECT name, type, "notnull", hidden FROM pragma_table_xinfo(?, ?) WHERE hidden <> 1', table
    ).fetchall()
    return Declaration(
        kind,
        bool(strict),
        types={name: declared for name, declared, _, _ in columns},
        required={name for name, _, not_null, _ in columns if not_null},
        generated={name for name, _, _, hidden in columns if hidden},
    )


def foreign_keys(db: apsw.Connection, relation: SqliteRelation, schema: str) -> list[ForeignKey]:
    found: dict[int, ForeignKey] = {}
    listed = 'SELECT id, "table", "from", "to", on_delete FROM pragma_foreign_key_list(?, ?) ORDER BY id, seq'
    rows: list[Any] = db.execute(listed, (relation.name, schema)).fetchall()
    for number, parent, column, target, action in rows:
        key = found.setdefault(number, ForeignKey([], parent, [], action not in ("NO ACTION", "RESTRICT")))
        # With no columns named, it refers to the parent's primary key.
        nth_of_key = "SELECT name FROM pragma_table_info(?, ?) WHERE pk = ?"
        key.targets.append(target or db.execute(nth_of_key, (parent, schema, len(key.columns) + 1)).get or "rowid")
        key.columns.append(column)
    return list(found.values())


def native(relation: Relation) -> SqliteRelation:
    assert isinstance(relation, SqliteRelation)
    return relation
