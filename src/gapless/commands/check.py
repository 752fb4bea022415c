"""`gapless check`: whether a configuration fits its source's schema. It only reads, and needs no store."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from gapless.access.rules.grants import spellings
from gapless.access.rules.owners import find_lookalikes
from gapless.access.rules.references import lookups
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


def _owner_columns(config: Config) -> Iterator[tuple[str, str, Spec]]:
    """Each place that holds owners: their name, how to call the place, and a spec whose `owner_path` leads there."""
    for name, table in config.tables.items():
        for rule in table.rules:
            if rule.owner_column:
                yield rule.owner_name, f"table {name!r}", replace(Spec.of(config, name), owner_path=rule.path, rules=[])
    for members in config.members:
        place, spec = f"the [[members]] in table {members.table!r}", membership_spec(config, members)
        yield members.owner_name, place, replace(spec, owner_path=[members.owner_column])
        yield members.member_name, place, spec


def _misspelled_owners(config: Config, source: Source) -> Iterator[str]:
    """Each place is compared with itself, with the first of its name, and with the memberships of that name."""
    by_name = defaultdict[str, list[tuple[str, Spec]]](list)
    for name, place, spec in _owner_columns(config):
        by_name[name].append((place, spec))
    for name, places in by_name.items():
        for n, (place, spec) in enumerate(places):
            others = places[: n + 1] if spec.is_memberships else [*places[: min(n, 1)], (place, spec)]
            for other_place, other in others:
                owner = source.misspelled_owner(other, spec)
                # A UUID is known in all its spellings.
                if owner is not None and len(spellings(text := owner.decode(errors="replace"))) == 1:
                    yield (
                        f"The {name} {text!r} of {place} is spelled in another way in {other_place}. The database "
                        "takes the two for equal, but a caller would get the rows of only one. Spell them alike, "
                        "or make each column a foreign key to the owners' table, under [references]."
                    )
                    break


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
        with found.noting_misfit():
            for spec in lookups(config, source, writable):  # what a PATCH reads to check its references
                source.describe(spec)
    found.misfits += find_lookalikes(config, source)
    with found.noting_misfit():
        review = source.review(fitting)
        found.misfits += review.misfits
        found.warnings += review.warnings
    return found
