"""`gapless demo`."""

import signal
import sys

import click


@click.command(epilog="Example: gapless demo --keep")
@click.option("--keep", is_flag=True, help="Stay up afterwards, and print requests to try.")
def demo(keep: bool) -> None:
    """Copy a busy sample database with Gapless and with an updated_at poller, and count each copy's wrong rows.

    It takes about 20 seconds, uses a temporary folder, and exits 0 only if the Gapless copy is exact and never had
    a line without its order.
    """
    for name in ("SIGTERM", "SIGHUP"):  # these too must remove the folder
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    from gapless.demo.show import run

    if not run(keep=keep):
        sys.exit(1)
