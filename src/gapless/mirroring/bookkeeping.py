"""What a destination remembers of each table. It commits in the same transaction as the rows."""

from collections.abc import Mapping

import msgspec

from gapless.errors import GaplessError
from gapless.mirroring.columns import Shape
from gapless.mirroring.destinations.base import Destination
from gapless.mirroring.feeds import Origin, Recipe
from gapless.mirroring.styles import Checkpoint

TABLE = "_gapless_mirror"
_FORMAT = 2
_RECORDS_PER_STATEMENT = 200


class Record(msgspec.Struct, frozen=True):
    recipe: Recipe
    origin: Origin
    credential: str  # a fingerprint of the secret
    shape: Shape
    checkpoint: Checkpoint
    numbered_from: str | None = None


def read_records(destination: Destination) -> dict[str, Record]:
    if not destination.has_table(TABLE):
        return {}
    records = {}
    for name, version, text in destination.query(f"SELECT name, format, record FROM {TABLE} ORDER BY name"):
        if version > _FORMAT:
            raise GaplessError(f"A newer Gapless has written to {destination.label}.", hint="Upgrade this one.")
        try:
            records[name] = _from_format_1(text) if version == 1 else msgspec.json.decode(text, type=Record)
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
            hint = f"Drop that table, and delete its row from {TABLE}."
            raise GaplessError(f"What {destination.label} remembers of {name!r} is damaged.", hint) from None
    return records


def _from_format_1(text: str) -> Record:
    """Its checkpoint is only the marks, among which "vouched" says that the server is a Gapless one."""
    stored = msgspec.json.decode(text)
    marks = stored["checkpoint"]
    is_gapless = marks.pop("vouched")
    checkpoint = {"marks": marks, "bound_to_owner": is_gapless, "long_polls": is_gapless}
    return msgspec.convert(stored | {"checkpoint": checkpoint}, Record)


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
