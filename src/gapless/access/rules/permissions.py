"""The one decision of who may read what. Every style asks here."""

from typing import Literal, get_args

from msgspec.structs import replace

from gapless.config import Config, Table
from gapless.store.model import ApiKey

Way = Literal["tables", "watermark", "position", "patch", "sync"]
Denial = Literal["grant", "unshared", "owner", "ambiguous"]

READ_ALL = "*:read"  # the scope that reads every row feed


def denial(key: ApiKey, name: str, table: Table, way: Way) -> Denial | None:
    """Why a key may not use a table in this way, or None if it may."""
    if not _granted(key, name, table, way):
        return "grant"
    if key.raw:
        return None
    if not table.rules:
        return None if table.shared or _may_use_unshared(key, name, table) else "unshared"
    is_public = way != "patch" and any(rule.everyone for rule in table.rules)
    if not (is_public or any(map(key.values_of, _ways_in(table)))):
        return "owner"
    # Nothing says whether its id=7 means user 7 or company 7, so it gets neither.
    if any(_granted(key, *lookalike, any_way) for lookalike in table.lookalikes.items() for any_way in get_args(Way)):
        return "ambiguous"
    return None


def _ways_in(table: Table) -> list[str]:
    """The names of the owners and members by which a key can come to own some of a table's rows."""
    return list(dict.fromkeys([*table.owner_names, *(one.member_name for one in table.members)]))


def _may_use_unshared(key: ApiKey, name: str, table: Table) -> bool:
    """A table with no owner may hold every customer's rows, so no caller must get it without someone meaning that."""
    if key.owners or key.is_token:
        return False
    by_name = replace(key, scopes=[scope for scope in key.scopes if scope != READ_ALL])
    return not table.others_have_owners or any(_granted(by_name, name, table, way) for way in get_args(Way))


def explain(denied: Denial, key: ApiKey, table: Table) -> tuple[str, str | None]:
    """A reason for the caller, and more for the log. The first names no owner, whose column may be hidden."""
    if denied == "unshared":
        remedy = "" if key.owners or key.is_token else ", or grant it to the key by its name"
        return f"it is not shared. The operator can set shared = true{remedy}", None
    if denied == "owner":
        owners = _ways_in(table) or ["owner"]
        return "its rows have owners, and the key has none of that kind", f"The key has no {' or '.join(owners)}"
    if denied == "ambiguous":
        reason = "its owner could mean two things. The operator must name each table's owner"
        return reason, f"Another table's owner is called {' or '.join(table.owner_names)} too"
    return "it is not granted", None


def may_read(key: ApiKey, name: str, table: Table) -> bool:
    return not denial(key, name, table, "sync")


def sync_name(key: ApiKey, config: Config, name: str) -> str:
    """What a key calls a table in sync, shapes and webhooks.

    That is its listed name, unless the key also reads a table that has only a raw route of that name.
    """
    listed = config.listed_name(name)
    namesake = config.tables.get(listed)
    is_taken = namesake and config.listed_name(listed) == listed and may_read(key, listed, namesake)
    return name if is_taken else listed


def scope_for(table: Table, way: Way) -> str | None:
    feed = table.position if way == "position" else table.watermark
    return f"{feed.name}:{'write' if way == 'patch' else 'read'}" if feed else None


def has_scope(held: list[str], scope: str) -> bool:
    return scope in held or (READ_ALL in held and scope.endswith(":read"))


def _granted(key: ApiKey, name: str, table: Table, way: Way) -> bool:
    if way == "sync":  # it serves whatever the key may read in any style
        return any(_granted(key, name, table, style) for style in ("watermark", "position", "tables"))
    if way == "tables":
        return key.raw or (table.category is not None and (table.category in key.categories or name in key.tables))
    scope = scope_for(table, way)
    return scope is not None and (has_scope(key.scopes, scope) or (key.raw and way != "patch"))


def readable(key: ApiKey, config: Config, way: Way) -> list[str]:
    return [name for name, table in config.tables.items() if not denial(key, name, table, way)]
