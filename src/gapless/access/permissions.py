"""The one decision of who may read what. Every style asks here."""

from typing import Literal

from gapless.config import Config, Table
from gapless.store.model import ApiKey

Way = Literal["tables", "watermark", "position", "patch"]
Denial = Literal["grant", "owner"]

READ_ALL = "*:read"  # the scope that reads every row feed


def denial(key: ApiKey, name: str, table: Table, way: Way) -> Denial | None:
    """Why a key may not use a table in this way, or None if it may."""
    if not _granted(key, name, table, way):
        return "grant"
    if key.raw:
        return None
    if table.owner_name:
        return None if table.owner_name in key.owners else "owner"
    return "owner" if key.owners and not table.shared else None


def scope_for(table: Table, way: Way) -> str | None:
    feed = table.position if way == "position" else table.watermark
    return f"{feed.name}:{'write' if way == 'patch' else 'read'}" if feed else None


def has_scope(held: list[str], scope: str) -> bool:
    return scope in held or (READ_ALL in held and scope.endswith(":read"))


def _granted(key: ApiKey, name: str, table: Table, way: Way) -> bool:
    if way == "tables":
        return key.raw or (table.category is not None and (table.category in key.categories or name in key.tables))
    scope = scope_for(table, way)
    return scope is not None and (has_scope(key.scopes, scope) or (key.raw and way != "patch"))


def owner_of(key: ApiKey, table: Table) -> bytes | None:
    """Whose rows a key that is not denied sees. None for all."""
    return None if key.raw or not table.owner_name else key.owners[table.owner_name].encode()


def readable(key: ApiKey, config: Config, way: Way) -> list[str]:
    return [name for name, table in config.tables.items() if not denial(key, name, table, way)]
