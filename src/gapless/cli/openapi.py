"""`gapless openapi`."""

from collections.abc import Sequence
from pathlib import Path

import click

from gapless.cli.common import config_option, say_what_is_logged


@click.command(epilog="Example: gapless openapi --scope orders:read > openapi.json")
@click.option("--scope", "scopes", metavar="S", multiple=True, help="A scope that the key has.")
@click.option("--category", "categories", metavar="C", multiple=True, help="A category that it may read.")
@config_option
def openapi(scopes: Sequence[str], categories: Sequence[str], config: Path) -> None:
    """Print the OpenAPI description that a customer's key would get. By default it has *:read and every category."""
    import json

    from gapless.api.admin.openapi_offline import for_customers
    from gapless.config import read_config

    say_what_is_logged()
    print(json.dumps(for_customers(read_config(config), scopes, categories), indent=2))
