"""Loading into SQLite."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import apsw

from gapless.db import quote
from gapless.db.sqlite import connect, insert_columns, translating
from gapless.loading.kinds import Column, Kind, Table
from gapless.loading.targets.base import Batch, Target, broken_rule, not_a_table

_DECLARED = {kind: kind.upper() for kind in Kind} | {Kind.FLOAT: "REAL", Kind.BYTES: "BLOB"}
_DECLARED_STRICT = {Kind.BOOLEAN: "INTEGER", Kind.INTEGER: "INTEGER", Kind.FLOAT: "REAL", Kind.BYTES: "BLOB"}
_NAMED: dict[str, Kind | None] = {declared: kind for kind, declared in _DECLARED.items()}
_NAMED |= {"BOOL": Kind.BOOLEAN, "DECIMAL": Kind.FLOAT, "NUMERIC": Kind.FLOAT, "ANY": None, "": None}


@contextmanager
def open_sqlite(path: str, name: str) -> Iterator[Target]:
    # The source is attached, not opened, so that a first load that is refused leaves no file behind.
    with translating(f"the source {path}"), closing(connect(":memory:", create=True)) as db:
        try:
            yield SqliteTarget(db, Path(path), name)
            db.execute("COMMIT")
        except apsw.ConstraintError as error:
            raise broken_rule(name, str(error)) from None


class SqliteTarget(Target):
    exact = False
    _temporary = "temp"

    def __init__(self, db: apsw.Connection, path: Path, name: str) -> None:
        self.name = name
        self._table = quote("source", name)
        self._db, self._path = db, path
        self._strict = False
        db.execute("PRAGMA temp_store = FILE; PRAGMA temp.cache_size = -32000")

    def describe(self) -> Table | None:
        if not self._path.exists():
            return None
        self._attach()
        listed = self._db.execute("SELECT type, strict FROM pragma_table_list(?) WHERE schema = 'source'", (self.name,))
        if not (found := listed.fetchall()):
            return None
        if found[0][0] != "table":
            raise not_a_table(self.name)
        self._strict = bool(found[0][1])
        rows: list[Any] = self._db.execute(
            """SELECT name, type, "notnull", hidden, pk FROM pragma_table_xinfo(?, 'source')""", (self.name,)
        ).fetchall()
        return Table(
            tuple(Column(name, declared, _kind(declared), bool(nn), bool(gen)) for name, declared, nn, gen, _ in rows),
            tuple(name for _, name in sorted((pk, name) for name, *_, pk in rows if pk)),
        )

    def answers_to(self, name: str) -> bool:
        return name.encode().lower() == self.name.encode().lower()  # SQLite folds only ASCII

    def new_column(self, name: str, kind: Kind) -> Column:
        return Column(name, _DECLARED_STRICT.get(kind, "TEXT") if self._strict else _DECLARED[kind], kind)

    def stage(self, table: Table, batches: Iterable[Batch]) -> None:
        # With the same affinities as the table, a staged value is stored just as the table would store it.
        types = ["BLOB" if column.kind is None else quote(column.declared) for column in table.columns]
        columns = ", ".join(f"c{n} {declared}" for n, declared in enumerate(types))
        self._db.execute(f"BEGIN; CREATE TABLE {self._stage} (line INTEGER PRIMARY KEY, {columns})")
        for batch in batches:
            insert_columns(self._db, f"INSERT OR FAIL INTO {self._stage}", batch)
        if key := [f"c{n}" for name in table.key for n, column in enumerate(table.columns) if column.name == name]:
            self._db.execute(f"CREATE INDEX temp.gapless_stage_key ON gapless_stage ({', '.join(key)})")
        self._db.execute("COMMIT")

    def _attach(self) -> None:
        if "source" not in self._db.db_names():
            self._db.execute("ATTACH ? AS source; PRAGMA source.cache_size = -64000", (str(self._path),))

    def _lock(self, *, exists: bool) -> None:
        self._attach()
        if self._query("PRAGMA source.page_count") == (0,):
            self._db.execute("PRAGMA source.journal_mode = WAL").fetchall()
        self._db.execute("BEGIN IMMEDIATE")

    def _query(self, sql: str) -> tuple[Any, ...] | None:
        return next(iter(self._db.execute(sql).fetchall()), None)

    def _write(self, sql: str) -> int:
        self._db.execute(sql)
        return self._db.changes()

    def _comparable(self, value: str, column: Column) -> str:
        return f"{value} COLLATE BINARY"

    def _row_id(self, table: Table) -> str:
        taken = {column.name.lower() for column in table.columns}
        if not (free := [alias for alias in ("rowid", "_rowid_", "oid") if alias not in taken]):
            raise broken_rule(self.name, "its columns hide the row id, so it needs a --pk")
        return f"t.{free[0]}"


def _kind(declared: str) -> Kind | None:
    """Our own names for types, then SQLite's rules of affinity. Other types, DATETIME too, take text as written."""
    name = declared.upper().partition("(")[0].strip()
    if name in _NAMED:
        return _NAMED[name]
    if "INT" in name:
        return Kind.INTEGER
    return Kind.FLOAT if any(part in name for part in ("REAL", "FLOA", "DOUB")) else Kind.TEXT
