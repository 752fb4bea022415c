"""The SQL that turns MySQL rows into JSON. The server renders, so no value passes through the driver's types.

It does not use JSON_OBJECT, which reorders keys and misprints bytes and floats, and differently on the two servers.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec import Raw

from gapless.config.spec import Column
from gapless.db import literal
from gapless.db.mysql_rows import Row
from gapless.source.interface import BATCH_BYTES, BATCH_ROWS, Batch, RowError
from gapless.source.mysql.catalog import native
from gapless.source.mysql.types import LONGITUDE_FIRST, NativeType
from gapless.source.plan import Nested, Plan, Scalar, Value

# JSON holds no raw control character, so the server can use these to tell us something.
# Text that outgrows max_allowed_packet becomes NULL with only a warning. Wherever that could pass for a null or be
# left out of a list, this mark takes its place.
_TOO_LARGE, _TOO_LARGE_SQL = b"\x01", "_utf8mb4 x'01'"
# These two go around a document that we must check ourselves: MariaDB takes `1.` for JSON.
_UNCHECKED, _UNCHECKED_SQL = re.compile(b"\x02([^\x03]*)\x03"), "CONCAT(_utf8mb4 x'02', {}, _utf8mb4 x'03')"

_UNBOUNDED = ("text", "bytes", "geometry", "json", "json text")


def select(plan: Plan, columns: Sequence[Column], rows: str, *, with_owner: bool) -> str:
    """A query for the body of each of these rows, which go by t0, and perhaps its owner."""
    fallback = _object(plan, plan.layout.key, plan.values, f"'\"\":', {_TOO_LARGE_SQL}")
    selected = f"CAST(COALESCE({_object(plan, columns, plan.values)}, {fallback}) AS BINARY)"
    if with_owner and plan.spec.readers.rules:
        selected += f", {owner_bytes(plan.owner, plan.owner_type)}"
    # Other engines lock a table against writes while it is read. A buffer lets go of it before we have all the rows.
    buffered = any(native(tap.relation).engine != "InnoDB" for tap in plan.taps)
    return f"SELECT {'SQL_BUFFER_RESULT ' if buffered else ''}{selected} FROM {rows}"


def owner_bytes(owner: str, type_: NativeType) -> str:
    return f"CAST({_text(owner, type_)} AS BINARY)"


def json_of(value: str, type_: NativeType) -> str:
    """The JSON of a value, which is `null` for a null."""
    if type_.kind in _UNBOUNDED:
        return f"IF({value} IS NULL, 'null', {_json(value, type_)})"
    return f"COALESCE({_json(value, type_)}, 'null')"


def _json(value: str, type_: NativeType) -> str:
    """NULL for a null."""
    text = _text(value, type_)
    if type_.kind == "json text":
        return f"IF(JSON_VALID({text}), {_UNCHECKED_SQL.format(text)}, JSON_QUOTE({text}))"
    if type_.kind == "text":
        return f"JSON_QUOTE({text})"
    return text if type_.is_number or type_.kind == "json" else f"CONCAT('\"', {text}, '\"')"


def _text(value: str, type_: NativeType) -> str:
    """A value as it is published, but with no quotes or escapes."""
    match type_.kind:
        case "integer" | "decimal":
            return f"CONCAT({value} + 0)"  # adding drops the zeros of ZEROFILL
        case "bit":
            return f"CONCAT(CAST({value} + 0 AS UNSIGNED))"
        case "boolean":
            return f"CASE {value} WHEN 0 THEN 'false' WHEN 1 THEN 'true' ELSE CONCAT({value} + 0) END"
        case "double":
            return _double(f"CAST({value} AS DOUBLE)")
        case "float":
            return _double(_shortest(value))
        case "bytes":
            return f"REPLACE(CONVERT(TO_BASE64({value}) USING utf8mb4), _utf8mb4 x'0A', '')"
        case "geometry":
            return f"CONVERT(ST_AsText({value} {LONGITUDE_FIRST}) USING utf8mb4)"
        case "date" | "time":
            return _trimmed(f"CONCAT({value})", type_)
        case "datetime" | "timestamp":
            iso = f"REPLACE({_trimmed(f'CONCAT({value})', type_)}, ' ', 'T')"
            iso = f"CONCAT({iso}, 'Z')" if type_.kind == "timestamp" else iso
            return f"IF(LOCATE('-00', {value}), CONCAT({value}), {iso})"  # a zero date stays as it is
        case _:
            return f"CONVERT({value} USING utf8mb4)"


def _shortest(value: str) -> str:
    """The double with the fewest digits that stands for a FLOAT. The server prints six, and it may take nine."""
    exact = f"CAST({value} AS DOUBLE)"
    power = f"CAST(FLOOR(LOG10(ABS({value}))) AS SIGNED)"
    six = f"CAST(CONCAT(CAST({value} AS FLOAT)) AS DOUBLE)"  # a subquery would print as a double
    seven, eight, nine = (  # by way of text, since ROUND is not exact for very large or small numbers
        f"CAST(CONCAT(CAST(ROUND({exact} * POW(10, {n} - {power})) AS SIGNED), 'e', {power} - {n}) AS DOUBLE)"
        for n in (6, 7, 8)
    )
    return (
        f"CASE WHEN CAST({six} AS FLOAT) = {value} THEN {six}"
        f" WHEN ABS({value}) > 3.4028234e38 THEN {exact}"  # the largest, which rounds to a number that is no FLOAT
        f" WHEN CAST({seven} AS FLOAT) = {value} THEN {seven}"
        f" WHEN CAST({eight} AS FLOAT) = {value} THEN {eight} ELSE {nine} END"
    )


def _double(value: str) -> str:
    """By way of JSON, since MySQL drops digits when it makes text of a long one in any other way."""
    return f"NULLIF(CONVERT(JSON_EXTRACT(JSON_ARRAY({value}), '$[0]') USING utf8mb4), 'null')"


def _trimmed(text: str, type_: NativeType) -> str:
    return f"TRIM(TRAILING '.' FROM TRIM(TRAILING '0' FROM {text}))" if type_.has_fraction else text


def _object(plan: Plan, columns: Sequence[Column], values: Mapping[str, Value], *more: str) -> str:
    members = []
    for n, column in enumerate(columns):
        name = f"{',' if n else ''}{msgspec.json.encode(column.field).decode()}:"
        members += [literal(name), _field(plan, column, values[column.field])]
    members += ["','", *more] if members and more else more
    return f"CONCAT('{{', {', '.join(members)}, '}}')"


def _field(plan: Plan, column: Column, value: Value) -> str:
    if isinstance(value, Nested):
        return _nested(plan, column, value)
    return _spelled(column.spelling.prefix, value) if column.spelling else json_of(value.sql, value.native)


def _spelled(prefix: str, value: Scalar) -> str:
    text = f"CONCAT({literal(prefix)}, {_text(value.sql, value.native)})"
    return f"IF({value.sql} IS NULL, 'null', JSON_QUOTE({text}))"


def _nested(plan: Plan, column: Column, nested: Nested) -> str:
    """A subquery for the JSON of a parent, or of a list of children."""
    if column.shape == "values":
        item = _field(plan, column.members[0], nested.members[column.members[0].field])
    else:
        item = _object(plan, column.members, nested.members)
    item, rows = f"COALESCE({item}, {_TOO_LARGE_SQL})", f"FROM {nested.rows} WHERE {nested.condition}"
    if column.shape == "object":
        return f"COALESCE((SELECT {item} {rows}), 'null')"
    order = [f"{by} {direction}" for by, direction in nested.order]
    if nested.has_ties:  # not by the item itself, of which a sort compares only the start
        order.append(native(plan.table).digest.format(item))
    # GROUP_CONCAT cuts a list off no sooner than at max_allowed_packet, so the row around it is then too large.
    return f"CONCAT('[', COALESCE((SELECT GROUP_CONCAT({item} ORDER BY {', '.join(order)}) {rows}), ''), ']')"


def batches(plan: Plan, rows: Iterable[Row]) -> Iterator[Batch]:
    """Gathers the rows of a `select`."""
    gathered, size = [], 0
    for row in rows:
        gathered.append(row)
        size += len(row[0])
        if size >= BATCH_BYTES or len(gathered) >= BATCH_ROWS:
            yield _batch(plan, gathered)
            gathered, size = [], 0
    if gathered:
        yield _batch(plan, gathered)


def _batch(plan: Plan, rows: list[Row]) -> Batch:
    bodies = [row[0] for row in rows]
    joined = b"".join(bodies)
    if not joined.isascii():  # MySQL lets half a surrogate pair into its UTF-8
        bodies = [body.decode(errors="replace").encode() for body in bodies]
    if b"\x02" in joined:
        bodies = [_UNCHECKED.sub(_checked, body) for body in bodies]
    if _TOO_LARGE in joined:
        problem = "is larger, as JSON, than the source's max_allowed_packet"
        raise RowError(plan.spec.table, problem, "Raise that and run `gapless rescan`, or publish less of the row.")
    return Batch(bodies, [row[1] for row in rows] if len(rows[0]) > 1 else [None] * len(rows))


def _checked(match: re.Match[bytes]) -> bytes:
    """What is not JSON goes as text."""
    try:
        msgspec.json.decode(match[1], type=Raw)
    except msgspec.DecodeError:
        return msgspec.json.encode(match[1].decode())
    return match[1]
