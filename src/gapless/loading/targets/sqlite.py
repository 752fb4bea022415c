"""Loading into SQLite."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import apsw

from gapless.db import quote
from gapless.db.merge import MergeCounts
from gapless.db.sqlite import connect, insert_columns, translating
from gapless.db.sqlite_owner import refuse_to_lock_out_owner
from gapless.loading.kinds import Kind, TargetColumn, TargetTable
from gapless.loading.targets.database import LOCK_WAIT, Batch, Database, Lock, Referrer, Write, broken_rule, not_a_table
from gapless.source.sqlite import catalog

_SCHEMA = "source"
_DECLARED = {kind: kind.upper() for kind in Kind} | {Kind.FLOAT: "REAL", Kind.BYTES: "BLOB"}
_DECLARED_STRICT = {Kind.BOOLEAN: "INTEGER", Kind.INTEGER: "INTEGER", Kind.FLOAT: "REAL", Kind.BYTES: "BLOB"}
_NAMED: dict[str, Kind | None] = {declared: kind for kind, declared in _DECLARED.items()}
_NAMED |= {"BOOL": Kind.BOOLEAN, "DECIMAL": Kind.FLOAT, "NUMERIC": Kind.FLOAT, "ANY": None, "": None}
# With no columns named, a foreign key refers to its parent's primary key.
_FOREIGN_KEYS = f"""
    SELECT own.name, f.id, f."table", f.on_delete, f.on_update, f."from",
        coalesce(f."to", (SELECT name FROM pragma_table_info(f."table", '{_SCHEMA}') WHERE pk = f.seq + 1), 'rowid')
    FROM {_SCHEMA}.sqlite_schema AS own, pragma_foreign_key_list(own.name, '{_SCHEMA}') AS f
    WHERE own.type = 'table' ORDER BY own.name, f.id, f.seq
"""


@contextmanager
def open_sqlite(path: str) -> Iterator[Database]:
    # The source is attached, not opened, so that a first load that is refused leaves no file behind.
    with translating(f"the source {path}"), closing(connect(":memory:", create=True, wait=LOCK_WAIT)) as db:
        database = SqliteDatabase(db, Path(path))
        yield database
        database.commit()


class SqliteDatabase:
    exact = False
    insert_clause = ""
    temporary_clause = ""
    row_lock_clause = ""
    longest_name = 2**20
    reserved_names: Sequence[str] = ()

    def __init__(self, db: apsw.Connection, path: Path) -> None:
        self._db, self._path = db, path
        self._spellings: dict[bytes, str] = {}
        db.execute("PRAGMA temp_store = FILE; PRAGMA temp.cache_size = -32000; PRAGMA foreign_keys = ON")

    def sql_name(self, name: str) -> str:
        return quote(_SCHEMA, self._spellings.setdefault(name.encode().lower(), name))  # SQLite folds only ASCII

    def describe(self, name: str) -> TargetTable | None:
        if not self._path.exists():
            return None
        self._attach()
        if not (relation := catalog.describe(self._db, name, _SCHEMA)):
            return None
        declaration = catalog.declaration(self._db, relation, _SCHEMA)
        if declaration.kind != "table":
            raise not_a_table(name)
        columns = tuple(
            TargetColumn(
                column,
                declared,
                _kind(declared, relation.columns[column]),
                required=column in declaration.required,
                generated=column in declaration.generated,
                makes_numbers=relation.comparisons[column].affinity == "numeric",
            )
            for column, declared in declaration.types.items()
        )
        references = catalog.foreign_keys(self._db, relation, _SCHEMA)
        return TargetTable(
            columns,
            tuple(relation.primary_key),
            tuple(reference._replace(parent=self.sql_name(reference.parent)) for reference in references),
            strict=declaration.strict,
        )

    def declared_type(self, kind: Kind, existing: TargetTable | None) -> str:
        return _DECLARED_STRICT.get(kind, "TEXT") if existing and existing.strict else _DECLARED[kind]

    def compared_as(self, column: TargetColumn) -> str:
        return "COLLATE BINARY"

    def row_id(self, table: TargetTable) -> str | None:
        taken = {column.name.lower() for column in table.columns}
        return next((f"t.{alias}" for alias in ("rowid", "_rowid_", "oid") if alias not in taken), None)

    def finds_quickly(self, name: str) -> bool:
        relation = catalog.describe(self._db, name, _SCHEMA)
        collations = {relation.comparisons[column].collation for column in relation.primary_key} if relation else set()
        return collations == {"BINARY"}

    def referrers(self, table: str) -> list[Referrer]:
        referrers = []
        rows: list[Any] = self._db.execute(_FOREIGN_KEYS).fetchall()
        for (name, _, parent, on_delete, on_update), group in groupby(rows, key=lambda row: row[:5]):
            if self.sql_name(parent) == table:
                columns, targets = [], []
                for *_, column, target in group:
                    collation = self._db.column_metadata(_SCHEMA, parent, target)[1]
                    columns.append(f"t.{quote(column)} COLLATE {quote(collation)}")
                    targets.append(target)
                referrers.append(Referrer(name, self.sql_name(name), columns, targets, on_delete, on_update))
        return referrers

    def looking_up(self) -> AbstractContextManager[object]:
        return nullcontext()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        with translating(f"the source {self._path}"), self._db:  # a savepoint
            yield

    def create_stage(self, stage: str, table: TargetTable) -> None:
        # With the same affinities as the table, a staged value is stored just as the table would store it.
        types = ["BLOB" if column.kind is None else quote(column.declared) for column in table.columns]
        columns = ", ".join(f"c{n} {declared}" for n, declared in enumerate(types))
        self.write(f"CREATE TEMP TABLE {stage} (position INTEGER PRIMARY KEY, {columns})")

    def fill_stage(self, stage: str, table: TargetTable, batches: Iterable[Batch]) -> None:
        for batch in batches:
            insert_columns(self._db, f"INSERT OR FAIL INTO {stage}", batch)

    def finish_stage(self, stage: str, key: Sequence[str]) -> None:
        if key:
            self.write(f"CREATE INDEX temp.{stage}_key ON {stage} ({', '.join(key)})")

    def _attach(self) -> None:
        if _SCHEMA not in self._db.db_names():
            refuse_to_lock_out_owner(self._path)
            self._db.execute(f"ATTACH ? AS {_SCHEMA}; PRAGMA {_SCHEMA}.cache_size = -64000", (str(self._path),))

    def lock(self, locks: Sequence[Lock]) -> None:
        self._attach()
        if self.query(f"PRAGMA {_SCHEMA}.page_count") == (0,):
            self.query(f"PRAGMA {_SCHEMA}.journal_mode = WAL")
        self._db.execute("BEGIN IMMEDIATE; PRAGMA defer_foreign_keys = ON")

    def query(self, sql: str) -> tuple[Any, ...] | None:
        return next(iter(self._db.execute(sql).fetchall()), None)

    def write(self, sql: str) -> int:
        self._db.execute(sql)
        return self._db.changes()

    def apply(self, writes: Sequence[Write]) -> list[MergeCounts]:
        """SQLite checks foreign keys at the commit, but carries out ON DELETE at once.

        So a row that moves to another parent must be written before its old parent is deleted.
        """
        changes: dict[str, MergeCounts] = {}
        early: dict[str, int] = {}
        waiting = list(writes)
        while waiting:
            acted_on = {r.parent for write in waiting for r in write.table.references if r.acts_on_delete}
            ready = [write for write in waiting if write.merge.table not in acted_on]
            if not ready:  # they refer to each other, or to themselves
                for write in waiting:
                    with _blaming(write):
                        early[write.name] = write.merge.update(write.differences)
            for write in ready or waiting:
                with _blaming(write):
                    done = write.merge.apply(write.differences)
                changes[write.name] = done._replace(changed=early.get(write.name, done.changed))
            waiting = [write for write in waiting if write.name not in changes]
        return [changes[write.name] for write in writes]

    def advance_sequences(self, table: str, *, has_new_rows: bool) -> None:
        """SQLite keeps its own past the greatest id."""

    def commit(self) -> None:
        try:
            self._db.execute("COMMIT")
        except apsw.ConstraintError as error:
            found = self.query(f"""SELECT "table", parent FROM pragma_foreign_key_check(NULL, '{_SCHEMA}') LIMIT 1""")
            if not found:
                raise broken_rule(None, str(error)) from None
            child, parent = found
            raise broken_rule(child, f"its foreign key would refer to a row that {parent!r} does not have") from None


@contextmanager
def _blaming(write: Write) -> Iterator[None]:
    try:
        yield
    except apsw.ConstraintError as error:
        # Of SQLite's own messages none has a value in it, but a trigger's may.
        is_a_triggers = "constraint failed" not in str(error)
        raise broken_rule(write.name, str(error)) from (error if is_a_triggers else None)


def _kind(declared: str, tends_to_hold: str) -> Kind | None:
    """Our own names for types, then SQLite's rules of affinity. Other types, DATETIME too, take text as written."""
    name = declared.upper().partition("(")[0].strip()
    if name in _NAMED:
        return _NAMED[name]
    return Kind(tends_to_hold) if tends_to_hold in ("integer", "float") else Kind.TEXT
