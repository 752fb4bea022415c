"""Mirroring another vendor's server under writes: Gitea's issues, beside dlt."""

import http.client
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import duckdb

from bench.lab import PEERS, ROOT, UnavailableError
from bench.measuring import command
from support import real_vendors
from support.real_vendors import Gitea, write_at_random
from support.site import GAPLESS

DLT = (PEERS / "python", "-P", ROOT / "bench/peers/vendors_with_dlt.py")
_CLIENTS = {
    "Gapless": (*GAPLESS, "mirror", Gitea.description),
    "dlt, incremental": (*DLT, "gitea"),
    "dlt, reloading all": (*DLT, "gitea-reload"),
}
_ROWS, _SECONDS, _PAUSE = 200, 20, 0.1  # at the start; of writing; between writes


def run(lab, report):
    """The clients take turns while a writer works, from their first copies on. Then each has one quiet run."""
    if not real_vendors.find_program("gitea"):
        raise UnavailableError(real_vendors.HINT)
    with closing(Gitea()) as server, lab.folder() as folder, ExitStack() as stack, ThreadPoolExecutor() as pool:
        keys = [server.add(f"row {number}") for number in range(lab.scaled(_ROWS, least=10))]
        proxies = {name: stack.enter_context(_counting_proxy(server.port)) for name in _CLIENTS}
        copies = {name: folder / str(number) / "copy.duckdb" for number, name in enumerate(_CLIENTS)}

        def run_each():
            for name, program in _CLIENTS.items():
                copies[name].parent.mkdir(exist_ok=True)
                url = f"http://127.0.0.1:{proxies[name].server_port}"
                command(*program, copies[name], env=server.env | {"GITEA_URL": url})

        end, runs = time.monotonic() + lab.scaled(_SECONDS), 1
        writer = pool.submit(
            write_at_random, server, keys, random.Random(1), lambda: time.sleep(_PAUSE) or time.monotonic() < end
        )
        while not writer.done():
            run_each()
            runs += 1
        run_each()
        truth = server.rows()
        report.note(f"Gitea had {writer.result():,} writes and ended with {len(truth):,} issues, over {runs} runs.")
        for name, copy in copies.items():
            with duckdb.connect(copy, read_only=True) as db:
                rows = db.execute("SELECT number, title FROM issues").fetchall()
            wrong = {key for key, _ in set(rows) ^ truth.items()}
            report.figure(name, [len(wrong) + len(rows) - len(set(rows))], "", "Wrong rows")
            report.figure(name, [len(proxies[name].asked)], "", "Requests")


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
