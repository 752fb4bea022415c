"""Which references a table has, as the database declares them or under `[references]`, and where each leads."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from msgspec.structs import replace

from gapless.config.expressions import columns_in, tokens
from gapless.config.load import listed
from gapless.config.references import Reference
from gapless.config.spec import Spec
from gapless.errors import nearest
from gapless.source.layout import MisfitError
from gapless.source.plan import Catalog, Relation

Describe = Callable[[str], Relation | None]


class NoSuchTableError(MisfitError):
    def __init__(self, table: str, known: Iterable[str]) -> None:
        super().__init__(f"the source has no table {table!r}", nearest(table, known))
        self.table = table


class Resolver:
    """Finds the tables and references that one spec names. It refuses a reference that could lead to several rows."""

    def __init__(self, spec: Spec, catalog: Catalog) -> None:
        self._spec = spec
        self._catalog = catalog
        self._describe = cache(catalog.describe)

    def relation(self, name: str) -> Relation:
        if relation := self._describe(name):
            return relation
        raise NoSuchTableError(name, self._catalog.names())

    def means(self, name: str, relation: Relation) -> bool:
        return means(name, relation, self._describe)

    def references_of(self, relation: Relation) -> dict[str, Reference]:
        return references_of(relation, self._spec.references, self._describe)

    def target_of(self, table: str, relation: Relation, name: str) -> tuple[Reference, Relation]:
        """One of a table's references, with its `targets` filled in, and the table that it leads to."""
        references = self.references_of(relation)
        if name not in references:
            raise _no_reference(table, relation, name, references)
        reference = references[name]
        parent = self.relation(reference.to)
        declared = [listed(key) for other, key in self._spec.unique.items() if self.means(other, parent)]
        targets = targets_of(reference, parent, next(iter(declared), []))
        for holder, found, columns in (
            (table, relation, reference.columns),
            (reference.to, parent, [*targets, *reference.matching]),
        ):
            for column in columns:
                if column not in found.columns:
                    raise MisfitError(f"table {holder!r} has no column {column!r}", nearest(column, found.columns))
        if len(targets) != len(reference.columns):
            raise MisfitError(
                f"{name!r} of {table!r} has the columns {reference.columns}, and the key of {reference.to!r} {targets}",
                "Under [references], name as many `targets` as `columns`.",
            )
        self._require_unique(f"{name!r} of {table!r}", reference.to, parent, [*targets, *reference.matching], declared)
        return replace(reference, targets=targets), parent

    def _require_unique(
        self, subject: str, table: str, relation: Relation, columns: list[str], declared: list[list[str]]
    ) -> None:
        if any(key and set(key) <= set(columns) for key in (relation.primary_key, *declared)):
            return
        if any(index.unique and set(index.columns) <= set(columns) for index in self._catalog.indexes(relation)):
            return
        raise MisfitError(
            f"{subject} leads to {', '.join(map(repr, columns))} of {table!r}, which is not known to be unique, "
            "so it could join another owner's rows",
            f"If it is unique, add a unique index, or serve {table!r} with pk = {json.dumps(columns)}. If it takes "
            f'more columns to name a row, give them all under [references]: {{ columns = […], to = "{table}" }}.',
        )


def _no_reference(table: str, relation: Relation, name: str, references: Mapping[str, Reference]) -> MisfitError:
    if name not in relation.columns:
        return MisfitError(f"table {table!r} has no column {name!r}", nearest(name, {**relation.columns, **references}))
    declare = (
        f'Name its target under [references], like "{table}.{name}" = "TABLE.id", '
        'or with several columns = { columns = […], to = "TABLE" }.'
    )
    return MisfitError(
        f"it goes through {name!r} of {table!r}, which is no foreign key",
        f"{nearest(name, references)} {declare}" if references else declare,
    )


def by_column(foreign_keys: Iterable[Reference]) -> dict[str, Reference]:
    """A key of several columns goes by each that is in no other, or else by them all.

    Of a column's own keys, the last counts.
    """
    keys = list(foreign_keys)
    distinct = {(*key.columns, key.to): key for key in keys}.values()
    uses = Counter(column for key in distinct for column in key.columns)
    named = {column: key for key in distinct for column in key.columns if uses[column] == 1}
    named |= {key.columns[0]: key for key in keys if len(key.columns) == 1}
    return named | {
        ", ".join(key.columns): key for key in distinct if len(key.columns) > 1 and key not in named.values()
    }


def references_of(
    relation: Relation, configured: Mapping[str, str | Reference], describe: Describe
) -> dict[str, Reference]:
    """By name. The configuration's word goes before the database's."""
    found = dict(relation.references)
    for source, given in configured.items():
        # The name of a table may have a dot in it, and so may that of a column.
        for table, name in ((source[:n], source[n + 1 :]) for n, mark in enumerate(source) if mark == "."):
            if means(table, relation, describe):
                found[name] = Reference.of(name, given)
    return found


def targets_of(reference: Reference, parent: Relation, declared_key: list[str]) -> list[str]:
    """The parent's columns, as it spells them. SQLite keeps a foreign key's targets as they were typed."""
    key = [column for column in parent.primary_key or declared_key if column not in reference.matching]
    spelled = {column.lower(): column for column in parent.columns}
    return [name if name in parent.columns else spelled.get(name.lower(), name) for name in reference.targets or key]


def columns_in_when(name: str, relation: Relation, references: Mapping[str, Reference]) -> set[str]:
    """The columns of a row that decide whether a reference's `when` holds."""
    when = references[name].when or ""
    columns = set(columns_in(when, bare_name(relation), relation.columns))
    others = {other: references[other] for other in references if other != name}
    for other in columns_in(when, "", others):  # where its paths start
        columns.update(others[other].columns, columns_in_when(other, relation, others))
    return columns


def means(name: str, relation: Relation, describe: Describe) -> bool:
    """Whether a name in the configuration is this table's: `orders` may be `public.orders`."""
    found = name.lower().endswith(bare_name(relation)) and describe(name)
    return bool(found and found.sql == relation.sql)


def bare_name(relation: Relation) -> str:
    """A table's name without its schema, in lower case."""
    return tokens(relation.sql)[-1].value
