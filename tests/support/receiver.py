"""A receiver of webhooks on loopback, which can also fail, hang or flood."""

import asyncio
import json
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from support.site import eventually


class Received(NamedTuple):
    path: str
    headers: dict
    body: bytes
    time: float

    @property
    def tables(self):
        return json.loads(self.body)["data"]["tables"]


class Receiver:
    """`answers` maps a path to a status, to a status and its Retry-After, to "hang",
    or to bytes that it sends for ever. Other paths get 204.
    """

    def __init__(self, tls=None):
        self.answers, self.received = {}, []
        self._hanging, self.most_hanging = set(), 0
        self._started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(tls)], daemon=True)
        self._thread.start()
        self._started.wait()
        self.url = f"http://127.0.0.1:{self.port}"

    def calls(self, path):
        return [call for call in self.received if call.path == path]

    def wait_for(self, path, count=1):
        def arrived():
            calls = self.calls(path)
            assert len(calls) >= count
            return calls

        return eventually(arrived)

    def close(self):
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    async def _serve(self, tls):
        self._loop, self._closed = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._handle, "127.0.0.1", 0, ssl=tls, backlog=2048)
        self.port = server.sockets[0].getsockname()[1]
        self._started.set()
        await self._closed.wait()
        server.close()

    async def _handle(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            path, headers = first.split()[1], dict(line.split(": ", 1) for line in lines)
            body = await reader.readexactly(int(headers["Content-Length"]))
            answer = self.answers.get(path, 204)
            self.received.append(Received(path, headers, body, time.monotonic()))
            if answer == "hang":
                self._hanging.add(writer)
                self.most_hanging = max(self.most_hanging, len(self._hanging))
                await reader.read()
            elif isinstance(answer, int):
                writer.write(b"HTTP/1.1 %d X\r\nLocation: /moved\r\nContent-Length: 0\r\n\r\n" % answer)
            elif isinstance(answer, tuple):
                writer.write("HTTP/1.1 {} X\r\nRetry-After: {}\r\nContent-Length: 0\r\n\r\n".format(*answer).encode())
            while isinstance(answer, bytes):
                writer.write(answer)
                await writer.drain()
                await asyncio.sleep(0)
        self._hanging.discard(writer)
        writer.close()
