"""One reader for each format. A reader fills a `File` with cells, and judges no types."""

import zlib
from collections.abc import Callable
from gzip import BadGzipFile
from pathlib import Path

from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.loading.options import Options
from gapless.loading.spool import File

_UNREAD = {".xls", ".xlsb", ".ods", ".numbers", ".zip", ".bz2", ".xz", ".zst", ".xml", ".pdf", ".db", ".sqlite"}


def read_file(path: Path, file: File, options: Options) -> None:
    """The name's ending gives the format. Exports are called .txt, .dat and much else, so CSV is the default."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNREAD:
        raise ConfigError(
            f"Cannot load {file.name}, a {suffix} file.",
            hint="Save or unpack it as CSV, JSON, JSON Lines, Parquet or xlsx.",
        )
    before = _version(path)
    try:
        _reader(suffix)(path, file, options)
    except (EOFError, BadGzipFile, zlib.error):
        raise GaplessError(f"{file.name} is cut short, or is not gzip data.", hint="Export it again.") from None
    if _version(path) != before:
        raise TryAgainError(f"{file.name} changed while it was read.", hint="Load it when its export has finished.")


def _reader(suffix: str) -> Callable[[Path, File, Options], None]:
    """Each is imported only when it is needed, so that a small load starts quickly."""
    if suffix in (".json", ".jsonl", ".ndjson"):
        from gapless.loading.formats.records import read_json, read_json_lines

        return read_json if suffix == ".json" else read_json_lines
    if suffix == ".parquet":
        from gapless.loading.formats.parquet import read_parquet

        return read_parquet
    if suffix in (".xlsx", ".xlsm"):
        from gapless.loading.formats.workbook import read_workbook

        return read_workbook
    from gapless.loading.formats.delimited import read_delimited

    return read_delimited


def _version(path: Path) -> tuple[int, int] | None:
    """None for a pipe."""
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
