"""Tells a store that was copied into another database, as for staging, from one that is where it was made."""

from typing import NamedTuple

import msgspec

from gapless.store.postgres.database import ConnectionPool
from gapless.store.postgres.metadata import PostgresNotes
from gapless.store.postgres.view import decode_state

_NOTE = "home"

_HERE = """
    SELECT system_identifier::text, datname::text, db.oid::text, store.tableoid::text
    FROM pg_control_system(), pg_database AS db, gapless_store.store
    WHERE datname = current_database()
"""


class _Home(NamedTuple):
    cluster: str
    database: str
    database_oid: str
    table_oid: str

    def is_copy_of(self, other: "_Home") -> bool:
        """A restore in place keeps the first two. pg_upgrade and a new name keep the others. A failover keeps all."""
        return self[:2] != other[:2] and self[2:] != other[2:]


class PostgresHome:
    def __init__(self, pool: ConnectionPool, notes: PostgresNotes) -> None:
        self._run = pool.run
        self._notes = notes

    def is_copy(self) -> bool:
        recorded = self._noted() or self._of_last_pass()
        return recorded is not None and self._here().is_copy_of(recorded)

    def adopt(self) -> None:
        if (here := self._here()) != self._noted():
            self._notes.put(_NOTE, {_NOTE: msgspec.json.encode(here)})

    def _here(self) -> _Home:
        return _Home(*self._run(_HERE)[0])

    def _noted(self) -> _Home | None:
        note = self._notes.get(_NOTE).get(_NOTE)
        return msgspec.json.decode(note, type=_Home) if note else None

    def _of_last_pass(self) -> _Home | None:
        """Releases 0.1 and 0.2 left no note. Their tables' lineage has all but the database's name."""
        states = [decode_state(state) for (state,) in self._run("SELECT state FROM gapless_store.tables")]
        if passed := [(state.clock, state.lineage) for state in states if state.lineage]:
            cluster, _, *oids = max(passed)[1].split("/")
            return _Home(cluster, "", *oids)
        return None
