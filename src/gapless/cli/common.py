"""What the commands share. Results go to stdout; progress and messages go to stderr."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from gapless.text import printable

PATH = click.Path(path_type=Path, readable=False)  # whoever opens it has the better message

FILE_OR_URL = click.Path(readable=False)  # checks nothing, but makes the shell complete file names

config_option = click.option(
    "--config",
    type=PATH,
    metavar="FILE",
    default="gapless.toml",
    show_default=True,
    envvar="GAPLESS_CONFIG",
    show_envvar=True,
    help="The configuration file.",
)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def say_what_is_logged() -> None:
    """For a short command, whose log lines are messages to whoever typed it."""
    import logging

    class Said(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(f"Warning: {record.getMessage()}" if record.levelno >= logging.WARNING else record.getMessage())

    log = logging.getLogger("gapless")
    log.addHandler(Said())
    log.setLevel(logging.INFO)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns, never cut or wrapped, so that they can be searched."""
    lines = [[printable(cell) or "-" for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
