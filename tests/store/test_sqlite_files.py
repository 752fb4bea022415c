"""The SQLite store's files: only a few are open at once, and a damaged one gives way to a new one."""

import os
from contextlib import closing
from pathlib import Path

import apsw
import pytest

from gapless.errors import TryAgainError
from gapless.store.sqlite.table_files import MOST_IDLE
from support.versions import fill, stored, version

pytestmark = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


def descriptors():
    return len(os.listdir("/dev/fd"))


def file_of(location, table="birds"):
    [path] = Path(location).glob(f"table-{table}-*.db")
    return path


def announced(store, table="birds", rows=2000):
    fill(store, [version(n, body=b'{"n":%d,"note":"%s"}' % (n, b"x" * 100)) for n in range(1, rows + 1)], table)
    store.syncs.record(table, [b"*"], (0, rows))


def overwrite(path, offset, length):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xa5" * length)


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut in its header": lambda path: os.truncate(path, 50),
    "cut in half": lambda path: os.truncate(path, path.stat().st_size // 2),
    "cut by a byte": lambda path: os.truncate(path, path.stat().st_size - 1),
    "overwritten": lambda path: overwrite(path, 0, path.stat().st_size),
    "removed": Path.unlink,
}


def test_filling_a_table_leaves_it_with_the_schemas_indexes(store, location):
    def indexes(table):
        with closing(apsw.Connection(str(file_of(location, table)))) as db:
            return sorted(db.execute("SELECT sql FROM sqlite_schema WHERE type = 'index'"))

    fill(store, [version(1)], "plain")
    fill(store, [version(1, owner=b"ann")], "owned")

    assert indexes("owned") == indexes("plain")


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="only Linux counts a thread's writes")
def test_rows_that_come_for_many_owners_in_turn_write_each_page_only_a_few_times(store, location):
    def written():
        return int(Path("/proc/thread-self/io").read_text().split()[3])

    def batch(n):
        return [version(stamp, owner=b"%0400d" % (stamp * 7 % 1000)) for stamp in range(1000 * n, 1000 * (n + 1))]

    fill(store, [one for n in range(1, 11) for one in batch(n)])
    before = written()
    with store.write("birds", 5) as writer:
        for n in range(11, 31):
            writer.append(batch(n))
            writer.replace([stamp for stamp, *_ in batch(n - 10)], at=1000 * n)

    assert written() - before < 5 * file_of(location).stat().st_size
    assert stored(store, owner=b"%0400d" % 0) == list(range(21_000, 31_000, 1000))


def test_open_files_do_not_grow_with_the_number_of_tables(store):
    before = descriptors()

    for n in range(1, 3 * MOST_IDLE):
        fill(store, [version(n)], f"t{n}")
    for n in range(1, 3 * MOST_IDLE):
        assert stored(store, f"t{n}") == [n]

    assert descriptors() - before <= 3 * MOST_IDLE + 6


def test_reading_a_table_that_was_never_written_makes_no_file(store, location):
    assert stored(store) == []
    assert not list(Path(location).glob("table-*"))


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_file_gives_way_to_an_empty_one_that_says_why(store, location, opened, damage):
    announced(store)
    announced(store, "trees", rows=1)
    store.close()

    DAMAGE[damage](file_of(location))

    with (store := opened(location)).read("birds") as view:
        assert "damaged" in view.state.fault
        assert view.state.horizon == 2000
    fill(store, [version(2001)])
    assert (stored(store), stored(store, "trees")) == ([2001], [1])


def test_damage_deep_in_a_file_fails_one_read_and_every_worker_then_has_the_new_file(store, location, opened):
    announced(store)
    store.close()
    other = opened(location)
    assert stored(other, limit=1) == [1]

    overwrite(file_of(location), file_of(location).stat().st_size - 4 * 8192, 4 * 8192)

    with pytest.raises(TryAgainError, match="damaged"):
        stored(store, limit=2000)
    fill(other, [version(2001)])
    assert stored(store) == [2001]


def test_pass_cannot_commit_to_a_file_that_was_replaced_under_it(store, location, opened):
    announced(store, rows=1)

    with pytest.raises(TryAgainError, match="replaced"), store.write("birds", 5) as writer:
        writer.append([version(2)])
        file_of(location).unlink()
        fill(opened(location), [version(3)])

    assert stored(store) == [3]


def test_the_files_are_private_in_a_folder_that_is_not(location, opened):
    Path(location).mkdir(0o755)
    store = opened(location)
    announced(store, rows=1)
    store.cuts.after(0)

    def modes():
        return {path.stat().st_mode & 0o777 for path in Path(location).iterdir()}

    assert modes() == {0o600}
    for path in Path(location).iterdir():  # as an earlier release, or a copy from a backup, leaves them
        path.chmod(0o644)
    opened(location)
    assert modes() == {0o600}
