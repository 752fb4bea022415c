"""JSON and JSON Lines: one object for each row."""

from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from gapless.errors import GaplessError
from gapless.loading.formats.json_mistakes import mistake_in, mistake_in_line
from gapless.loading.formats.opening import MAX_TEXT, WrongFormatError, duckdb_reading, fetched, lines_of
from gapless.loading.kinds import INT64, Kind, fold
from gapless.loading.options import Options
from gapless.loading.spool import Cell, File, Row, shown

MAX_DEPTH = 100
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_Record = tuple[int, Any]


def read_json_lines(path: Path, file: File, options: Options) -> None:
    options.refuse("JSON Lines", "delimiter", "quote", "escape", "header", "skip_footer", "sheet")
    lines = islice(enumerate(lines_of(path, file, options), 1), options.skip, None)
    records = _decoded(((number, line) for number, line in lines if line.strip()), file, mistake_in_line)
    _fill(file, records, options)


def read_json(path: Path, file: File, options: Options) -> None:
    options.refuse("JSON", "delimiter", "quote", "escape", "header", "skip", "skip_footer", "sheet")
    file.unit = "record"
    try:
        _read_document(path, file, options)
    except WrongFormatError:
        # DuckDB gives only an offset in bytes. A likely cause, and its line, are of more use.
        previous = ""
        for number, line in enumerate(lines_of(path, file, options, whole=False), 1):
            if len(line) >= MAX_TEXT:
                break
            comma = "," if previous.endswith(",") else ""  # it is a mistake if this line closes a bracket
            if mistake := mistake_in(comma + line.rstrip()):
                raise GaplessError(f"{file.name}, line {number}, is not valid JSON: {mistake}.") from None
            previous = line.rstrip() or previous
        raise


def _read_document(path: Path, file: File, options: Options) -> None:
    """DuckDB cuts the array into records in bounded memory. It would round their numbers, so it does no more."""
    with duckdb_reading(file, "JSON") as (db, copied):
        first = last = ""
        with copied.open("w", encoding="utf-8", newline="") as copy:
            for piece in lines_of(path, file, options, whole=False):
                copy.write(piece)
                first, last = first or piece.lstrip()[:1], piece.rstrip()[-1:] or last
        if (first, last) not in (("[", "]"), ("{", "}")):
            raise WrongFormatError(
                f"{file.name} is not a whole JSON array or object.",
                hint="Check that the export finished, and that the file holds nothing but JSON.",
            )
        db.execute(
            "FROM read_json_objects($1, format = $2, maximum_object_size = $3)",
            [str(copied), "array" if first == "[" else "unstructured", MAX_TEXT],
        )
        records = _decoded(enumerate((text for (text,) in fetched(db)), 1), file, mistake_in)
        _fill(file, records if first == "[" else _unwrapped(records, file), options)


def _decoded(texts: Iterable[tuple[int, str]], file: File, diagnose: Callable[[str], str | None]) -> Iterator[_Record]:
    for number, text in texts:
        try:
            record = _decode(text)
            if text.count("{") + text.count("[") > MAX_DEPTH and _deeper(record, MAX_DEPTH):
                raise RecursionError
        except RecursionError:
            raise GaplessError(f"{file.place(number)}: JSON is limited to {MAX_DEPTH} levels of nesting.") from None
        except (msgspec.DecodeError, ArithmeticError) as error:
            reason = diagnose(text) or error
            raise GaplessError(f"{file.place(number)}: {shown(text.strip())} is not valid JSON: {reason}.") from None
        if not isinstance(record, dict):
            cause = f": {mistake}" if (mistake := diagnose(text)) else ""
            raise GaplessError(f"{file.place(number)}: a row must be an object, not {shown(text.strip())}{cause}.")
        # Of two members with one name, the decoder keeps the last. Then a colon is missing from what it made.
        may_repeat = text.count('":') + text.count('" :') > len(record)  # a cheap test first
        if may_repeat and text.count(":") > _encode(record).count(b":"):
            file.warn("twice", f"{file.place(number)}: an object has one name twice, and its last value is taken.")
        yield number, record


def _deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not levels or any(_deeper(v, levels - 1) for v in (value.values() if isinstance(value, dict) else value))


def _unwrapped(records: Iterator[_Record], file: File) -> Iterable[_Record]:
    """The rows of a document like {"count": 2, "data": [...]}. Any other object is a row itself."""
    head = list(islice(records, 2))
    members = head[0][1] if len(head) == 1 else {}
    lists = [name for name, v in members.items() if isinstance(v, list) and all(isinstance(row, dict) for row in v)]
    lists = [name for name in lists if members[name]] or lists
    if not lists:
        if any(isinstance(value, dict | list) for value in members.values()):  # as pandas writes a table by default
            file.warn(
                "one row",
                f"{file.name} is one object, so it is loaded as one row. If it holds many, export them as an array "
                'of objects; pandas does that with orient="records".',
            )
        return chain(head, records)
    if len(lists) > 1:
        raise GaplessError(
            f"{file.name} holds several lists of rows: {', '.join(map(repr, lists))}.", hint="Export one as an array."
        )
    file.warn("wrapped", f"{file.name} is one object, so the rows are taken from its member {lists[0]!r}.")
    return enumerate(members[lists[0]], 1)


def _fill(file: File, records: Iterable[_Record], options: Options) -> None:
    file.family, file.stores_numbers = "JSON", True
    file.fill(_rows(records, file, options.nulls))


def _rows(records: Iterable[_Record], file: File, nulls: frozenset[str]) -> Iterator[Row]:
    """Each record's cells. Adds fields to the file as they appear, and notes what kinds of value each has held."""
    kinds: list[set[Kind]] = []
    by_folded: dict[str, int] = {}
    positions: dict[str, int] = {}
    for number, record in records:
        cells: list[Cell] = [None] * len(kinds)
        for name, value in record.items():
            if name not in positions:
                positions[name] = by_folded.setdefault(fold(name), len(kinds))
                if positions[name] == len(kinds):
                    file.add_field(name.strip())
                    kinds.append(file.fields[-1].kinds)
                    cells.append(None)
            if value is None:
                continue
            position = positions[name]
            if cells[position] is not None:
                raise GaplessError(f"{file.place(number, name)}: another field differs only in case or spaces.")
            if not isinstance(value, str):
                kind, cells[position] = _cell(value)
                kinds[position].add(kind)
            elif value not in nulls:
                cells[position] = value
                kinds[position].add(Kind.TEXT)
        yield number, cells


def _cell(value: object) -> tuple[Kind, Cell]:
    if isinstance(value, bool):
        return Kind.BOOLEAN, str(value).lower()
    if isinstance(value, int):
        return Kind.INTEGER if value in INT64 else Kind.DECIMAL, str(value)
    if isinstance(value, Decimal):
        return Kind.DECIMAL, str(value).encode()
    return Kind.JSON, _encode(value).decode()
