"""`[[members]]`: checks them, and says which tables of the store they need."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from gapless.config.expressions import may_follow_paths, objection
from gapless.config.model import Config, Members
from gapless.config.spec import Spec, declared_keys, may_join
from gapless.errors import ConfigError, nearest

OWNER_FIELD = "[[owner]]"  # in a hidden table's rows: the owner's bytes, as a served table's row would have them
_LEDGER = "[[members]] of "
_RETENTION = 3600.0  # seconds. No client reads these tables' deletions.


def is_hidden(table: str) -> bool:
    """Whether a table of the store is a ledger, or one that a ledger is made from."""
    return table.startswith("[[members]] ")


def usual_owner(ledger: str) -> str:
    """The name of the owners that a ledger is called after."""
    return ledger.removeprefix(_LEDGER)


def leading_to(owners: Collection[str], members: Sequence[Members]) -> list[Members]:
    """The `[[members]]` of these owners, and all those that they inherit from."""
    names = set(owners)
    while more := {one.member_name for one in members if one.inherit and one.owner_name in names} - names:
        names |= more
    return [one for one in members if one.owner_name in names]


def caller_names(config: Config) -> list[str]:
    """The owners and members by which a key or a token can come to see some row."""
    owners = {name for table in config.tables.values() for name in table.owner_names}
    return sorted(owners | {members.member_name for members in config.members})


def stray_owners(names: Iterable[str], config: Config) -> Iterator[str]:
    """A caller whose owner is misspelled gets 403, unless there are public rows. Then it would just lack the others."""
    known = caller_names(config)
    if known and any(rule.everyone for table in config.tables.values() for rule in table.rules):
        for name in sorted(set(names).difference(known)):
            yield f"No owner or member is called {name!r}, so it opens no row. {nearest(name, known)}"


def chained(members: Sequence[Members]) -> dict[str, list[str]]:
    """For each one's hidden table, the others whose links can be on one route with its own."""
    before = {one.name: leading_to([one.member_name], members) if one.inherit else [] for one in members}
    pairs = {(name, earlier.name) for name in before for earlier in before[name] if earlier.name != name}
    return {name: [other for other in sorted(before) if {(name, other), (other, name)} & pairs] for name in before}


def membership_spec(config: Config, members: Members) -> Spec:
    """The membership table is followed like a served one, but hidden, and each row belongs to its member."""
    joins = any(may_join(config, members.table, column) for column in (members.member_column, members.owner_column))
    joins = joins or may_follow_paths(members.deleted_when, members.table)
    return Spec(
        table=members.name,
        source_table=members.table,
        pk=members.pk,
        columns=[members.owner_column],
        owner_path=members.member_column.split("."),
        unique=declared_keys(config) if joins else {},
        references={**config.references} if joins else {},
        deleted_when=members.deleted_when,
        polled=bool(members.poll or config.poll),
        together=bool(config.poll and not members.poll),
        logged=config.capture == "log" and not members.poll,
        retention=_RETENTION,
    )


def followed(config: Config) -> dict[str, tuple[Spec, float | None]]:
    """Every table that the store follows, served or hidden, with its spec and the seconds of its own `poll`."""
    served = {name: (Spec.of(config, name), table.poll) for name, table in config.tables.items()}
    return served | {members.name: (membership_spec(config, members), members.poll) for members in config.members}


def link_members(config: Config) -> None:
    """Give each table the `[[members]]` that lead to it, after refusing those that could let the wrong caller in."""
    owners = sorted({name for table in config.tables.values() for name in table.owner_names})
    names = set(config.tables)
    for members in config.members:
        _check(members, is_polled=bool(members.poll or config.poll))
        if members.name in names:
            raise ConfigError(
                f"Two [[members]] name the same columns of table {members.table!r}.",
                hint="Keep one, and join their conditions in its `deleted_when`.",
            )
        names.add(members.name)
    _check_chains(config.members, owners)
    with_members = {members.owner_name for members in config.members}
    for table in config.tables.values():
        its_owners = sorted(with_members.intersection(table.owner_names))
        table.members = leading_to(its_owners, config.members)
        table.ledger = _LEDGER + ", ".join(its_owners) if its_owners else ""
        table.others_have_owners = any(other.rules for other in config.tables.values())


def _which(members: Members) -> str:
    return f"The [[members]] in table {members.table!r}"


def _check(members: Members, *, is_polled: bool) -> None:
    which = _which(members)
    if "" in members.member_column.split("."):
        raise ConfigError(f"{which} have an incomplete member_column.", 'Write "column" or "fk.column".')
    for setting, name in (("owner", members.owner_name), ("member", members.member_name)):
        if "=" in name:
            raise ConfigError(f"{which} have an equals sign in their {setting}, so no key could name it.")
        if name.lower() == "id" and getattr(members, setting) is None:  # user 7 must not be taken for company 7
            raise ConfigError(
                f"{which} call their {setting} {name!r}, which could be any table's.",
                hint=f'Say what keys call it, as in {setting} = "user_id".',
            )
    # No trigger fires when such a condition comes true, so the member would keep its access until the daily rescan.
    if members.deleted_when is not None and not is_polled and (reason := objection(members.deleted_when)):
        raise ConfigError(
            f"{which} have a `deleted_when` that {reason}.",
            hint="Use only that table's own columns, and paths from them like `user_id.is_banned`. "
            'Or have it read again on a schedule, with poll = "1m".',
        )
    if members.owner_name == members.member_name and not members.inherit:
        raise ConfigError(
            f"{which} call both their owner and their member {members.owner_name!r}.",
            hint="Rename one with `owner` or `member`. For groups within groups, set inherit = true.",
        )


def _check_chains(members: Sequence[Members], owners: list[str]) -> None:
    """Each must lead to a served table, and one that inherits must have something to inherit."""
    with_members = sorted({one.owner_name for one in members})
    for one in members:
        if one.inherit and one.member_name not in with_members:
            others = [name for name in with_members if name != one.owner_name] or with_members
            raise ConfigError(
                f"{_which(one)} inherit the members of {one.member_name!r}, but no [[members]] has that owner.",
                hint=f"Name the right one with `member`, or take out `inherit`. {nearest(one.member_name, others)}",
            )
    in_use = leading_to(owners, members)
    # Of a chain that leads nowhere, the last link is the one to mend.
    stray = [one for one in members if one not in in_use]
    inherited = {one.member_name for one in stray if one.inherit and one.member_name != one.owner_name}
    for one in sorted(stray, key=lambda one: one.owner_name in inherited):
        message = f"{_which(one)} are members of {one.owner_name!r}, but no table has that owner."
        if heir := next((other for other in in_use if other.member_name == one.owner_name), None):
            raise ConfigError(message, hint=f"To make a chain, set inherit = true on those in table {heir.table!r}.")
        known = sorted({*owners, *(other.member_name for other in in_use if other.inherit)})
        raise ConfigError(message, hint=f"Name the right one with `owner`. {nearest(one.owner_name, known)}")
