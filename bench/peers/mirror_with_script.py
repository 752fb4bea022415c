"""`python mirror_with_script.py URL DEST`, in the peers' environment: the first copy that anyone would write."""

import os
import sqlite3
import sys
from operator import itemgetter

import requests


def pages(url):
    session, params = requests.Session(), {"updated_after": 0, "limit": 10_000}
    session.headers["X-API-Key"] = os.environ["GAPLESS_API_KEY"]
    session.headers["Accept-Encoding"] = "identity"  # on loopback, to wait for gzip would only slow it
    while True:
        response = session.get(f"{url}/flights", params=params)
        response.raise_for_status()
        page = response.json()
        yield page["data"]
        if not page["has_more"]:
            return
        params["starting_after"] = page["next_cursor"]


def mirror(url, dest):
    with sqlite3.connect(dest) as db:  # one transaction
        for rows in pages(url):
            columns = [name for name in rows[0] if name not in ("id", "deleted", "updated_at")]
            db.execute(f"CREATE TABLE IF NOT EXISTS flights (id INTEGER PRIMARY KEY, {', '.join(columns)})")
            live = (row for row in rows if not row["deleted"])
            db.executemany(
                f"REPLACE INTO flights VALUES (?{', ?' * len(columns)})", map(itemgetter("id", *columns), live)
            )


if __name__ == "__main__":
    mirror(*sys.argv[1:])
