"""Compressed bodies read as loose ones do, take less room, and leave nothing behind."""

import json
import random

import pytest

from gapless.clock import SECOND
from gapless.errors import GaplessError
from gapless.store.chunks import LARGEST, SLOTS
from gapless.store.model import Frame, Selection
from support.versions import END, chunk_texts, fill, on_chunks, stored, version

pytestmark = pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)

FRAMES = Frame(), Frame(closing=(b',"live":', b',"dead":')), Frame(b'{"o":1,', (b',"live":', b',"dead":'))


def framed(frame, stamp, deleted, body):
    closing = b"%s%d}" % (frame.closing[deleted], stamp // SECOND) if frame.closing else b"}"
    return (frame.opening or b"{") + body[1:-1] + closing


@pytest.mark.parametrize("seed", range(2))
def test_any_history_of_writes_reads_back_byte_for_byte(store, seed):
    dice, model, last = random.Random(seed), {}, 0

    def new_body():
        value = dice.choices([b"1", b'"\\n}"', b"[1,\r\n {}\n]", b'"%s"' % (b"x" * LARGEST)], [90, 5, 5, 0.3])[0]
        return b'{"n":%d,"v":%s}' % (dice.randrange(10**6), value)

    for _ in range(14):
        with store.write("birds", 5) as writer:
            first, deaths = last + dice.choice([1, SECOND - 100]), dice.choice([0, 0, 0.2])
            owners = dice.choice([[None], [b"ann", b"bob", None]])
            new = [
                version(stamp, dice.randbytes(8), owner=dice.choice(owners), deleted=dice.random() < deaths, body=body)
                for stamp, body in enumerate((new_body() for _ in range(dice.choice([3, 20, 300]))), first)
            ]
            writer.append(new)
            model |= {row[0]: list(row) for row in new}
            last = new[-1][0]
            if dice.random() < 0.3:
                writer.pack(writer.stamps(dice.randrange(last), last, 5000))
            if dice.random() < 0.3:
                writer.rewrite(changes := [(stamp, new_body()) for stamp in dice.sample([*model], 3)])
                for stamp, body in changes:
                    model[stamp][5] = body
            if dice.random() < 0.3:
                writer.forget(gone := dice.sample([*model], len(model) // 3))
                model = {stamp: row for stamp, row in model.items() if stamp not in gone}
            assert sorted(map(list, writer.fetch([*model]))) == [*model.values()]
            assert writer.sizes([*model]) == {stamp: len(row[5]) for stamp, row in model.items()}

        frame, after, limit = dice.choice(FRAMES), dice.choice([0, first + 9]), dice.choice([70, 5000])
        changed = [row for row in model.values() if row[0] > after]
        live = sorted((row for row in model.values() if not row[3]), key=lambda row: row[1])
        with store.read("birds") as view:
            feed = view.by_stamp(Selection(), frame, after=after, at=END, limit=limit, tombstones=True)
            listed = view.by_key(Selection(), frame, after=b"", limit=limit)
        for page, rows in ((feed, changed), (listed, live)):
            assert page.rows == b",".join(framed(frame, row[0], row[3], row[5]) for row in rows[:limit])


def test_rows_that_came_one_by_one_are_packed_later_with_their_facets_and_history(store, location):
    for stamp in range(1, 41):
        fill(store, [version(stamp, None, b"odd" if stamp % 2 else None, owner=b"ann")])
    assert chunk_texts(location) == []

    with store.write("birds", 5) as writer:
        writer.replace([3], 50)
        writer.pack([*range(1, 41)])

    assert len(chunk_texts(location)) == 1
    assert stored(store, owner=b"ann", equal={0: b"odd"}, at=49) == list(range(1, 41, 2))
    assert 3 not in stored(store, at=50)


def test_a_body_leaves_its_chunk_with_its_version_and_an_empty_chunk_goes(store, location):
    fill(store, [version(n) for n in range(1, 2 * SLOTS + 1)])

    with store.write("birds", 5) as writer:
        writer.replace([*range(1, SLOTS + 1), 100], 500)
        writer.prune(500, 0, 1000)
        writer.rewrite([(101, b'{"n":0}')])

    [text] = chunk_texts(location)
    left = [json.loads(line + b"}")["n"] for line in text.split()]
    assert left == [*range(SLOTS + 1, 100), 0, *range(102, 2 * SLOTS + 1)]

    with store.write("birds", 5) as writer:
        writer.clear()
    assert chunk_texts(location) == []


@pytest.mark.parametrize("change", ["DELETE FROM {}", "UPDATE {} SET data = substr(data, 1, length(data) - 2)"])
def test_a_damaged_chunk_is_reported_and_never_served(store, location, change):
    fill(store, [version(n) for n in range(1, SLOTS + 1)])
    on_chunks(location, f"{change} RETURNING 1")

    with pytest.raises(GaplessError, match="damaged"):
        stored(store)
