"""Turns SQLite rows into JSON.

This is done here and not by json_object(), which takes some blobs for JSON and prints floats differently from one
version of SQLite to the next. A subquery for a parent or for children calls back to the same code, as gapless_json().
"""

import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import islice, starmap
from typing import Any

import apsw
import msgspec
from msgspec import Raw

from gapless.config.spec import MAX_CHILDREN, Column
from gapless.config.spelling import spell
from gapless.source.interface import BATCH_BYTES, BATCH_ROWS, Batch
from gapless.source.plan import Nested, Scalar, Value

log = logging.getLogger("gapless")

_encode = msgspec.json.Encoder().encode
_INFINITIES = {math.inf: "Infinity", -math.inf: "-Infinity"}  # SQLite stores NaN as null
_BOOLEANS = {0: False, 1: True}

# What gapless_json() renders. SQL names each by the id of its function.
_nested_renderers: dict[int, Callable[[Sequence[Any]], bytes]] = {}


def read(
    db: apsw.Connection,
    columns: Sequence[Column],
    values: Mapping[str, Value],
    owner: str,
    rest: str,
    parameters: Any = (),
    skip: int = 0,
) -> Generator[Batch, None, None]:
    """Render `SELECT values rest`, within a transaction."""
    render = _renderer(tuple(columns))
    done = skip
    owner = owner_bytes(db, owner)
    for mend in (False, True):
        cursor = None
        try:
            cursor = db.execute(f"{query(columns, values, owner, rest, mend)} LIMIT -1 OFFSET {done}", parameters)
            while (batch := _next_batch(cursor, render)).bodies:
                done += len(batch.bodies)
                yield batch
            return
        except UnicodeDecodeError:
            log.warning("Some text in the source is not UTF-8. Its bad bytes are published as U+FFFD.")
        finally:
            if cursor:
                cursor.close(force=True)


def query(columns: Sequence[Column], values: Mapping[str, Value], owner: str, rest: str, mend: bool = False) -> str:
    return f"SELECT {_selected(columns, values, mend)}, {owner} {rest}"


def owner_bytes(db: apsw.Connection, owner: str) -> str:
    owner = f"CAST(CAST({owner} AS TEXT) AS BLOB)"  # in the database's own encoding
    return owner if db.pragma("encoding") == "UTF-8" else f"gapless_utf8({owner})"


def _next_batch(cursor: Iterator[Any], render: Callable[[list[Any]], list[bytes]]) -> Batch:
    """It takes a few rows at a time, so that a sudden run of huge rows ends the batch."""
    bodies, owners, size = list[bytes](), list[bytes | None](), 0
    while size < BATCH_BYTES and len(bodies) < BATCH_ROWS and (rows := list(islice(cursor, 32))):
        rendered = render([row[:-1] for row in rows])
        size += sum(map(len, rendered))
        bodies += rendered
        owners += [row[-1] for row in rows]
    return Batch(bodies, owners)


def prepare(db: apsw.Connection) -> None:
    encoding = db.pragma("encoding")
    mend: Any = partial(str, encoding=encoding, errors="replace")

    def to_utf8(*values: Any) -> Any:
        return values[0] and mend(values[0]).encode()

    def to_json(*values: Any) -> str:
        return _nested_renderers[values[0]](values[1:]).decode()

    db.create_scalar_function("gapless_mend", mend, 1)
    db.create_scalar_function("gapless_utf8", to_utf8, 1)
    db.create_scalar_function("gapless_json", to_json)


def _selected(columns: Sequence[Column], values: Mapping[str, Value], mend: bool) -> str:
    selected = []
    for column in columns:
        value = values[column.field]
        if isinstance(value, Scalar):
            selected.append(_mended(value.sql) if mend else value.sql)
        else:
            selected.append(_nested(column, value, mend))
    return ", ".join(selected)


def _mended(value: str) -> str:
    return f"iif(typeof({value}) = 'text', gapless_mend(CAST({value} AS BLOB)), {value})"


def _nested(column: Column, nested: Nested, mend: bool) -> str:
    """A subquery for the JSON text of a parent, or of a list of children."""
    item = f"gapless_json({_register(column)}, {_selected(column.members, nested.members, mend)})"
    rows = f"FROM {nested.rows} WHERE {nested.condition}"
    if column.shape == "object":
        return f"(SELECT {item} {rows})"
    keys = "".join(f", {by} AS by{n}" for n, (by, _) in enumerate(nested.order))
    order = [f"by{n} {direction}" for n, (_, direction) in enumerate(nested.order)] + ["item"]
    return (
        f"(SELECT '[' || coalesce(group_concat(item, ',' ORDER BY {', '.join(order)}), '') || ']'"
        f" FROM (SELECT {item} AS item{keys} {rows} LIMIT {MAX_CHILDREN + 1}))"
    )


@cache
def _register(column: Column) -> int:
    render = _value_renderer(column.members[0]) if column.shape == "values" else _row_renderer(column.members)
    _nested_renderers[id(render)] = render
    return id(render)


def _value_renderer(column: Column) -> Callable[[Sequence[Any]], bytes]:
    convert = _converter(column) or (lambda value: value)
    return lambda row: _encode(convert(_INFINITIES.get(row[0], row[0])))


def _converter(column: Column) -> Callable[[Any], Any] | None:
    """From a value as SQLite gives it to what is encoded, where the two differ."""
    if column.shape != "value":
        return lambda text: text and Raw(text)
    if spelling := column.spelling:
        unspelled = _boolean if spelling.type == "boolean" else lambda value: _INFINITIES.get(value, value)

        def spelled(value: Any) -> str | None:
            if type(value) is int and spelling.type != "boolean":  # as nearly all are
                return f"{spelling.prefix}{value}"
            return spell(_encode(unspelled(value)), spelling.prefix)

        return spelled
    return {"boolean": _boolean, "json": _document}.get(column.type)


def _boolean(value: Any) -> Any:
    return _BOOLEANS.get(value, _INFINITIES.get(value, value))


def _document(value: Any) -> Any:
    """Text that an expression of the type json gave. What is not JSON goes as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return Raw(msgspec.json.format(value, indent=-1))
    return value


def _record(columns: Sequence[Column]) -> Callable[..., object]:
    fields = {f"c{n}": column.field for n, column in enumerate(columns)}
    # msgspec refuses quotes and control characters in a struct's field names; a dict takes any.
    if all(_encode(field)[1:-1] == field.encode() for field in fields.values()):
        return msgspec.defstruct("Row", list(fields), rename=fields, gc=False)
    return lambda *row: dict(zip(fields.values(), row, strict=True))


def _row_renderer(columns: Sequence[Column]) -> Callable[[Sequence[Any]], bytes]:
    record = _record(columns)
    converters = [(n, convert) for n, column in enumerate(columns) if (convert := _converter(column))]

    def render(row: Sequence[Any]) -> bytes:
        if converters:
            row = list(row)
            for n, convert in converters:
                row[n] = convert(row[n])
        body = _encode(record(*row))
        if b":null" in body and (math.inf in row or -math.inf in row):  # msgspec wrote one as null
            return _encode(record(*(_INFINITIES.get(v, v) if type(v) is float else v for v in row)))
        return body

    return render


@lru_cache(maxsize=1024)
def _renderer(columns: tuple[Column, ...]) -> Callable[[list[Any]], list[bytes]]:
    render_row, record = _row_renderer(columns), _record(columns)
    if any(map(_converter, columns)):
        return lambda rows: list(map(render_row, rows))

    def render(rows: list[Any]) -> list[bytes]:
        """The same, with no Python code run for an ordinary row."""
        bodies = list(map(_encode, starmap(record, rows)))
        for n, body in enumerate(bodies):
            if b":null" in body and not _INFINITIES.keys().isdisjoint(rows[n]):
                bodies[n] = render_row(rows[n])
        return bodies

    return render
