"""`gapless init`."""

from pathlib import Path

import click

from gapless.cli.common import FILE_OR_URL, config_option, say


@click.command(epilog="Example: gapless init postgresql://app@localhost/shop")
@click.argument("source", type=FILE_OR_URL, help="A SQLite file, or a postgresql:// URL.")
@config_option
def init(source: str, config: Path) -> None:
    """Write a configuration that serves every table of a database. The database is only read."""
    from gapless.init_config import write_config

    tables, had_password = write_config(source, config)
    say(f"Wrote {config}, with {tables} table{'' if tables == 1 else 's'}.")
    if had_password:
        say("It holds no password: export that as PGPASSWORD.")
    say("Next: `gapless key create NAME --type raw`, then `gapless serve`.")
