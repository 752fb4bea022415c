"""`gapless check`: whether a configuration fits its source's schema. It only reads, and needs no store."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product

from msgspec.structs import replace

from gapless.access.rules.grants import spellings
from gapless.access.rules.owners import find_lookalikes
from gapless.config import Config
from gapless.config.checks import warnings
from gapless.config.members import followed, membership_spec
from gapless.config.spec import Spec
from gapless.errors import GaplessError, TryAgainError
from gapless.source.interface import Source, require_writable


@dataclass
class Findings:
    misfits: list[str] = field(default_factory=list)  # each would stop a table, or the server
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def noting_misfit(self) -> Iterator[None]:
        """Note a failure, and go on to the next check."""
        try:
            yield
        except TryAgainError:  # the source is locked or out of reach, which says nothing of the fit
            raise
        except GaplessError as error:
            self.misfits.append(str(error))


def followed_specs(config: Config) -> list[Spec]:
    """Everything that a server with this configuration keeps in its store."""
    return [spec for spec, _ in followed(config).values()]


def writable_columns(config: Config) -> dict[str, list[str]]:
    feeds = {name: table.watermark for name, table in config.tables.items()}
    return {name: feed.writable for name, feed in feeds.items() if feed and feed.writable}


def _misspelled_owners(config: Config, source: Source) -> Iterator[str]:
    """Where memberships meet the rows of their owners, or the next link of a chain."""
    holders = [
        (rule.owner_name, name, replace(Spec.of(config, name), owner_path=rule.path, rules=[]))
        for name, table in config.tables.items()
        for rule in table.rules
    ]
    holders += [(one.member_name, one.table, membership_spec(config, one)) for one in config.members if one.inherit]
    for members, (owner_name, name, spec) in product(config.members, holders):
        if members.owner_name != owner_name:
            continue
        owner = source.misspelled_owner(spec, membership_spec(config, members))
        # A UUID is known in all its spellings.
        if owner is not None and len(spellings(text := owner.decode(errors="replace"))) == 1:
            yield (
                f"The [[members]] in table {members.table!r} have the owner {text!r}, which table {name!r} spells "
                "in another way. The database takes the two for equal, but its members would not get those rows. "
                "Spell them alike, or make both columns foreign keys to the owners' table, under [references]."
            )


def check(config: Config, source: Source) -> Findings:
    source.pulse()  # a source that cannot be opened is one error, and not a misfit of each table
    found, writable, fitting = Findings(warnings=list(warnings(config))), writable_columns(config), []
    for spec in followed_specs(config):
        with found.noting_misfit():
            layout = source.describe(spec)
            require_writable(source, spec, layout, writable.get(spec.table, []))
            found.warnings += source.index_warnings(spec) if spec.has_joins else []
            fitting.append(spec)
    if not found.misfits:
        found.misfits += _misspelled_owners(config, source)
    found.misfits += find_lookalikes(config, source)
    with found.noting_misfit():
        review = source.review(fitting)
        found.misfits += review.misfits
        found.warnings += review.warnings
    return found
