"""`[[members]]`: checks them, and says which tables of the store they need."""

from gapless.config.expressions import objection
from gapless.config.model import Config, Members
from gapless.config.spec import Spec, declared_keys, may_join
from gapless.errors import ConfigError, nearest

OWNER_FIELD = "[[owner]]"  # in a hidden table's rows: the owner's bytes, as a served table's row would have them
_RETENTION = 3600.0  # seconds. No client reads these tables' deletions.


def is_hidden(table: str) -> bool:
    """Whether a table of the store is a ledger, or one that a ledger is made from."""
    return table.startswith("[[members]] ")


def membership_spec(config: Config, members: Members) -> Spec:
    """The membership table is followed like a served one, but hidden, and each row belongs to its member."""
    joins = any(may_join(config, members.table, column) for column in (members.member_column, members.owner_column))
    return Spec(
        table=members.name,
        source_table=members.table,
        pk=members.pk,
        columns=[members.owner_column],
        owner_path=members.member_column.split("."),
        unique=declared_keys(config) if joins else {},
        references=config.references if joins else {},
        deleted_when=members.deleted_when,
        polled=members.poll is not None,
        retention=_RETENTION,
    )


def followed(config: Config) -> dict[str, tuple[Spec, float | None]]:
    """Every table that the store follows, served or hidden, with its spec and the seconds between its polls."""
    served = {name: (Spec.of(config, name), table.poll) for name, table in config.tables.items()}
    return served | {members.name: (membership_spec(config, members), members.poll) for members in config.members}


def link_members(config: Config) -> None:
    """Give each table the `[[members]]` of its owner, after refusing those that could let the wrong caller in."""
    owners = sorted({table.owner_name for table in config.tables.values() if table.owner_name})
    names = set(config.tables)
    for members in config.members:
        _check(members, owners)
        if members.name in names:
            raise ConfigError(
                f"Two [[members]] name the same columns of table {members.table!r}.",
                hint="Keep one, and join their conditions in its `deleted_when`.",
            )
        names.add(members.name)
    for table in config.tables.values():
        table.members = [members for members in config.members if members.owner_name == table.owner_name]
        table.others_have_owners = bool(owners)


def _check(members: Members, owners: list[str]) -> None:
    which = f"The [[members]] in table {members.table!r}"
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
    if members.deleted_when is not None and members.poll is None and (reason := objection(members.deleted_when)):
        raise ConfigError(
            f"{which} have a `deleted_when` that {reason}.",
            hint='Use only that table\'s own columns, or have it read again on a schedule, with poll = "1m".',
        )
    if members.owner_name == members.member_name:
        raise ConfigError(
            f"{which} call both their owner and their member {members.owner_name!r}.",
            hint="Rename one with `owner` or `member`.",
        )
    if members.owner_name not in owners:
        raise ConfigError(
            f"{which} are members of {members.owner_name!r}, but no table has that owner.",
            hint=f"Name the right one with `owner`. {nearest(members.owner_name, owners)}",
        )
