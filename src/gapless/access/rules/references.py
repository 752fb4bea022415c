"""Keeps a PATCH from pointing a row at another owner's.

Otherwise a caller could attach its row to a stranger's, learn which ids exist, and read the stranger's row through
a field.
"""

from base64 import b64decode
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gapless.config import Config, Table
from gapless.config.load import listed
from gapless.config.readers import RuleSpec
from gapless.config.references import Reference
from gapless.config.spec import FieldSpec, Spec, declared_keys, rules_of
from gapless.errors import ConfigError
from gapless.source.interface import RejectedChangeError, Source
from gapless.source.plan import Relation
from gapless.source.references import Describe, columns_in_when, means, references_of, targets_of

_decode = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode


def check_references(
    config: Config,
    source: Source,
    name: str,
    key: Sequence[Any],
    values: Mapping[str, Any],
    owners_in: Callable[[str], Collection[bytes]],
) -> dict[str, Any]:
    """Refuse a reference to another owner's row, exactly as the database refuses one to a row that is not there.

    `key` is the changed row's. `owners_in` gives the caller's owners in a table.

    It returns more values to write: the other writable columns of those references, as they were checked. Otherwise two
    PATCHes, each sound alone, could together name a stranger's row.
    """
    guard = _Guard(config, cache(source.relation), name, values)
    if not guard.links:
        return {}
    before = guard.decode(source.update(guard.spec, key, None, {}))
    after = {**before, **values}
    if any(not link.in_when.isdisjoint(values) for link in guard.links):  # only the database can say what it means now
        after = guard.decode(source.update(guard.spec, key, None, values, trial=True))
    ours = cache(lambda: _owners_of_row(config, source, name, key))
    for link in guard.links:
        given = [after[column] for column in link.reference.columns]
        # A client may send back what it read, whatever that refers to.
        if all(before[column] == after[column] for column in link.columns) or None in given:
            continue
        for lookup in link.lookups if after.get(link.field, True) else ():
            found = source.owners(lookup.spec, [*given, *link.reference.matching.values()])
            if not (found and all(_may_refer(lookup, readers, ours, owners_in) for readers in found)):
                raise RejectedChangeError
    writable = config.tables[name].must_publish["writable"]
    return {c: before[c] for link in guard.links for c in link.columns if c in writable and c not in values}


def lookups(config: Config, source: Source, writable: Mapping[str, Collection[str]]) -> list[Spec]:
    """What `check_references` may read, given each table's writable columns."""
    guards = [_Guard(config, cache(source.relation), name, columns) for name, columns in writable.items()]
    parents = [lookup.spec for guard in guards for link in guard.links for lookup in link.lookups]
    return [*parents, *(guard.spec for guard in guards if guard.links)]


class _Lookup(NamedTuple):
    """How to find the readers of the row that a foreign key points to."""

    spec: Spec
    served_as: str = ""  # if so, the caller must be one of them
    is_akin: bool = True  # whether both rows have owners of one kind. Then they must have one in common.


class _Link(NamedTuple):
    """A reference that must be checked."""

    reference: Reference
    in_when: set[str]  # the columns that its `when` reads
    field: str  # of `_Guard.spec`: whether that holds
    lookups: list[_Lookup]

    @property
    def columns(self) -> set[str]:
        return self.in_when.union(self.reference.columns)


class _Guard:
    """The references that a write to some columns of a table can change, and that lead to rows with owners."""

    def __init__(self, config: Config, describe: Describe, name: str, written: Collection[str]) -> None:
        self._config, self._name = config, name
        self._relation = relation = describe(config.tables[name].source_table)
        self.links: list[_Link] = []
        references = references_of(relation, config.references, describe) if relation else {}
        for label, reference in references.items():
            assert relation
            link = _Link(reference, columns_in_when(label, relation, references), f"[[when]] {len(self.links)}", [])
            is_new = all(reference != other.reference for other in self.links)
            if (
                is_new
                and not link.columns.isdisjoint(written)
                and (found := _lookups(config, describe, name, reference))
            ):
                self.links.append(link._replace(lookups=found))

    @property
    def spec(self) -> Spec:
        """For a row's own side of them, whether or not that is published."""
        assert self._relation
        table = self._config.tables[self._name]
        columns = {*(table.pk or self._relation.primary_key), *(c for link in self.links for c in link.columns)}
        fields = [
            FieldSpec(name=link.field, sql=f"({link.reference.when}\n) IS TRUE", type="boolean", all_rows=True)
            for link in self.links
            if link.reference.when
        ]
        return replace(
            _spec(self._config, table.source_table, self._name), pk=table.pk, columns=sorted(columns), fields=fields
        )

    def decode(self, body: bytes | None) -> dict[str, Any]:
        """A row of `spec`, with its values as a PATCH has them."""
        if not (body and self._relation):
            raise RejectedChangeError
        row = _decode(body)
        for column, value in row.items():
            with suppress(ValueError, TypeError):  # in SQLite, a column of blobs may hold anything
                row[column] = (
                    b64decode(value, validate=True) if self._relation.columns.get(column) == "bytes" else value
                )
        return row


def _spec(config: Config, source_table: str, patched: str) -> Spec:
    return Spec(
        table=f"{source_table}, for a PATCH of {patched}",
        source_table=source_table,
        polled=True,
        references=config.references,
        unique=declared_keys(config),
    )


def _owners_of_row(config: Config, source: Source, name: str, key: Sequence[Any]) -> set[tuple[str, bytes]]:
    """Whatever the rules' conditions say: a confidential issue is still its repository's."""
    rules = [replace(rule, when=None) for rule in rules_of(config.tables[name]) if not rule.is_public]
    spec = replace(Spec.of(config, name), owner_path=[], rules=rules, fields=[])
    return {owner for readers in source.owners(spec, key) for owner in spec.readers.owners(readers)}


def _may_refer(
    lookup: _Lookup,
    given: bytes | None,
    ours: Callable[[], set[tuple[str, bytes]]],
    owners_in: Callable[[str], Collection[bytes]],
) -> bool:
    """A row with no owner may be one that all use, such as a built-in category, unless its own feed hides it."""
    readers = lookup.spec.readers
    if lookup.is_akin and (theirs := readers.owners(given)) and ours().isdisjoint(theirs):
        return False
    [stored_under] = readers.stored_under([given])
    return not lookup.served_as or any(owner in owners_in(lookup.served_as) for owner in stored_under)


def _lookups(config: Config, describe: Describe, name: str, reference: Reference) -> list[_Lookup]:
    """The parent must pass each. If it is served in several variants, those with the row's own kind of owner decide."""
    table, parent = config.tables[name], describe(reference.to)
    declared = (
        listed(key) for other, key in declared_keys(config).items() if parent and means(other, parent, describe)
    )
    targets = targets_of(reference, parent, next(declared, [])) if parent else []
    if not parent or len(targets) != len(reference.columns):
        raise ConfigError(
            f"A PATCH of table {name!r} can change {reference.columns}, which name no row of {reference.to!r}.",
            hint="Under [references], lead them to a table of the source, and to as many of its columns.",
        )
    key = [*targets, *reference.matching]
    spec = partial(replace, _spec(config, reference.to, name), pk=key, columns=key)
    variants = {
        other: served for other, served in config.tables.items() if means(served.source_table, parent, describe)
    }
    owned = []
    for served_as, served in variants.items():
        if served.rules:
            is_akin = bool({*served.owner_names} & {*table.owner_names}) and served_as not in table.lookalikes
            owned.append(_Lookup(spec(rules=rules_of(served)), served_as, is_akin))
    if owned:
        return [lookup for lookup in owned if lookup.is_akin] or owned
    if not any(served.shared for served in variants.values()) and (rules := _evident_rules(table, parent)):
        return [_Lookup(spec(rules=rules))]
    return []


def _evident_rules(table: Table, parent: Relation) -> list[RuleSpec]:
    """The configuration does not say whose the parent's rows are. A column named like one of the row's owners does."""
    found = []
    for rule in rules_of(table):
        alike = [c for c in (rule.name, *rule.path[-1:]) if c in parent.columns and [c] != parent.primary_key]
        found += [RuleSpec(rule.name, (column,)) for column in alike[:1]]
    return found
