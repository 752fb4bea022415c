"""Which references a table has: those that the database declares, and those under `[references]`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from gapless.config.expressions import columns_in, tokens
from gapless.config.references import Reference
from gapless.source.plan import Relation

Describe = Callable[[str], Relation | None]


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
