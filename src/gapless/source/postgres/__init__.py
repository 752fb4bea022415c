"""The PostgreSQL source. `captures` says what its kinds of capture have in common, and each is a module `by_…`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psycopg

from gapless.config.spec import Layout, Spec
from gapless.db.postgres import IF_FROZEN, quick_value, unhurried
from gapless.db.shares import UNCAPPED, Shares
from gapless.source.capturing import Captures
from gapless.source.indexes import index_warnings
from gapless.source.interface import RoleNeeds, UnreadableError
from gapless.source.plan import Plan, Relation
from gapless.source.postgres import capture, catalog, planning, rendering, updating
from gapless.source.postgres.by_log import Log
from gapless.source.postgres.by_scans import Scans
from gapless.source.postgres.by_triggers import Triggers
from gapless.source.postgres.captures import Connections, PostgresCapture, read_error, selecting_nothing
from gapless.source.postgres.fingerprint import SERVER
from gapless.source.postgres.grants import granting
from gapless.source.postgres.snapshot import PostgresSnapshot
from gapless.source.spellings import misspelled_owner

_SCRIPT = """\
-- Written by `gapless install --sql`. It is safe to run twice. Run it in one transaction, as the tables' owner.

SET lock_timeout = '1s';  -- so that the application does not queue behind a statement that waits for its table

{statements}RESET lock_timeout;
"""


class PostgresSource(Captures):
    pulse_interval = 0.012
    _captures: dict[str, PostgresCapture]

    def __init__(self, url: str, shares: Shares = UNCAPPED) -> None:
        self._connections = connections = Connections(url, shares)
        self._connection, self._reading = connections.connection, connections.reading
        self._captures = {"triggers": Triggers(connections), "scans": Scans(connections), "log": Log(connections)}

    def _plans(self, specs: Sequence[Spec]) -> dict[str, list[Plan]]:
        """By their kind of capture."""
        plans: dict[str, list[Plan]] = {}
        for spec in specs:
            with self._reading() as db:
                plans.setdefault(spec.capture, []).append(planning.plan(db, spec))
        return plans

    def relations(self) -> dict[str, Relation]:
        with self._reading() as db:
            return {name: relation for name in catalog.names(db) if (relation := catalog.describe(db, name))}

    def relation(self, name: str) -> Relation | None:
        with self._reading() as db:
            return catalog.describe(db, name)

    def describe(self, spec: Spec) -> Layout:
        with self._reading() as db:
            plan = planning.plan(db, spec)
            try:
                with suppress(psycopg.errors.LockNotAvailable):  # a migration is under way
                    db.execute(selecting_nothing(plan))
            except psycopg.errors.InsufficientPrivilege as error:  # which is also what row security raises
                raise UnreadableError(spec.table, read_error(error)) from None
            return plan.layout

    def index_warnings(self, spec: Spec) -> list[str]:
        with self._reading() as db:
            return index_warnings(planning.plan(db, spec), planning.PostgresCatalog(db))

    def misspelled_owner(self, table: Spec, members: Spec) -> bytes | None:
        with self._reading() as db:
            return misspelled_owner(table, members, planning.PostgresCatalog(db))

    def install_script(self, specs: Sequence[Spec], grant: RoleNeeds | None) -> str:
        parts = [part for kind, plans in self._plans(specs).items() for part in self._captures[kind].script(plans)]
        parts += self._granting(grant) if grant else []
        return _SCRIPT.format(statements="".join(f"{part};\n\n" for part in parts))

    def grant(self, grant: RoleNeeds) -> None:
        statements = self._granting(grant)
        with self._connection() as db, capture.changing(db):
            db.execute(";".join(statements))

    def _granting(self, grant: RoleNeeds) -> list[str]:
        by_kind = self._plans([*grant.captured, *grant.looked_up])
        statements = granting(grant.role, [plan for plans in by_kind.values() for plan in plans], grant.writes)
        for kind, plans in self._plans(grant.captured).items():
            statements += self._captures[kind].grants(grant.role, plans)
        return statements

    def pulse(self) -> object:
        with self._connection() as db:
            return quick_value(db, f"SELECT {SERVER} || ' ' || pg_current_snapshot()::text")

    def quick_pulse(self) -> object:
        return object()

    def snapshot(self, store_id: str) -> PostgresSnapshot:
        return PostgresSnapshot(self._connections, self._captures, store_id)

    def owners(self, spec: Spec, key: Sequence[Any]) -> list[bytes | None]:
        with self._reading() as db, updating.refusing():
            return updating.owners(db, planning.plan(db, spec), key)

    def check_writable(self, spec: Spec, columns: Sequence[str]) -> None:
        with self._reading() as db:
            updating.check_writable(db, planning.plan(db, spec), columns)

    def update(
        self, spec: Spec, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any], *, trial: bool = False
    ) -> bytes | None:
        with self._connection() as db, updating.refusing(), db.transaction(force_rollback=trial):
            db.execute(unhurried(**rendering.SETTINGS, **IF_FROZEN, lock_timeout="2s"))
            return updating.update_row(db, planning.plan(db, spec), key, owner, values)

    def close(self) -> None:
        for kind in self._captures.values():
            kind.close()
        self._connections.close()
