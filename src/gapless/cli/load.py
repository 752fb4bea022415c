"""`gapless load`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gapless.cli.common import DEFAULT_CONFIG, ConfigFile, printable, say
from gapless.errors import ConfigError

EXAMPLE = "Example: gapless load exports/units.csv units --pk id"


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text)


def load(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")],
    table: Annotated[str, typer.Argument(metavar="TABLE", help="The source's table. The first load creates it.")],
    pk: Annotated[
        list[str] | None, _option("--pk", "COL", "A column of the key; repeat for more. Default: the table's key.")
    ] = None,
    allow_shrink: Annotated[
        bool, typer.Option("--allow-shrink", help="Accept a file with under half as many rows as the table.")
    ] = False,
    encoding: Annotated[str | None, _option("--encoding", "E", "As in cp1252 or utf-16. Default: UTF-8.")] = None,
    delimiter: Annotated[str | None, _option("--delimiter", "D", "One character, or the word tab.")] = None,
    decimal: Annotated[str | None, _option("--decimal", "MARK", "The decimal mark: a point or a comma.")] = None,
    date_format: Annotated[str | None, _option("--date-format", "F", "How dates are written, as in %d/%m/%Y.")] = None,
    skip: Annotated[int | None, _option("--skip", "N", "The number of lines above the header.")] = None,
    sheet: Annotated[str | None, _option("--sheet", "S", "The worksheet, if the workbook has several.")] = None,
    types: Annotated[
        list[str] | None,
        _option(
            "--type",
            "COL=TYPE",
            "A new column's type: text, integer, decimal, float, boolean, date, timestamp, timestamptz, json or bytes.",
        ),
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Replace a source table's rows with a file's, atomically.

    Only the rows that differ are written, so clients receive only those. An empty cell is null.
    """
    from gapless import loading

    result = loading.load(
        file,
        table,
        config=config,
        pk=pk or (),
        allow_shrink=allow_shrink,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        date_format=date_format,
        skip=skip,
        sheet=sheet,
        types=dict(map(_column_and_type, types or ())),
        progress=True,
    )
    for warning in result.warnings:
        say(f"Warning: {warning}")
    print(
        f"{printable(result.table)}: {result.added:,} added, {result.changed:,} changed, "
        f"{result.removed:,} removed; {result.rows:,} in all"
    )


def _column_and_type(pair: str) -> tuple[str, str]:
    column, _, kind = pair.rpartition("=")
    if not column:
        raise ConfigError(f"--type takes COL=TYPE, not {pair!r}.", hint="For example, --type zip=text.")
    return column, kind
