"""`gapless load`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gapless.cli.common import PATH, config_option, say
from gapless.errors import ConfigError
from gapless.text import printable


@click.command(epilog="Example: gapless load exports/units.csv units --pk id")
@click.argument("file", type=PATH, help="CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")
@click.argument("table", help="The source's table. The first load creates it.")
@click.option("--pk", metavar="COL", multiple=True, help="A key column; repeat for more. Default: the table's key.")
@click.option("--allow-shrink", is_flag=True, help="Accept a file with under half as many rows as the table.")
@click.option("--encoding", metavar="E", help="As in cp1252 or utf-16. Default: UTF-8.")
@click.option("--delimiter", metavar="D", help="One character, or the word tab.")
@click.option("--decimal", metavar="MARK", help="The decimal mark: a point or a comma.")
@click.option("--date-format", metavar="F", help="How dates are written, as in %d/%m/%Y.")
@click.option("--skip", type=int, metavar="N", help="The number of lines above the header.")
@click.option("--sheet", metavar="S", help="The worksheet, if the workbook has several.")
@click.option(
    "--type",
    "types",
    metavar="COL=TYPE",
    multiple=True,
    help="A new column's type: text, integer, decimal, float, boolean, date, timestamp, timestamptz, json or bytes.",
)
@config_option
def load(file: Path, table: str, types: Sequence[str], **options: Any) -> None:
    """Replace a source table's rows with a file's, atomically.

    Only the rows that differ are written, so clients receive only those. An empty cell is null.
    """
    from gapless import loading

    result = loading.load(file, table, types=dict(map(_column_and_type, types)), progress=True, **options)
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
