"""Parquet, whose columns say what they are."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gapless.db import quote
from gapless.errors import GaplessError
from gapless.loading.formats.opening import duckdb_reading, fetched
from gapless.loading.kinds import Kind, fold
from gapless.loading.options import Options
from gapless.loading.spool import File
from gapless.loading.warnings import named

_TYPES = {
    Kind.BOOLEAN: ("boolean",),
    Kind.INTEGER: ("tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger"),
    Kind.DECIMAL: ("decimal", "ubigint"),
    Kind.FLOAT: ("float", "double"),
    Kind.DATE: ("date",),
    Kind.TIMESTAMP: ("timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"),
    Kind.TIMESTAMPTZ: ("timestamp with time zone", "timestamptz_ns"),
    Kind.JSON: ("list", "array", "struct", "map", "variant"),
    Kind.BYTES: ("blob",),
}
_KINDS = {name: kind for kind, names in _TYPES.items() for name in names}
_AS_TEXT = {
    Kind.JSON: "to_json({})::VARCHAR",
    Kind.BYTES: "base64({})",
    Kind.FLOAT: "replace({}::VARCHAR, '-nan', 'nan')",  # the sign of a NaN means nothing
}
_MOST_DIGITS = 38  # DuckDB reads a wider decimal as a float


class _Element(NamedTuple):
    """Of the file's schema, which is a tree that is listed depth first."""

    name: str
    children: int
    stored_as: str | None
    digits: int


def read_parquet(path: Path, file: File, options: Options) -> None:
    options.refuse("Parquet", "encoding", "delimiter", "quote", "escape", "header", "skip", "skip_footer", "sheet")
    file.unit, file.family = "row", "Parquet"
    with duckdb_reading(file, "Parquet") as (db, link):
        link.symlink_to(path.absolute())
        relation = db.read_parquet(str(link))
        schema = "SELECT name, coalesce(num_children, 0), type, coalesce(precision, 0) FROM parquet_schema($1)"
        root, *elements = (_Element(*row) for row in db.execute(schema, [str(link)]).fetchall())
        rest = iter(elements)
        columns = [list(_subtree(rest)) for _ in range(root.children)]
        _check_nothing_is_narrowed(columns, file, options)
        texts = []
        # The schema has the true names. DuckDB makes one up for a column whose name is taken or empty.
        names = [column.name.strip() or alias for (column, *_), alias in zip(columns, relation.columns, strict=True)]
        for name, alias, declared in zip(file.distinct(names), relation.columns, relation.types, strict=True):
            kind = Kind.JSON if str(declared) == "JSON" else _KINDS.get(declared.id, Kind.TEXT)
            file.add_field(name, [] if declared.id == "null" else [kind])
            texts.append(_AS_TEXT.get(kind, "{}::VARCHAR").format(quote(alias)))
        db.execute(f"SELECT {', '.join(texts)} FROM read_parquet($1)", [str(link)])
        file.fill(enumerate(fetched(db), 1))


def _subtree(elements: Iterator[_Element]) -> Iterator[_Element]:
    remaining = 1
    while remaining:
        element = next(elements)
        remaining += element.children - 1
        yield element


def _check_nothing_is_narrowed(columns: list[list[_Element]], file: File, options: Options) -> None:
    wide, old_times = [], []
    for elements in columns:
        name = elements[0].name
        asked = options.types.get(fold(name))
        if any(element.digits > _MOST_DIGITS for element in elements) and asked not in (Kind.FLOAT, Kind.JSON):
            wide.append(name)
        if any(element.stored_as == "INT96" for element in elements) and not asked:
            old_times.append(name)
    if wide:
        raise GaplessError(
            f"{file.name} has decimals of over {_MOST_DIGITS} digits in {named('column', wide)}, which can be read "
            "only as floats.",
            hint="Export them as text. Or accept the rounding with --type COL=float, or COL=json if they are nested.",
        )
    if old_times:
        file.warn(
            "INT96",
            f"{file.name}: the INT96 times in {named('column', old_times)} are cut to the microsecond. "
            "Confirm that with --type COL=timestamp.",
        )
