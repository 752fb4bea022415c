"""The MySQL and MariaDB source.

Reading a table: `catalog` describes it, `planning` and `rendering` make its query, and `snapshot` runs that.
Watching it: `triggers` and `cascades` fill each `queue`, up to its `cap`. `capture` and `installer` put them in place,
`definer` checks the account that they run as, and `replication` that they fire at all.
What has changed: `survey` says for which tables, and `changes` says what. `witnesses` notice a TRUNCATE, and
`exchanges` a swapped partition.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pymysql

from gapless.config.spec import Layout, Spec
from gapless.db.mysql import Connection, translating
from gapless.db.pool import Pool
from gapless.db.shares import UNCAPPED, Shares
from gapless.source.capturing import Captures, NothingToInstall
from gapless.source.indexes import index_warnings
from gapless.source.interface import RoleNeeds
from gapless.source.mysql import capture, catalog, planning, updating
from gapless.source.mysql.by_triggers import Triggers
from gapless.source.mysql.capture import TableCapture
from gapless.source.mysql.memory import Memory
from gapless.source.mysql.progress import Present
from gapless.source.mysql.snapshot import MySqlSnapshot
from gapless.source.mysql.survey import with_empty_queues
from gapless.source.plan import Relation
from gapless.source.spellings import misspelled_owner


class MySqlSource(Captures):
    pulse_interval = 0.012

    def __init__(self, url: str, shares: Shares = UNCAPPED) -> None:
        connect = partial(Connection, url)
        self._readers = Pool(connect, Connection.is_idle, shares.passes)  # hold snapshots, and run DDL
        self._others = Pool(connect, Connection.is_idle, shares.source_queries)  # never wait for a rescan
        self._memory = Memory()
        self._captures = {"triggers": Triggers(self._readers, self._others, self._memory), "scans": NothingToInstall()}

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        with translating(), self._others.connection() as db:
            yield db

    def relations(self) -> dict[str, Relation]:
        with self._connection() as db:
            return {name: relation for name in catalog.names(db) if (relation := catalog.describe(db, name))}

    def relation(self, name: str) -> Relation | None:
        with self._connection() as db:
            return catalog.describe(db, name)

    def describe(self, spec: Spec) -> Layout:
        with self._connection() as db:
            return planning.plan(db, spec).layout

    def index_warnings(self, spec: Spec) -> list[str]:
        with self._connection() as db:
            return index_warnings(planning.plan(db, spec), planning.MySqlCatalog(db, spec))

    def misspelled_owner(self, table: Spec, members: Spec) -> bytes | None:
        with self._connection() as db:
            return misspelled_owner(table, members, planning.MySqlCatalog(db, table))

    def install_script(self, specs: Sequence[Spec], grant: RoleNeeds | None, *, with_account: bool = True) -> str:
        """Unless it makes an account for them, the triggers will run as whoever runs the script."""
        specs = [spec for spec in specs if not spec.polled]
        with self._connection() as db:
            captures = [TableCapture.of(db, spec) for spec in specs]
            return capture.script(db, captures, with_account=with_account) if specs else ""

    def grant(self, grant: RoleNeeds) -> None:
        """`gapless install` takes no role for MySQL."""

    def pulse(self) -> object:
        """MySQL has no count of commits. But while every queue is empty, only a receipt or DDL can be news."""
        self._review()
        specs = self._memory.surveyed
        with self._connection() as db:
            with suppress(pymysql.Error):
                if specs and len(empty := with_empty_queues(db, self._memory, specs)) == len(specs):
                    return empty, Present.read(db)
            db.execute("DO 0")
        return object()

    def quick_pulse(self) -> object:
        return object()

    def snapshot(self, store_id: str) -> MySqlSnapshot:
        self._review()
        return MySqlSnapshot(self._readers, self._others, self._memory, store_id)

    def _review(self) -> None:
        if self._memory.is_due_for_review():
            with self._connection() as db:
                self._memory.review(db)

    def owners(self, spec: Spec, key: Sequence[Any]) -> list[bytes | None]:
        with self._connection() as db:
            return updating.owners(db, planning.plan(db, spec), key)

    def check_writable(self, spec: Spec, columns: Sequence[str]) -> None:
        with self._connection() as db:
            updating.check_writable(db, planning.plan(db, spec), columns)

    def update(
        self, spec: Spec, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any], *, trial: bool = False
    ) -> bytes | None:
        with self._connection() as db:
            return updating.update_row(db, planning.plan(db, spec), key, owner, values, trial=trial)

    def close(self) -> None:
        self._readers.close()
        self._others.close()
