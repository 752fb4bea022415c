"""Keeps copy.db exact. It syncs at the start, after each webhook, and every hour in case a call never comes.

Run it as `python on_webhook.py API_URL PORT`, with GAPLESS_API_KEY and SIGNING_SECRET set.
"""

import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook, WebhookVerificationError

import gapless

url, port = sys.argv[1:]
webhook, changed = Webhook(os.environ["SIGNING_SECRET"]), threading.Event()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            webhook.verify(self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers))
        except WebhookVerificationError:
            self.send_response(401)
        else:
            changed.set()
            self.send_response(204)
        self.end_headers()


server = ThreadingHTTPServer(("127.0.0.1", int(port)), Receiver)
threading.Thread(target=server.serve_forever, daemon=True).start()
while True:
    changed.clear()  # before the sync, so that a call which comes during it brings another
    result = gapless.mirror(url, "copy.db", api_key=os.environ["GAPLESS_API_KEY"])
    print(f"{result.added} added, {result.changed} changed, {result.removed} removed", flush=True)
    changed.wait(3600)
