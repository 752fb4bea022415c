"""`gapless status`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gapless.cli.common import config_option, print_table
from gapless.text import printable

if TYPE_CHECKING:
    from gapless.status.report import Report


@click.command(epilog="Example: gapless status --json")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@config_option
def status(as_json: bool, config: Path) -> None:
    """Show each table's health and backlog, the store's size, and each key's lag. Exits 1 if there is a problem."""
    import json

    import msgspec

    from gapless.config import read_config
    from gapless.site import Site
    from gapless.status.collecting import collect

    with closing(Site(read_config(config))) as site:
        report = collect(site)
    if as_json:
        print(json.dumps(msgspec.to_builtins(report), indent=2))  # in ASCII, so no name can drive a terminal
    else:
        _print(report)
    if not report.ok:
        sys.exit(1)


def _print(report: "Report") -> None:
    from rich.filesize import decimal

    from gapless.status import terminal

    print_table(terminal.TABLE_HEADER, terminal.table_rows(report))
    if loads := terminal.load_rows(report):
        print()
        print_table(terminal.LOAD_HEADER, loads)
    if report.keys:
        print()
        print_table(terminal.KEY_HEADER, terminal.key_rows(report))
    print(f"\nThe store takes {decimal(report.store_bytes)}.")
    for warning in report.warnings:
        print(printable(f"Warning: {warning}"))
    for problem in report.problems:
        print(printable(f"Problem: {problem}"))
    if report.ok:
        print("No problems.")
