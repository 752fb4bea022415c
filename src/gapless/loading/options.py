"""What the user said about how a file is written."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gapless.errors import ConfigError, nearest
from gapless.loading.kinds import Kind


@dataclass(frozen=True)
class Options:
    """None leaves the matter to be judged from the file."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    skip: int | None = None
    sheet: str | None = None
    types: Mapping[str, Kind] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise ConfigError(
                f"--encoding {self.encoding!r} is not a text encoding.", hint="Common ones are cp1252 and utf-16."
            ) from None
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ConfigError(f"--delimiter takes one character, or the word tab, not {self.delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise ConfigError(f"--decimal takes a point or a comma, not {self.decimal!r}.")
        if self.skip is not None and not 0 <= self.skip <= 1_000_000:
            raise ConfigError("--skip takes the number of lines above the header, from 0 to 1,000,000.")
        if self.date_format is not None and not _spells_a_date(self.date_format):
            raise ConfigError(
                f"--date-format {self.date_format!r} does not spell a year, a month and a day.",
                hint="Write it with strptime's codes, as in %d/%m/%Y.",
            )

    def refuse(self, what: str, *names: str) -> None:
        """Refuse the options that mean nothing for this kind of file, rather than ignore them."""
        for name in names:
            if getattr(self, name) is not None:
                raise ConfigError(f"--{name} does not apply to {what}.", hint="Leave it out.")


def kind_named(name: str) -> Kind:
    try:
        return Kind(name.strip().lower())
    except ValueError:
        raise ConfigError(f"--type knows no type {name!r}.", hint=nearest(name, map(str, Kind))) from None


def _spells_a_date(date_format: str) -> bool:
    probe = datetime(2026, 11, 23, tzinfo=UTC)
    try:
        return datetime.strptime(probe.strftime(date_format), date_format).date() == probe.date()
    except (ValueError, re.error):  # a code that is given twice fails as a regular expression
        return False
