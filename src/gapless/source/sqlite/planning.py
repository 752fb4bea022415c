"""SQLite's answers to the planner."""

from collections.abc import Sequence
from typing import Any

import apsw

from gapless.config.expressions import tokens
from gapless.config.spec import ColumnType, Spec
from gapless.db import quote
from gapless.errors import ConfigError
from gapless.source.plan import BadSqlError, Index, Plan, Relation, Scalar
from gapless.source.planner import make_plan
from gapless.source.sqlite import catalog, rendering


def plan(db: apsw.Connection, spec: Spec) -> Plan:
    return make_plan(spec, SqliteCatalog(db, watching=not spec.polled))


def _with_strict_names(query: str) -> str:
    """SQLite takes a "name" that is no column for text, and a condition on a renamed column would then go on quietly
    with another meaning. It never does that with a `name`.
    """
    for token in reversed(tokens(query)):
        if token.kind == "quoted" and query[token.start] == '"':
            name = query[token.start + 1 : token.end - 1].replace('""', '"').replace("`", "``")
            query = f"{query[: token.start]}`{name}`{query[token.end :]}"
    return query


class SqliteCatalog:
    no_bytes = "x''"
    native_text = None

    def __init__(self, db: apsw.Connection, *, watching: bool) -> None:
        self._db = db
        self._watching = watching

    def names(self) -> list[str]:
        return catalog.names(self._db)

    def describe(self, name: str) -> Relation | None:
        if self._watching and (virtual := catalog.shadow_tables(self._db, like=name).get(name.lower())):
            raise ConfigError(
                f"Table {name!r} seems to hold the data of the virtual table {virtual!r}. "
                "A trigger on it could keep the application from opening its database.",
                hint='Remove it from the configuration, or rescan it on a schedule with poll = "5m".',
            )
        return catalog.describe(self._db, name)

    def indexes(self, relation: Relation) -> list[Index]:
        parts: list[Any] = self._db.execute(
            'SELECT list.name, "unique", info.name FROM pragma_index_list(?) AS list,'
            " pragma_index_info(list.name) AS info WHERE NOT partial ORDER BY seqno",
            (catalog.native(relation).name,),
        ).fetchall()
        found: dict[str, Index] = {}
        for name, unique, column in parts:
            found.setdefault(name, Index([], bool(unique))).columns.append(column or "")
        # An INTEGER PRIMARY KEY is the rowid, which no index lists.
        return [*found.values(), *([Index(relation.primary_key, True)] if relation.primary_key else [])]

    def index_statement(self, relation: Relation, columns: Sequence[str]) -> str:
        name = quote("_".join([catalog.native(relation).name, *columns, "index"]))
        return f"CREATE INDEX {name} ON {relation.sql} ({', '.join(map(quote, columns))})"

    def native_type(self, relation: Relation, column: str) -> None:
        """Each value says what it is."""

    def collation(self, relation: Relation, column: str) -> str | None:
        """One of the application's own could not be joined on."""
        name = catalog.native(relation).comparisons[column].collation
        return name if name in ("NOCASE", "RTRIM") else None

    def owner_bytes(self, owner: Scalar) -> Scalar:
        return Scalar(rendering.owner_bytes(self._db, owner.sql), "bytes")

    def hexadecimal(self, sql: str) -> str:
        return f"trim(nullif(quote({sql}), 'NULL'), 'X''')"  # hex() would give no null

    def require_steady(self, sql: str) -> None:
        """Only SQLite's own functions are there, and `expressions.objection` knows those."""

    def expression(self, rows: str, sql: str, declared: ColumnType | None) -> Scalar:
        return Scalar(f"({sql}\n)", declared or "any")

    def evaluate(self, query: str) -> Any:
        try:
            return self._db.execute(_with_strict_names(query)).get
        except (apsw.SQLError, apsw.BindingsError) as error:
            raise BadSqlError(str(error)) from None
