from contextlib import closing

import pytest
from msgspec.structs import replace

from gapless.api.styles.prefetch import Prefetcher, Wanted
from gapless.store import open_store
from gapless.store.model import Frame, Selection
from support.site import eventually
from support.versions import END, fill, numbers, version

FIRST = Wanted("birds", Selection(), Frame(), after=0, at=END, limit=2, tombstones=True)
SECOND = replace(FIRST, after=2)


@pytest.fixture
def store(tmp_path):
    bodies = {n: b'{"n":%d,"secret":"%s"}' % (n, b"x" * 300_000) for n in range(1, 7)}
    with closing(open_store(str(tmp_path / "store"))) as store:
        fill(store, [version(n, body=body, owner=b"ann" if n % 2 else b"bob") for n, body in bodies.items()])
        yield store


@pytest.fixture
def read(store):
    """Reads a page, after the first has been read and the second is waiting."""

    def read(wanted):
        with store.read("birds") as view:
            return ahead.page(view, wanted)

    def second_is_waiting():
        assert [coming.done() for coming in ahead._coming.values()] == [True]

    with closing(Prefetcher(store)) as ahead:
        read(FIRST)
        eventually(second_is_waiting)
        yield read


def test_a_page_read_ahead_answers_only_the_same_question(read):
    assert numbers(read(replace(SECOND, selection=Selection(owner=b"ann")))) == [3, 5]
    assert numbers(read(replace(SECOND, limit=1))) == [3]
    assert numbers(read(SECOND)) == [3, 4]


def test_a_page_read_ahead_is_dropped_when_the_table_changes(store, read):
    with store.write("birds", 5) as writer:
        writer.rewrite([(n, b'{"n":%d}' % n) for n in range(1, 7)])
        writer.save(replace(writer.state, horizon=7))

    assert read(SECOND).rows == b'{"n":3},{"n":4}'
