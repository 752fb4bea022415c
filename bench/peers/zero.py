"""Rocicorp's Zero, the query endpoint that it needs, and a bare client of its WebSocket protocol."""

import asyncio
import base64
import shutil
import time
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from websockets.asyncio.client import connect

from bench import namespace, projects
from bench.client import Client, target
from bench.lab import TOOLS, UnavailableError
from bench.measuring import command, running
from support.ports import free_port

_HOME = TOOLS / "zero"
_INSTALLED = _HOME / "installed"
_NODE = TOOLS / "node/bin/node"
_PACKAGE = _HOME / "node_modules/@rocicorp/zero"
_PING_AFTER = 5  # seconds, as in Zero's own client

_SETTINGS = {
    "NODE_ENV": "production",
    "ZERO_ADMIN_PASSWORD": "guards a throwaway benchmark",
    "ZERO_ENABLE_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    # It does no work that this workload has no use for.
    "ZERO_LOG_LEVEL": "error",
    "ZERO_ENABLE_CRUD_MUTATIONS": "false",
    "ZERO_ENABLE_QUERY_COVERING": "false",
    "ZERO_REPLICATION_LAG_REPORT_INTERVAL_MS": "0",
    "ZERO_CHANGE_STREAMER_STARTUP_DELAY_MS": "0",
    # It breaks off a long query less often for the sake of others.
    "ZERO_YIELD_THRESHOLD_MS": "100",
}


def _table(key, **names_by_type):
    columns = {name: {"type": kind} for kind, names in names_by_type.items() for name in names}
    return {"primaryKey": key, "columns": columns}


_OPENING = {
    "clientSchema": {
        "tables": {
            "issues": _table(
                ["id"],
                number=("id", "project_id", "priority", "assignee_id", "rev", "created_at"),
                string=("title", "description", "status"),
                boolean=("starred",),
            ),
            "members": _table(["project_id", "user_id"], number=("user_id", "project_id")),
        }
    },
    "desiredQueriesPatch": [{"op": "put", "hash": "issues", "name": "issues", "args": [], "ttl": 300_000}],
}


class Zero(NamedTuple):
    port: int
    pid: int
    endpoint_pid: int


def require():
    if not _INSTALLED.exists():
        raise UnavailableError("it is not installed; `make bench` needs micromamba and npm's registry to get it")
    if not namespace.is_closed():
        raise UnavailableError("it listens on every address, and no network namespace could be made to contain it")


def versions():
    if not _INSTALLED.exists():
        return []
    package = msgspec.json.decode((_PACKAGE / "package.json").read_bytes())
    return [f"Zero {package['version']}", f"Node.js {command(_NODE, '--version').output.strip().removeprefix('v')}"]


@contextmanager
def serving(lab, cluster, source):
    require()
    port, endpoint_port = free_port(), free_port()
    cluster.admin("CREATE DATABASE zero")  # apart from the source, so that its slot skips what Zero itself writes
    with lab.folder() as folder:
        (folder / "node_modules").symlink_to(_HOME / "node_modules")
        script = shutil.copy(Path(__file__).with_name("zero_queries.mjs"), folder)
        endpoint_env = {"PORT": str(endpoint_port), "SECRET": projects.SECRET, "AUDIENCE": projects.AUDIENCE}
        env = {
            **_SETTINGS,
            "ZERO_UPSTREAM_DB": cluster.url(source.rpartition("/")[2], "postgres"),
            "ZERO_CVR_DB": cluster.url("zero", "postgres"),
            "ZERO_CHANGE_DB": cluster.url("zero", "postgres"),
            "ZERO_REPLICA_FILE": str(folder / "replica.db"),
            "ZERO_QUERY_URL": f"http://127.0.0.1:{endpoint_port}/query",
            "ZERO_MUTATE_URL": f"http://127.0.0.1:{endpoint_port}/mutate",  # required, and never called
            "ZERO_PORT": str(port),
            "ZERO_CHANGE_STREAMER_PORT": str(free_port()),
        }
        with (
            (folder / "log").open("w") as log,
            running(_NODE, script, cwd=folder, env={**_SETTINGS, **endpoint_env}, stdout=log) as endpoint,
            running(_NODE, _PACKAGE / "out/zero/src/cli.js", cwd=folder, env=env, stdout=log) as server,
        ):
            while not (_answers(endpoint_port) and _answers(port)):
                if endpoint.poll() is not None or server.poll() is not None:
                    raise RuntimeError(f"Zero did not come up:\n{(folder / 'log').read_text()[-3000:]}")
                time.sleep(0.2)
            yield Zero(port, server.pid, endpoint.pid)


def _answers(port):
    with suppress(OSError, RuntimeError), closing(Client(port)) as client:
        client.get("/")
        return True
    return False


async def follow(port, copy):
    """Each user is a new client. Zero sends a "poke" for each new instant, as chunks of one JSON array and an end."""
    name = uuid.uuid4().hex
    ids = {"clientID": name, "clientGroupID": name, "wsid": name, "userID": copy.user}
    url = target(f"ws://127.0.0.1:{port}/sync/v53/connect", **ids, baseCookie="", ts=1, lmid=0)
    opening = {"initConnectionMessage": ["initConnection", _OPENING], "authToken": projects.token(copy.user)}
    protocol = quote(base64.b64encode(msgspec.json.encode(opening)), safe="")
    unlimited = {"max_size": None, "max_queue": None, "open_timeout": None, "ping_interval": None}
    async with connect(url, subprotocols=[protocol], compression=None, proxy=None, **unlimited) as socket:
        chunks = []
        while True:
            message = await _receive(socket)
            if isinstance(message, bytes):
                chunks.append(message[1:])  # after the byte that gives its type
                continue
            kind, body = msgspec.json.decode(message)
            if kind in ("error", "transformError"):
                raise RuntimeError(f"Zero sent {message[:500]}")
            if kind == "pokeEnd":
                if chunks and not body.get("cancel"):
                    _apply(msgspec.json.decode(b"".join(chunks)), copy)
                chunks = []


async def _receive(socket):
    while True:
        try:
            async with asyncio.timeout(_PING_AFTER):
                return await socket.recv()
        except TimeoutError:
            await socket.send('["ping",{}]')


def _apply(parts, copy):
    patches = [patch for part in parts for patch in part.get("rowsPatch", ()) if patch["tableName"] == "issues"]
    for patch in patches:
        if patch["op"] == "put":
            copy.rows[patch["value"]["id"]] = patch["value"]
        else:
            copy.rows.pop(patch["id"]["id"], None)
    if patches:
        copy.updated()
