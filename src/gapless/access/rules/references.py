"""Keeps a PATCH from pointing a row at another owner's.

Otherwise a caller could attach its row to a stranger's, learn which ids exist, and read the stranger's row through
a field.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from gapless.config import Config, Table
from gapless.config.readers import RuleSpec
from gapless.config.spec import Spec, declared_keys, rules_of
from gapless.source.interface import RejectedChangeError, Source
from gapless.source.plan import Relation


def check_references(
    config: Config,
    source: Source,
    name: str,
    key: Sequence[Any],
    changes: Mapping[str, Any],
    owners_in: Callable[[str], Collection[bytes]],
) -> None:
    """Refuse a foreign key to another owner's row, exactly as the database refuses one to a row that is not there.

    `key` is the changed row's. `owners_in` gives the caller's owners in a table.
    """
    given = {column: value for column, value in changes.items() if value is not None}
    needed = [(column, lookup) for column in given for lookup in _lookups(config, source, name, column)]
    ours = _owners_of_row(config, source, name, key) if any(lookup.is_akin for _, lookup in needed) else set()
    for column, lookup in needed:
        found = source.owners(lookup.spec, [given[column]])
        if not (found and all(_may_refer(lookup, readers, ours, owners_in) for readers in found)):
            raise RejectedChangeError


def lookups(config: Config, source: Source, writable: Mapping[str, Collection[str]]) -> list[Spec]:
    """What `check_references` may read, given each table's writable columns."""
    found = (_lookups(config, source, name, column) for name, columns in writable.items() for column in columns)
    return [lookup.spec for each in found for lookup in each]


class _Lookup(NamedTuple):
    """How to find the readers of the row that a foreign key points to."""

    spec: Spec
    served_as: str = ""  # if so, the caller must be one of them
    is_akin: bool = True  # whether both rows have owners of one kind. Then they must have one in common.


def _owners_of_row(config: Config, source: Source, name: str, key: Sequence[Any]) -> set[tuple[str, bytes]]:
    """Whatever the rules' conditions say: a confidential issue is still its repository's."""
    rules = [replace(rule, when=None) for rule in rules_of(config.tables[name]) if not rule.is_public]
    spec = replace(Spec.of(config, name), owner_path=[], rules=rules, fields=[])
    return {owner for readers in source.owners(spec, key) for owner in spec.readers.owners(readers)}


def _may_refer(
    lookup: _Lookup, given: bytes | None, ours: set[tuple[str, bytes]], owners_in: Callable[[str], Collection[bytes]]
) -> bool:
    """A row with no owner may be one that all use, such as a built-in category, unless its own feed hides it."""
    readers = lookup.spec.readers
    if lookup.is_akin and (theirs := readers.owners(given)) and ours.isdisjoint(theirs):
        return False
    [stored_under] = readers.stored_under([given])
    return not lookup.served_as or any(owner in owners_in(lookup.served_as) for owner in stored_under)


def _lookups(config: Config, source: Source, name: str, column: str) -> list[_Lookup]:
    """The parent must pass each. If it is served in several shapes, those with the row's own kind of owner decide."""
    table = config.tables[name]
    relation = source.relation(table.source_table)
    if not relation or not (reference := _reference(config, source, relation, column)):
        return []
    parent_name, target = reference
    parent = source.relation(parent_name)
    if not parent or not (key := [target] if target else parent.primary_key):
        return []
    spec = partial(Spec, table=f"{parent_name}, for {name}", source_table=parent_name, pk=key, columns=key, polled=True)
    spec = partial(spec, references={**config.references}, unique=declared_keys(config))
    shapes, owned = _shapes(config, source, parent_name, parent), []
    for served_as, served in shapes.items():
        if served.rules:
            is_akin = bool({*served.owner_names} & {*table.owner_names}) and served_as not in table.lookalikes
            owned.append(_Lookup(spec(rules=rules_of(served)), served_as, is_akin))
    if owned:
        return [lookup for lookup in owned if lookup.is_akin] or owned
    if not any(served.shared for served in shapes.values()) and (rules := _evident_rules(table, parent)):
        return [_Lookup(spec(rules=rules))]
    return []


def _reference(config: Config, source: Source, relation: Relation, column: str) -> tuple[str, str | None] | None:
    """The table and column that a foreign key leads to, by `[references]` or else by the database."""
    for name, target in config.references.items():
        if name.endswith(f".{column}") and (found := source.relation(name.removesuffix(f".{column}"))):
            parent, _, key = target.rpartition(".")
            if found.sql == relation.sql:
                return parent, key
    found_key = relation.references.get(column)
    return (found_key.to, "".join(found_key.targets)) if found_key and len(found_key.columns) == 1 else None


def _shapes(config: Config, source: Source, name: str, relation: Relation) -> dict[str, Table]:
    """The tables that are served from one, which the catalog may spell with a schema or in another case."""
    alike = {served: config.tables[served] for served in config.shapes_of(name)}
    return {
        served: table
        for served, table in alike.items()
        if (found := source.relation(table.source_table)) and found.sql == relation.sql
    }


def _evident_rules(table: Table, parent: Relation) -> list[RuleSpec]:
    """The configuration does not say whose the parent's rows are. A column named like one of the row's owners does."""
    found = []
    for rule in rules_of(table):
        alike = [c for c in (rule.name, *rule.path[-1:]) if c in parent.columns and [c] != parent.primary_key]
        found += [RuleSpec(rule.name, (column,)) for column in alike[:1]]
    return found
