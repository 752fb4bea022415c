"""Runs the application on Granian."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from granian.constants import Interfaces
from granian.log import LogLevels
from granian.server.mp import MPServer

from gapless.api.app import Application
from gapless.config import Config
from gapless.errors import ConfigError, GaplessError
from gapless.logs import logging_settings
from gapless.sequencer import starting
from gapless.site import Site

log = logging.getLogger("gapless")

_CONNECTIONS = 16384  # that one worker holds, most of them long polls
_GRACE = 8  # seconds that it has to finish its requests


class _Server(MPServer):
    stopping: Connection

    def signal_handler_interrupt(self, *args: Any, **kwargs: Any) -> None:
        self.stopping.send_bytes(b"")
        super().signal_handler_interrupt(*args, **kwargs)  # type: ignore[no-untyped-call]


def serve(
    config: Config,
    host: str,
    port: int,
    workers: int,
    *,
    take_over: bool,
    install: bool = True,
    access_log: bool = False,
) -> None:
    """Returns after SIGTERM or Ctrl-C."""
    address = _free_address(host, port)
    _allow_many_files()
    _keep_freed_memory()
    open_site = partial(Site, config, install=install, workers=workers)
    with closing(open_site()) as site:  # before the workers are forked
        starting.check(site, take_over=take_over)
    stopped, stopping = multiprocessing.Pipe(duplex=False)
    server = _Server(
        "gapless",
        address=address,
        port=port,
        interface=Interfaces.ASGI,
        workers=workers,
        websockets=False,
        backlog=4096,
        backpressure=_CONNECTIONS,
        respawn_failed_workers=True,
        workers_kill_timeout=_GRACE,
        log_level=LogLevels.error,
        log_dictconfig=logging_settings(access_log=access_log),
    )
    server.stopping = stopping
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    try:
        server.serve(target_loader=partial(_Worker, config, open_site, stopped), wrap_loader=False)
    except SystemExit:
        raise GaplessError("The server's workers keep failing.", hint="The lines above say why.") from None


def _free_address(host: str, port: int) -> str:
    """Granian's workers share their port, and would share it with another server without a word."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server(address[:2], family=family).close()
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise ConfigError(f"Cannot listen on {host}:{port}: {reason}.", "Choose another --port or --host.") from None
    return str(address[0])


def _allow_many_files() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * _CONNECTIONS)), hard))


def _keep_freed_memory() -> None:
    """Lets each large page reuse the memory of the last, where it would otherwise fault all of it in again.

    glibc gives memory back to the system once twice as much is free as the largest block that it has ever freed (see
    M_MMAP_THRESHOLD in mallopt(3)). So this frees one large block. Under another allocator it does nothing.
    """
    bytes(2**23)


class _Worker(Application):
    """Granian's worker hangs if it is told to stop several times, so it takes that order from its parent alone."""

    def __init__(self, config: Config, open_site: Callable[[], Site], stopped: Connection) -> None:
        super().__init__(config, open_site)
        self._stopped = stopped

    async def __aenter__(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to every process
        if self._stopped.poll():  # the order came before Granian listened for it
            os._exit(0)
        await super().__aenter__()
        threading.Thread(target=self._follow_parent, daemon=True).start()

    def _follow_parent(self) -> None:
        parent = multiprocessing.parent_process()
        assert parent
        wait([self._stopped, parent.sentinel])
        self._release_waiting()
        if not self._stopped.poll():  # the parent was killed
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE)
        os._exit(0)
