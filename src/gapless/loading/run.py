"""A load from start to finish: one transaction, however many tables it has."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gapless import sqlite_process
from gapless.config import Config, read_config
from gapless.config.model import Load
from gapless.errors import ConfigError, GaplessError
from gapless.loading.announcing import announce_refusal, announce_success
from gapless.loading.options import Options
from gapless.loading.progress import Bar
from gapless.loading.table_load import RefusedError, TableLoad
from gapless.loading.targets import Database, open_database

_Path = str | os.PathLike[str]
_in_a_child_if_open = sqlite_process.if_open(lambda arguments: read_config(arguments["config"]).source)


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """What a load did to a table. If that has no key, a row that differs counts as one removed and one added."""

    table: str
    rows: int
    added: int
    changed: int
    removed: int
    warnings: tuple[str, ...]


def load(
    file: _Path | Sequence[_Path] | None,
    table: str,
    *,
    config: _Path | None = None,
    pk: str | Sequence[str] = (),
    partition_by: str | Sequence[str] = (),
    allow_shrink: bool | None = None,
    cascade: bool | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    escape: str | None = None,
    header: Sequence[str] = (),
    decimal: str | None = None,
    date_format: str | None = None,
    skip: int | None = None,
    skip_footer: int | None = None,
    sheet: str | None = None,
    types: Mapping[str, str] | None = None,
    nulls: str | Sequence[str] = (),
    booleans: Mapping[str, str | Sequence[str]] | None = None,
    progress: bool = False,
) -> LoadResult:
    """Replace the rows of a table in the configuration's source with those of some files, atomically.

    `file` is a path or a pattern, a list of them, or None for the table's `load.file`. The other arguments are the
    flags of `gapless load`, and win over the table's settings; `progress` draws the bar on a terminal. If this raises
    a `GaplessError`, no table has changed.
    """
    flags = {
        "pk": pk,
        "partition_by": partition_by,
        "allow_shrink": allow_shrink,
        "cascade": cascade,
        "encoding": encoding,
        "delimiter": delimiter,
        "quote": quote,
        "escape": escape,
        "header": header,
        "decimal": decimal,
        "date_format": date_format,
        "skip": skip,
        "skip_footer": skip_footer,
        "sheet": sheet,
        "types": types,
        "nulls": nulls,
        "booleans": booleans,
    }
    files = [file] if isinstance(file, str | os.PathLike) else file
    patterns = None if files is None else [os.fspath(each) for each in files]
    [result] = _run(config, {table: patterns}, flags, progress)
    return result


def load_all(*, config: _Path | None = None, progress: bool = False, **flags: Any) -> list[LoadResult]:
    """Load every table that has a `load.file`, in one transaction.

    It takes the keywords of `load`, which then hold for every table. If it raises a `GaplessError`, no table has
    changed, and the message has a line for each problem.
    """
    if unknown := flags.keys() - (set(Load.__struct_fields__) - {"file", "expect_every"}):
        raise TypeError(f"load_all() got an unexpected keyword argument {unknown.pop()!r}")
    tables = [name for name, table in read_config(config).tables.items() if table.load and table.load.file]
    if not tables:
        raise ConfigError("No table has a file to load.", hint='Set `file = "…"` in [tables.NAME.load].')
    return _run(config, dict.fromkeys(tables), flags, progress)


@_in_a_child_if_open
def _run(
    config: _Path | None, patterns: Mapping[str, list[str] | None], flags: Mapping[str, Any], progress: bool
) -> list[LoadResult]:
    Options.of(Load(), flags)  # a bad flag is no table's problem
    settings = read_config(config)
    loads = [TableLoad(settings, name, given, flags) for name, given in patterns.items()]
    try:
        with open_database(settings.source) as database, Bar(progress) as bar:
            _replace_all(database, loads, bar)
    except GaplessError as error:
        announce_refusal(settings, loads, error)
        raise
    return _results(settings, loads)


def _replace_all(database: Database, loads: list[TableLoad], bar: Bar) -> None:
    for number, each in enumerate(loads):
        each.stage(database, number, bar)
    staged = [each for each in loads if not each.problems]
    tables: dict[str, str] = {}
    for each in staged:
        if (other := tables.setdefault(each.target.sql, each.name)) != each.name:
            raise ConfigError(f"{other!r} and {each.name!r} are one table, and both have a `load.file`.", "Keep one.")

    bar.show("Writing", sum(each.rows for each in staged))
    if staged == loads:  # or else nothing will be written, and we look only for more problems to report
        database.lock([each.target.lock for each in loads])
    for each in staged:
        each.compare()
    _refuse_if_any_has_problems(loads)

    for each in loads:
        each.target.reshape()
    writes = [each.target.write(each.held) for each in loads]
    for each, write in zip(loads, writes, strict=True):
        each.check_cascades(write, writes)
    _refuse_if_any_has_problems(loads)

    for each, changes in zip(loads, database.apply(writes), strict=True):
        each.verify(changes, tables)
    _refuse_if_any_has_problems(loads)
    for each in loads:  # last, since a rollback does not take a sequence back
        database.advance_sequences(each.target.sql, has_new_rows=each.changes.added > 0)


def _refuse_if_any_has_problems(loads: list[TableLoad]) -> None:
    if problems := [problem for each in loads for problem in each.problems]:
        raise problems[0] if len(problems) == 1 else RefusedError(problems)


def _results(config: Config, loads: list[TableLoad]) -> list[LoadResult]:
    announce_success(config, loads)
    return [
        LoadResult(table=each.name, rows=each.rows, **each.changes._asdict(), warnings=tuple(each.warnings))
        for each in loads
    ]
