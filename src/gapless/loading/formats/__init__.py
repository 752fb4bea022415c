"""One reader for each format. A reader fills a sheet, and knows nothing of the table."""

import zlib
from gzip import BadGzipFile
from pathlib import Path

from gapless.errors import ConfigError, GaplessError
from gapless.loading.formats.delimited import read_delimited
from gapless.loading.formats.parquet import read_parquet
from gapless.loading.formats.records import read_json, read_json_lines
from gapless.loading.formats.workbook import read_workbook
from gapless.loading.options import Options
from gapless.loading.spool import Sheet

_READERS = {
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
}
_UNREAD = {".xls", ".xlsb", ".ods", ".numbers", ".zip", ".bz2", ".xz", ".zst", ".xml", ".pdf", ".db", ".sqlite"}


def read_file(path: Path, sheet: Sheet, options: Options) -> None:
    """The name's ending gives the format. Exports are called .txt, .dat and much else, so CSV is the default."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.exists() or path.is_dir():
        raise ConfigError(f"There is no file at {str(path)!r}.")
    if suffix in _UNREAD:
        raise ConfigError(
            f"Cannot load a {suffix} file.", hint="Save or unpack it as CSV, JSON, JSON Lines, Parquet or xlsx."
        )
    try:
        _READERS.get(suffix, read_delimited)(path, sheet, options)
    except (EOFError, BadGzipFile, zlib.error):
        raise GaplessError(f"{sheet.name} is cut short, or is not gzip data.", hint="Export it again.") from None
