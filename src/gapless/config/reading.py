"""Reads a configuration file into the model."""

import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from gapless.config.checks import check
from gapless.config.members import link_members
from gapless.config.model import DEFAULT_RETENTION, Config, Duration, Field, Table
from gapless.db import is_mysql, is_server
from gapless.errors import ConfigError, nearest


def read_config(path: str | os.PathLike[str]) -> Config:
    file = Path(path)
    try:
        text = file.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text)
    except FileNotFoundError:
        raise ConfigError(
            f"There is no configuration at {str(file)!r}.", hint="Write one with `gapless init`, or pass --config."
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text.", hint="Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"Cannot read {file}: {error}.", hint=_look_alike(text, error)) from None
    except (OSError, RecursionError) as error:
        raise ConfigError(f"Cannot read {file}: {error}.") from None

    document = _expand(document)
    _refuse_bare_references(document.get("references"))
    _refuse_unknown(document, inspect.type_info(Config), ())
    if isinstance(tables := document.get("tables"), dict):  # one at a time, so that an error can name its table
        for name, table in tables.items():
            _check_fields(table, f"tables.{name}")
            _convert(table, Table, f"[tables.{name}]")
    config: Config = _convert(document, Config, str(file))
    config.file = str(file.absolute())
    config.source = _locate("source", config.source, file)
    config.store = _locate("store", config.store, file)
    for name, table in config.tables.items():
        _fill_defaults(name, table)
    check(config)
    link_members(config)
    return config


def _look_alike(text: str, error: tomllib.TOMLDecodeError) -> str | None:
    """Text that was copied from a page or a word processor has spaces, quotes and dashes that only look like TOML's."""
    lines = text.rstrip("\n").split("\n")
    place = re.search(r"at line ([0-9]+), column ([0-9]+)", str(error))
    number, column = (min(int(place[1]), len(lines)), int(place[2])) if place else (len(lines), 1)
    line = lines[number - 1]
    for character in line[column - 1 : column] + line:  # first the one that the parser stopped at
        if not (" " <= character <= "~" or character == "\t" or character.isalnum()):
            name = unicodedata.name(character, "control").lower()
            return f"Line {number} has the character U+{ord(character):04X} ({name}). Remove it, or type a plain one."
    return None


def _expand(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _expand(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item) for item in value]
    return re.sub(r"\$\$\{|\$\{(\w+)\}", _from_environment, value) if isinstance(value, str) else value


def _from_environment(match: re.Match[str]) -> str:
    if match[1] is None:  # $${ stands for ${ itself
        return "${"
    if match[1] not in os.environ:
        raise ConfigError(f"The configuration uses {match[0]}, which is not set.", hint=f"Export {match[1]}.")
    return os.environ[match[1]]


def _refuse_bare_references(references: Any) -> None:
    """Without quotes, TOML takes lines.account_id for a section."""
    for table, given in references.items() if isinstance(references, dict) else ():
        if isinstance(given, dict):
            column = next(iter(given), "COLUMN")
            raise ConfigError("A name in [references] has no quotes.", hint=f'Write it like "{table}.{column}" = "…".')


def _refuse_unknown(value: Any, shape: inspect.Type, section: tuple[str, ...]) -> None:
    if isinstance(shape, inspect.ListType) and isinstance(shape.item_type, inspect.StructType):
        if isinstance(value, dict):
            raise ConfigError(f"There may be several [{section[-1]}].", hint=f"Head each one [[{section[-1]}]].")
        for item in value if isinstance(value, list) else ():
            _refuse_unknown(item, shape.item_type, (*section[:-1], f"[{section[-1]}]"))
    if not isinstance(value, dict):
        return
    if isinstance(shape, inspect.UnionType):
        for option in shape.types:
            _refuse_unknown(value, option, section)
    elif isinstance(shape, inspect.DictType):
        for name, item in value.items():
            _refuse_unknown(item, shape.value_type, (*section, name))
    elif isinstance(shape, inspect.StructType):
        known = {setting.name: setting.type for setting in shape.fields}
        for name, item in value.items():
            if name not in known:
                where = f" in [{'.'.join(section)}]" if section else ""
                hint = nearest(name, known)
                if shape.cls is Table and isinstance(item, dict):
                    hint += f' A table in another schema is written [tables."{section[-1]}.{name}"].'
                raise ConfigError(f"Unknown setting {name!r}{where}.", hint=hint)
            if isinstance(item, str) and (words := _words_of(known[name])) and item not in words:
                hint = nearest(item, words) + (f' Or write a list, like ["{item}"].' if name == "columns" else "")
                raise ConfigError(f"Unknown {name} {item!r} in [{'.'.join(section)}].", hint)
            _refuse_unknown(item, known[name], (*section, name))


def _words_of(shape: inspect.Type) -> list[str]:
    """Those that a setting takes, if it takes no other text."""
    options = shape.types if isinstance(shape, inspect.UnionType) else [shape]
    return [str(word) for option in options if isinstance(option, inspect.LiteralType) for word in option.values]


def _check_fields(holder: Any, section: str) -> None:
    """The innermost first, so that an error can name its field."""
    fields = holder.get("fields") if isinstance(holder, dict) else None
    for name, given in fields.items() if isinstance(fields, dict) else ():
        _check_fields(given, f"{section}.fields.{name}")
        _convert(given, str | Field, f"[{section}.fields.{name}]")


def _convert(value: Any, model: Any, where: str) -> Any:
    try:
        return msgspec.convert(value, model, dec_hook=lambda _, text: Duration.parse(text))
    except msgspec.ValidationError as error:
        reason = str(error).replace("`$.", "`").replace("Object missing required field", "it needs the setting")
        raise ConfigError(f"Bad setting in {where}: {reason}.") from None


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
