"""The `gapless` command: its subcommands, and how a failure becomes a message and an exit code."""

import gc
import re
import sys
from typing import Annotated

import typer

from gapless.cli import demo, init, key, load, mirror, serve, status
from gapless.cli.common import say
from gapless.errors import ConfigError, GaplessError

app = typer.Typer(
    name="gapless",
    help='A "what changed since?" API for your tables, and exact mirrors of such APIs.',
    epilog="Example: gapless init app.db && gapless serve",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(epilog="Example: gapless demo --keep")(demo.demo)
app.command(epilog="Example: gapless init postgresql://app@localhost/shop")(init.init)
app.command(epilog="Example: gapless serve --host 0.0.0.0 --workers 4")(serve.serve)
app.add_typer(key.app, name="key")
app.command(epilog="Example: gapless status --json")(status.status)
app.command(epilog="Example: gapless rescan orders")(serve.rescan)
app.command(epilog="Example: gapless expire orders")(serve.expire)
app.command(epilog="Example: gapless uninstall")(serve.uninstall)
app.command(epilog=load.EXAMPLE)(load.load)
app.command(epilog=mirror.MIRROR_EXAMPLE)(mirror.mirror)
app.command(epilog=mirror.VERIFY_EXAMPLE)(mirror.verify)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gapless {version('gapless')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Rows pass through as many small objects with no cycles, which the collector would otherwise search all the time.
    gc.set_threshold(20_000)
    try:
        app(prog_name="gapless")
    except GaplessError as error:
        say(f"Error: {error}")
        sys.exit(error.exit_code)
    except OSError as error:
        say(f"Error: {error}")
        sys.exit(GaplessError.exit_code)
    except UnicodeEncodeError:
        if not (garbled := [n for n, word in enumerate(sys.argv) if re.search(r"[\udc80-\udcff]", word)]):
            raise
        say(f"Error: Argument {garbled[-1]} is not UTF-8 text. Check the terminal's encoding, or rename the file.")
        sys.exit(ConfigError.exit_code)
    finally:
        gc.freeze()  # spares the exit a search of every module: a tenth of a short command's time
