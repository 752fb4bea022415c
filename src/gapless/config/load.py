"""How a table is loaded from files: its `[tables.NAME.load]` section, or the flags of `gapless load`."""

import io
import re
from collections.abc import Sequence
from datetime import UTC, datetime

from gapless.config.model import Load
from gapless.errors import ConfigError, nearest

TYPES = ("boolean", "integer", "decimal", "float", "date", "timestamp", "timestamptz", "json", "bytes", "text")


def listed(value: str | Sequence[str] | None) -> list[str]:
    """A setting that takes a list also takes one item alone."""
    return [value] if isinstance(value, str) else list(value or ())


def boolean_words(load: Load, value: str) -> frozenset[str]:
    """The user's words for "true" or for "false", in lower case."""
    return frozenset(word.strip().lower() for word in listed(load.booleans.get(value)))


def check_load(load: Load) -> None:
    """The messages name flags, which have the names of the settings."""
    try:
        io.TextIOWrapper(io.BytesIO(), load.encoding or "utf-8")
    except (LookupError, ValueError):
        raise ConfigError(
            f"--encoding {load.encoding!r} is not a text encoding.", hint="Common ones are cp1252 and utf-16."
        ) from None
    if load.quote not in (None, "none") and not _is_mark(load.quote):
        raise ConfigError(f"--quote takes one character, or the word none, not {load.quote!r}.")
    if load.delimiter not in (None, "tab", "\\t", "none") and not _is_mark(load.delimiter):
        raise ConfigError(f"--delimiter takes one character, or the word tab or none, not {load.delimiter!r}.")
    if load.delimiter != "none" and load.delimiter == (load.quote or '"'):
        raise ConfigError(f"{load.delimiter!r} cannot be both the --delimiter and the --quote.")
    if load.escape not in (None, "backslash", "none"):
        raise ConfigError(f"--escape takes the word backslash or none, not {load.escape!r}.")
    if load.escape == "backslash" and "\\" in (load.delimiter, load.quote):
        raise ConfigError("With --escape backslash, a backslash cannot be the --delimiter or the --quote.")
    if load.skip_footer is not None and not 0 <= load.skip_footer <= 1000:
        raise ConfigError("--skip-footer takes the number of rows below the table, from 0 to 1,000.")
    if load.decimal not in (None, ".", ","):
        raise ConfigError(f"--decimal takes a point or a comma, not {load.decimal!r}.")
    if load.skip is not None and not 0 <= load.skip <= 1_000_000:
        raise ConfigError("--skip takes the number of lines above the header, from 0 to 1,000,000.")
    if load.date_format is not None and not _spells_a_date(load.date_format):
        raise ConfigError(
            f"--date-format {load.date_format!r} does not spell a year, a month and a day.",
            hint="Write it with strptime's codes, as in %d/%m/%Y.",
        )
    if "%Y-%d-%m" in (load.date_format or ""):
        raise ConfigError(
            "--date-format cannot be %Y-%d-%m, since 2026-03-04 is always read as ISO 8601, the 4th of March.",
            hint="Export the dates in another form, or load them with --type COL=text.",
        )
    for name in load.types.values():
        if name.strip().lower() not in TYPES:
            raise ConfigError(f"--type knows no type {name!r}.", hint=nearest(name, TYPES))
    if not all(name.strip() for name in listed(load.header)):
        raise ConfigError("--header takes a name for every column, and one is empty.")
    _check_booleans(load)


def _check_booleans(load: Load) -> None:
    if unknown := load.booleans.keys() - {"true", "false"}:
        raise ConfigError(f"`booleans` takes the words for true and false, not for {unknown.pop()!r}.")
    true, false = boolean_words(load, "true"), boolean_words(load, "false")
    if "" in true | false:
        raise ConfigError("--true and --false each take a word. An empty cell is always null.")
    if both := true & false:
        raise ConfigError(f"{min(both)!r} cannot be both --true and --false.")


def _is_mark(text: str | None) -> bool:
    return text is not None and len(text) == 1 and text not in "\r\n\0"


def _spells_a_date(date_format: str) -> bool:
    probe = datetime(2026, 11, 23, tzinfo=UTC)
    try:
        return datetime.strptime(probe.strftime(date_format), date_format).date() == probe.date()
    except (ValueError, re.error):  # a code that is given twice fails as a regular expression
        return False
