"""Signs a call and makes it.

It speaks HTTP through h11 and not through httpx2, because it must stop reading at a fixed size. httpx2 reads interim
answers for as long as they come, so one receiver that never stops would take a whole core.
"""

import asyncio
import logging
import os
import socket
import ssl
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import h11
import httpx2
import standardwebhooks

from gapless.access.keys.addresses import checked_url, is_public, literal_addresses
from gapless.clock import micros
from gapless.errors import ConfigError

log = logging.getLogger("gapless")

TIMEOUT = 15.0  # seconds for a whole call
_CONNECT_TIMEOUT = 3.0  # for each address of a name but its last
_LARGEST_HEAD = 2**15
_LONGEST_RETRY_AFTER = 86400  # seconds


class Failure(NamedTuple):
    reason: str  # for the operator
    is_gone: bool = False  # the receiver wants no more calls
    retry_after: int = 0  # the microseconds that it asks us to wait


class _FailedError(Exception):
    """With a reason for the operator."""


class Courier:
    """All calls share one event loop, on a thread of its own. So a receiver that hangs costs only a socket."""

    def __init__(self, *, allow_private: bool) -> None:
        self._allow_private = allow_private
        self._tls = ssl.create_default_context()
        self._lookups: dict[str, Future[list[str]]] = {}
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        threading.Thread(target=self._run, name="gapless webhook calls", daemon=True).start()

    def send(self, url: str, secrets: Sequence[str], message_id: str, body: bytes) -> Future[Failure | None]:
        """The call has a signature for each secret."""
        return asyncio.run_coroutine_threadsafe(self._call(url, _signed(secrets, message_id, body), body), self._loop)

    def close(self) -> None:
        """Ends the calls that are under way."""
        self._loop.call_soon_threadsafe(self._closed.set)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())

    async def _call(self, address: str, headers: dict[str, str], body: bytes) -> Failure | None:
        try:
            url = checked_url(address, allow_private=self._allow_private)  # the setting may have changed
            async with asyncio.timeout(TIMEOUT):
                reader, writer = await self._connect(url)
                try:
                    answer = await _exchange(reader, writer, url, headers, body)
                finally:
                    writer.transport.abort()
        except TimeoutError:
            return Failure(f"It gave no answer in {TIMEOUT:.0f} seconds.")
        except ssl.SSLError as error:
            return Failure(f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}.")
        except OSError as error:
            return Failure(
                f"The connection failed: {os.strerror(error.errno) if error.errno else type(error).__name__}."
            )
        except h11.ProtocolError:
            return Failure("Its answer is not HTTP.")
        except (_FailedError, ConfigError) as error:
            return Failure(str(error))
        except Exception:  # whatever one receiver causes must not stop the calls to the others
            log.exception("A call to a webhook failed unexpectedly.")
            return Failure("The call could not be made. The server's log says why.")
        return _failure(answer)

    async def _connect(self, url: httpx2.URL) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        host, secure = url.raw_host.decode(), url.scheme == "https"
        addresses = literal_addresses(host) or await self._resolve(host)
        if not (self._allow_private or all(map(is_public, addresses))):
            raise _FailedError("Its name leads to an address that is not public.")

        async def connect(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
            if secure:
                return await asyncio.open_connection(address, url.port or 443, ssl=self._tls, server_hostname=host)
            return await asyncio.open_connection(address, url.port or 80)

        for address in addresses[:-1]:
            with suppress(OSError):
                return await asyncio.wait_for(connect(address), _CONNECT_TIMEOUT)
        return await connect(addresses[-1])

    async def _resolve(self, host: str) -> list[str]:
        # A thread for each name, since names whose servers hang would fill any pool. A call that times out leaves its
        # look-up running, and the next one joins that.
        lookup = self._lookups.get(host)
        if lookup is None:
            lookup = self._lookups[host] = Future()
            lookup.set_running_or_notify_cancel()  # it is shared, so no one call may cancel it
            threading.Thread(target=self._look_up, args=(host, lookup), name="gapless look-up", daemon=True).start()
        if addresses := await asyncio.wrap_future(lookup):
            return addresses
        raise _FailedError("Its name cannot be resolved.")

    def _look_up(self, host: str, lookup: Future[list[str]]) -> None:
        addresses = []
        with suppress(OSError):
            addresses = [str(address[0]) for *_, address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
        del self._lookups[host]
        lookup.set_result(addresses)


def _signed(secrets: Sequence[str], message_id: str, body: bytes) -> dict[str, str]:
    now = datetime.now(UTC)
    signatures = [standardwebhooks.Webhook(secret).sign(message_id, now, body.decode()) for secret in secrets]
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signatures),
    }


def _failure(answer: h11.Response) -> Failure | None:
    status = answer.status_code
    if 200 <= status < 300:
        return None
    if 300 <= status < 400:
        return Failure(f"It answered {status}, and redirects are not followed.")
    if status == 410:
        return Failure("It answered 410, which asks for no more calls.", is_gone=True)
    asked = dict(answer.headers).get(b"retry-after", b"").decode("latin-1")
    return Failure(f"It answered {status}.", retry_after=micros(min(_seconds(asked), _LONGEST_RETRY_AFTER)))


def _seconds(retry_after: str) -> float:
    """The header has a number of seconds, or a date."""
    with suppress(ValueError, OverflowError):
        if retry_after.isdigit():
            return int(retry_after)
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0


async def _exchange(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, url: httpx2.URL, headers: dict[str, str], body: bytes
) -> h11.Response:
    """Send the request, and return the head of its answer. The body is not read."""
    headers = {
        "Host": url.netloc.decode(),
        "User-Agent": "gapless",
        "Content-Type": "application/json",
        "Content-Length": str(len(body)),
        "Connection": "close",
        **headers,
    }
    http = h11.Connection(h11.CLIENT, max_incomplete_event_size=_LARGEST_HEAD)
    writer.write(http.send(h11.Request(method="POST", target=url.raw_path, headers=[*headers.items()])) + body)
    received = 0
    while not isinstance(event := http.next_event(), h11.Response):
        if event is h11.NEED_DATA:
            if not (data := await reader.read(4096)):
                raise _FailedError("It closed the connection with no answer.")
            if (received := received + len(data)) > _LARGEST_HEAD:
                raise _FailedError(f"The headers of its answer are longer than {_LARGEST_HEAD} bytes.")
            http.receive_data(data)
        elif not isinstance(event, h11.InformationalResponse):
            raise _FailedError("Its answer is not HTTP.")
    return event
