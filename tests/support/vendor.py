"""Another vendor's server on loopback: the three styles with none of our additions, and scripted misbehaviour."""

import threading
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import msgspec


@dataclass
class Answer:
    body: object = None  # bytes go as they are
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Asked:
    path: str
    params: dict
    headers: object
    body: bytes


def exactly(text):
    """A JSON value, spelled just so."""
    return msgspec.Raw(text.encode())


class Vendor:
    """Serves one table, `items`, at /items, /mail/changes with /mail/list, and /v1/operations/items.

    Its clock ticks a second at each write. `script` holds answers, or functions of the request, for the next
    requests; None, there or returned, lets a request through.
    """

    def __init__(self):
        self.now = int(datetime.now(UTC).timestamp())
        self.synced_at = self.now
        self.page_size = 100
        self.changes = {}  # id: (second, row or None), oldest change first
        self.script = deque()
        self.asked = []
        self.headers = {}
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.vendor = self
        self._server.handle_error = lambda *_: None  # a mirror may hang up early
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def put(self, *rows, at=None):
        self._record({row["id"]: row for row in rows}, at)

    def delete(self, *ids):
        self._record(dict.fromkeys(ids), None)

    def _record(self, rows, at):
        for id_, row in rows.items():
            self.changes.pop(id_, None)
            self.changes[id_] = (at or self.now, row)
        self.synced_at = at or self.now
        self.now += 1

    @property
    def rows(self):
        return [row for _, row in self.changes.values() if row]

    def arguments(self, style):
        """For `gapless.mirror`."""
        url = self.url + {"watermark": "/items", "position": "/mail/changes", "tables": ""}[style]
        listing = {"list_url": f"{self.url}/mail/list"} if style == "position" else {}
        return {"url": url, "style": style, "tables": "items", **listing}

    def answer(self, asked):
        self.asked.append(asked)
        scripted = self.script.popleft() if self.script else None
        answer = (scripted(asked) if callable(scripted) else scripted) or self._route(asked)
        return answer if isinstance(answer, Answer) else Answer(answer)

    def _route(self, asked):
        params = asked.params
        match asked.path:
            case "/items":
                changed = self._since(int(params["updated_after"]))
                rows = [{**(row or {"id": id_}), "deleted": row is None} for id_, row in changed]
                return self._page(rows, params.get("starting_after")) | {"watermark": self.now}
            case "/mail/list":
                return self._page([{"object": "item", **row} for row in self.rows], params.get("cursor"))
            case "/mail/changes":
                return {"data": self._mail_changes(params["since"])}
            case "/v1/catalog":
                return {"categories": [{"category": "operations", "tables": ["items"]}]}
            case "/v1/raw/tables":
                return Answer([])
            case "/v1/changes":
                return self._table_changes(asked)
            case "/v1/operations/items":
                return self._page(self.rows, params.get("cursor"))
        return Answer({"detail": "Not Found"}, 404)

    def _since(self, second):
        return [(id_, row) for id_, (at, row) in self.changes.items() if at >= second]

    def _page(self, rows, cursor):
        start = int(cursor or 0)
        end = start + self.page_size
        return {
            "data": rows[start:end],
            "has_more": end < len(rows),
            "next_cursor": str(end) if end < len(rows) else None,
        }

    def _mail_changes(self, since):
        if not since.startswith("h"):
            since = f"h{int(datetime.fromisoformat(since).timestamp())}.0"
        second, skip = since[1:].split(".")
        changed = self._since(int(second))
        page = self._page([{"object": "item", **row} for _, row in changed if row], skip)
        return {
            "updated": page["data"],
            "deleted": [id_ for id_, row in changed if not row] if skip == "0" else [],
            "has_more": page["has_more"],
            "next_since": f"h{second}.{page['next_cursor']}" if page["has_more"] else f"h{self.now}.0",
        }

    def _table_changes(self, asked):
        synced = datetime.fromtimestamp(self.synced_at, UTC)
        etag = f'"{self.synced_at} {asked.params["since"]}"'
        if asked.headers["If-None-Match"] == etag:
            return Answer(b"", 304)
        names = {"table_name": "erp__items", "category": "operations", "api_table_name": "items"}
        entry = {**names, "last_sync_at": f"{synced:%Y-%m-%dT%H:%M:%S}", "endpoint_url": "/v1/operations/items"}
        return Answer([entry] if synced > datetime.fromisoformat(asked.params["since"]) else [], headers={"ETag": etag})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        vendor, url = self.server.vendor, urlsplit(self.path)
        sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        answer = vendor.answer(Asked(url.path, dict(parse_qsl(url.query)), self.headers, sent))
        body = answer.body if isinstance(answer.body, bytes) else msgspec.json.encode(answer.body)
        usual = {"Content-Length": len(body), "Date": formatdate(vendor.now, usegmt=True), **vendor.headers}
        self.send_response_only(answer.status)
        for name, value in (usual | answer.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_REPORT = do_GET
