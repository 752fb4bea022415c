"""Parquet, whose columns say what they are."""

from pathlib import Path

from gapless.db import quote
from gapless.loading.formats.opening import duckdb_reading, fetched
from gapless.loading.kinds import Kind
from gapless.loading.options import Options
from gapless.loading.spool import Sheet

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
_AS_TEXT = {Kind.JSON: "to_json({})::VARCHAR", Kind.BYTES: "base64({})"}


def read_parquet(path: Path, sheet: Sheet, options: Options) -> None:
    options.refuse("Parquet", "encoding", "delimiter", "decimal", "skip", "sheet")
    sheet.unit, sheet.typed = "row", True
    with duckdb_reading(sheet, "Parquet") as (db, file):
        file.symlink_to(path.absolute())
        relation = db.read_parquet(str(file))
        texts = []
        for name, declared in zip(relation.columns, relation.types, strict=True):
            kind = Kind.JSON if str(declared) == "JSON" else _KINDS.get(declared.id, Kind.TEXT)
            sheet.add_field(name.strip(), kind)
            texts.append(_AS_TEXT.get(kind, "{}::VARCHAR").format(quote(name)))
        db.execute(f"SELECT {', '.join(texts)} FROM read_parquet($1)", [str(file)])
        sheet.fill(enumerate(fetched(db), 1))
