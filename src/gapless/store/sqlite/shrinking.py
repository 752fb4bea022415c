"""Gives the space that a table's file no longer uses back to the disk."""

import logging
import shutil
import threading
from contextlib import suppress

import apsw

from gapless.db.sqlite import File
from gapless.errors import GaplessError
from gapless.store.sqlite.damage import size_of
from gapless.store.sqlite.files import PAGE_SIZE, waiting

log = logging.getLogger("gapless")

_INCREMENTAL = 2  # a value of PRAGMA auto_vacuum
_STEP = 1024  # pages given back in one transaction
_SPARE = 2**18  # bytes. So much may lie unused in any file, or an eighth of a large one: new rows will soon fill it.


class Shrinker:
    def __init__(self) -> None:
        self._rewritten: set[File] = set()
        self._rewriting = threading.Lock()

    def shrink(self, file: File) -> bool:
        """Do a little, without waiting for any lock. Returns whether there is more to do."""
        with file.connection() as db, waiting(db, 0), suppress(apsw.BusyError):
            size, free = (PAGE_SIZE * db.pragma(pages) for pages in ("page_count", "freelist_count"))
            spare = max(_SPARE, (size - free) // 8)
            if free > spare and db.pragma("auto_vacuum") == _INCREMENTAL:
                db.execute(f"PRAGMA incremental_vacuum({_STEP})").fetchall()
                return True
            if free > max(spare, size // 2):
                self._start_rewriting(file, size - free)
            elif size_of(file.path) - size + size_of(f"{file.path}-wal") > spare:
                db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
        return False

    def _start_rewriting(self, file: File, used: int) -> None:
        """A file that release 0.1 made cannot shrink until it has been written anew, which may take long."""
        has_room = shutil.disk_usage(file.path.parent).free > 3 * used  # for a copy, the log, and passes meanwhile
        if has_room and file not in self._rewritten and self._rewriting.acquire(blocking=False):
            self._rewritten.add(file)  # if it fails, trying again and again could keep the disk full
            threading.Thread(target=self._rewrite, args=[file], name="gapless vacuum", daemon=True).start()

    def _rewrite(self, file: File) -> None:
        try:
            with file.connection() as db:
                db.pragma("auto_vacuum", _INCREMENTAL)
                db.execute("VACUUM")
                with suppress(apsw.BusyError):
                    db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
            log.info("Shrank %s to %.1f MB.", file.what, size_of(file.path) / 1e6)
        except GaplessError as error:
            log.warning("Could not shrink %s, and will try again after a restart. %s", file.what, error)
        finally:
            self._rewriting.release()
