"""Clients that have nothing to fetch: polling, and waiting in long polls."""

import itertools
import re
import resource
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from bench import flights
from bench.client import Client, present, target
from bench.lab import OURS, program
from bench.measuring import command, in_turns
from bench.peers import couchdb

WAITERS = 1000
_FLIGHTS = 1000
_SETTLE = 2.3  # seconds for a server to take up all long polls; not whole, so as not to keep step with its timers

_news = (f"news{number:04}" for number in itertools.count())


class Polled(NamedTuple):
    port: int
    headers: dict
    poll: Callable  # gives the path that asks for changes from now on; `wait` makes it a long poll
    write: Callable  # commits a new tailnum to the first flight
    ending: bytes  # of a whole response


@contextmanager
def polled_gapless(server):
    with closing(Client(server.port, server.headers)) as client, flights.connect(server.source.url) as db:

        def poll(*, wait=False):
            client.close()  # the server may have dropped an idle connection
            return target("/flights", **present(client), wait=60 if wait else None)

        def write(tailnum):
            db.execute(f"UPDATE flights SET tailnum = '{tailnum}' WHERE id = 1")

        yield Polled(server.port, server.headers, poll, write, b'"}')


@contextmanager
def _polled_couchdb(lab):
    """With one shard to ask, which is its best case."""
    with couchdb.serving(lab, lab.rows, shards=1) as server, closing(Client(server.port)) as client:
        path, document = f"/flights/{couchdb.document_id(1)}", {}

        def poll(*, wait=False):
            document.update(client.json(path))
            waiting = {"feed": "longpoll", "include_docs": "true"} if wait else {}
            return target(
                "/flights/_changes", since=client.json("/flights/_changes", since="now")["last_seq"], **waiting
            )

        yield Polled(
            server.port,
            {},
            poll,
            lambda tailnum: client.request("PUT", path, document | {"tailnum": tailnum}),
            b"0\r\n\r\n",
        )


def polls_a_second(server):
    wrk = program("wrk", "`make bench` takes it from conda-forge if micromamba is on PATH")
    headers = [f"--header={name}: {value}" for name, value in server.headers.items()]
    output = command(wrk, "-t1", "-c16", "-d1s", *headers, f"http://127.0.0.1:{server.port}{server.poll()}").output
    if "Non-2xx" in output or "Socket errors" in output:
        raise RuntimeError(f"Some polls failed:\n{output}")
    return float(re.search(r"Requests/sec:\s*([\d.]+)", output)[1])


def wake(server, waiters=WAITERS, settle=_SETTLE):
    """Seconds from the start of a one-row commit until the last of the waiting clients has that row."""
    headers = "".join(f"{name}: {value}\r\n" for name, value in {"Host": "127.0.0.1", **server.headers}.items())
    request, news = f"GET {server.poll(wait=True)} HTTP/1.1\r\n{headers}\r\n".encode(), next(_news)
    with ExitStack() as stack, selectors.DefaultSelector() as waiting:
        for _ in range(waiters):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=30))
            connection.sendall(request)
            waiting.register(connection, selectors.EVENT_READ, bytearray())
        time.sleep(settle)
        began = time.perf_counter()
        server.write(news)
        while waiting.get_map():
            if time.perf_counter() - began > 30:
                raise flights.WrongRowsError(f"{len(waiting.get_map())} long polls were not given the changed row.")
            for (connection, _, _, received), _ in waiting.select(1):
                received += connection.recv(65536)
                if received.endswith(server.ending) and news.encode() in received:
                    waiting.unregister(connection)
        return time.perf_counter() - began


def allow_many_files():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 16 * WAITERS), most_files))


def run(lab, report):
    allow_many_files()
    lab = lab.first(_FLIGHTS)
    with lab.each_version() as servers, ExitStack() as stack:
        polled = {name: stack.enter_context(polled_gapless(server)) for name, server in servers.items()}
        polled["CouchDB"] = stack.enter_context(_polled_couchdb(lab))

        def compare(work, measure, repeats, unit):
            samples = {name: values[1:] for name, values in in_turns(1 + repeats, measure, polled).items()}  # warm
            report.compare(work, "CouchDB", samples[OURS], samples["CouchDB"], unit=unit)
            report.compare_versions(work, samples, unit=unit)

        with report.unless_unavailable("idle polls"):
            compare("Idle polls", polls_a_second, 7, "/s")
        compare(f"Waking {WAITERS:,} long polls", wake, 3, "s")
