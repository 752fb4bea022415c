"""Reads a configuration file into the model."""

import os
from pathlib import Path
from typing import Any

from gapless.config.checks import check
from gapless.config.members import link_members
from gapless.config.model import DEFAULT_RETENTION, Config, Field, Table
from gapless.config.references import Reference
from gapless.db import is_mysql, is_server
from gapless.errors import ConfigError
from gapless.settings import convert, expand, read_toml, refuse_unknown


def read_config(path: str | os.PathLike[str] | None = None) -> Config:
    file = Path(path or os.environ.get("GAPLESS_CONFIG") or "gapless.toml")
    try:
        document = read_toml(file)
    except FileNotFoundError:
        raise ConfigError(
            f"There is no configuration at {str(file)!r}.", hint="Write one with `gapless init`, or pass --config."
        ) from None
    return parse_config(expand(document), file)


def parse_config(document: dict[str, Any], file: Path) -> Config:
    """For a file's content, with the environment's values filled in."""
    _check_references(document.get("references"))
    refuse_unknown(document, Config)
    if isinstance(tables := document.get("tables"), dict):  # one at a time, so that an error can name its table
        for name, table in tables.items():
            _check_fields(table, f"tables.{name}")
            convert(table, Table, f"[tables.{name}]")
    config: Config = convert(document, Config, str(file))
    config.file, config.document = str(file.absolute()), document
    config.source = _locate("source", config.source, file)
    config.store = _locate("store", config.store, file)
    for name, table in config.tables.items():
        _fill_defaults(name, table)
    check(config)
    link_members(config)
    return config


def _check_references(references: Any) -> None:
    """Without quotes, TOML takes lines.account_id for a section."""
    for table, given in references.items() if isinstance(references, dict) else ():
        if isinstance(given, dict) and "." not in table and not isinstance(given.get("columns"), list):
            column = next(iter(given), "COLUMN")
            raise ConfigError("A name in [references] has no quotes.", hint=f'Write it like "{table}.{column}" = "…".')
        if isinstance(given, dict):
            refuse_unknown(given, Reference, ("references", f'"{table}"'))
            convert(given, Reference, f"the reference {table!r}")


def _check_fields(holder: Any, section: str) -> None:
    """The innermost first, so that an error can name its field."""
    fields = holder.get("fields") if isinstance(holder, dict) else None
    for name, given in fields.items() if isinstance(fields, dict) else ():
        _check_fields(given, f"{section}.fields.{name}")
        convert(given, str | Field, f"[{section}.fields.{name}]")


def _locate(setting: str, location: str, file: Path) -> str:
    if is_mysql(location) and setting == "store":
        raise ConfigError(
            "MySQL can be the source, but not the store.", "Give `store` a folder or a postgresql:// URL."
        )
    if is_server(location):
        return location
    if "://" in location:
        schemes = "postgresql://" if setting == "store" else "postgresql:// or mysql://"
        raise ConfigError(f"`{setting}` is neither a path nor a {schemes} URL.")
    try:
        return str(file.absolute().parent / Path(location).expanduser())
    except RuntimeError:
        raise ConfigError(f"`{setting}` starts with a home folder that is not known.", "Write the full path.") from None


def _fill_defaults(name: str, table: Table) -> None:
    table.api_name = table.api_name or name
    if feed := table.watermark:
        feed.path = feed.path or f"/{table.api_name}"
        feed.name = feed.name or table.api_name
    if position := table.position:
        position.path = position.path or f"/v1/me/{table.api_name}"
        position.name = position.name or table.api_name
        position.object = position.object or table.api_name
        table.retention = table.retention or DEFAULT_RETENTION
