"""Opening a file as text, or for DuckDB."""

import gzip
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from gapless.errors import GaplessError, needs_extra
from gapless.loading.options import Options
from gapless.loading.spool import File

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_TEXT = 16_000_000  # characters in a cell, a line or a JSON record


class WrongFormatError(GaplessError):
    """The file is not in the format that its name says."""


def lines_of(path: Path, file: File, options: Options, *, whole: bool = True) -> Iterator[str]:
    """A file's lines with their endings. Unless they must be `whole`, long ones come in pieces."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    encoding, count = options.encoding or "utf-8", 0
    try:
        with opener(path, "rt", encoding=encoding, newline="") as text:
            line = text.readline(MAX_TEXT + 1).removeprefix("\ufeff")
            while line:
                count += 1
                if whole and len(line) >= MAX_TEXT:
                    raise GaplessError(f"{file.place(count)}: a line is limited to {MAX_TEXT:,} characters.")
                yield line
                last, line = line, text.readline(MAX_TEXT)
            # A JSON document, which alone may come in pieces, shows by its brackets that it is all there.
            file.is_unended = whole and count > 0 and not last.endswith(("\n", "\r"))
    except UnicodeError as error:
        # The decoder works ahead of the lines that it has handed out.
        ahead = error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        raise GaplessError(
            f"{file.name}, line {count + ahead + 1}: this is not {encoding} text.",
            hint="Name its encoding with --encoding; Excel on Windows saves cp1252, or utf-16 as Unicode Text.",
        ) from None


@contextmanager
def duckdb_reading(file: File, what: str) -> Iterator[tuple["DuckDBPyConnection", Path]]:
    """A connection that downloads nothing, and the path at which to put its input.

    DuckDB would take the user's own path for a pattern, a URL or a set of partition values.
    """
    with needs_extra("load", f"Loading {what}"):
        import duckdb

    with TemporaryDirectory(prefix="gapless-load-") as folder:
        link = Path(folder, "input")
        offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        try:
            with duckdb.connect(config={**offline, "threads": 1, "temp_directory": folder}) as db:
                db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
                db.execute("SET enable_external_file_cache = false")
                yield db, link
        except duckdb.Error as error:
            reason = str(error).rpartition("Error: ")[2].splitlines()[0].replace(str(link), file.name)
            if "maximum_object_size" in reason:
                raise GaplessError(
                    f"{file.name} has a JSON value of over {MAX_TEXT:,} characters, which is the limit for one.",
                    hint="Export the rows as a bare array or as JSON Lines, which may be of any length.",
                ) from None
            if malformed := re.search(r"record/value ([0-9]+): (.*)", reason):  # its count runs one ahead
                reason = f"near record {max(1, int(malformed[1]) - 1)}, {malformed[2]}"
            raise WrongFormatError(f"Cannot read {file.name} as {what}: {reason.rstrip('. ')}.") from None


def fetched(db: "DuckDBPyConnection") -> Iterator[tuple[Any, ...]]:
    while rows := db.fetchmany(200):
        yield from rows
