"""From a page's JSON to columns of values that a destination can take in bulk."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import chain
from operator import iadd
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.json import Decoder, decode, encode
from msgspec.structs import astuple

from gapless.errors import GaplessError
from gapless.mirroring.channels import Part
from gapless.mirroring.columns import Column, Naming, Shape, with_fields
from gapless.mirroring.feeds import Feed
from gapless.mirroring.values import NULL, PLAIN, fit

Fields = dict[str, list[Any]]  # some rows' values, field by field


@dataclass(frozen=True)
class Batch:
    """Some of a page's news, with each key in it at most once."""

    shape: Shape  # wide enough for these values
    values: list[list[Any]]  # of the live rows: a list for each column
    gone: list[list[Any]]  # of the rows to remove: a list for each key column
    received: int  # rows and deleted keys


def read_batches(page: Part, shape: Shape, feed: Feed, naming: Naming, size: int | None) -> Iterator[Batch]:
    """Batches of `size` rows, until one would change a column: its new kind is judged from all the rest of the page."""

    def read(start: int, stop: int | None = None) -> Batch:
        return _read_batch(encode(page.rows[start:stop]), () if start else page.deleted, shape, feed, naming)

    start = 0
    # Other keys have several spellings, such as 1.0 and 1.00, whose news must stay together.
    if size and all(column.kind in PLAIN for column in shape.key_columns):
        while start + size < len(page.rows) and (batch := read(start, start + size)).shape == shape:
            yield batch
            start += size
    yield read(start)


def _read_batch(rows: bytes, deleted_ids: Sequence[Raw], shape: Shape, feed: Feed, naming: Naming) -> Batch:
    filters, protocol = dict(feed.recipe.filters), feed.protocol_fields
    plain = {c.field: c.kind for c in shape.columns if c.used and c.kind in PLAIN and c.field not in filters}
    if deleted_ids:  # those keys are raw JSON, and will join their column
        plain = {field: kind for field, kind in plain.items() if field not in shape.key}
    expected = dict.fromkeys((*shape.by_field, *protocol))
    try:
        size, fields = _read_expected(rows, tuple((field, plain.get(field)) for field in expected))
    except (ValueError, msgspec.DecodeError):
        plain = {}
        size, fields = _read_anything(rows, expected)
        shape = with_fields(shape, (field for field in fields if field not in protocol), naming)

    live, gone = _sort_out(fields, size, shape.key, feed.tombstone_field, filters, plain)
    columns, values = {}, []
    for column in shape.columns:
        kept = fields[column.field] if live is None else [fields[column.field][row] for row in live]
        if column.field not in plain:
            column, kept = _fit(column, kept, fields, shape.key)
        if column.field in shape.key:
            _require_key(column.field, kept)
        columns[column.field] = column
        values.append(kept)

    deleted = _deleted_keys(deleted_ids, shape.key)
    removals = {field: [fields[field][row] for row in gone] + deleted[field] for field in shape.key}
    unread = [field for field in shape.key if field not in plain]
    if never_held := {row for field in unread for row in _misfits(columns[field], removals[field])}:
        removals = {
            field: [v for row, v in enumerate(keys) if row not in never_held] for field, keys in removals.items()
        }
    for field in unread:
        columns[field], removals[field] = _fit(columns[field], removals[field], fields, shape.key)
    for field, keys in removals.items():
        _require_key(field, keys)
    return Batch(Shape(tuple(columns.values()), shape.key), values, list(removals.values()), size + len(deleted_ids))


def _require_key(field: str, values: list[Any]) -> None:
    if None in values:
        hint = "Name the fields that tell rows apart with --pk."
        raise GaplessError(f"A row has no value for its key field {field!r}.", hint)


def _misfits(column: Column, keys: list[Raw]) -> list[int]:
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


def _read_expected(rows: bytes, kinds: tuple[tuple[str, str | None], ...]) -> tuple[int, Fields]:
    """The fast way, for rows with no new field and no surprise in a plain column."""
    structs = _decoder(kinds).decode(rows)
    flat: list[Any] = reduce(iadd, map(astuple, structs), [])
    return len(structs), {field: flat[n :: len(kinds)] for n, (field, _) in enumerate(kinds)}


def _read_anything(rows: bytes, expected: dict[str, None]) -> tuple[int, Fields]:
    try:
        objects = decode(rows, type=list[dict[str, Raw]])
    except (ValueError, msgspec.DecodeError) as error:
        raise GaplessError(f"The server's rows are not a list of objects: {error}.", "Check the style.") from None
    names = expected | dict.fromkeys(chain.from_iterable(objects))
    return len(objects), {field: [row.get(field, NULL) for row in objects] for field in names}


def _sort_out(
    fields: Fields,
    size: int,
    key: tuple[str, ...],
    tombstone: str | None,
    filters: dict[str, str],
    plain: dict[str, str],
) -> tuple[list[int] | None, list[int]]:
    """The positions of the rows to keep (None for all) and of those to remove. A key's last row is the one to count."""
    unwanted: set[int] = set()
    if tombstone and b"true" in encode(fields[tombstone]):
        unwanted.update(row for row, flag in enumerate(fields[tombstone]) if bytes(flag) == b"true")
    for field, wanted in filters.items():
        unwanted.update(row for row, value in enumerate(fields.get(field, [NULL] * size)) if _as_text(value) != wanted)
    parts = [fields[field] if field in plain else list(map(bytes, fields[field])) for field in key]
    keys = list(zip(*parts, strict=True)) if len(parts) > 1 else parts[0] if parts else range(size)
    if not unwanted and len(set(keys)) == size:
        return None, []
    last = sorted(dict(zip(keys, range(size), strict=True)).values())
    return [row for row in last if row not in unwanted], [row for row in last if row in unwanted]


def _as_text(value: Raw) -> str:
    with suppress(ValueError, msgspec.DecodeError):
        return decode(value, type=str)
    return str(value, "utf-8", "replace")


def _deleted_keys(ids: Sequence[Raw], key: tuple[str, ...]) -> Fields:
    if len(key) == 1:
        return {key[0]: list(ids)}
    try:
        rows = [dict(zip(key, decode(value, type=list[Raw]), strict=True)) for value in ids]
    except (ValueError, msgspec.DecodeError):
        raise GaplessError(f"A deleted id is not a list of {len(key)} values.", hint="Check --pk.") from None
    return {field: [row[field] for row in rows] for field in key}


def _fit(column: Column, values: list[Raw], fields: Fields, key: tuple[str, ...]) -> tuple[Column, list[Any]]:
    try:
        return fit(column, values)
    except ValueError as error:
        problem = f"Field {column.field!r} cannot be stored: {error}."
    for row, value in enumerate(fields[column.field]):
        try:
            fit(column, [value])
        except ValueError:
            shown = {field: encode(fields[field][row]).decode(errors="replace") for field in key or list(fields)[:3]}
            named = ", ".join(f"{field}={text[:80]}" for field, text in shown.items())
            raise GaplessError(f"{problem} The row is {named}.") from None
    raise GaplessError(problem)
