"""A small mail application with Gapless mounted in it. Start it with `make mail`, or `python app.py [PORT]`.

The application only writes its own tables. It has no code that tells a page what changed, or who may see it.
"""

import asyncio
import os
import random
import secrets
import shutil
import signal
import socket
import sqlite3
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

import jwt
from granian.constants import Interfaces
from granian.server.embed import Server
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

import gapless

HERE = Path(__file__).parent
SECRET = os.environ["MAIL_SECRET"] = secrets.token_hex(32)
SUBJECTS = ["Can I change my address?", "The invoice is missing", "It arrived broken", "Do you ship to Norway?"]

MINE = "mailbox_id IN (SELECT mailbox_id FROM mailbox_members WHERE user_id = :user)"
KEPT = "SELECT id FROM mailboxes WHERE id = :id AND keeper = :user AND keeper != :member"
ACTIONS = {
    "send": "INSERT INTO messages (mailbox_id, sender, subject) VALUES (:id, :user, :subject)",
    "move": f"UPDATE messages SET folder = :folder WHERE id = :id AND {MINE}",
    "delete": f"DELETE FROM messages WHERE id = :id AND {MINE}",
    "share": f"INSERT OR IGNORE INTO mailbox_members SELECT id, :member FROM ({KEPT})",
    "unshare": f"DELETE FROM mailbox_members WHERE user_id = :member AND mailbox_id IN ({KEPT})",
}


async def log_in(request: Request) -> Response:
    """A real login would ask for a password. This one listens only on this machine."""
    claims = {"sub": request.path_params["user"], "aud": "mail", "exp": int(time.time()) + 300}
    return PlainTextResponse(jwt.encode(claims, SECRET))


async def act(request: Request) -> Response:
    try:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        user = jwt.decode(token, SECRET, ["HS256"], audience="mail")["sub"]
        request.app.state.db.execute(ACTIONS[request.path_params["action"]], {**await request.json(), "user": user})
    except jwt.InvalidTokenError:
        return PlainTextResponse("Log in first.", 401)
    except (KeyError, TypeError, ValueError, sqlite3.Error) as error:
        return PlainTextResponse(f"That cannot be done: {error}", 400)
    return Response(status_code=204)


async def receive_mail(db: sqlite3.Connection) -> None:
    """Now and then a customer writes to Support, until its inbox has a few."""
    while True:
        await asyncio.sleep(8)
        db.execute(
            "INSERT INTO messages (mailbox_id, sender, subject) SELECT 3, 'customer@example.com', ?"
            " WHERE (SELECT count(*) FROM messages WHERE mailbox_id = 3 AND folder = 'inbox') < 5",
            [random.choice(SUBJECTS)],
        )


def application(folder: Path, db: sqlite3.Connection) -> Starlette:
    feeds = gapless.create_app(shutil.copy(HERE / "gapless.toml", folder))

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        app.state.db = db
        async with feeds:
            receiving = asyncio.create_task(receive_mail(db))
            yield
            receiving.cancel()

    routes = [
        Route("/login/{user}", log_in, methods=["POST"]),
        Route("/actions/{action}", act, methods=["POST"]),
        Mount("/sync", feeds),
        Mount("/clients", StaticFiles(directory=HERE.parent / "clients")),
        Mount("/", StaticFiles(directory=HERE / "page", html=True)),
    ]
    return Starlette(routes=routes, lifespan=lifespan)


async def main(port: int) -> None:
    try:  # Granian would share the port with another of its servers, such as `gapless serve`, without a word
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        sys.exit(f"Cannot listen on port {port}. Choose another, as in `make mail PORT={port + 1}`.")
    with (
        tempfile.TemporaryDirectory(prefix="gapless-mail-") as folder,
        closing(sqlite3.connect(Path(folder, "mail.db"), isolation_level=None)) as db,
    ):
        db.executescript((HERE / "schema.sql").read_text())
        server = Server(application(Path(folder), db), port=port, interface=Interfaces.ASGI, log_enabled=False)
        loop = asyncio.get_running_loop()
        for order in (signal.SIGINT, signal.SIGTERM):
            signal.signal(order, lambda *_: loop.call_soon_threadsafe(server.stop))
        print(f"Open http://127.0.0.1:{port}, or change {folder}/mail.db yourself. Ctrl-C stops it.", flush=True)
        await server.serve()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 8000))
