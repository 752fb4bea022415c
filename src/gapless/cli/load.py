"""`gapless load`."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from gapless.cli.common import FILE_OR_URL, config_option, say
from gapless.errors import ConfigError
from gapless.text import printable


@click.command(epilog="Example: gapless load exports/units.csv units --pk id")
@click.argument(
    "names",
    nargs=-1,
    type=FILE_OR_URL,
    metavar="[FILE]... [TABLE]",
    help="Files or patterns (CSV, TSV, JSON, JSON Lines, Parquet or xlsx), then the source's table, which the first "
    "load creates. With no FILE, the table's settings name the files.",
)
@click.option("--all", "every_table", is_flag=True, help="Load every table that has a load.file, in one transaction.")
@click.option("--pk", metavar="COL", multiple=True, help="A key column; repeat for more. Default: the table's key.")
@click.option("--partition-by", metavar="COL", multiple=True, help="Replace only rows whose COL occurs in the files.")
@click.option(
    "--allow-shrink/--no-allow-shrink",
    default=None,
    help="Accept files that remove so many of a table's or a partition's rows that they look cut off.",
)
@click.option(
    "--cascade/--no-cascade", default=None, help="Let foreign keys delete or change rows that are not being loaded."
)
@click.option("--encoding", metavar="E", help="As in cp1252 or utf-16. Default: UTF-8.")
@click.option("--delimiter", metavar="D", help="One character, the word tab, or none for a file of one column.")
@click.option("--quote", metavar="Q", help='What encloses a cell: one character, or the word none. Default: ".')
@click.option(
    "--escape", metavar="E", help="The word backslash, if \\N is null and \\n a line break, or the word none."
)
@click.option("--header", metavar="NAME", multiple=True, help="For a file with no header; repeat for each column.")
@click.option("--decimal", metavar="MARK", help="The decimal mark: a point or a comma.")
@click.option("--date-format", metavar="F", help="How dates are written, as in %d/%m/%Y.")
@click.option("--skip", type=int, metavar="N", help="The number of lines above the header.")
@click.option("--skip-footer", type=int, metavar="N", help="The number of rows of totals or notes at the end.")
@click.option("--sheet", metavar="S", help="The worksheet, if the workbook has several.")
@click.option(
    "--type",
    "types",
    metavar="COL=TYPE",
    multiple=True,
    help="A column's type: text, integer, decimal, float, boolean, date, timestamp, timestamptz, json or bytes.",
)
@click.option("--null", "nulls", metavar="TEXT", multiple=True, help="A cell that means null; repeat for more.")
@click.option("--true", metavar="WORD", multiple=True, help="A cell that means true, such as Ja.")
@click.option("--false", metavar="WORD", multiple=True, help="A cell that means false, such as Nein.")
@config_option
def load(
    names: Sequence[str],
    every_table: bool,
    types: Sequence[str],
    true: Sequence[str],
    false: Sequence[str],
    **flags: Any,
) -> None:
    """Replace a source table's rows with those of some files, atomically.

    Only the rows that differ are written, so clients receive only those. An empty cell is null. Each flag is also a
    setting in [tables.NAME.load], and the flag wins.
    """
    from gapless import loading

    if every_table == bool(names):
        raise click.UsageError("Give either a file and a table, or --all.")
    if names and "." in names[-1] and os.path.isfile(names[-1]):  # as after a pattern that the shell has expanded
        raise click.UsageError(f"{names[-1]!r} is a file. After the files, name the table to load them into.")
    flags["types"] = dict(map(_column_and_type, types))
    flags["booleans"] = {value: words for value, words in {"true": true, "false": false}.items() if words}
    try:
        if every_table:
            results = loading.load_all(progress=True, **flags)
        else:
            results = [loading.load(names[:-1] or None, names[-1], progress=True, **flags)]
    except loading.RefusedError as refused:
        for problem in refused.problems:
            say(f"Error: {problem}")
        say("Nothing was changed.")
        sys.exit(refused.exit_code)
    for result in results:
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
