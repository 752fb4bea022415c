"""CouchDB, as a single node with no file compression, and a compacted database that anyone may read."""

import time
from contextlib import closing, contextmanager
from itertools import islice

import msgspec

from bench import flights
from bench.client import PAGE, Client, Feed, despite_resets, last_field, target
from bench.lab import UnavailableError
from support import real_vendors

_TRIES = 4


class CouchDB:
    def __init__(self, port, env):
        self.port, self.env = port, env
        self._admin = {"Authorization": f"Basic {env['COUCHDB_LOGIN']}"}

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
    if not real_vendors.find_program("couchdb"):
        raise UnavailableError(real_vendors.HINT)
    with closing(real_vendors.CouchDB("flights", shards)) as server:
        couchdb = CouchDB(server.port, server.env)
        couchdb.fill(islice(flights.read(lab.flights), rows))
        yield couchdb
