"""Writes a first configuration for a database, without writing to it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from gapless.commands.init_fields import Example, field_examples
from gapless.commands.init_secrets import is_secret_table, secret_columns
from gapless.db import is_mysql, is_postgres, is_server
from gapless.errors import ConfigError
from gapless.source import open_source
from gapless.source.plan import ON_STANDBY, Relation

_TAKEN_PATHS = {"v1", "_gapless", "openapi.json", ".", ".."}

_HEAD = """\
# Written by `gapless init`. It works as it is: remove what you do not want to publish.
# Relative paths start at this file.

{password}source = {source}
# store = "gapless-store"   # a folder, or postgresql://… for several servers
{capture}
# Each table publishes only its `columns`, so one that is added later stays private. A table can also have:
#   owner_column = "company_id"   each key sees only its own owner's rows
#   filters = ["status"]          columns that lists can be narrowed by
#   prefixes = {{ id = "inv_" }}    publishes 42 as "inv_42"
#   category = "sales"            serves it in the tables style, to keys with that category
#   [tables.NAME.position]        serves it in the position style
"""
_CAPTURES = {
    "triggers": "",
    "log": 'capture = "log"   # no triggers: changes are read from the write-ahead log\n',
    "poll": 'poll = "{seconds}s"   # no triggers: all tables are read in one snapshot, this often\n',
}
_SECRET_TABLE = "# This table looks as if it holds credentials or sessions."
_PASSWORD = "# The password is not kept here. Put it in the environment as {}.\n"


class InitResult(NamedTuple):
    tables: int  # how many it serves
    left_out: list[str]  # the tables, and the columns as TABLE.COLUMN, that are commented out
    password_variable: str | None  # where to put the password, if the source's URL had one. The file does not.


def write_config(source: str, file: Path, *, everything: bool = False, capture: str | None = None) -> InitResult:
    """Unless `everything` is asked for, what looks like credentials or sessions is commented out.

    `capture` is "triggers", "log" or "poll". With none, a standby is polled, and any other source gets triggers.
    """
    if file.exists():
        raise ConfigError(f"{file} exists already.", hint="Remove it, or name another file with --config.")
    if "://" in source and not is_server(source):
        raise ConfigError("The source is neither a path nor a postgresql:// or mysql:// URL.")
    if capture == "log" and not is_postgres(source):
        raise ConfigError("--capture log is only for a PostgreSQL source.", hint="Use triggers or poll.")
    with closing(open_source(source)) as database:
        relations = database.relations()
    if any(relation.obstacle == ON_STANDBY for relation in relations.values()):
        if capture not in (None, "poll"):
            raise ConfigError(f"--capture {capture} needs a primary, and {ON_STANDBY}.", hint="Use --capture poll.")
        capture = "poll"
    if is_server(source):
        location, had_password = _without_password(source)
    else:
        location, had_password = source if os.path.isabs(source) else os.path.relpath(source, file.parent), False
    sections, left_out, served = [], [], 0
    offered = {name: r for name, r in relations.items() if everything or not is_secret_table(name, r)}
    hidden = {name: [] if everything else secret_columns(relation) for name, relation in offered.items()}
    examples = field_examples(offered, hidden)
    for name, relation in relations.items():
        if not relation.columns:
            continue
        if name not in offered:
            lines = [_SECRET_TABLE, *(f"# {line}" for line in _section(name, relation, secrets=[]))]
            left_out.append(name)
        else:
            lines = [*_section(name, relation, hidden[name]), *_examples(name, examples[name])]
            left_out += [f"{name}.{column}" for column in hidden[name]]
            served += 1
        sections.append("\n".join(lines) + "\n")
    variable = None
    if had_password:
        variable = "MYSQL_PWD" if is_mysql(source) else "PGPASSWORD"
    setting = _CAPTURES[capture or "triggers"].format(seconds=10 if is_mysql(source) else 2)  # MySQL is read whole
    head = _HEAD.format(
        source=_text(location), password=_PASSWORD.format(variable) if variable else "", capture=setting
    )
    file.write_text("\n".join([head, *sections]), encoding="utf-8")
    return InitResult(served, left_out, variable)


def _without_password(url: str) -> tuple[str, bool]:
    """Splits the URL as libpq does, which takes a bare #, ? or [ in a password where urlsplit() does not."""
    parts = re.fullmatch(r"(\w+://)(?:([^@/:]*)(:[^@/]*)?(@))?([^?]*)\??(.*)", url, re.DOTALL)
    assert parts
    scheme, user, password, at, address, query = parts.groups("")
    given = query.split("&")
    kept = [parameter for parameter in given if "password" not in unquote(parameter.partition("=")[0])]
    return f"{scheme}{user}{at}{address}?{'&'.join(kept)}".removesuffix("?"), bool(password) or kept != given


def _section(name: str, relation: Relation, secrets: list[str]) -> Iterator[str]:
    columns = [column for column in relation.columns if column not in secrets]
    yield f"[tables.{_key(name)}]"
    listed = ", ".join(map(_text, columns))
    if secrets:
        yield f"columns = [\n    {listed},"
        yield from (f"    # {_text(column)},   # looks like a credential" for column in secrets)
        yield "]"
    else:
        yield f"columns = [{listed}]"
    if not (relation.watchable or relation.obstacle == ON_STANDBY):
        yield 'poll = "5m"   # its changes cannot be followed, so it is read whole on this schedule'
    if name == "tables":
        yield 'category = "data"   # its raw route is taken by the list of tables'
    if not relation.primary_key:
        yield '# It has no primary key, so it is served whole. For a row feed, name its unique columns: pk = ["…"]'
        return
    if "deleted" in columns:
        yield f'rename = {{ deleted = "{_unused("is_deleted", columns)}" }}   # the feed has a field of that name'
    yield f"[tables.{_key(name)}.watermark]"
    if name in _TAKEN_PATHS or not name or "/" in name:
        yield f"path = {_text('/table-' + quote(name, safe='').replace('%', '-'))}"
    if "updated_at" in columns:
        yield f'changed_field = "{_unused("changed_at", columns)}"   # the table has an updated_at of its own'


def _examples(name: str, examples: list[Example]) -> Iterator[str]:
    if examples:
        yield f"# [tables.{_key(name)}.fields]   # from its foreign keys"
    for field, step, foreign_key, columns in examples:
        yield f"# {_key(field)} = {{ {step} = {_text(foreign_key)}, columns = [{', '.join(map(_text, columns))}] }}"


def _unused(name: str, taken: list[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _quoted(name)


def _text(value: str) -> str:
    return _quoted(value).replace("${", "$${")


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
