"""`gapless init`."""

from typing import Annotated

import typer

from gapless.cli.common import DEFAULT_CONFIG, ConfigFile, say


def init(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A SQLite file, or a postgresql:// URL.")],
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Write a configuration that serves every table of a database. The database is only read."""
    from gapless.starter import write_config

    tables, had_password = write_config(source, config)
    say(f"Wrote {config}, with {tables} table{'' if tables == 1 else 's'}.")
    if had_password:
        say("It holds no password: export that as PGPASSWORD.")
    say("Next: `gapless key create NAME --type raw`, then `gapless serve`.")
