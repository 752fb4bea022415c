"""What a destination remembers of each table. It commits in the same transaction as the rows.

A row of `_gapless_mirror` holds a table's TableRecord and its Record, as one JSON object. If tenants share the table,
each has its Record in `_gapless_tenants` instead.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from gapless.errors import GaplessError
from gapless.mirroring.columns import Shape
from gapless.mirroring.destinations.base import Destination
from gapless.mirroring.extras import Extras
from gapless.mirroring.offers import Origin, Recipe

_TABLES, _TENANTS = "_gapless_mirror", "_gapless_tenants"
_FORMAT = 3
_ROWS_PER_STATEMENT = 200


class TableRecord(Struct, frozen=True):
    shape: Shape
    extras: Extras = Extras()
    numbered_from: str | None = None


class Record(Struct, frozen=True):
    """Where some rows came from, and how far their feed was read."""

    recipe: Recipe
    origin: Origin
    credential: str  # a fingerprint of the secret
    checkpoint: Any  # the feed's own
    fields: tuple[str, ...] | None = None  # that the server still sends


class Books:
    """One tenant's view of the bookkeeping. Its methods need a transaction."""

    def __init__(self, destination: Destination, tenant: str | None) -> None:
        self.destination, self.tenant = destination, tenant
        self.tables: dict[str, TableRecord] = {}
        self.records: dict[str, Record] = {}

    @property
    def names(self) -> list[str]:
        """Of every table that the mirror has made."""
        return [*self.tables, *filter(None, (table.extras.history for table in self.tables.values()))]

    def load(self) -> None:
        self.tables, self.records = {}, {}
        query, found = self.destination.query, self.destination.describe([_TABLES, _TENANTS])
        tables = query(f"SELECT name, format, record FROM {_TABLES} ORDER BY name") if _TABLES in found else []
        tenants = f"SELECT name, record, must_reread FROM {_TENANTS} WHERE tenant = $1 ORDER BY name"
        shares = query(tenants, self.tenant) if self.tenant is not None and _TENANTS in found else []
        if any(version > _FORMAT for _, version, _ in tables):
            raise GaplessError(f"A newer Gapless has written to {self.destination.label}.", hint="Upgrade this one.")
        try:
            for name, version, text in tables:
                stored = _migrated(msgspec.json.decode(text), version)
                self.tables[name] = msgspec.convert(stored, TableRecord)
                if self.tenant is None and not self.tables[name].extras.tenants:
                    self.records[name] = msgspec.convert(stored, Record)
            for name, text, must_reread in shares:
                if name in self.tables and self.tables[name].extras.tenants:
                    record = msgspec.json.decode(text, type=Record)
                    self.records[name] = msgspec.structs.replace(record, checkpoint=None) if must_reread else record
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
            hint = f"Drop that table, and delete its row from {_TABLES}."
            raise GaplessError(f"What {self.destination.label} remembers of {name!r} is damaged.", hint) from None

    def write(self, entries: Mapping[str, tuple[TableRecord, Record]]) -> None:
        """Call `committed` with the same entries once the transaction has ended."""
        tables, shares = [], []
        for name, (table, record) in entries.items():
            if (table, record) != (self.tables.get(name), self.records.get(name)):
                own = msgspec.to_builtins(record) if self.tenant is None else {}
                tables.append((name, _FORMAT, msgspec.json.encode(msgspec.to_builtins(table) | own).decode()))
                shares.append((name, self.tenant, msgspec.json.encode(record).decode(), False))
        self._upsert(_TABLES, {"name": "text", "format": "integer", "record": "text"}, "name", tables)
        if self.tenant is not None:
            columns = {"name": "text", "tenant": "text", "record": "text", "must_reread": "boolean"}
            self._upsert(_TENANTS, columns, "name, tenant", shares)

    def committed(self, entries: Mapping[str, tuple[TableRecord, Record]]) -> None:
        for name, (table, record) in entries.items():
            self.tables[name], self.records[name] = table, record

    def forget_other_tenants(self, table: str) -> None:
        self._change_other_tenants(f"DELETE FROM {_TENANTS}", table)

    def have_other_tenants_reread(self, table: str) -> None:
        self._change_other_tenants(f"UPDATE {_TENANTS} SET must_reread = true", table)

    def _change_other_tenants(self, statement: str, table: str) -> None:
        if self.destination.has_table(_TENANTS):
            self.destination.query(f"{statement} WHERE name = $1 AND tenant <> $2", table, self.tenant or "")

    def _upsert(self, table: str, columns: Mapping[str, str], key: str, rows: Sequence[tuple[object, ...]]) -> None:
        definitions = ", ".join(f"{name} {type_} NOT NULL" for name, type_ in columns.items())
        settings = ", ".join(f"{name} = excluded.{name}" for name in columns if name not in key.split(", "))
        if rows:
            self.destination.query(f"CREATE TABLE IF NOT EXISTS {table} ({definitions}, PRIMARY KEY ({key}))")
        for start in range(0, len(rows), _ROWS_PER_STATEMENT):
            params = [value for row in rows[start : start + _ROWS_PER_STATEMENT] for value in row]
            marks = [f"${number + 1}" for number in range(len(params))]
            values = "), (".join(", ".join(marks[at : at + len(columns)]) for at in range(0, len(marks), len(columns)))
            upsert = f"INSERT INTO {table} VALUES ({values}) ON CONFLICT ({key}) DO UPDATE SET {settings}"
            self.destination.query(upsert, *params)


def _migrated(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Formats 1 and 2 say beside every checkpoint whether the server is a Gapless one. Only one style needs that."""
    if version >= 3:
        return stored
    old = stored["checkpoint"]
    marks, is_gapless = (old, old.pop("vouched")) if version == 1 else (old["marks"], old["bound_to_owner"])
    return stored | {"checkpoint": marks | {"is_gapless": is_gapless} if stored["origin"][0] == "position" else marks}
