"""The application's SQLite file can be copied and restored as if Gapless were not there."""

import os
import shutil
import threading
from contextlib import closing, contextmanager

import pytest

from gapless.errors import TryAgainError
from support.database import Database
from support.rig import only
from support.site import eventually

BIRDS = "SELECT id FROM birds ORDER BY id"


@pytest.fixture
def server(sqlite_site):
    site = sqlite_site
    site.source.execute("CREATE TABLE birds (id integer PRIMARY KEY, name text)", "INSERT INTO birds (id) VALUES (1)")
    site.configure("[tables.birds.watermark]").start()
    site.raw = site.key("--type", "raw")
    return site


def served(site):
    answer = site.get("/birds", site.raw)
    assert answer.status_code == 200
    return [(row["id"],) for row in answer.json()["data"]]


def copied(site, name="copy.db"):
    """By another process, since this one would lose its locks on the file."""
    assert os.spawnlp(os.P_WAIT, "cp", "cp", site.source.url, site.folder / name) == 0
    return Database(site.folder / name)


@contextmanager
def client_waiting(site):
    def follow():
        table = {}
        while not done.is_set():
            body = {"tables": {"birds": table}, "wait": 1}
            answer = site.http.post("/_gapless/sync", json=body, headers={"X-API-Key": site.raw})
            if answer.status_code == 200:
                table = {"checkpoint": answer.json()["checkpoints"]["birds"]}
                answers.append(answer)

    done, answers = threading.Event(), []
    (thread := threading.Thread(target=follow)).start()
    try:
        until(lambda: answers)
        yield
    finally:
        done.set()
        thread.join()


def until(holds):
    def check():
        assert holds()

    eventually(check, seconds=20)


def test_a_plain_copy_is_whole_soon_after_the_last_write_and_the_switch_to_wal_is_logged(server):
    with closing(server.source.connect()) as still_open:
        still_open.execute("INSERT INTO birds (id) VALUES (2)")
        until(lambda: copied(server).query(BIRDS) == [(1,), (2,)])
    server.source.execute("DELETE FROM birds WHERE id = 1")
    assert served(server) == [(2,)]

    until(lambda: not os.path.exists(f"{server.source.url}-wal"))
    assert copied(server).query(BIRDS) == [(2,)]
    assert server.log.read_text().count("from journal mode DELETE to WAL") == 1


@pytest.mark.parametrize("restore", [shutil.copy, shutil.move])
def test_a_backup_that_is_put_over_the_file_stands(server, restore):
    def write_and_restore(backup_is_larger):
        padding = "UPDATE birds SET name = hex(zeroblob({}))"
        server.source.execute(padding.format(100_000 * backup_is_larger), f"VACUUM INTO '{backup}'")
        server.source.execute(padding.format(100_000 * (not backup_is_larger)), "INSERT INTO birds (id) VALUES (2)")
        assert served(server) == [(1,), (2,)]
        until(lambda: not os.path.exists(f"{server.source.url}-wal"))
        restore(backup, server.source.url)

        until(lambda: served(server) == [(1,)])
        assert server.source.query(BIRDS) == [(1,)] and server.source.query("PRAGMA integrity_check") == [("ok",)]
        backup.unlink(missing_ok=True)

    backup = server.folder / "backup.db"
    write_and_restore(backup_is_larger=False)
    with client_waiting(server):
        write_and_restore(backup_is_larger=True)
    assert "worker" not in server.log.read_text().lower()


@only("sqlite")
def test_a_file_that_is_replaced_during_a_read_is_opened_only_after_it_and_gets_none_of_the_old_log(source, birds):
    site, backup = birds.sequencer.site, birds.site.folder / "backup.db"
    source.execute(f"VACUUM INTO '{backup}'")
    with closing(site.source.snapshot(site.store.id)):
        source.execute("DELETE FROM birds")
        backup.replace(source.url)
        with pytest.raises(TryAgainError, match="replaced"):
            birds.sync()

    assert not birds.sync()
    assert source.query(BIRDS) == [(1,), (2,), (3,)]
