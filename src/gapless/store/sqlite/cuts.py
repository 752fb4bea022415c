"""The SQLite store's cuts. They have a file of their own, whose write lock is the lock on rounds."""

import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import apsw
import msgspec

from gapless.db.sqlite import File, transaction
from gapless.store.interface import RoundRunningError
from gapless.store.model import Cut
from gapless.store.sqlite.files import WAIT

_decode = msgspec.json.Decoder(Cut).decode


class SqliteCuts:
    def __init__(self, file: File) -> None:
        self._file = file

    def after(self, number: int) -> list[Cut]:
        with self._file.connection() as db:
            return _after(db, number)

    @contextmanager
    def lock(self, wait: float, *, after: int) -> Iterator["SqliteCutWriter"]:
        deadline = time.monotonic() + wait

        def try_again(_: int) -> bool:
            # SQLite's own pauses grow to 100 ms, in which a busy worker would take the lock again and again.
            time.sleep(0.001)
            return time.monotonic() < deadline

        with self._file.connection() as db, ExitStack() as stack:
            db.set_busy_handler(try_again)
            try:
                stack.enter_context(transaction(db, write=True))
            except apsw.BusyError:
                raise RoundRunningError from None
            finally:
                db.set_busy_timeout(int(WAIT * 1000))
            yield SqliteCutWriter(db, after)

    def close(self) -> None:
        self._file.close()


class SqliteCutWriter:
    lineage = ""

    def __init__(self, db: apsw.Connection, after: int) -> None:
        self._db = db
        self.newer = _after(db, after)

    def add(self, cut: Cut, keep: Collection[int]) -> None:
        kept = msgspec.json.encode([*keep]).decode()
        self._db.execute("DELETE FROM cuts WHERE number NOT IN (SELECT value FROM json_each(?))", (kept,))
        self._db.execute("INSERT INTO cuts VALUES (?, ?)", (cut.number, msgspec.json.encode(cut)))


def _after(db: apsw.Connection, number: int) -> list[Cut]:
    return [_decode(cut) for (cut,) in db.execute("SELECT cut FROM cuts WHERE number > ? ORDER BY number", (number,))]
