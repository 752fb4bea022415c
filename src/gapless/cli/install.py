"""The commands that look after the source's schema: `check`, `install` and `uninstall`."""

import sys
from contextlib import closing
from pathlib import Path

import click

from gapless.cli.common import config_option
from gapless.errors import ConfigError
from gapless.text import printable


@click.command(epilog="Example: gapless check")
@click.option("--strict", is_flag=True, help="Also exit 1 on a warning.")
@config_option
def check(strict: bool, config: Path) -> None:
    """List all that does not fit the source's schema. It writes nothing, needs no store, and exits 1 on a misfit."""
    from gapless.commands import check as checking
    from gapless.config import read_config
    from gapless.source import open_source

    settings = read_config(config)
    with closing(open_source(settings.source)) as source:
        found = checking.check(settings, source)
    for kind, messages in (("Warning", found.warnings), ("Misfit", found.misfits)):
        for line in (line for message in messages for line in message.split("\n")):
            print(printable(f"{kind}: {line}"))
    if found.misfits or (strict and found.warnings):
        sys.exit(1)
    print("The configuration fits the source.")


@click.command(epilog="Example: gapless install --sql --role feeds > gapless.sql")
@click.option("--sql", is_flag=True, help="Change nothing, and print a script that does it all, for a migration.")
@click.option("--role", metavar="ROLE", help="Also grant this PostgreSQL role just what serving needs.")
@click.option("--current-user", is_flag=True, help="On MySQL, the script's triggers run as whoever runs it.")
@config_option
def install(sql: bool, role: str | None, current_user: bool, config: Path) -> None:
    """Install or repair capture, for a server that runs with --no-install or may not do so itself."""
    from gapless.commands import install as installing
    from gapless.config import read_config

    if current_user and not sql:
        raise ConfigError("--current-user is only for --sql, with a MySQL source.", hint="Leave it out.")
    settings = read_config(config)
    if sql:
        sys.stdout.buffer.write(installing.install_script(settings, role, current_user=current_user).encode())
    else:
        installing.install(settings, role, lambda step: print(printable(step)))


@click.command(epilog="Example: gapless uninstall")
@config_option
def uninstall(config: Path) -> None:
    """Remove all that Gapless put in the source. Stop the server first, or it will put it back."""
    from gapless.commands import install as installing
    from gapless.config import read_config

    installing.uninstall(read_config(config))
    print("The source holds no trigger or queue of Gapless.")
