"""What the commands share. Results go to stdout; progress and messages go to stderr."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from gapless.text import printable

__all__ = ["DEFAULT_CONFIG", "ConfigFile", "print_table", "printable", "say"]

ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The configuration file.")]
DEFAULT_CONFIG = Path("gapless.toml")


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns, never cut or wrapped, so that they can be searched."""
    lines = [[printable(cell) or "-" for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
