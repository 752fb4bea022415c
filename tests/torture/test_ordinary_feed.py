"""The torture test can fail: the usual `WHERE updated_at > ?` feed does, under the same writers and checker."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from random import Random
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest

from torture.application import Application
from torture.checkers import Judge, ViolationError
from torture.clients import Watermark
from torture.clock import Clock
from torture.history import EVERYONE

pytestmark = pytest.mark.parametrize("source", ["postgres"], indirect=True)

# As good as such a feed gets: microseconds, the time of the write and not of its transaction, and tombstones.
STAMPING = """
    ALTER TABLE accounts ADD COLUMN updated_at bigint DEFAULT 1;
    CREATE TABLE tombstones (LIKE accounts);
    CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        now bigint := extract(epoch FROM clock_timestamp()) * 1000000;
    BEGIN
        IF TG_OP = 'DELETE' THEN
            OLD.updated_at := now;
            INSERT INTO tombstones SELECT OLD.*;
            RETURN OLD;
        END IF;
        NEW.updated_at := now;
        RETURN NEW;
    END $$;
    CREATE TRIGGER stamp BEFORE INSERT OR UPDATE OR DELETE ON accounts FOR EACH ROW EXECUTE FUNCTION stamp()
"""
CHANGES = """
    SELECT to_jsonb(changes) - 'secret'
    FROM (SELECT *, false AS deleted FROM accounts UNION ALL SELECT *, true FROM tombstones) AS changes
    WHERE updated_at > %s ORDER BY updated_at
"""


class OrdinaryFeed(BaseHTTPRequestHandler):
    def do_GET(self):
        after = int(parse_qs(urlsplit(self.path).query)["updated_after"][0])
        rows = [row for (row,) in self.server.db.execute(CHANGES, [after])]
        page = {"data": rows, "has_more": False, "watermark": rows[-1]["updated_at"] if rows else after}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(page).encode())

    def log_message(self, *_):
        pass


class OrdinaryServer(HTTPServer):
    def __init__(self, db, http):
        super().__init__(("127.0.0.1", 0), OrdinaryFeed)
        self.db, self._http = db, http

    def get(self, asker, reader, path, headers, **params):
        threading.Thread(target=self.handle_request, daemon=True).start()
        return self._http.get(f"http://127.0.0.1:{self.server_port}{path}", params=params)


def follow(source, folder, *, overlap):
    """Returns the judge, which has enforced G1 alone."""
    judge = Judge(Clock(folder), enforced=["G1"])
    with (
        closing(Application(source, judge, Random(1), overlap=overlap)) as app,
        source.connect() as db,
        httpx2.Client(trust_env=False, timeout=60) as http,
        OrdinaryServer(db, http) as server,
    ):
        app.commit(STAMPING)
        client = Watermark(server, judge, "accounts", EVERYONE)
        for _ in range(200):
            if app.step():
                client.turn(limit=1000)
        app.end_all()
        client.turn(limit=1000)
    assert client.rows == judge.history.view("accounts", EVERYONE)
    return judge


def test_an_updated_at_feed_passes_while_transactions_take_turns(source, tmp_path):
    assert follow(source, tmp_path, overlap=False).tally["commits"] > 20


def test_an_updated_at_feed_leaves_gaps_once_they_overlap(source, tmp_path):
    with pytest.raises(ViolationError, match=r"G1: Watermark\(accounts, raw\) has caught up wrongly"):
        follow(source, tmp_path, overlap=True)
