"""The triggers on a parent or a child of a SQLite table: every tap but the first.

SQLite refuses to drop a column that a trigger names, unless the name still means something afterwards. So each
expression here stands inside a query that offers the same names, as nulls. The row's own columns come first for as
long as they exist. Once one is dropped, the table has changed, and that alone brings a rescan.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import apsw

from gapless.config.expressions import arguments, columns_in, tokens
from gapless.db import quote
from gapless.source.plan import Tap
from gapless.source.sqlite.catalog import native


class _UniqueKey(NamedTuple):
    terms: list[tuple[str, str]]  # each a column or an expression, with its collation
    where: str  # of a partial index
    columns: list[str]  # all that those read


def triggers(db: apsw.Connection, queue: str, number: int, tap: Tap) -> dict[str, str]:
    """The statement that creates each trigger, by its name."""
    joining, made = tap.columns, {}
    slots = ", ".join(f"{side}{place}" for side in ("old", "new") for place in range(len(joining)))
    nulls = ["NULL"] * len(joining)

    def add(suffix: str, event: str, when: str, old: list[str], new: list[str]) -> None:
        name = f"{queue}_{number}_{suffix}"
        made[name] = (
            f"CREATE TRIGGER {name} {event} ON {tap.relation.sql}{when and ' WHEN '}{when}"
            f" BEGIN INSERT INTO {queue} (tag, tap, {slots}) VALUES (random(), {number}, {', '.join(old + new)}); END"
        )

    old, new = ([_droppable(f"{row}.{quote(column)}", [column]) for column in joining] for row in ("OLD", "NEW"))
    add("insert", "AFTER INSERT", "", nulls, new)
    add("update", "AFTER UPDATE", _differs(tap.used), old, new)
    add("delete", "AFTER DELETE", "", old, nulls)

    # REPLACE removes the rows in its way with no trigger, and afterwards nothing says what they were joined to.
    for n, key in enumerate(_unique_keys(db, tap)):
        if sorted(key.terms) == sorted((quote(column), "BINARY") for column in joining):
            continue  # the row that takes its place is joined to the same
        columns = [*joining, *key.columns]
        in_the_way = {column: _in_the_way(tap, key, column) for column in joining}
        evicted = [_droppable(value, columns) for value in in_the_way.values()]
        # A row with the same joining values is left to the insert's own trigger, which fires only if it is written.
        differences = (f"{value} IS NOT NEW.{quote(column)} COLLATE BINARY" for column, value in in_the_way.items())
        is_elsewhere, is_there = _droppable(" OR ".join(differences), columns), f"{evicted[0]} IS NOT NULL"
        add(f"insert_over_{n}", "BEFORE INSERT", f"{is_there} AND {is_elsewhere}", evicted, nulls)
        add(f"update_over_{n}", "BEFORE UPDATE", f"{_differs(key.columns)} AND {is_there}", evicted, nulls)
    return made


def _droppable(expression: str, columns: Iterable[str]) -> str:
    nulls = f"(SELECT {', '.join(f'NULL AS {quote(column)}' for column in dict.fromkeys(columns))})"
    # Two levels, since a bare name must find just one of them.
    return f"(SELECT (SELECT (SELECT {expression}) FROM {nulls} AS NEW) FROM {nulls} AS OLD)"


def _differs(columns: list[str]) -> str:
    """By value, since an ORM sets every column. 'a' and 'A' differ under any collation, and so do 1 and 1.0."""
    tests = (
        f"OLD.{name} IS NOT NEW.{name} COLLATE BINARY OR typeof(OLD.{name}) <> typeof(NEW.{name})"
        for name in map(quote, columns)
    )
    # IN, because a long chain of ORs would pass SQLite's limit on the depth of an expression.
    return _droppable(f"1 IN ({', '.join(tests)})", columns)


def _in_the_way(tap: Tap, key: _UniqueKey, joining: str) -> str:
    """A joining value of the row that has the new row's unique key."""
    new_row = ", ".join(f"NEW.{quote(column)} AS {quote(column)}" for column in key.columns)
    tests = [
        f"{term} COLLATE {quote(collation)} = (SELECT {term} FROM (SELECT {new_row}))" for term, collation in key.terms
    ]
    if key.where:
        tests.append(f"({key.where})")
    return f"(SELECT {quote(joining)} FROM {tap.relation.sql} WHERE {' AND '.join(tests)})"


def _unique_keys(db: apsw.Connection, tap: Tap) -> Iterator[_UniqueKey]:
    table = native(tap.relation)
    indexes = db.execute(
        "SELECT list.name, origin, sql FROM pragma_index_list(?) AS list LEFT JOIN sqlite_schema USING (name)"
        ' WHERE "unique" ORDER BY list.name',
        (table.name,),
    ).fetchall()
    if table.primary_key and not any(origin == "pk" for _, origin, _ in indexes):  # INTEGER PRIMARY KEY is the rowid
        yield _UniqueKey([(quote(table.primary_key[0]), "BINARY")], "", table.primary_key)
    elif not db.execute("SELECT wr FROM pragma_table_list(?) WHERE schema = 'main'", (table.name,)).get:
        yield _UniqueKey([(quote("_rowid_"), "BINARY")], "", ["_rowid_"])

    for name, _, sql in indexes:
        written, where = _parse_index(str(sql)) if sql else ([], "")
        described = db.execute("SELECT seqno, name, upper(coll) FROM pragma_index_xinfo(?) WHERE key", (name,))
        terms = [(f"({written[n]})" if column is None else quote(column), coll) for n, column, coll in described]
        read = " ".join([*(term for term, _ in terms), where])
        if columns := columns_in(read, "", table.columns):
            yield _UniqueKey(terms, where, columns)


def _parse_index(sql: str) -> tuple[list[str], str]:
    """The terms and the condition of a CREATE INDEX. SQLite describes neither an expression nor a condition."""
    found = tokens(sql)
    opening = next(place for place, token in enumerate(found) if token.is_symbol("("))
    terms = arguments(found, opening)
    rest = [token for token in found if token.start >= terms[-1][-1].end][2:]  # after the bracket and WHERE
    terms = [term[:-1] if term[-1].kind == "word" and term[-1].value in ("asc", "desc") else term for term in terms]
    return [sql[term[0].start : term[-1].end] for term in terms], sql[rest[0].start : rest[-1].end] if rest else ""
