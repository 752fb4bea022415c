"""`gapless serve`, and the commands that look after its source and store."""

import signal
from contextlib import closing, suppress
from typing import Annotated

import typer

from gapless.cli.common import DEFAULT_CONFIG, ConfigFile, printable, say
from gapless.errors import GaplessError

Tables = Annotated[
    list[str] | None, typer.Argument(metavar="[TABLE]...", help="Names in the configuration. Default: all.")
]


def serve(
    host: Annotated[str, typer.Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="P", min=1, max=65535, help="The port to listen on.")] = 8000,
    workers: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="How many processes answer.")] = 1,
    take_over: Annotated[
        bool,
        typer.Option(
            "--take-over",
            help="Take the source's queues from another store, and make this configuration the one in force.",
        ),
    ] = False,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Install or repair capture, then serve the API."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):  # a stop during start-up
        from gapless import server
        from gapless.config import read_config
        from gapless.logs import log_to_stderr

        log_to_stderr()
        server.serve(read_config(config), host, port, workers, take_over=take_over)


def rescan(tables: Tables = None, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Compare the store with the source now, and mend it."""
    from gapless.config import read_config
    from gapless.sequencer import Sequencer

    settings, failures = read_config(config), []
    names = settings.select(tables)
    with closing(Sequencer(settings)) as sequencer:
        for name in names:
            try:
                rows, changes = sequencer.rescan(name)
            except GaplessError as error:
                failures.append(error.exit_code)
                say(f"Error: {name}: {error}")
            else:
                print(printable(f"{name}: {rows:,} rows, {changes:,} changes"))
    if failures:
        raise typer.Exit(min(failures))


def expire(tables: Tables = None, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Expire every checkpoint, so that clients start again. Needed after restoring the store from a backup."""
    from gapless.config import read_config
    from gapless.sequencer import COMMAND_WAIT, Sequencer

    settings = read_config(config)
    names = settings.select(tables)
    with closing(Sequencer(settings)) as sequencer:
        for name in names:
            sequencer.passes[name].expire(wait=COMMAND_WAIT)
            print(printable(f"{name}: expired"))


def uninstall(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Remove all that Gapless put in the source. Stop the server first, or it will put it back."""
    from gapless.config import read_config
    from gapless.source import open_source
    from gapless.source.interface import persistently

    with closing(open_source(read_config(config).source)) as source:
        persistently(source.uninstall)
    print("The source holds no trigger or queue of Gapless.")
