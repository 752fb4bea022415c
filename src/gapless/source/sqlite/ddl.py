"""Tells the DDL that may have changed a table's rows unseen from the DDL that cannot have.

SQLite only counts changes to the schema. Comparing definitions is not enough, since DDL can put them back as they
were. There are two ways to do that, and each leaves a trace:

- A trigger, or its table, is dropped and made again. A new object goes to the end of sqlite_schema. We make the ring
  after its triggers, so a trigger that is made again lands behind the ring, and no longer in its old place.
- The last columns are dropped and added again. They then hold their defaults, in every row that has not been written
  since. So we keep track of the last column that holds anything else.
"""

import hashlib
from typing import Any, NamedTuple

import apsw

from gapless.db import literal, quote
from gapless.source.plan import Plan, Tap
from gapless.source.sqlite.capture import queue_name
from gapless.source.sqlite.catalog import native


class Definitions(NamedTuple):
    """Of a plan's tables and of our objects on them."""

    digest: str  # of their SQL, their places in sqlite_schema, and the columns in use
    ring_is_last: bool  # VACUUM, a restored dump and earlier releases put the triggers last
    of_taps: list[str]  # a digest of each tap's table and triggers. There are none unless the ring is last.

    @classmethod
    def read(cls, db: apsw.Connection, plan: Plan) -> "Definitions":
        queue, tables = queue_name(plan.spec.table), [native(tap.relation).name for tap in plan.taps]
        objects: list[Any] = db.execute(
            "SELECT rowid, tbl_name, sql FROM sqlite_schema"
            f" WHERE name GLOB ? OR type = 'table' AND name IN ({', '.join('?' * len(tables))}) ORDER BY rowid",
            (f"{queue}*", *tables),
        ).fetchall()
        is_the_rings = [table == queue for _, table, _ in objects]
        ring_is_last, of_taps = is_the_rings == sorted(is_the_rings), []
        for table, tap in zip(tables, plan.taps, strict=True) if ring_is_last else ():
            of_taps.append(_digest([one for one in objects if one[1] == table], tap.used))
        return cls(_digest(objects, [tap.used for tap in plan.taps]), ring_is_last, of_taps)


def _digest(*described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


class Filling:
    """How far a tap's rows are filled: the number of the last column in use that does not hold its default."""

    def __init__(self, db: apsw.Connection, tap: Tap) -> None:
        described: list[Any] = db.execute(
            "SELECT name, dflt_value FROM pragma_table_xinfo(?) WHERE NOT hidden", (native(tap.relation).name,)
        ).fetchall()
        differs = [
            f"{quote(name)} COLLATE BINARY IS NOT {_constant(db, default)}"
            for name, default in described
            if name in tap.used
        ]
        cases = [f"WHEN {test} THEN {number}" for number, test in enumerate(differs, 1)]
        self._tap = tap
        self._columns = len(cases)
        self._filled = f"CASE {' '.join(reversed(cases))} ELSE 0 END" if cases else "0"

    def measure(self, db: apsw.Connection) -> int:
        """The most of any row."""
        return self._columns if self._any(db, f"{self._filled} = {self._columns}") else self._most(db, "true")

    def after_writes(self, db: apsw.Connection, before: int, entries: str) -> int:
        """At least the most of any row, given what that was before the writes which queued these entries."""
        return before if before == self._columns else max(before, self._most(db, self._among(entries)))

    def may_have_been_reset(self, db: apsw.Connection, before: int, entries: str | None) -> bool:
        """Whether the rows that these entries do not lead to have lost their last filled column."""
        joins = " AND ".join(f"{quote(column)} NOTNULL" for column in self._tap.columns)
        others = f"{joins} AND NOT {self._among(entries)}" if entries else "true"
        return not self._any(db, f"{others} AND {self._filled} >= {before}") and self._any(db, others)

    def _among(self, entries: str) -> str:
        return f"({', '.join(map(self._tap.relation.searchable, self._tap.columns))}) IN (SELECT * FROM {entries})"

    def _any(self, db: apsw.Connection, condition: str) -> bool:
        return bool(db.execute(f"SELECT 1 FROM {self._tap.relation.sql} WHERE {condition} LIMIT 1").get)

    def _most(self, db: apsw.Connection, condition: str) -> int:
        return db.execute(f"SELECT max({self._filled}) FROM {self._tap.relation.sql} WHERE {condition}").get or 0


def _constant(db: apsw.Connection, default: str | None) -> str:
    try:
        return str(db.execute(f"SELECT quote({default or 'NULL'}\n)").get)
    except apsw.SQLError:  # a bare word is text. A column whose default calls a function cannot be added to rows.
        return literal(str(default).strip('"`[]'))
