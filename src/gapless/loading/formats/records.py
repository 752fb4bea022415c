"""JSON and JSON Lines: one object for each row."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from gapless.errors import GaplessError
from gapless.loading.formats.opening import MAX_TEXT, duckdb_reading, fetched, lines_of
from gapless.loading.kinds import INT64, Kind, fold
from gapless.loading.options import Options
from gapless.loading.spool import Row, Sheet, shown

MAX_DEPTH = 100
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_Record = tuple[int, Any]


def read_json_lines(path: Path, sheet: Sheet, options: Options) -> None:
    options.refuse("JSON Lines", "delimiter", "decimal", "sheet")
    lines = islice(enumerate(lines_of(path, sheet, options), 1), options.skip, None)
    _fill(sheet, _decoded(((number, line) for number, line in lines if line.strip()), sheet))


def read_json(path: Path, sheet: Sheet, options: Options) -> None:
    """DuckDB cuts the array into records in bounded memory. It would round their numbers, so it does no more."""
    options.refuse("JSON", "delimiter", "decimal", "skip", "sheet")
    sheet.unit = "record"
    with duckdb_reading(sheet, "JSON") as (db, file):
        first = last = ""
        with file.open("w", encoding="utf-8", newline="") as copy:
            for piece in lines_of(path, sheet, options, whole=False):
                copy.write(piece)
                first, last = first or piece.lstrip()[:1], piece.rstrip()[-1:] or last
        if (first, last) not in (("[", "]"), ("{", "}")):
            raise GaplessError(
                f"{sheet.name} is not a whole JSON array or object.",
                hint="Check that the export finished, and that the file holds nothing but JSON.",
            )
        db.execute(
            "FROM read_json_objects($1, format = $2, maximum_object_size = $3)",
            [str(file), "array" if first == "[" else "unstructured", MAX_TEXT],
        )
        records = _decoded(enumerate((text for (text,) in fetched(db)), 1), sheet)
        _fill(sheet, records if first == "[" else _unwrapped(records, sheet))


def _decoded(texts: Iterable[tuple[int, str]], sheet: Sheet) -> Iterator[_Record]:
    for number, text in texts:
        try:
            record = _decode(text)
            if text.count("{") + text.count("[") > MAX_DEPTH and _deeper(record, MAX_DEPTH):
                raise RecursionError
        except RecursionError:
            raise GaplessError(f"{sheet.place(number)}: JSON is limited to {MAX_DEPTH} levels of nesting.") from None
        except (msgspec.DecodeError, ArithmeticError) as error:
            raise GaplessError(f"{sheet.place(number)}: {shown(text.strip())} is not valid JSON: {error}.") from None
        yield number, record


def _deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not levels or any(_deeper(v, levels - 1) for v in (value.values() if isinstance(value, dict) else value))


def _unwrapped(records: Iterator[_Record], sheet: Sheet) -> Iterable[_Record]:
    """The rows of a document like {"count": 2, "data": [...]}. Any other object is a row itself."""
    head = list(islice(records, 2))
    members = head[0][1] if len(head) == 1 else {}
    lists = [name for name, v in members.items() if isinstance(v, list) and all(isinstance(row, dict) for row in v)]
    lists = [name for name in lists if members[name]] or lists
    if not lists:
        return chain(head, records)
    if len(lists) > 1:
        raise GaplessError(
            f"{sheet.name} holds several lists of rows: {', '.join(map(repr, lists))}.", hint="Export one as an array."
        )
    sheet.warnings.append(f"{sheet.name} is one object, so the rows are taken from its member {lists[0]!r}.")
    return enumerate(members[lists[0]], 1)


def _fill(sheet: Sheet, records: Iterable[_Record]) -> None:
    sheet.typed = True
    kinds: list[set[Kind]] = []
    sheet.fill(_rows(records, sheet, kinds))
    for field, seen in zip(sheet.fields, kinds, strict=True):
        field.mixed = Kind.TEXT in seen and len(seen) > 1
        if Kind.TEXT in seen or not seen:
            continue  # strings may be dates, for which JSON has no type
        if Kind.JSON in seen or (Kind.BOOLEAN in seen and len(seen) > 1):
            field.kind = Kind.JSON
        else:
            field.kind = max(seen, key=list(Kind).index)


def _rows(records: Iterable[_Record], sheet: Sheet, kinds: list[set[Kind]]) -> Iterator[Row]:
    """Each record's cells. Adds fields to the sheet as they appear, and notes in `kinds` what each has held."""
    by_folded: dict[str, int] = {}
    positions: dict[str, int] = {}
    for number, record in records:
        if not isinstance(record, dict):
            raise GaplessError(f"{sheet.place(number)}: a row must be an object, not {shown(_cell(record)[1])}.")
        cells: list[str | None] = [None] * len(kinds)
        for name, value in record.items():
            if name not in positions:
                positions[name] = by_folded.setdefault(fold(name), len(kinds))
                if positions[name] == len(kinds):
                    sheet.add_field(name.strip())
                    kinds.append(set())
                    cells.append(None)
            if value is not None:
                position = positions[name]
                if cells[position] is not None:
                    raise GaplessError(f"{sheet.place(number, name)}: another field differs only in case or spaces.")
                kind, cells[position] = _cell(value)
                kinds[position].add(kind)
        yield number, cells


def _cell(value: object) -> tuple[Kind, str]:
    if isinstance(value, str):
        return Kind.TEXT, value
    if isinstance(value, bool):
        return Kind.BOOLEAN, str(value).lower()
    if isinstance(value, int | Decimal):
        return Kind.INTEGER if isinstance(value, int) and value in INT64 else Kind.DECIMAL, str(value)
    return Kind.JSON, _encode(value).decode()
