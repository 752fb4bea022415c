"""What a destination remembers of each table. It commits in the same transaction as the rows."""

from collections.abc import Mapping
from typing import Any

import msgspec

from gapless.errors import GaplessError
from gapless.mirroring.columns import Shape
from gapless.mirroring.destinations.base import Destination
from gapless.mirroring.offers import Origin, Recipe

TABLE = "_gapless_mirror"
_FORMAT = 3
_RECORDS_PER_STATEMENT = 200


class Record(msgspec.Struct, frozen=True):
    recipe: Recipe
    origin: Origin
    credential: str  # a fingerprint of the secret
    shape: Shape
    checkpoint: Any  # the feed's own
    numbered_from: str | None = None


def read_records(destination: Destination) -> dict[str, Record]:
    if not destination.has_table(TABLE):
        return {}
    records = {}
    for name, version, text in destination.query(f"SELECT name, format, record FROM {TABLE} ORDER BY name"):
        if version > _FORMAT:
            raise GaplessError(f"A newer Gapless has written to {destination.label}.", hint="Upgrade this one.")
        try:
            records[name] = msgspec.convert(_migrated(msgspec.json.decode(text), version), Record)
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
            hint = f"Drop that table, and delete its row from {TABLE}."
            raise GaplessError(f"What {destination.label} remembers of {name!r} is damaged.", hint) from None
    return records


def _migrated(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Formats 1 and 2 say beside every checkpoint whether the server is a Gapless one. Only one style needs that."""
    if version >= 3:
        return stored
    old = stored["checkpoint"]
    marks, is_gapless = (old, old.pop("vouched")) if version == 1 else (old["marks"], old["bound_to_owner"])
    return stored | {"checkpoint": marks | {"is_gapless": is_gapless} if stored["origin"][0] == "position" else marks}


def write_records(destination: Destination, records: Mapping[str, Record]) -> None:
    if not records:
        return
    destination.query(
        f"CREATE TABLE IF NOT EXISTS {TABLE} (name text PRIMARY KEY, format integer NOT NULL, record text NOT NULL)"
    )
    rows = [(name, msgspec.json.encode(record).decode()) for name, record in records.items()]
    for start in range(0, len(rows), _RECORDS_PER_STATEMENT):
        params = [value for row in rows[start : start + _RECORDS_PER_STATEMENT] for value in row]
        values = ", ".join(f"(${number}, {_FORMAT}, ${number + 1})" for number in range(1, len(params), 2))
        destination.query(
            f"INSERT INTO {TABLE} VALUES {values} "
            "ON CONFLICT (name) DO UPDATE SET format = excluded.format, record = excluded.record",
            *params,
        )
