"""Mirroring other vendors' servers, beside dlt: Gitea and CouchDB under writes, and a first copy from CouchDB."""

import http.client
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import duckdb

from bench import flights
from bench.lab import PEERS, ROOT, UnavailableError
from bench.measuring import command, seconds, take_turns
from bench.peers import couchdb
from support import real_vendors
from support.real_vendors import CouchDB, Gitea, write_at_random
from support.site import GAPLESS

_DLT = (PEERS / "python", "-P", ROOT / "bench/peers/vendors_with_dlt.py")
_ROWS, _SECONDS, _PAUSE = 500, 60, 0.1  # at the start; of writing; between writes
_MOST_FLIGHTS = 100_000  # CouchDB takes minutes to take in all of them


def run(lab, report):
    for name in ("gitea", "couchdb"):
        if not real_vendors.find_program(name):
            raise UnavailableError(real_vendors.HINT)
    share = min(lab.rows / _MOST_FLIGHTS, 1)  # a sample is a quick try
    with closing(Gitea()) as server:
        clients = {"dlt, incremental": (*_DLT, "gitea"), "dlt, reloading all": (*_DLT, "gitea-reload")}
        _under_writes(lab, report, server, clients, "SELECT number, title FROM issues", share)
    with closing(CouchDB()) as server:
        _under_writes(lab, report, server, {"dlt": (*_DLT, "couchdb")}, "SELECT _id, title FROM documents", share)
    _first_copy(lab, report)


def _under_writes(lab, report, server, peers, select, share):
    """The clients take turns while a writer works, from their first copies on. Then each has one quiet run."""
    vendor, clients = type(server).__name__, {"Gapless": (*GAPLESS, "mirror", server.description), **peers}
    keys = [server.add(f"row {number}") for number in range(round(_ROWS * share))]
    with lab.folder() as folder, ExitStack() as stack, ThreadPoolExecutor() as pool:
        proxies = {name: stack.enter_context(_counting_proxy(server.port)) for name in clients}
        copies = {name: folder / str(number) / "copy.duckdb" for number, name in enumerate(clients)}

        def run_each():
            for name, program in clients.items():
                copies[name].parent.mkdir(exist_ok=True)
                url = {f"{vendor.upper()}_URL": f"http://127.0.0.1:{proxies[name].server_port}"}
                command(*program, copies[name], env=server.env | url)

        end, runs = time.monotonic() + _SECONDS * share, 1
        writer = pool.submit(
            write_at_random, server, keys, random.Random(1), lambda: time.sleep(_PAUSE) or time.monotonic() < end
        )
        while not writer.done():
            run_each()
            runs += 1
        run_each()
        truth = server.rows()
        report.note(f"{vendor} had {writer.result():,} writes and ended with {len(truth):,} rows, over {runs} runs.")
        for name, copy in copies.items():
            with duckdb.connect(copy, read_only=True) as db:
                rows = db.execute(select).fetchall()
            wrong = {key for key, _ in set(rows) ^ truth.items()}
            report.figure(f"Wrong after writes on {vendor}: {name}", [len(wrong) + len(rows) - len(set(rows))], "rows")
            report.figure(f"Asked of {vendor} for that: {name}", [len(proxies[name].asked)], "requests")


def _first_copy(lab, report):
    count = min(lab.rows, _MOST_FLIGHTS)
    with couchdb.serving(lab, count, shards=os.cpu_count()) as server:

        def first_copy(name, *program):
            with lab.folder() as folder:
                took = command(*program, folder / "copy.duckdb", env=server.env).seconds
                with duckdb.connect(folder / "copy.duckdb", read_only=True) as db:
                    rows = db.execute(f"SELECT {', '.join(flights.COLUMNS)} FROM documents ORDER BY id").fetchall()
            if rows != list(islice(flights.read(lab.flights), count)):
                raise flights.WrongRowsError(f"{name} did not deliver CouchDB's rows.")
            return took

        times = take_turns(
            {
                "ours": (2, partial(first_copy, "Gapless", *GAPLESS, "mirror", CouchDB.description)),
                "dlt": (2, partial(first_copy, "dlt", *_DLT, "couchdb")),
                "bare": (2, partial(seconds, server.feed.drain)),
            }
        )
    work = f"First mirror of {count:,} flights from CouchDB into DuckDB"
    report.compare(work, "dlt", times["ours"], times["dlt"], 2)
    report.compare(work, "reading CouchDB's feed and keeping nothing", times["ours"], times["bare"])


@contextmanager
def _counting_proxy(port):
    """Passes GET requests on to the server on loopback, and lists them in `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            proxy.asked.append(self.path)
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as server:
                server.request("GET", self.path, headers=dict(self.headers))
                answer = server.getresponse()
                body = answer.read()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.asked = []
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
