"""`gapless erase`: which tables and rows a request is about, and what it leaves.

Each table is brought up to date, erased in one transaction, and then has its files cleaned. Every step is safe to
repeat, so an erasure that was cut short is finished by the next.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import product

import msgspec

from gapless.access.rules.grants import spellings
from gapless.config import Config, read_config
from gapless.config.spec import Column, Layout, Spec
from gapless.errors import ConfigError, GaplessError, nearest
from gapless.sequencer import COMMAND_WAIT, Sequencer
from gapless.sequencer.maintenance import erasure
from gapless.sequencer.maintenance.erasure import Scope
from gapless.sequencer.passes import rescans
from gapless.site import Site
from gapless.source.interface import persistently
from gapless.store.row_keys import decode_json, encode_part, key_parts, keys_meant

_SCRUB_WAIT = 60.0  # seconds, for the readers and the pass that are using a file


@dataclass(frozen=True)
class ErasedTable:
    name: str
    erased: int  # tombstones and replaced versions that lost their content
    live: int  # rows that the source still has, which stay
    dropped: bool = False  # it is no longer configured, and has gone wholly


@dataclass
class EraseResult:
    tables: list[ErasedTable] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # other places where the content may be


def erase(
    table: str | None = None,
    *,
    keys: Iterable[object] | None = None,
    owner: Mapping[str, object] | str | None = None,
    config: str | os.PathLike[str] | None = None,
) -> EraseResult:
    """Remove from the store the content that the source no longer has. Delete the rows there first.

    `keys` are ids as the API publishes them; a composite one is a tuple. `owner` is like `{"company_id": 7}`.
    """
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable | None):
        raise ConfigError("keys must be a list of ids.", hint=f"For one, write keys=[{keys!r}].")
    ids = None if keys is None else [_id_text(key) for key in keys]
    return erase_from(read_config(config), table, ids, owner, guest=True)


def _id_text(key: object) -> str:
    if key is None:
        raise ConfigError("keys has None in it, which is no row's id.")
    return msgspec.json.encode(key).decode() if isinstance(key, tuple | list | bool) else str(key)


def erase_from(
    config: Config,
    table: str | None,
    ids: Sequence[str] | None,
    owner: Mapping[str, object] | str | None,
    *,
    guest: bool,
) -> EraseResult:
    if table is None and (ids is not None or owner is None):
        raise ConfigError("Name the table to erase from.", hint="Only an owner can be erased from all tables at once.")
    owner_name, owners = (None, None) if owner is None else _parse_owner(owner)
    with closing(Sequencer(Site(config, guest=guest), serving=False)) as sequencer:
        site = sequencer.site
        if table is not None and table not in config.tables:
            return EraseResult([_drop(site, table, whole=ids is None and owner is None)])

        names = _tables_of(config, table, owner_name)
        if owner_name and owners:
            for name in names:
                _refuse_published_owner(site, name, owner_name, owners[0].decode())
        result, failures = EraseResult(warnings=_warnings(site, table)), list[GaplessError]()
        scopes = {name: _scope(site, name, ids, owner_name, owners) for name in names}
        for name in names:
            for other in _other_variants(site, name):
                if other not in scopes:
                    same_ids = None if ids is None else _ids_in(site, name, other, ids)
                    scopes[other] = _scope(site, other, same_ids, owner_name, owners)
        for name, scope in scopes.items():
            if ids is not None and scope.keys is None and name not in names:
                result.warnings.append(
                    f"Table {name!r} serves the same rows under other ids, so the history of others was erased too."
                )
            if owners and not (scope.owners and Spec.of(config, name).readers.stores_by_owner):
                result.warnings.append(
                    f"Under the rules of table {name!r}, the store cannot tell whose every row was. So the history of "
                    "other owners' rows was erased too, and the count of live rows may leave out some of this owner's."
                )
            try:
                result.tables.append(_erase_table(sequencer, name, scope))
            except GaplessError as error:  # the other tables are still erased
                message = f"Table {name!r} may still hold the content. {error.message}"
                failures.append(GaplessError(message, error.hint))
            result.warnings += [
                f"The store keeps the last good version of a row, which may hold the content. {row.problem}"
                for row in site.state(name).bad_rows
            ]
        if failures:
            raise GaplessError("\n".join(map(str, failures)), hint="Mend that, and erase again.")
        return result


def _scope(
    site: Site, name: str, ids: Sequence[str] | None, owner_name: str | None, owners: list[bytes] | None
) -> Scope:
    layout, readers = site.state(name).layout, Spec.of(site.config, name).readers
    keys = None if ids is None or not layout else _row_keys(name, layout, ids)
    if not (owners and owner_name and owner_name in site.config.tables[name].owner_names):
        return Scope(keys, None)
    return Scope(keys, [readers.stored(owner_name, value) for value in owners])


def _other_variants(site: Site, name: str) -> list[str]:
    """The tables that are served from the same one. The store has its content under each of them."""
    tables, own = site.config.tables, site.config.tables[name].source_table

    def is_same(other: str) -> bool:
        if other == own:
            return True
        ours, theirs = site.source.relation(own), site.source.relation(other)  # `orders` may be `public.orders`
        return bool(ours and theirs and ours.sql == theirs.sql)

    return [other for other in site.config.variants_of(own) if other != name and is_same(tables[other].source_table)]


def _ids_in(site: Site, name: str, other: str, ids: Sequence[str]) -> Sequence[str] | None:
    """What another variant calls these rows, if that can be told."""
    ours, theirs = ((layout.key if (layout := site.state(table).layout) else []) for table in (name, other))
    if not ours or [column.name for column in ours] != [column.name for column in theirs]:
        return None
    if len(ours) > 1:
        return ids if [column.spelling for column in ours] == [column.spelling for column in theirs] else None
    before, after = (column.spelling.prefix if column.spelling else "" for column in (*ours, *theirs))
    return [after + text.removeprefix(before) for text in ids]


def _erase_table(sequencer: Sequencer, name: str, scope: Scope) -> ErasedTable:
    store, passes = sequencer.site.store, sequencer.passes[name]
    state = sequencer.site.state(name)
    try:
        if state.layout:  # a row that was deleted a moment ago must be known to be gone
            forced = rescans.REQUESTED if passes.spec_for(state).polled else None
            persistently(lambda: passes.run(wait=COMMAND_WAIT, forced=forced))
    finally:  # with the source out of reach, what is already known to be gone can still go
        with store.write(name, COMMAND_WAIT) as writer:
            erased = erasure.erase_history(writer, scope)
        store.scrub(name, _SCRUB_WAIT)
    with store.read(name) as view:
        return ErasedTable(name, erased, erasure.count_live(view, scope))


def _drop(site: Site, name: str, *, whole: bool) -> ErasedTable:
    """For a table that the configuration does not have."""
    state = site.state(name)
    if not state.horizon or name in _in_use(site.config):
        known = [*site.config.tables, *_abandoned(site)]
        raise ConfigError(f"There is no table {name!r} to erase from.", hint=nearest(name, known))
    if not whole:
        raise ConfigError(
            f"Table {name!r} is no longer configured, so it can only be erased wholly.", hint="Name no key or owner."
        )
    with site.store.write(name, COMMAND_WAIT) as writer:
        erasure.drop(writer)
    site.store.scrub(name, _SCRUB_WAIT)
    site.store.syncs.forget(name)
    return ErasedTable(name, erased=state.rows, live=0, dropped=True)


def _parse_owner(owner: Mapping[str, object] | str) -> tuple[str, list[bytes]]:
    pairs = [owner.partition("=")[::2]] if isinstance(owner, str) else list(owner.items())
    if len(pairs) != 1 or pairs[0][1] in (None, "") or isinstance(pairs[0][1], bool | list | tuple | set | bytes):
        raise ConfigError("An owner is one name and one value.", hint="Write it like company_id=7.")
    [(name, value)] = pairs
    return name, spellings(str(value))


def _tables_of(config: Config, table: str | None, owner_name: str | None) -> list[str]:
    names = list(config.tables) if table is None else [table]
    if owner_name is None:
        return names
    if owned := [name for name in names if owner_name in config.tables[name].owner_names]:
        if len(owned) > 1 and owner_name.lower() == "id":  # user 7 must not be taken for company 7
            raise ConfigError(
                f"Tables {owned[0]!r} and {owned[1]!r} both call their owner {owner_name!r}.",
                hint="Name the table to erase from.",
            )
        return owned
    known = sorted({owner for name in names for owner in config.tables[name].owner_names})
    subject = "No table has" if table is None else f"Table {table!r} does not have"
    raise ConfigError(f"{subject} an owner called {owner_name!r}.", hint=nearest(owner_name, known))


def _row_keys(table: str, layout: Layout, ids: Sequence[str]) -> set[bytes]:
    if not layout.key:
        raise ConfigError(f"Table {table!r} has no key.", hint="Erase an owner's history, or the whole table's.")
    keys: set[bytes] = set()
    for text in ids:
        if not (meant := keys_meant(layout, text)):
            fields = ", ".join(column.field for column in layout.key)
            raise ConfigError(f"{text!r} is not an id of table {table!r}.", hint=f"Give a JSON array of {fields}.")
        if len(layout.key) == 1:
            keys.update(*_readings(table, layout.key[0], text))
            continue
        # Each part may be meant as it was given, or as its column would have it: 7 for "7", or a UUID in lower case.
        choices = []
        for column, value in zip(layout.key, map(decode_json, key_parts(meant[0])), strict=True):
            readings = _readings(
                table, column, value if isinstance(value, str) else msgspec.json.encode(value).decode()
            )
            choices.append({encode_part(value), *(likeliest for likeliest, *_ in readings)})
        keys.update(map(b"".join, product(*choices)))
    return keys


def _readings(table: str, column: Column, text: str) -> list[list[bytes]]:
    """For each spelling of one column's value, the keys that it may stand for."""
    if column.spelling and not text.startswith(prefix := column.spelling.prefix):
        raise ConfigError(f"The ids of table {table!r} start with {prefix!r}, and {text!r} does not.")
    return [keys_meant(Layout([column], [column]), other.decode()) for other in spellings(text)]


def _refuse_published_owner(site: Site, name: str, owner_name: str, owner: str) -> None:
    """An owner is the source's value. With its published prefix it would match no row, and erase nothing."""
    layout, readers = site.state(name).layout, Spec.of(site.config, name).readers
    rule = next(rule for rule in site.config.tables[name].rules if rule.owner_name == owner_name)
    column = layout.column(rule.owner_column or "") if layout else None
    bare = owner.removeprefix(column.spelling.prefix) if column and column.spelling else owner
    if bare == owner:
        return
    with site.store.read(name) as view:
        # Text in the source may itself start like the prefix, so only the rows can tell.
        has_bare, has_given = (
            view.owners.tallies([readers.stored(owner_name, value) for value in spellings(text)])
            for text in (bare, owner)
        )
    if has_bare and not has_given:
        raise ConfigError(
            f"Table {name!r} has no owner {owner!r}. An owner is written without its prefix.",
            hint=f"Write {owner_name}={bare}.",
        )


def _in_use(config: Config) -> set[str]:
    ledgers = (table.ledger for table in config.tables.values() if table.ledger)
    return {*config.tables, *(members.name for members in config.members), *ledgers}


def _abandoned(site: Site) -> list[str]:
    """The tables that the store has, and the configuration no longer does."""
    return sorted(site.store.syncs.tables_after(0).keys() - _in_use(site.config))


def _warnings(site: Site, table: str | None) -> list[str]:
    if table is None:
        return [
            f"The store still has table {name!r}, which is no longer configured. Erase it by its name."
            for name in _abandoned(site)
        ]
    with_fields = [name for name, other in site.config.tables.items() if other.fields and name != table]
    if not with_fields:
        return []
    return [
        f"If the fields of {', '.join(map(repr, with_fields))} read table {table!r}, "
        "their old versions have copies of its content. Erase from those tables too."
    ]
