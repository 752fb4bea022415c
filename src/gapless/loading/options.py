"""What the user said about a load: the table's settings, with the flags laid over them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gapless.config.load import boolean_words, check_load, listed
from gapless.config.model import Load
from gapless.errors import ConfigError
from gapless.loading.kinds import Kind, fold

NO_DELIMITER = "\uffff"  # not a character, so no text has it
_DELIMITERS = {"tab": "\t", "\\t": "\t", "none": NO_DELIMITER}


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves the matter to be judged from the file."""

    pk: Sequence[str]
    partition_by: Sequence[str]
    allow_shrink: bool
    cascade: bool
    encoding: str | None
    delimiter: str | None
    quote: str | None  # or the word none
    escape: str | None  # backslash, or none
    header: Sequence[str] | None
    skip: int | None
    skip_footer: int | None
    sheet: str | None
    decimal: str | None
    date_format: str | None
    types: Mapping[str, Kind]  # by folded name
    nulls: frozenset[str]
    true: frozenset[str]  # in lower case
    false: frozenset[str]
    flags: frozenset[str]  # the names of those that came as flags, and not as settings

    @classmethod
    def of(cls, settings: Load, flags: Mapping[str, Any]) -> "Options":
        """A flag wins, unless it is None or empty. Those for types and booleans replace only what they name."""
        given = {name: value for name, value in flags.items() if value not in (None, (), [], {})}
        given["types"] = {fold(name): kind for name, kind in [*settings.types.items(), *given.get("types", {}).items()]}
        given["booleans"] = {**settings.booleans, **given.get("booleans", {})}
        load = replace(settings, **given)
        check_load(load)
        return cls(
            pk=listed(load.pk),
            partition_by=listed(load.partition_by),
            allow_shrink=load.allow_shrink,
            cascade=load.cascade,
            encoding=load.encoding,
            delimiter=_DELIMITERS.get(load.delimiter or "", load.delimiter),
            quote=load.quote,
            escape=load.escape,
            header=[name.strip() for name in listed(load.header)] or None,
            skip=load.skip,
            skip_footer=load.skip_footer,
            sheet=load.sheet,
            decimal=load.decimal,
            date_format=load.date_format,
            types={name: Kind(kind.strip().lower()) for name, kind in load.types.items()},
            nulls=frozenset(listed(load.nulls)),
            true=boolean_words(load, "true"),
            false=boolean_words(load, "false"),
            flags=frozenset(given),
        )

    def refuse(self, what: str, *names: str) -> None:
        """Refuse the flags that mean nothing for this kind of file. A setting may be for the table's other files."""
        for name in names:
            if name in self.flags:
                raise ConfigError(f"--{name.replace('_', '-')} does not apply to {what}.", hint="Leave it out.")
