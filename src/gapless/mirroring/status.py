"""`_gapless_status`: how each table's last run ended, for those who build on the copy."""

from collections.abc import Collection

from gapless.clock import micros, system_clock, to_datetime
from gapless.db import literal
from gapless.mirroring.destinations.base import Destination
from gapless.mirroring.extras import SYNCED_AT

_TABLE = "_gapless_status"


def timestamp(instant: int) -> str:
    """As SQL. All have one length, so that they also sort rightly as SQLite's text."""
    return f"'{to_datetime(instant):%Y-%m-%dT%H:%M:%S.%f}Z'"


class StatusTable:
    """One tenant's rows in it, for the length of a transaction."""

    def __init__(self, destination: Destination, tenant: str | None) -> None:
        self._destination = destination
        self._tenant = "NULL" if tenant is None else literal(tenant)
        self._is_own = f"tenant IS NOT DISTINCT FROM {self._tenant}"
        time = destination.column_type(SYNCED_AT)
        columns = f"table_name text NOT NULL, tenant text, status text NOT NULL, synced_at {time}, exact_at {time}"
        destination.query(f"CREATE TABLE IF NOT EXISTS {_TABLE} ({columns})")
        self._listed = {name for (name,) in destination.query(f"SELECT table_name FROM {_TABLE} WHERE {self._is_own}")}

    def next_instant(self) -> int:
        """The time for this commit. It is after every earlier one's, even if the clock has been set back."""
        latest = self._destination.unix_seconds("CAST(max(synced_at) AS text)")
        [(seconds,)] = self._destination.query(f"SELECT {latest} FROM {_TABLE}")
        return max(system_clock(), micros(seconds or 0) + 1)

    def note(
        self, tables: Collection[str], status: str | None, synced_at: int | None = None, exact_at: float | None = None
    ) -> None:
        """What is None stays as it was."""
        if new := set(tables) - self._listed:
            rows = ", ".join(f"({literal(name)}, {self._tenant}, 'stale')" for name in sorted(new))
            self._destination.query(f"INSERT INTO {_TABLE} (table_name, tenant, status) VALUES {rows}")
            self._listed |= new
        values = {
            "status": status and literal(status),
            "synced_at": synced_at and timestamp(synced_at),
            "exact_at": exact_at and timestamp(micros(exact_at)),
        }
        settings = ", ".join(f"{column} = {value}" for column, value in values.items() if value)
        named = f"table_name IN ({', '.join(map(literal, tables))})"
        self._destination.query(f"UPDATE {_TABLE} SET {settings} WHERE {self._is_own} AND {named}")

    def forget(self, table: str) -> None:
        """For every tenant."""
        self._destination.query(f"DELETE FROM {_TABLE} WHERE table_name = $1", table)
        self._listed.discard(table)
