"""Refuses a table's rules of access where they contradict each other, or could let the wrong caller in."""

from gapless.config.expressions import objection
from gapless.config.model import Rule, Table
from gapless.errors import ConfigError

MAX_RULES = 8


def check_rules(name: str, table: Table, *, is_polled: bool) -> None:
    if table.visible_to is None:
        _check_owner(table.rules[0] if table.rules else Rule(owner=table.owner), f"table {name!r}")
    else:
        _check_list(name, table, is_polled=is_polled)
    if table.shared and table.rules:
        article, setting = ("a", "visible_to") if table.visible_to else ("an", "owner_column")
        raise ConfigError(
            f"Table {name!r} is `shared` and has {article} `{setting}`.",
            hint=f"Remove `shared` to keep owners apart, or `{setting}` to show every row to all of them.",
        )


def _check_list(name: str, table: Table, *, is_polled: bool) -> None:
    if table.owner_column is not None or table.owner:
        setting = "owner" if table.owner_column is None else "owner_column"
        raise ConfigError(
            f"Table {name!r} has both `visible_to` and an `{setting}`.",
            hint='Make that one of its rules, as in { owner_column = "author_id", owner = "user_id" }.',
        )
    if not 0 < len(table.rules) <= MAX_RULES:
        raise ConfigError(
            f"The `visible_to` of table {name!r} has {len(table.rules)} rules, and must have from 1 to {MAX_RULES}.",
            hint="Rules with the same owner_column can be one, with OR in its `when`." if table.rules else None,
        )
    for number, rule in enumerate(table.rules, 1):
        place = f"rule {number} in the `visible_to` of table {name!r}"
        if rule.everyone == (rule.owner_column is not None):
            raise ConfigError(
                f"{_opening(place)} needs either an `owner_column` or everyone = true, and not both.",
                hint="Write a rule for each kind of reader.",
            )
        if (first := table.rules.index(rule) + 1) < number:
            raise ConfigError(f"{_opening(place)} is the same as rule {first}.", hint="Keep one of them.")
        _check_owner(rule, place)
        if rule.owner_name.lower() == "id" and not rule.owner and len(table.rules) > 1:  # user 7 is not company 7
            raise ConfigError(
                f"{_opening(place)} calls its owner {rule.owner_name!r}, which could be any table's.",
                hint='Say what keys call it, as in owner = "user_id".',
            )
        if "=" in rule.owner_name:
            raise ConfigError(f"The owner of {place} has an equals sign in its name.", "Give it another with `owner`.")
        # No trigger fires when such a condition stops being true, so the row would be served until the daily rescan.
        if rule.when is not None and not is_polled and (reason := objection(rule.when)):
            raise ConfigError(
                f"{_opening(place)} has a `when` that {reason}.",
                hint="Use the table's own columns, and paths such as repo_id.is_public. "
                'Or have it read again on a schedule, with poll = "1m".',
            )


def _check_owner(rule: Rule, place: str) -> None:
    if rule.owner and not rule.owner_column:
        raise ConfigError(
            f"{_opening(place)} has an `owner` but no `owner_column`.", "Say which column holds the owner."
        )
    if "=" in (rule.owner or ""):
        raise ConfigError(f"The `owner` of {place} has an equals sign, so no key could name it.")
    if rule.owner_column is not None and "" in rule.path:
        raise ConfigError(f"The owner_column of {place} is incomplete.", 'Write "column" or "fk.column".')


def _opening(place: str) -> str:
    return place[0].upper() + place[1:]
