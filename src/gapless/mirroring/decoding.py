"""From a page's JSON to typed values that a destination can take in bulk."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.json import Decoder, Encoder, decode, encode
from msgspec.structs import astuple

from gapless.errors import GaplessError
from gapless.mirroring import nesting
from gapless.mirroring.columns import CopyColumn, Grid, Naming, Shape, with_fields
from gapless.mirroring.feeds import Page
from gapless.mirroring.offers import Offer
from gapless.mirroring.values import NULL, PLAIN, fit

_ENCODER = Encoder(decimal_format="number")
_EXACT = Decoder(float_hook=Decimal)


@dataclass(frozen=True)
class DecodedRows:
    """One table's part of a page, with each key in it at most once."""

    shape: Shape  # wide enough for these values
    live: Grid  # in the shape's columns
    gone: list[list[Any]]  # of the rows to remove: a list for each key column
    given: list[str] | None  # of each live row, if they are partial: for each column, 1 if the row has it, else 0


class _Columns(NamedTuple):
    size: int  # in rows
    grid: Grid
    places: dict[str, int]  # of each field in the grid
    typed: Collection[str]  # the fields whose values are Python's already. The others' are raw JSON.

    def values(self, field: str) -> list[Any]:
        return self.grid.column(self.places[field]) if field in self.places else [NULL] * self.size


def decode_rows(sent: Page, shape: Shape, offer: Offer, naming: Naming) -> DecodedRows:
    partial_rows = _merged(_objects(_as_json(sent.rows)), shape.key) if offer.feed.partial else None
    deleted = nesting.decode(_as_json(sent.deleted), list[Raw])
    page = _decode(_as_json(partial_rows or sent.rows), shape, offer, has_deleted=bool(deleted))
    shape = with_fields(shape, (field for field in page.places if field not in offer.feed.protocol_fields), naming)
    kept, gone = _sort_out(page, shape.key, offer)
    live = page.grid if kept is None else page.grid.only_rows(kept)

    columns, fitted = shape.by_field, {}
    for field, column in shape.by_field.items():
        if field not in page.typed:
            columns[field], fitted[field] = _fit(column, live.column(page.places[field]), page, shape.key)
        if field in shape.key:
            _require_key(field, fitted[field] if field in fitted else live.column(page.places[field]))

    removals = _removed_keys(deleted, page, gone, [columns[field] for field in shape.key])
    for field in shape.key:
        if field not in page.typed:
            columns[field], removals[field] = _fit(columns[field], removals[field], page, shape.key)
        _require_key(field, removals[field])

    # This comes last because `live` may be the page's own grid, which the steps above need as it was sent.
    for field, place in reversed(page.places.items()):
        if field in fitted:
            live.set_column(place, fitted[field])
        elif field not in columns:
            live.drop_column(place)
    given = ["".join("01"[field in row] for field in columns) for row in partial_rows] if partial_rows else None
    return DecodedRows(Shape(tuple(columns.values()), shape.key), live, list(removals.values()), given)


def fields_in(rows: Sequence[Any]) -> set[str]:
    return set(chain(*_objects(_as_json(rows))))


def _as_json(values: Sequence[Any]) -> bytes:
    try:
        return _ENCODER.encode(values)
    except (TypeError, ValueError, RecursionError) as error:
        raise GaplessError(f"The feed gave a value that JSON cannot hold: {error}.") from None


def _objects(rows: bytes) -> list[dict[str, Raw]]:
    try:
        return list(nesting.decode(rows, list[dict[str, Raw]]))
    except (ValueError, msgspec.DecodeError) as error:
        raise GaplessError(f"The server's rows are not a list of objects: {error}.", "Check the style.") from None


def _merged(rows: list[dict[str, Raw]], key: tuple[str, ...]) -> list[dict[str, Raw]]:
    """One partial row for each key, with the last value of each field."""
    by_key: dict[tuple[bytes, ...], dict[str, Raw]] = {}
    for row in rows:
        by_key.setdefault(tuple(_as_json([_EXACT.decode(row.get(field, NULL))]) for field in key), {}).update(row)
    return list(by_key.values())


def _removed_keys(ids: Sequence[Raw], page: _Columns, gone: list[int], key: list[CopyColumn]) -> dict[str, list[Any]]:
    """The keys of the rows that are `gone`, and the deleted `ids`, field by field."""
    deleted = _deleted_keys(ids, [column.field for column in key])
    gone_rows = page.grid.only_rows(gone)
    removals = {field: gone_rows.column(page.places[field]) + keys for field, keys in deleted.items()}
    untyped = [column for column in key if column.field not in page.typed]
    never_held = {row for column in untyped for row in _misfits(column, removals[column.field])}
    return {
        field: [value for row, value in enumerate(values) if row not in never_held]
        for field, values in removals.items()
    }


def _decode(rows: bytes, shape: Shape, offer: Offer, *, has_deleted: bool) -> _Columns:
    # Filters compare a value's JSON, and deleted keys come as JSON, so those fields stay raw.
    stay_raw = {field for field, _ in offer.recipe.filters} | set(shape.key if has_deleted else ())
    kinds = {c.field: c.kind for c in shape.columns if c.used and c.kind in PLAIN and c.field not in stay_raw}
    fields: Collection[str] = dict.fromkeys([*shape.by_field, *offer.feed.protocol_fields])
    try:  # the fast way, for rows with no new field and no surprise in a column of known kind
        decoded = _decoder(tuple((field, kinds.get(field)) for field in fields)).decode(rows)
        values: Iterable[Sequence[Any]] = map(astuple, decoded)
    except (ValueError, RecursionError, msgspec.DecodeError):
        decoded, kinds = _objects(rows), {}
        fields = dict.fromkeys(chain(fields, *decoded))
        values = ([row.get(field, NULL) for field in fields] for row in decoded)
    places = {field: place for place, field in enumerate(fields)}
    return _Columns(len(decoded), Grid(values, len(fields)), places, kinds)


def _require_key(field: str, values: list[Any]) -> None:
    if None in values:
        hint = "Name the fields that tell rows apart with --pk, or as the feed's `key`."
        raise GaplessError(f"A row has no value for its key field {field!r}.", hint)


def _misfits(column: CopyColumn, keys: list[Raw]) -> list[int]:
    """The removed keys that the column cannot be holding. One from before a migration must not widen it."""

    def fits(values: list[Raw]) -> bool:
        with suppress(ValueError):
            after = fit(column, values)[0]
            return (after.kind, after.used) == (column.kind, column.used)
        return False

    return [] if fits(keys) else [row for row, key in enumerate(keys) if not fits([key])]


@lru_cache(maxsize=256)
def _decoder(kinds: tuple[tuple[str, str | None], ...]) -> Decoder[list[Any]]:
    fields = [
        (f"f{n}", PLAIN[kind] | None, None) if kind else (f"f{n}", Raw, NULL) for n, (_, kind) in enumerate(kinds)
    ]
    names = {f"f{n}": field for n, (field, _) in enumerate(kinds)}
    row: Any = msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=True, gc=False)
    return Decoder(list[row])


def _sort_out(page: _Columns, key: tuple[str, ...], offer: Offer) -> tuple[list[int] | None, list[int]]:
    """The rows to keep (None for all), and the tombstones and those that fail a filter. A key's last row counts."""
    size, unwanted = page.size, set[int]()
    if (tombstone := offer.feed.tombstone_field) and b"true" in encode(flags := page.values(tombstone)):
        unwanted.update(row for row, flag in enumerate(flags) if bytes(flag) == b"true")
    for field, wanted in offer.recipe.filters:
        unwanted.update(row for row, value in enumerate(page.values(field)) if _as_text(value) != wanted)

    parts = [page.values(field) if field in page.typed else list(map(bytes, page.values(field))) for field in key]
    keys: Sequence[object] = range(size)  # with no key, each row is its own
    if parts:
        keys = parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))
    if not unwanted and len(set(keys)) == size:
        return None, []
    last = sorted(dict(zip(keys, range(size), strict=True)).values())
    return [row for row in last if row not in unwanted], [row for row in last if row in unwanted]


def _as_text(value: Raw) -> str:
    with suppress(ValueError, msgspec.DecodeError):
        return decode(value, type=str)
    return str(value, "utf-8", "replace")


def _deleted_keys(ids: Sequence[Raw], key: Sequence[str]) -> dict[str, list[Raw]]:
    if len(key) == 1:
        return {key[0]: list(ids)}
    try:
        rows = [dict(zip(key, decode(value, type=list[Raw]), strict=True)) for value in ids]
    except (ValueError, msgspec.DecodeError):
        raise GaplessError(
            f"A deleted id is not a list of {len(key)} values.", hint="Check --pk, or the feed's `key`."
        ) from None
    return {field: [row[field] for row in rows] for field in key}


def _fit(column: CopyColumn, values: list[Raw], page: _Columns, key: tuple[str, ...]) -> tuple[CopyColumn, list[Any]]:
    try:
        return fit(column, values)
    except ValueError as error:
        problem = f"Field {column.field!r} cannot be stored: {error}."
    for row, value in enumerate(page.values(column.field)):
        try:
            fit(column, [value])
        except ValueError:
            shown = {field: encode(page.values(field)[row]) for field in key or list(page.places)[:3]}
            named = ", ".join(f"{field}={text.decode(errors='replace')[:80]}" for field, text in shown.items())
            raise GaplessError(f"{problem} The row is {named}.") from None
    raise GaplessError(problem)
