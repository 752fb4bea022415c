"""The commands that look after the source's schema: `check`, `install` and `uninstall`."""

import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import click

from gapless.cli.common import config_option
from gapless.errors import ConfigError
from gapless.text import printable


@click.command(epilog="Example: gapless check")
@config_option
def check(config: Path) -> None:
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
    if found.misfits:
        sys.exit(1)
    print("The configuration fits the source.")


@click.command(epilog="Example: gapless install --sql --role feeds > gapless.sql")
@click.option("--sql", is_flag=True, help="Change nothing, and print a script that does it all, for a migration.")
@click.option("--role", metavar="ROLE", help="Also grant this PostgreSQL role just what serving needs.")
@click.option("--current-user", is_flag=True, help="On MySQL, the script's triggers run as whoever runs it.")
@config_option
def install(sql: bool, role: str | None, current_user: bool, config: Path) -> None:
    """Install or repair capture, for a server that runs with --no-install or may not do so itself."""
    from gapless.access.rules.references import lookups
    from gapless.commands.check import followed_specs, writable_columns
    from gapless.config import read_config
    from gapless.db import is_mysql, is_postgres
    from gapless.source import open_source
    from gapless.source.interface import Grant, UnreadableError, persistently

    settings = read_config(config)
    if role is not None and not is_postgres(settings.source):
        raise ConfigError("--role is only for a PostgreSQL source.", hint="Leave out --role.")
    if current_user and not (sql and is_mysql(settings.source)):
        raise ConfigError("--current-user is only for --sql, with a MySQL source.", hint="Leave it out.")
    if role in ("", "public"):
        raise ConfigError(f"{role!r} is not a role that a server can log in as.", hint="Name the server's own.")
    specs, writable = followed_specs(settings), writable_columns(settings)
    watched = [spec for spec in specs if not spec.polled]
    with closing(open_source(settings.source)) as source:
        for spec in specs:  # so that a misfit changes nothing
            with suppress(UnreadableError):  # the server may have a role of its own
                persistently(partial(source.describe, spec))
        grant = Grant(role, [*specs, *lookups(settings, source, writable)], writable) if role else None
        if sql:
            options = {"with_account": False} if current_user else {}
            sys.stdout.buffer.write(source.install_script(watched, grant, **options).encode())
            return
        for spec in watched:
            persistently(partial(source.install, spec, None))
            print(printable(f"{spec.table}: installed"))
        if watched:  # or a table that is no longer published would fill the queue for ever
            persistently(partial(source.uninstall, keep=[spec.table for spec in watched]))
        if grant:
            persistently(partial(source.grant, grant))
            print(printable(f"Role {role!r} can serve this configuration."))


@click.command(epilog="Example: gapless uninstall")
@config_option
def uninstall(config: Path) -> None:
    """Remove all that Gapless put in the source. Stop the server first, or it will put it back."""
    from gapless.config import read_config
    from gapless.source import open_source
    from gapless.source.interface import persistently

    with closing(open_source(read_config(config).source)) as source:
        persistently(source.uninstall)
    print("The source holds no trigger or queue of Gapless.")
