"""`gapless serve`, and the commands that look after its source and store."""

import signal
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from gapless.cli.common import config_option, say
from gapless.errors import GaplessError
from gapless.text import printable

_tables_argument = click.argument(
    "tables", metavar="[TABLE]...", nargs=-1, help="Names in the configuration. Default: all."
)


class _FromEnvironment(click.Option):
    """An option whose default is in GAPLESS_ and its name."""

    def __init__(self, names: Sequence[str], **settings: Any) -> None:
        super().__init__(names, envvar=f"GAPLESS_{names[0].removeprefix('--').upper()}", show_envvar=True, **settings)

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """Beside a service named gapless, Kubernetes sets GAPLESS_PORT to its URL. That is not meant for us."""
        value = super().resolve_envvar_value(ctx)
        return None if value and value.startswith("tcp://") else value


@click.command(epilog="Example: gapless serve --host 0.0.0.0 --workers 4", context_settings={"show_default": True})
@click.option("--host", cls=_FromEnvironment, metavar="H", default="127.0.0.1", help="The address to listen on.")
@click.option(
    "--port",
    cls=_FromEnvironment,
    metavar="P",
    type=click.IntRange(1, 65535),
    default=8000,
    help="The port to listen on.",
)
@click.option("--workers", metavar="N", type=click.IntRange(1, 256), default=1, help="How many processes answer.")
@click.option(
    "--take-over",
    is_flag=True,
    help="Take the source from another store, or accept a copied store.",
)
@click.option("--no-install", is_flag=True, help="Never run DDL on the source. `gapless install` does that instead.")
@click.option("--access-log", is_flag=True, help="Log every request, and not only refusals and writes.")
@config_option
def serve(
    host: str, port: int, workers: int, take_over: bool, no_install: bool, access_log: bool, config: Path
) -> None:
    """Install or repair capture, then serve the API."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):  # a stop during start-up
        from gapless import server
        from gapless.config import read_config
        from gapless.logs import log_to_stderr

        log_to_stderr()
        server.serve(
            read_config(config), host, port, workers, take_over=take_over, install=not no_install, access_log=access_log
        )


@click.command(epilog="Example: gapless rescan orders")
@_tables_argument
@config_option
def rescan(tables: Sequence[str], config: Path) -> None:
    """Compare the store with the source now, and mend it. That includes these tables' memberships."""
    from gapless.config import read_config
    from gapless.sequencer import Sequencer
    from gapless.site import Site
    from gapless.status.collecting import about_bad_rows

    settings, failures = read_config(config), []
    names = settings.select(tables)
    memberships = sorted({members.name for name in names for members in settings.tables[name].members})
    with closing(Sequencer(Site(settings), serving=False)) as sequencer:
        for name in (*memberships, *names):
            passes = sequencer.passes[name]
            if passes.spec_for(sequencer.site.state(name)) != passes.spec:
                say(f"{name}: the file's settings are not those in force. `gapless serve` adopts them as it starts.")
            try:
                rows, changes = sequencer.rescan(name)
            except GaplessError as error:
                failures.append(error.exit_code)
                say(f"Error: {name}: {error}")
            else:
                print(printable(f"{name}: {rows:,} rows, {changes:,} changes"))
                if bad_rows := sequencer.site.state(name).bad_rows:
                    failures.append(GaplessError.exit_code)
                    say(f"Error: {name}: {about_bad_rows(bad_rows)}")
    if failures:
        sys.exit(min(failures))


@click.command(epilog="Example: gapless expire orders")
@_tables_argument
@config_option
def expire(tables: Sequence[str], config: Path) -> None:
    """Expire every checkpoint, so that clients start again."""
    from gapless.config import read_config
    from gapless.sequencer import COMMAND_WAIT, Sequencer
    from gapless.site import Site

    settings = read_config(config)
    names = settings.select(tables)
    with closing(Sequencer(Site(settings), serving=False)) as sequencer:
        for name in names:
            sequencer.passes[name].expire(wait=COMMAND_WAIT)
            print(printable(f"{name}: expired"))
