"""`[references]`: foreign keys that the database does not declare, or could not."""

from typing import Annotated

from msgspec import Meta, Struct

from gapless.config.expressions import objection
from gapless.errors import ConfigError

_Text = Annotated[str, Meta(min_length=1)]


class Reference(Struct, omit_defaults=True):
    """How a row names its parent. The foreign keys that a database declares take this form too."""

    columns: Annotated[list[_Text], Meta(min_length=1)]
    to: _Text
    targets: list[_Text] = []  # the parent's columns, if they are not its key
    when: str | None = None  # a row for which this is not true has no parent
    matching: dict[str, str | int | bool] = {}  # values that more of the parent's columns must have

    @classmethod
    def of(cls, name: str, given: "str | Reference") -> "Reference":
        """TABLE.COLUMN is short for a reference of one column, which has that column's name."""
        if isinstance(given, Reference):
            return given
        table, _, column = given.rpartition(".")
        return cls([name], table, [column])


def is_qualified(name: str) -> bool:
    """Whether it names a table, and then something in it."""
    table, _, column = name.rpartition(".")
    return bool(table and column)


def check_reference(name: str, given: str | Reference) -> None:
    if isinstance(given, str):
        if not (is_qualified(name) and is_qualified(given)):
            raise ConfigError(
                f"The reference from {name!r} to {given!r} is incomplete.",
                hint='Write it like "lines.account_id" = "accounts.id".',
            )
        return
    which = f"The reference {name!r}"
    if not is_qualified(name):
        raise ConfigError(f"{which} is incomplete.", 'Name its table and then itself, like "lines.order".')
    if given.targets and len(given.targets) != len(given.columns):
        raise ConfigError(f"{which} has {len(given.columns)} `columns` and {len(given.targets)} `targets`.")
    for names in (given.columns, [*given.targets, *given.matching]):
        if len(set(names)) < len(names):
            raise ConfigError(f"{which} names a column twice.")
    if given.when is not None and (reason := objection(given.when)):
        raise ConfigError(f"{which} has a `when` that {reason}.", "Use its own table's columns, and paths from them.")
