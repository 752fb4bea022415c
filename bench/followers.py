"""Clients that keep a user's issues up to date. Whichever the server, they parse each row and keep it in a dict."""

import asyncio
import random
import re
import time
from contextlib import asynccontextmanager, closing

import msgspec

from bench import projects
from bench.client import PAGE

_PATIENCE = 180  # seconds
_LONGEST_WAIT = 60
_ARRIVING = 100  # users who make their first sync at once


class Copy:
    """One user's issues, by id."""

    def __init__(self, user):
        self.user = user
        self.rows = {}
        self.refusals = 0  # answers that said to try again later
        self._updates = asyncio.Queue()

    def updated(self):
        """The rows have changed, and show one instant again."""
        self._updates.put_nowait(time.perf_counter())

    async def next_update(self):
        """Returns its moment."""
        async with asyncio.timeout(_PATIENCE):
            return await self._updates.get()


@asynccontextmanager
async def following():
    """Gives `join(follow, users)`, which returns the users' copies once they are filled.

    `follow(copy)` then keeps each up to date until the block ends. If one fails, so does the block.
    """
    tasks = []

    async def join(follow, users):
        door = asyncio.Semaphore(_ARRIVING)

        async def fill(copy):
            async with door:
                tasks.append(group.create_task(follow(copy)))
                await copy.next_update()
            return copy

        return await asyncio.gather(*(fill(Copy(user)) for user in users))

    try:
        async with asyncio.TaskGroup() as group:
            yield join
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def follow_gapless(port, copy):
    """By the sync style, with long polls."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = (
        "POST /_gapless/sync HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        f"Authorization: Bearer {projects.token(copy.user)}\r\n"
    ).encode()

    async def post(request):
        body = msgspec.json.encode(request)
        while True:
            writer.write(b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body))
            headers = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers, re.IGNORECASE)[1]))
            if (status := int(headers.split()[1])) == 200:
                return msgspec.json.decode(answer)
            if status != 503:
                raise RuntimeError(f"A sync gave {status}: {answer[:500]}")
            copy.refusals += 1
            await asyncio.sleep(1)

    async def run(request):
        changed, cursor = False, {}
        while True:
            page = await post({**request, **cursor, "limit": PAGE})
            if changes := page["changes"].get("issues"):
                changed = True
                for key in changes["deleted"]:
                    copy.rows.pop(key, None)
                for row in changes["rows"]:
                    copy.rows[row["id"]] = row
            if not page["has_more"]:
                break
            cursor = {"cursor": page["next_cursor"]}
        if changed:
            copy.updated()
        return page["checkpoints"]["issues"]

    with closing(writer):
        checkpoint = await run({"tables": {"issues": {}}})
        # Real users do not arrive together. A random first wait spreads their renewals evenly over each minute.
        wait = random.randint(1, _LONGEST_WAIT)
        while True:
            checkpoint = await run({"tables": {"issues": {"checkpoint": checkpoint}}, "wait": wait})
            wait = _LONGEST_WAIT
