"""What the commands share. Results go to stdout; progress and messages go to stderr."""

import sys
from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The configuration file.")]
DEFAULT_CONFIG = Path("gapless.toml")


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot drive a terminal or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)
