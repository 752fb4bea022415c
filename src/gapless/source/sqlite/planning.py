"""SQLite's answers to the planner."""

from typing import Any

import apsw

from gapless.config.expressions import tokens
from gapless.config.spec import ColumnType, Spec
from gapless.db import quote
from gapless.errors import ConfigError
from gapless.source.plan import BadSqlError, Plan, Relation, Scalar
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

    def indexed(self, relation: Relation) -> dict[str, bool]:
        found = self._db.execute(
            'SELECT info.name, max("unique" AND (SELECT count(*) FROM pragma_index_info(list.name)) = 1)'
            " FROM pragma_index_list(?) AS list, pragma_index_info(list.name) AS info"
            " WHERE seqno = 0 AND NOT partial GROUP BY info.name",
            (catalog.native(relation).name,),
        )
        indexed = {name: bool(unique) for name, unique in found}
        if len(relation.primary_key) == 1:  # an INTEGER PRIMARY KEY is the rowid, which no index lists
            indexed[relation.primary_key[0]] = True
        return indexed

    def index_statement(self, relation: Relation, column: str) -> str:
        name = quote(f"{catalog.native(relation).name}_{column}_index")
        return f"CREATE INDEX {name} ON {relation.sql} ({quote(column)})"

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

    def expression(self, relation: Relation, sql: str, declared: ColumnType | None) -> Scalar:
        return Scalar(f"({sql}\n)", declared or "any")

    def evaluate(self, query: str) -> Any:
        try:
            return self._db.execute(_with_strict_names(query)).get
        except (apsw.SQLError, apsw.BindingsError) as error:
            raise BadSqlError(str(error)) from None
