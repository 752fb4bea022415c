"""Reading a TOML file of settings into a model, with errors that name the setting."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from gapless.errors import ConfigError, nearest

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_describe = cache(inspect.type_info)  # it takes far longer than reading a file of settings

VARIABLE = re.compile(
    r"""
      \$\$\{                                                                 # stands for ${ itself
    | \$\{ (?P<name>\w+) (?: :- (?P<default> (?: \$\{[^{}]*\} | [^{}] )* ) )? \}  # a default may hold variables
    | \$\{ (?P<unknown>\w+[-:?])                                             # a shell's other forms
    """,
    re.VERBOSE,
)


class Duration(float):
    """Seconds, written like 90s, 5m, 1h or 45d."""

    @classmethod
    def parse(cls, text: object) -> "Duration":
        match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd])", text.lower()) if isinstance(text, str) else None
        if not match or not 0 < (seconds := float(match[1]) * _UNITS[match[2]]) <= 36500 * 86400:
            raise ValueError(f'{text!r} is not a duration like "90s", "5m", "1h" or "45d", of up to 100 years')
        return cls(seconds)


def read_toml(file: Path) -> dict[str, Any]:
    """A missing file is left to the caller, who knows how to get one."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except FileNotFoundError:
        raise
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text.", hint="Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"Cannot read {file}: {error}.", hint=_look_alike(text, error)) from None
    except (OSError, RecursionError) as error:
        raise ConfigError(f"Cannot read {file}: {error}.") from None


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


def expand(value: Any, encode: Callable[[str], str] = str) -> Any:
    """Fill in the variables in every text. `encode` is applied to their values."""
    if isinstance(value, dict):
        return {key: expand(item, encode) for key, item in value.items()}
    if isinstance(value, list):
        return [expand(item, encode) for item in value]
    return VARIABLE.sub(lambda found: _value_of(found, encode), value) if isinstance(value, str) else value


def _value_of(found: re.Match[str], encode: Callable[[str], str]) -> str:
    name, default = found["name"], found["default"]
    if found["unknown"]:
        raise ConfigError(
            f"The configuration has a variable that starts {found[0]}, and is of no known form.",
            hint="Write ${NAME} or ${NAME:-default}. For the characters ${ themselves, write $${.",
        )
    if name is None:
        return "${"
    if default is not None:  # as in a shell, it also stands in for an empty value
        return encode(os.environ.get(name) or expand(default))
    if name not in os.environ:
        raise ConfigError(f"The configuration uses {found[0]}, which is not set.", hint=f"Export {name}.")
    return encode(os.environ[name])


def refuse_unknown(document: Any, model: type, section: tuple[str, ...] = ()) -> None:
    """Name a misspelled setting, and the nearest one that the model has."""
    _refuse_unknown(document, _describe(model), section)


def _refuse_unknown(value: Any, type_: inspect.Type, section: tuple[str, ...] = (), place: str = "") -> None:
    """`place` says where the value is, if its section does not."""
    if isinstance(type_, inspect.UnionType):
        for option in type_.types:
            _refuse_unknown(value, option, section)
    elif isinstance(type_, inspect.ListType) and isinstance(type_.item_type, inspect.StructType):
        _refuse_unknown_in_list(value, type_.item_type, section)
    elif not isinstance(value, dict):
        return
    elif isinstance(type_, inspect.DictType):
        for name, item in value.items():
            _refuse_unknown(item, type_.value_type, (*section, name))
    elif isinstance(type_, inspect.StructType):
        known = {setting.encode_name: setting.type for setting in type_.fields}
        for name, item in value.items():
            if name not in known:
                where = f" in {place or '[' + '.'.join(section) + ']'}" if section else ""
                hint = nearest(name, known)
                if section[:-1] == ("tables",) and "columns" in known and isinstance(item, dict):
                    hint += f' A table in another schema is written [tables."{section[-1]}.{name}"].'
                raise ConfigError(f"Unknown setting {name!r}{where}.", hint=hint)
            if isinstance(item, str) and (words := _words_of(known[name])) and item not in words:
                hint = nearest(item, words) + (f' Or write a list, like ["{item}"].' if name == "columns" else "")
                raise ConfigError(f"Unknown {name} {item!r} in [{'.'.join(section)}].", hint)
            _refuse_unknown(item, known[name], (*section, name))


def _refuse_unknown_in_list(value: Any, type_: inspect.StructType, section: tuple[str, ...]) -> None:
    *above, name = section
    setting = f"`{name}` in [{'.'.join(above)}]" if above else ""
    if isinstance(value, dict) and above:
        raise ConfigError(f"The setting {setting} is a list.", hint=f"Write it like {name} = [{{ … }}].")
    if isinstance(value, dict):
        raise ConfigError(f"There may be several [{name}].", hint=f"Head each one [[{name}]].")
    for number, item in enumerate(value if isinstance(value, list) else (), 1):
        _refuse_unknown(item, type_, (*above, f"[{name}]"), setting and f"item {number} of {setting}")


def _words_of(type_: inspect.Type) -> list[str]:
    """Those that a setting takes, if it takes no other text."""
    options = type_.types if isinstance(type_, inspect.UnionType) else [type_]
    return [str(word) for option in options if isinstance(option, inspect.LiteralType) for word in option.values]


def convert(value: Any, model: Any, where: str) -> Any:
    """A variable gives only text, so a number or a boolean may be spelled as text."""
    try:
        return msgspec.convert(value, model, strict=False, dec_hook=lambda _, text: Duration.parse(text))
    except msgspec.ValidationError as error:
        reason = str(error).replace("`$.", "`").replace("Object missing required field", "it needs the setting")
        hint = None
        if wanted := re.match(r"Expected `(int|bool)\b.*got `str`", reason):
            hint = "Write true or false." if wanted[1] == "bool" else "Write a whole number, in digits alone."
        elif "datetime" in reason:
            hint = 'Write a time and its zone, like "2026-01-01T00:00:00Z".'
        raise ConfigError(f"Bad setting in {where}: {reason}.", hint) from None
