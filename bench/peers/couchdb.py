"""CouchDB, as a single node with no file compression, and a compacted database that anyone may read."""

import base64
import secrets
import time
from contextlib import closing, contextmanager
from itertools import islice

import msgspec

from bench import flights
from bench.client import PAGE, Client, Feed, despite_resets, last_field, target, wait_until_up
from bench.lab import program
from bench.measuring import running
from support.ports import free_port

_SETTINGS = """
[couchdb]
single_node = true
database_dir = {folder}
view_index_dir = {folder}
file_compression = none
[cluster]
q = {shards}
[chttpd]
bind_address = 127.0.0.1
port = {port}
server_options = [{{backlog, 4096}}, {{acceptor_pool_size, 64}}, {{max, 4096}}, {{recbuf, undefined}}]
[log]
level = error
[admins]
admin = {password}
"""
# A node with no name starts no port mapper, which would listen on every address and outlive the run.
_ERLANG = "-kernel error_logger silent\n-sasl sasl_error_logger false\n+SDio 16\n+Bd -noinput\n"
_TRIES = 4


class CouchDB:
    def __init__(self, port, password):
        self.port = port
        self._admin = {"Authorization": f"Basic {base64.b64encode(f'admin:{password}'.encode()).decode()}"}

    def admin(self, method, path, body=None):
        """One request, which must be safe to repeat."""

        def send():
            with closing(Client(self.port, self._admin)) as client:
                return client.request(method, path, body)

        return msgspec.json.decode(despite_resets(send, _TRIES))

    @property
    def feed(self):
        # seq_interval spares it from working out a sequence for each row.
        options = {"include_docs": "true", "limit": PAGE, "seq_interval": PAGE}
        return Feed(
            self.port,
            page=lambda since: target("/flights/_changes", since=since, **options),
            cursor=lambda body: last_field(body, "last_seq") if last_field(body, "pending") else None,
            rows=lambda page: (flights.as_row(change["doc"]) for change in page["results"]),
            tries=_TRIES,
        )

    def fill(self, rows):
        documents = ({"_id": document_id(row[0]), **dict(zip(flights.COLUMNS, row, strict=True))} for row in rows)
        self.admin("PUT", "/flights")
        self.admin("PUT", "/flights/_security", {"members": {"roles": []}})
        while batch := list(islice(documents, 2000)):
            self.admin("POST", "/flights/_bulk_docs", {"docs": batch})
        # With no body: CouchDB would not read one, and a socket that is closed with unread data may be reset.
        self.admin("POST", "/flights/_compact")
        for _ in range(600):
            time.sleep(1)
            if not self.admin("GET", "/flights")["compact_running"]:
                return
        raise RuntimeError("CouchDB was still compacting after 10 minutes, which would slow its feed.")


def document_id(number):
    """Short and in order, as CouchDB's manual advises."""
    return f"{number:06}"


@contextmanager
def serving(lab, rows, shards):
    command = program("couchdb", "`make bench` takes it from conda-forge if micromamba is on PATH")
    port, password = free_port(), secrets.token_hex()
    with lab.folder() as folder:
        settings = _SETTINGS.format(folder=folder, port=port, password=password, shards=shards)
        (folder / "local.ini").write_text(settings)
        (folder / "vm.args").write_text(_ERLANG)
        env = {"COUCHDB_INI_FILES": f"etc/default.ini {folder}/local.ini", "COUCHDB_ARGS_FILE": f"{folder}/vm.args"}
        with running(command, env=env):
            wait_until_up(port, "/_up")
            couchdb = CouchDB(port, password)
            couchdb.fill(islice(flights.read(lab.flights), rows))
            yield couchdb
