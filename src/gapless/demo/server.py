"""`gapless serve` as a child process. It stops when its standard input closes, so even `kill -9` leaves none behind."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from gapless.errors import GaplessError

_HOST = "127.0.0.1"
_PATIENCE = 60  # seconds, for it to start or to stop


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Serve the configuration in this folder on a free port. Yields the URL."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    log = folder / "server.log"
    with log.open("w") as output:
        child = subprocess.Popen(
            [sys.executable, "-m", __name__, str(folder / "gapless.toml"), str(port)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C must stop the mirror before its server
        )
    try:
        deadline = time.monotonic() + _PATIENCE
        while not _healthy(port):
            if child.poll() is not None or time.monotonic() > deadline:
                last_words = "".join(log.read_text().splitlines()[-1:])
                raise GaplessError("The demo's server did not start.", hint=last_words)
            time.sleep(0.05)
        yield f"http://{_HOST}:{port}"
    finally:
        child.communicate(timeout=_PATIENCE)


def _healthy(port: int) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
        connection.request("GET", "/_gapless/health")
        return connection.getresponse().status == 200
    return False


def _stop_at_end_of_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(config: str, port: str) -> None:
    from gapless import server
    from gapless.config import read_config
    from gapless.logs import log_to_stderr

    log_to_stderr()
    threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    try:
        server.serve(read_config(config), _HOST, int(port), workers=1, take_over=False)
    except GaplessError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
