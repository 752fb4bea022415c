"""Short ways to put versions in a store and read them back, with no sequencer."""

import json
from contextlib import closing
from pathlib import Path

import apsw
import zstandard

from gapless.store.model import Frame, Selection
from support.database import Database

END = 2**62


def version(stamp, key=None, *facets, owner=None, deleted=False, body=None):
    """By default its key is made from its stamp, and its body is {"n":STAMP}."""
    return (stamp, key or b"k%09d" % stamp, owner, deleted, None, body or b'{"n":%d}' % stamp, *facets)


def fill(store, versions, table="birds"):
    with store.write(table, 5) as writer:
        writer.set_facets(len(versions[0]) - len(version(0)))
        writer.append(versions)
        writer.state.widest = max(len(each[5]) for each in versions)
        writer.save(writer.state)


def numbers(page):
    return [row["n"] for row in json.loads(b"[" + page.rows + b"]")]


def by_stamp(view, *, after=0, at=END, limit=1000, tombstones=True, **selection):
    return view.by_stamp(Selection(**selection), Frame(), after=after, at=at, limit=limit, tombstones=tombstones)


def by_key(view, *, after=b"", limit=1000, **selection):
    return view.by_key(Selection(**selection), Frame(), after=after, limit=limit)


def stored(store, table="birds", **options):
    with store.read(table) as view:
        return numbers(by_stamp(view, **options))


def on_chunks(location, statement):
    """Run a statement in which {} stands for the table of chunks."""
    if str(location).startswith("postgres"):
        return Database(location).query(statement.format("gapless_store.chunks"))
    rows = []
    for file in Path(location).glob("table-*.db"):
        with closing(apsw.Connection(str(file))) as db:  # another copy of SQLite would break the store's locks
            db.set_busy_timeout(10_000)
            rows += db.execute(statement.format("chunks"))
    return rows


def chunks(location):
    """All of a store's chunks, whether or not a version refers to them."""
    return [data for (data,) in on_chunks(location, "SELECT data FROM {}")]


def chunk_texts(location):
    return [zstandard.decompress(chunk) for chunk in chunks(location)]
