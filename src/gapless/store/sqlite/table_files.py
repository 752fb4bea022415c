"""The file of each table: made at its first write, kept open while it is in use, and replaced if it is damaged."""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import apsw
import msgspec

from gapless.clock import Clock
from gapless.db.sqlite import DamagedFileError, File, transaction, translate
from gapless.errors import GaplessError, TryAgainError
from gapless.store.interface import Notes, PassRunningError
from gapless.store.model import State
from gapless.store.sqlite.damage import check_length, is_damaged, remove, size_of
from gapless.store.sqlite.files import PAGE_SIZE, StoreFile, checked_format, make_private, migrate, waiting
from gapless.store.sqlite.page_cache import PageCache
from gapless.store.sqlite.scrubbing import scrub
from gapless.store.sqlite.shrinking import Shrinker
from gapless.store.sqlite.view import SqliteView
from gapless.store.sqlite.writer import SqliteWriter

log = logging.getLogger("gapless")

# Idle connections, over all tables. Each holds up to three descriptors, and a common limit for a process is 1,024.
MOST_IDLE = 64

_LOST = "Its file in the store was damaged or missing. A running server reads it in again, and its clients start again."
_COLUMNS = "columns"  # the kind of note

_Opened = TypeVar("_Opened")


class TableFiles:
    def __init__(self, folder: Path, catalog: File, notes: Notes, clock: Clock) -> None:
        self._folder = folder
        self._catalog = catalog
        self._notes = notes
        self._noted: dict[str, list[str]] = {}
        self._clock = clock
        self._files: dict[str, File] = {}
        self._idle: dict[File, int] = {}  # how many connections each open file has, the least recently used first
        self._guard = threading.Lock()
        self._checking = threading.Lock()
        self._shrinker = Shrinker()

    def read(self, table: str) -> AbstractContextManager[SqliteView]:
        if not size_of((file := self._file(table)).path):
            if not file.inode() and not self._last_change(table):
                return _never_written()
            self._replace_if_damaged(table)
        return self._transaction(table, _begin_read)

    @contextmanager
    def write(self, table: str, wait: float) -> Iterator[SqliteWriter]:
        if not size_of(self._file(table).path):
            self._replace_if_damaged(table)
        with self._transaction(table, partial(_begin_write, table=table, wait=wait)) as writer:
            yield writer
        self._note_columns(table, writer.state)

    def _note_columns(self, table: str, state: State) -> None:
        """A table's fixed columns must outlive its file, or reading it in again would publish the later ones."""
        if state.spec and state.spec.known is not None and state.spec.known != self._noted.get(table):
            with suppress(GaplessError):  # the next write tries again
                self._notes.put(_COLUMNS, {table: msgspec.json.encode(state.spec.known)})
                self._noted[table] = state.spec.known

    def _noted_columns(self, table: str) -> list[str] | None:
        note = self._notes.get(_COLUMNS, [table]).get(table)
        return msgspec.json.decode(note, type=list[str]) if note else None

    def scrub(self, table: str, wait: float) -> None:
        if (file := self._file(table)).inode():
            scrub(file, wait)

    def shrink(self, table: str) -> bool:
        file = self._file(table)
        try:
            return bool(file.inode()) and self._shrinker.shrink(file)
        finally:
            self._close_least_used(file)

    def _file(self, table: str) -> File:
        if table not in self._files:
            readable = re.sub(r"[^a-z0-9]+", "_", table.lower())[:40]
            path = self._folder / f"table-{readable}-{hashlib.sha256(table.encode()).hexdigest()[:12]}.db"
            self._files.setdefault(table, StoreFile(path, "table", create=False))
        return self._files[table]

    @contextmanager
    def _transaction(self, table: str, begin: Callable[[File], AbstractContextManager[_Opened]]) -> Iterator[_Opened]:
        file = self._file(table)
        with ExitStack() as stack:
            stack.callback(self._close_least_used, file)
            stack.enter_context(self._replacing_on_damage(table))
            try:
                opened = stack.enter_context(begin(file))
            except DamagedFileError:  # the caller has seen nothing yet, so it can go on with the new file
                self._replace_if_damaged(table)
                opened = stack.enter_context(begin(file))
            yield opened

    @contextmanager
    def _replacing_on_damage(self, table: str) -> Iterator[None]:
        try:
            yield
        except DamagedFileError as error:
            # The error may be about another database, which the caller used within this transaction.
            if error.what == self._file(table).what and self._replace_if_damaged(table):
                raise TryAgainError(f"Table {table!r}: {_LOST}") from error
            raise

    def _close_least_used(self, used: File) -> None:
        unwanted = []
        with self._guard:
            self._idle.pop(used, None)
            self._idle[used] = used.idle
            while sum(self._idle.values()) > MOST_IDLE or len(self._idle) > MOST_IDLE:
                unwanted.append(oldest := next(iter(self._idle)))
                del self._idle[oldest]
        # All of a file's connections go together: SQLite keeps a closed one's descriptor until the last has closed.
        for file in unwanted:
            file.close()

    def _last_change(self, table: str) -> int:
        """The last horizon that the table announced. It is kept in the catalog, so it outlives the table's file."""
        with self._catalog.connection() as db:
            return db.execute("SELECT upto FROM recorded WHERE table_name = ?", (table,)).get or 0

    def _replace_if_damaged(self, table: str) -> bool:
        """Put a new, empty file in the place of one that is damaged or missing. Returns whether it was."""
        file = self._file(table)
        inode = file.inode()
        file.close()
        with self._checking, file.translating():
            if file.inode() != inode:  # another thread has seen to it
                return True
            if not is_damaged(file.path):
                return False
        with closing(_empty_database()) as db:
            if horizon := self._last_change(table):
                # With `born` set, reading it in again counts as an expiry, which refuses every earlier checkpoint.
                columns = self._noted_columns(table)
                state = State(born=1, horizon=horizon, clock=self._clock(), fault=_LOST, lost_columns=columns)
                SqliteWriter(db, PageCache(db)).save(state)
            replaced = self._put_in_place(file, db.serialize("main"), instead_of=inode)
        if replaced and (inode or horizon):
            log.warning("Table %r: %s", table, _LOST)
        return True

    def _put_in_place(self, file: File, image: bytes, instead_of: int) -> bool:
        """A finished image takes one flush to write. Making the same file by SQL takes several."""
        draft = self._folder / "draft"
        # The catalog's lock lets one worker at a time do this, so that none removes another's new file.
        with self._catalog.connection() as db, transaction(db, write=True):
            if file.inode() != instead_of:
                return False
            try:
                with draft.open("wb") as out:
                    make_private(draft)
                    out.write(image[:18] + b"\2\2" + image[20:])  # these two bytes of the header mean WAL mode
                    out.flush()
                    os.fsync(out.fileno())
                remove(file.path)
                draft.rename(file.path)
            except OSError as error:
                raise translate(error, file.what) from error
        return True

    def close(self) -> None:
        for file in list(self._files.values()):
            file.close()


@contextmanager
def _never_written() -> Iterator[SqliteView]:
    with closing(_empty_database()) as db:
        yield SqliteView(db)


@contextmanager
def _begin_read(file: File) -> Iterator[SqliteView]:
    with file.connection() as db, transaction(db):
        _check(db, file)
        if not (view := SqliteView(db)).state.unfinished:
            yield view
            return
        with _never_written() as empty:  # its rows are not served yet, and may lack their indexes
            empty.state = view.state
            yield empty


@contextmanager
def _begin_write(file: File, table: str, wait: float) -> Iterator[SqliteWriter]:
    inode = file.inode()
    with file.connection() as db, ExitStack() as stack:
        cache = stack.enter_context(closing(PageCache(db)))
        try:
            with waiting(db, wait):
                stack.enter_context(transaction(db, write=True))
        except apsw.BusyError:
            raise PassRunningError(table) from None
        _check(db, file)
        yield (writer := SqliteWriter(db, cache))
        writer.finish()
        if file.inode() != inode:
            raise TryAgainError(f"Cannot commit to {file.what}: it was replaced during the pass.")


def _check(db: apsw.Connection, file: File) -> None:
    """A connection stays open for long, and meanwhile its file may have been upgraded or damaged."""
    checked_format(db, "table")
    check_length(db, file.path)


def _empty_database() -> apsw.Connection:
    db = apsw.Connection(":memory:")
    db.deserialize("main", _empty_image())
    return db


@cache
def _empty_image() -> bytes:
    with closing(apsw.Connection(":memory:")) as db:
        db.pragma("page_size", PAGE_SIZE)
        db.pragma("auto_vacuum", "INCREMENTAL")  # so that pruning can give space back
        migrate(db, "table")
        return db.serialize("main")
