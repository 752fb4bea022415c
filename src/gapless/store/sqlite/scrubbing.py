"""Rids a file of the store, and its log, of every byte that is no longer in use."""

import time

import apsw

from gapless.db.sqlite import File
from gapless.errors import TryAgainError


def scrub(file: File, wait: float) -> None:
    # secure_delete zeroes what is deleted, but not the copies that SQLite left behind when it moved a row to another
    # page. Only writing the whole file again removes those. The log then holds old pages until it is emptied.
    deadline = time.monotonic() + wait
    with file.connection() as db:
        for step in (lambda: db.execute("VACUUM"), lambda: db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)):
            while True:
                try:
                    step()
                    break
                except apsw.BusyError:
                    if time.monotonic() > deadline:
                        raise TryAgainError(
                            f"Another process keeps {file.what} busy, so erased bytes may remain in it.",
                            hint="Run `gapless erase` again.",
                        ) from None
                    time.sleep(0.05)
