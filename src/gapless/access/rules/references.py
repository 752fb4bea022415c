"""Keeps a PATCH from pointing a row at another owner's.

Otherwise a caller could attach its row to a stranger's, learn which ids exist, and read the stranger's row through
a field.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from gapless.config import Config, Table
from gapless.config.spec import Spec, declared_keys
from gapless.source.interface import RejectedChangeError, Source
from gapless.source.plan import Relation


def check_references(
    config: Config,
    source: Source,
    name: str,
    changes: Mapping[str, Any],
    owner: bytes | None,
    owners_in: Callable[[str], Collection[bytes]],
) -> None:
    """Refuse a foreign key to another owner's row, exactly as the database refuses one to a row that is not there.

    `owner` is the changed row's. `owners_in` gives the caller's owners in another table.
    """
    given = {column: value for column, value in changes.items() if value is not None}
    needed = [(column, lookup) for column in given for lookup in _lookups(config, source, name, column)]
    for column, lookup in needed:
        allowed: Collection[bytes | None] = [owner]
        if lookup.owned_apart:
            allowed = owners_in(lookup.owned_apart)
        elif lookup.may_be_common:
            allowed = [owner, None]
        found = source.owners(lookup.spec, [given[column]])
        if not found or any(whose not in allowed for whose in found):
            raise RejectedChangeError


def lookups(config: Config, source: Source, writable: Mapping[str, Collection[str]]) -> list[Spec]:
    """What `check_references` may read, given each table's writable columns."""
    found = (_lookups(config, source, name, column) for name, columns in writable.items() for column in columns)
    return [lookup.spec for each in found for lookup in each]


class _Lookup(NamedTuple):
    """How to find the owner of the row that a foreign key points to."""

    spec: Spec
    owned_apart: str = ""  # the parent's name, if its owners are of another kind than the row's
    may_be_common: bool = False  # a row with no owner may be one that all use, such as a built-in category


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
    spec = partial(spec, references=config.references, unique=declared_keys(config))
    shapes, owned = _shapes(config, source, parent_name, parent), []
    for served_as, served in shapes.items():
        if served.owner_column:
            same_kind = served.owner_name == table.owner_name and served_as not in table.lookalikes
            owned.append(_Lookup(spec(owner_path=served.owner_column.split(".")), "" if same_kind else served_as))
    if owned:
        return [lookup for lookup in owned if not lookup.owned_apart] or owned
    if not any(served.shared for served in shapes.values()) and (path := _evident_owner(table, parent)):
        return [_Lookup(spec(owner_path=path), may_be_common=True)]
    return []


def _reference(config: Config, source: Source, relation: Relation, column: str) -> tuple[str, str | None] | None:
    """The table and column that a foreign key leads to, by `[references]` or else by the database."""
    for name, target in config.references.items():
        if name.endswith(f".{column}") and (found := source.relation(name.removesuffix(f".{column}"))):
            parent, _, key = target.rpartition(".")
            if found.sql == relation.sql:
                return parent, key
    return relation.references.get(column)


def _shapes(config: Config, source: Source, name: str, relation: Relation) -> dict[str, Table]:
    """The tables that are served from one, which the catalog may spell with a schema or in another case."""
    alike = {served: config.tables[served] for served in config.shapes_of(name)}
    return {
        served: table
        for served, table in alike.items()
        if (found := source.relation(table.source_table)) and found.sql == relation.sql
    }


def _evident_owner(table: Table, parent: Relation) -> list[str]:
    """The configuration does not say whose the parent's rows are. A column named like the row's own owner does."""
    for column in (table.owner_name, (table.owner_column or "").rpartition(".")[2]):
        if column in parent.columns and [column] != parent.primary_key:
            return [column]
    return []
