"""`gapless erase`."""

from collections.abc import Sequence
from pathlib import Path

import click

from gapless.cli.common import config_option, say
from gapless.errors import ConfigError
from gapless.text import printable


@click.command(epilog="Example: gapless erase --owner company_id=7")
@click.argument("table", required=False, help="A name in the configuration. Alone, it means all of its history.")
@click.option("--key", "ids", metavar="VALUE", multiple=True, help="A row's id, as the API publishes it.")
@click.option("--owner", "owners", metavar="NAME=VALUE", multiple=True, help="An owner, in TABLE or in every table.")
@config_option
def erase(table: str | None, ids: Sequence[str], owners: Sequence[str], config: Path) -> None:
    """Remove from the store the content that the source no longer has. Clients still get each deletion."""
    from gapless.commands.erase import erase_from
    from gapless.config import read_config

    if len(owners) > 1:
        raise ConfigError("--owner takes one owner.", hint="Run the command once for each.")
    result = erase_from(read_config(config), table, ids or None, owners[0] if owners else None, guest=False)
    for one in result.tables:
        outcome = f"{one.erased:,} versions erased, {one.live:,} live rows stay"
        print(printable(f"{one.name}: {'removed from the store' if one.dropped else outcome}"))
    for warning in result.warnings:
        say(f"Warning: {warning}")
