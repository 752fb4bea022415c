"""Keeps a PATCH from pointing a row at another owner's.

Otherwise a caller could attach its row to a stranger's, learn which ids exist, and read the stranger's row through
a field.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from gapless.config import Config, Table
from gapless.config.spec import Spec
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
    table, relation = config.tables[name], source.relation(name)
    for column, value in changes.items():
        if value is None or not relation or not (reference := _reference(config, source, relation, column)):
            continue
        parent_name, target = reference
        parent = source.relation(parent_name)
        if not parent or not (key := [target] if target else parent.primary_key):
            continue
        allowed: Collection[bytes | None]
        served_as = _served_as(config, source, parent_name, parent)
        served = config.tables[served_as] if served_as else Table()
        if served.owner_column:
            path = served.owner_column.split(".")
            same_kind = served.owner_name == table.owner_name and served_as not in table.lookalikes
            allowed = [owner] if same_kind else owners_in(served_as)
        elif not served.shared and (path := _evident_owner(table, parent)):
            allowed = [owner, None]  # a row with no owner may be one that all use, such as a built-in category
        else:
            continue
        spec = Spec(table=parent_name, pk=key, columns=key, owner_path=path, references=config.references, polled=True)
        found = source.owners(spec, [value])
        if not found or any(whose not in allowed for whose in found):
            raise RejectedChangeError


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
