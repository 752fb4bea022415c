"""The `gapless` command: its subcommands, and how a failure becomes a message and an exit code."""

import gc
import os
import re
import sys

import click

from gapless.cli import demo, erase, explain, init, install, key, load, mirror, openapi, serve, status
from gapless.cli.common import say
from gapless.errors import ConfigError, GaplessError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> None:
        """In both cases Click would exit with 1, which here means "checked, and it is wrong"."""
        try:
            super().invoke(context)
            sys.stdout.flush()
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit's flush would fail too
            sys.exit(GaplessError.exit_code)


@click.group(
    "gapless",
    cls=_Commands,
    commands=[
        demo.demo,
        init.init,
        serve.serve,
        key.group,
        openapi.openapi,
        status.status,
        explain.explain,
        serve.rescan,
        serve.expire,
        erase.erase,
        install.check,
        install.install,
        install.uninstall,
        load.load,
        mirror.mirror,
        mirror.verify,
    ],
    epilog="Example: gapless init app.db && gapless serve",
    context_settings={"max_content_width": 110},
)
@click.version_option(package_name="gapless", message="gapless %(version)s")
def app() -> None:
    """A "what changed since?" API for your tables, and exact mirrors of such APIs.

    For completion, add this to ~/.bashrc. In other shells, write zsh_source or fish_source.

    \b
      eval "$(_GAPLESS_COMPLETE=bash_source gapless)"
    """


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
