"""The limit of a whole-feed read: Gapless's HTTP server, answering with pages that it already holds in memory."""

import os
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bench.client import wait_until_up
from bench.lab import ROOT
from bench.measuring import running
from support.ports import free_port


@contextmanager
def serving(lab, feed):
    """A recording of `feed`."""
    port, cursor = free_port(), None
    with lab.folder() as folder:
        for number, body in enumerate(feed.pages()):
            (folder / str(number)).write_bytes(feed.page(cursor).encode() + b"\n" + body)
            cursor = feed.cursor(body)
        granian = (sys.executable, "-m", "granian", "--interface", "asginl", "--no-ws", "--port", port)
        with running(*granian, "--factory", f"{__name__}:application", cwd=ROOT, env={"PAGES": str(folder)}):
            wait_until_up(port, feed.page(None))
            yield replace(feed, port=port)


def application():
    pages = dict(path.read_bytes().split(b"\n", 1) for path in Path(os.environ["PAGES"]).iterdir())

    async def respond(scope, receive, send):
        body = pages[b"%s?%s" % (scope["raw_path"], scope["query_string"])]
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})

    return respond
