"""Turns SQLite rows into JSON.

This is done here and not by json_object(), which takes some blobs for JSON and prints floats differently from one
version of SQLite to the next.
"""

import logging
import math
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache, partial
from itertools import islice, starmap
from typing import Any

import apsw
import msgspec

from gapless.config.spec import Column
from gapless.db import quote
from gapless.source.interface import FIRST_BATCH, Batch, next_batch_size

log = logging.getLogger("gapless")

_encode = msgspec.json.Encoder().encode
_INFINITIES = {math.inf: "Infinity", -math.inf: "-Infinity"}  # SQLite stores NaN as null
_BOOLEANS = {0: False, 1: True}


def values_of(columns: Sequence[Column]) -> list[str]:
    return [f"t0.{quote(column.name)}" for column in columns]


def read(
    db: apsw.Connection, columns: Sequence[Column], values: list[str], owner: str, rest: str, parameters: Any = ()
) -> Generator[Batch, None, None]:
    """Render `SELECT values rest`, within a transaction."""
    render = _renderer(tuple(columns))
    done, size = 0, FIRST_BATCH
    owner = f"CAST(CAST({owner} AS TEXT) AS BLOB)"  # in the database's own encoding
    if db.pragma("encoding") != "UTF-8":
        owner = f"gapless_utf8({owner})"
    for selected in (values, [_mended(value) for value in values]):
        query = f"SELECT {', '.join(selected)}, {owner} {rest} LIMIT -1 OFFSET {done}"
        cursor = db.execute(query, parameters)
        try:
            while rows := list(islice(cursor, size)):
                bodies = render(rows)
                done, size = done + len(rows), next_batch_size(bodies)
                yield Batch(bodies, [row[-1] for row in rows])
            return
        except UnicodeDecodeError:
            log.warning("Some text in the source is not UTF-8. Its bad bytes are published as U+FFFD.")
        finally:
            cursor.close(force=True)


def prepare(db: apsw.Connection) -> None:
    encoding = db.pragma("encoding")
    mend: Any = partial(str, encoding=encoding, errors="replace")

    def to_utf8(*values: Any) -> Any:
        return values[0] and mend(values[0]).encode()

    db.create_scalar_function("gapless_mend", mend, 1)
    db.create_scalar_function("gapless_utf8", to_utf8, 1)


def _mended(value: str) -> str:
    return f"iif(typeof({value}) = 'text', gapless_mend(CAST({value} AS BLOB)), {value})"


@lru_cache(maxsize=1024)
def _renderer(columns: tuple[Column, ...]) -> Callable[[list[Any]], list[bytes]]:
    """Renders rows that hold these columns and then an owner."""
    fields = {f"c{n}": column.field for n, column in enumerate(columns)}
    booleans = [n for n, column in enumerate(columns) if column.type == "boolean"]
    # msgspec refuses quotes and control characters in a struct's field names; a dict takes any.
    plain = all(_encode(field)[1:-1] == field.encode() for field in fields.values())
    struct = msgspec.defstruct("Row", list(fields), rename=fields if plain else None, gc=False)
    record: Callable[..., object] = struct if plain else lambda *row: dict(zip(fields.values(), row, strict=True))

    def with_booleans(row: Sequence[Any]) -> list[Any]:
        values = list(row[:-1])
        for n in booleans:
            values[n] = _BOOLEANS.get(values[n], values[n])
        return values

    def render(rows: list[Any]) -> list[bytes]:
        values = list(map(with_booleans, rows)) if booleans else [row[:-1] for row in rows]
        bodies = list(map(_encode, starmap(record, values)))
        for n, body in enumerate(bodies):
            if b":null" in body and not _INFINITIES.keys().isdisjoint(values[n]):  # msgspec wrote one as null
                bodies[n] = _encode(record(*(_INFINITIES.get(value, value) for value in values[n])))
        return bodies

    return render
