"""Owners: the values that a key may hold, and names that stand for two different things."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from gapless.config import Config, Table
from gapless.config.model import Rule
from gapless.errors import ConfigError, GaplessError
from gapless.source.interface import Source
from gapless.source.plan import Relation

MAX_OWNERS = 10_000


def values(given: str | int | Iterable[str | int]) -> str | list[str]:
    """An owner's value or values, as a key holds them."""
    if isinstance(given, str | int):
        return str(given)
    distinct = sorted(set(map(str, given)))
    if len(distinct) > MAX_OWNERS:
        raise ConfigError(f"A key may have up to {MAX_OWNERS:,} values for one owner, not {len(distinct):,}.")
    return distinct


class _Column(NamedTuple):
    relation: str
    name: str


def find_lookalikes(config: Config, source: Source) -> list[str]:
    """Mark the tables whose owners are alike only in name, as `users.id` and `companies.id` are.

    Returns a message for each such name, with its remedy.
    """
    unnamed: defaultdict[str, dict[str, Rule]] = defaultdict(dict)
    for name, table in config.tables.items():
        for rule in table.rules:
            if rule.owner_column and not rule.owner:
                unnamed[rule.owner_name].setdefault(name, rule)

    messages, relation = [], cache(source.relation)
    tables = config.tables
    for owner, rules in unnamed.items():
        origins = _origins(tables, rules, relation) if len(rules) > 1 else {}
        for name, origin in origins.items():
            tables[name].lookalikes |= {other: tables[other] for other in origins if origins[other] != origin}
        if len(set(origins.values())) > 1:
            first = next(iter(origins))
            messages.append(
                f"Tables {', '.join(map(repr, origins))} all call their owner {owner!r}, but take it from different "
                "primary keys. A key that is granted two of them gets 403 on both. "
                f'Name each one\'s owner, as in owner = "{first}_{owner}", and make keys with those names.'
            )
    return messages


def _origins(
    tables: dict[str, Table], rules: dict[str, Rule], relation: Callable[[str], Relation | None]
) -> dict[str, _Column]:
    """For each table whose owner is a primary key, the column in which those values are made."""
    origins, reachable = {}, True
    for name, rule in rules.items():
        origin = _guess(tables[name], rule)
        try:
            origin = _origin(tables[name], rule, relation) if reachable else origin
        except GaplessError:  # each further attempt could take as long as a timeout
            reachable = False
        if origin:
            origins[name] = origin
    return origins


def _guess(table: Table, rule: Rule) -> _Column | None:
    """For a table that the source cannot describe yet. When in doubt, it keeps owners apart."""
    owner = rule.owner_name
    return _Column(table.source_table, owner) if owner.lower() == "id" or table.pk == [owner] else None


def _origin(table: Table, rule: Rule, relation: Callable[[str], Relation | None]) -> _Column | None:
    *steps, column = rule.path
    found = relation(table.source_table)
    for step in steps:
        found = relation(found.references[step].to) if found and step in found.references else None
    if not found:
        return _guess(table, rule)
    if [column] not in (found.primary_key, None if steps else table.pk):
        return None
    # A key that is also a foreign key holds its parent's values. Keys may refer to each other in a circle.
    trail = [_Column(found.sql, column)]
    while (key := found.references.get(column)) and key.columns == [column] and (parent := relation(key.to)):
        found, column = parent, "".join((key.targets or parent.primary_key)[:1])
        if (reached := _Column(found.sql, column)) in trail:
            return min(trail[trail.index(reached) :])
        trail.append(reached)
    return trail[-1]
