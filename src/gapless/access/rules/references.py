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
    for column, value in changes.items():
        lookup = None if value is None else _lookup(config, source, name, column)
        if not lookup:
            continue
        allowed: Collection[bytes | None] = [owner]
        if lookup.owned_apart:
            allowed = owners_in(lookup.owned_apart)
        elif lookup.may_be_common:
            allowed = [owner, None]
        found = source.owners(lookup.spec, [value])
        if not found or any(whose not in allowed for whose in found):
            raise RejectedChangeError


def lookups(config: Config, source: Source, writable: Mapping[str, Collection[str]]) -> list[Spec]:
    """What `check_references` may read, given each table's writable columns."""
    found = (_lookup(config, source, name, column) for name, columns in writable.items() for column in columns)
    return [lookup.spec for lookup in found if lookup]


class _Lookup(NamedTuple):
    """How to find the owner of the row that a foreign key points to."""

    spec: Spec
    owned_apart: str = ""  # the parent's name, if its owners are of another kind than the row's
    may_be_common: bool = False  # a row with no owner may be one that all use, such as a built-in category


def _lookup(config: Config, source: Source, name: str, column: str) -> _Lookup | None:
    table, relation = config.tables[name], source.relation(name)
    if not relation or not (reference := _reference(config, source, relation, column)):
        return None
    parent_name, target = reference
    parent = source.relation(parent_name)
    if not parent or not (key := [target] if target else parent.primary_key):
        return None
    spec = partial(Spec, table=parent_name, pk=key, columns=key, polled=True)
    spec = partial(spec, references=config.references, unique=declared_keys(config))
    served_as = _served_as(config, source, parent_name, parent)
    served = config.tables[served_as] if served_as else Table()
    if served.owner_column:
        same_kind = served.owner_name == table.owner_name and served_as not in table.lookalikes
        return _Lookup(spec(owner_path=served.owner_column.split(".")), owned_apart="" if same_kind else served_as)
    if not served.shared and (path := _evident_owner(table, parent)):
        return _Lookup(spec(owner_path=path), may_be_common=True)
    return None


def _reference(config: Config, source: Source, relation: Relation, column: str) -> tuple[str, str | None] | None:
    """The table and column that a foreign key leads to, by `[references]` or else by the database."""
    for name, target in config.references.items():
        if name.endswith(f".{column}") and (found := source.relation(name.removesuffix(f".{column}"))):
            parent, _, key = target.rpartition(".")
            if found.sql == relation.sql:
                return parent, key
    return relation.references.get(column)


def _served_as(config: Config, source: Source, name: str, relation: Relation) -> str:
    """The configuration's name for a table, which the catalog may spell with a schema or in another case."""

    def bare(name: str) -> str:
        return name.rpartition(".")[2].lower()

    for served in config.tables:
        if bare(served) == bare(name) and (found := source.relation(served)) and found.sql == relation.sql:
            return served
    return ""


def _evident_owner(table: Table, parent: Relation) -> list[str]:
    """The configuration does not say whose the parent's rows are. A column named like the row's own owner does."""
    for column in (table.owner_name, (table.owner_column or "").rpartition(".")[2]):
        if column in parent.columns and [column] != parent.primary_key:
            return [column]
    return []
