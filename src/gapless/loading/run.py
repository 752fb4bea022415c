"""A load from start to finish."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from gapless import sqlite_process
from gapless.config import Config, read_config
from gapless.db.merge import Changes
from gapless.errors import ConfigError, GaplessError
from gapless.loading.formats import read_file
from gapless.loading.kinds import Table
from gapless.loading.options import Options, kind_named
from gapless.loading.plan import Plan
from gapless.loading.progress import Bar
from gapless.loading.spool import Sheet, shown
from gapless.loading.targets import Batch, RejectedError, Target, open_database
from gapless.sequencer import note_load


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """What a load did. In a table with no key, a row that differs counts as one removed and one added."""

    table: str
    rows: int
    added: int
    changed: int
    removed: int
    warnings: tuple[str, ...]


@sqlite_process.if_open(lambda arguments: read_config(arguments["config"]).source)
def load(
    file: str | os.PathLike[str],
    table: str,
    *,
    config: str | os.PathLike[str] = "gapless.toml",
    pk: str | Sequence[str] = (),
    allow_shrink: bool = False,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    skip: int | None = None,
    sheet: str | None = None,
    types: Mapping[str, str] | None = None,
    progress: bool = False,
) -> LoadResult:
    """Replace the rows of a table in the configuration's source with those of a file, atomically.

    The arguments are the flags of `gapless load`; `progress` draws its bar on a terminal. If this raises a
    `GaplessError`, nothing has changed.
    """
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    kinds = {column: kind_named(name) for column, name in (types or {}).items()}
    options = Options(encoding, delimiter, decimal, date_format, skip, sheet, kinds)
    settings, path = read_config(config), Path(file)
    if not table.strip() or not table.isprintable() or table.lower().startswith(("_gapless", "gapless.")):
        raise ConfigError(f"{table!r} cannot be the name of a loaded table.", hint="Choose another.")

    try:
        with TemporaryFile() as spool, Bar(progress) as bar:
            cells = Sheet(path.name, spool, lambda rows: bar.show("Reading", rows))
            read_file(path, cells, options)
            with open_database(settings.source) as database:
                target = Target(database, table, 0)
                key = [pk] if isinstance(pk, str) else pk
                changes = _replace(target, cells, key, options, settings, bar, allow_shrink=allow_shrink)
                served = [name for name in settings.tables if database.sql_name(name) == target.sql]
    except OSError as error:
        raise GaplessError(f"Cannot load {path.name}: {error}.") from None

    warnings = (*cells.warnings, *_announce(settings, table, served))
    return LoadResult(table=table, rows=cells.size, **changes._asdict(), warnings=warnings)


def _replace(
    target: Target, sheet: Sheet, pk: Sequence[str], options: Options, config: Config, bar: Bar, *, allow_shrink: bool
) -> Changes:
    bar.show("Judging types", sheet.size)
    existing = target.existing
    plan = Plan(sheet, target, existing, pk or _default_key(target.name, existing, config), options)

    try:
        target.create_stage(plan.table)
        target.fill_stage(_counted(plan.batches(), sheet.size, bar))
        target.finish_stage()
    except RejectedError as rejected:
        raise GaplessError(f"{sheet.place(rejected.position, rejected.column)}: {rejected.reason}.") from None
    sheet.warnings += plan.assumptions()
    if repeated := target.repeated_key():
        first, again, values = repeated
        key = ", ".join(f"{name} = {shown(value)}" for name, value in zip(plan.table.key, values, strict=True))
        raise GaplessError(
            f"{sheet.place(again)}: the key {key} is also on {sheet.unit} {first}.",
            hint="Remove one of the rows, or name more columns with --pk.",
        )

    bar.show("Writing", sheet.size)
    target.database.lock([target.lock])
    target.check_unaltered()
    held = target.held()
    if target.shrinkage(held, sheet.size) and not allow_shrink:
        raise GaplessError(
            f"{sheet.name} would take {target.name!r} from {held:,} rows to {sheet.size:,}, as a cut-off export would.",
            hint="If over half of the rows are really gone, pass --allow-shrink.",
        )
    target.reshape()
    [changes] = target.database.apply([target.write(held)])
    target.check_count(sheet.size)
    return changes


def _default_key(name: str, existing: Table | None, config: Config) -> Sequence[str]:
    settings = config.tables.get(name)
    key = (existing and existing.key) or (settings and settings.pk) or ()
    if not key and not existing and settings and (settings.watermark or settings.position):
        raise ConfigError(
            f"Table {name!r} has a row feed, which could not tell its rows apart without a key.",
            hint="Name its unique columns with --pk.",
        )
    return key


def _counted(batches: Iterator[Batch], total: int, bar: Bar) -> Iterator[Batch]:
    done = 0
    for batch in batches:
        yield batch
        done += len(batch[0])
        bar.show("Checking", done, total)


def _announce(config: Config, table: str, served: list[str]) -> Iterator[str]:
    """Tell the store of a load that has committed. Whatever goes wrong now is only a warning."""
    if not served:
        yield f"Table {table!r} is not in the configuration, so it will not be served. Add it under [tables]."
    for name in served:
        try:
            note_load(config, name)
        except (GaplessError, OSError) as error:
            yield f"The rows are loaded, but the store was not told, so last_sync_at may lag: {error}"
