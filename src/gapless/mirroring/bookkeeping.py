"""What a destination remembers of each table. It commits in the same transaction as the rows."""

import msgspec

from gapless.errors import GaplessError
from gapless.mirroring.columns import Shape
from gapless.mirroring.destinations.base import Destination
from gapless.mirroring.feeds import Recipe
from gapless.mirroring.styles import Checkpoint

TABLE = "_gapless_mirror"
_FORMAT = 1


class Record(msgspec.Struct, frozen=True):
    recipe: Recipe
    origin: tuple[str | None, ...]
    credential: str  # a fingerprint of the secret
    shape: Shape
    checkpoint: Checkpoint


def read_records(destination: Destination) -> dict[str, Record]:
    if destination.describe(TABLE) is None:
        return {}
    records = {}
    for name, version, text in destination.query(f"SELECT name, format, record FROM {TABLE} ORDER BY name"):
        if version != _FORMAT:
            raise GaplessError(f"A newer Gapless has written to {destination.label}.", hint="Upgrade this one.")
        try:
            records[name] = msgspec.json.decode(text, type=Record)
        except msgspec.DecodeError:
            hint = f"Drop that table, and delete its row from {TABLE}."
            raise GaplessError(f"What {destination.label} remembers of {name!r} is damaged.", hint) from None
    return records


def write_record(destination: Destination, name: str, record: Record) -> None:
    destination.query(
        f"CREATE TABLE IF NOT EXISTS {TABLE} (name text PRIMARY KEY, format integer NOT NULL, record text NOT NULL)"
    )
    destination.query(
        f"INSERT INTO {TABLE} VALUES ($1, $2, $3) "
        "ON CONFLICT (name) DO UPDATE SET format = excluded.format, record = excluded.record",
        name,
        _FORMAT,
        msgspec.json.encode(record).decode(),
    )
