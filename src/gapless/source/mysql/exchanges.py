"""Notices that `EXCHANGE PARTITION` may have swapped a table's rows for others, perhaps with the very same keys.

It fires no trigger, and changes nothing in the catalog that a plain user may read. But the server counts each ALTER
TABLE, and only two kinds of table can take part: one with partitions, and one with the same columns as such a one.
"""

import time
from typing import NamedTuple

from gapless.db.mysql import Connection
from gapless.source.mysql import catalog
from gapless.source.mysql.catalog import native
from gapless.source.plan import Plan


class Alters(NamedTuple):
    counted: str  # in one run of the server
    since: float  # by the monotonic clock: from when on it is known to have been that
    partitioned: list[list[str]]  # the columns of each such table in the database

    @classmethod
    def read(cls, db: Connection, server: str, before: "Alters | None") -> "Alters":
        [(_, count)] = db.query("SHOW GLOBAL STATUS LIKE 'Com_alter_table'")
        if before and before.counted == f"{server} {count}":
            return before
        return cls(f"{server} {count}", time.monotonic(), catalog.columns_of_partitioned_tables(db))

    def may_have_exchanged(self, plan: Plan, since: str) -> bool:
        """`since` is an earlier count."""
        tables = (native(tap.relation) for tap in plan.taps)
        return since != self.counted and any(t.partitions or list(t.columns) in self.partitioned for t in tables)
