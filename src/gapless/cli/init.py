"""`gapless init`."""

from pathlib import Path

import click

from gapless.cli.common import FILE_OR_URL, config_option, say


@click.command(epilog="Example: gapless init postgresql://app@localhost/shop")
@click.argument("source", type=FILE_OR_URL, help="A SQLite file, or a postgresql:// or mysql:// URL.")
@click.option("--all", "everything", is_flag=True, help="Also publish what looks like credentials or sessions.")
@click.option(
    "--capture",
    type=click.Choice(["triggers", "log", "poll"]),
    help="How to learn of changes. The default is triggers, or poll for a standby.",
)
@config_option
def init(source: str, everything: bool, capture: str | None, config: Path) -> None:
    """Write a configuration that serves the tables of a database. The database is only read."""
    from gapless.commands.init import write_config

    written = write_config(source, config, everything=everything, capture=capture)
    say(f"Wrote {config}, with {written.tables} table{'' if written.tables == 1 else 's'}.")
    if written.left_out:
        say("These look like credentials or sessions, so they are commented out (--all publishes them):")
        for name in written.left_out:
            say(f"  {name}")
        say("That is a guess from their names: read the file before you serve it.")
    if written.password_variable:
        say(f"It holds no password: export that as {written.password_variable}.")
    say("Next: `gapless key create NAME --type raw`, then `gapless serve`.")
