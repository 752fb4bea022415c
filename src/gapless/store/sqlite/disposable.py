"""The files of rate counts and of cuts. No row or checkpoint depends on them, so a damaged one is begun again."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import apsw

from gapless.db.sqlite import DamagedFileError, File, transaction, translate
from gapless.errors import TryAgainError
from gapless.store.sqlite.damage import remove
from gapless.store.sqlite.files import StoreFile

log = logging.getLogger("gapless")


class DisposableFile(StoreFile):
    def __init__(self, path: Path, kind: str, catalog: File) -> None:
        super().__init__(path, kind, durable=False)
        self._catalog = catalog

    @contextmanager
    def connection(self) -> Iterator[apsw.Connection]:
        inode = self.inode()
        try:
            with super().connection() as db:
                yield db
        except DamagedFileError as error:
            self._remove(inode)
            raise TryAgainError(error.message, hint="It has been replaced by an empty one.") from error

    def _remove(self, inode: int) -> None:
        # The catalog's lock lets one worker at a time do this, so that none removes another's new file.
        with self._catalog.connection() as db, transaction(db, write=True):
            if self.inode() == inode:
                log.warning("The store's file %s is damaged. An empty one takes its place.", self.path)
                try:
                    remove(self.path)
                except OSError as error:
                    raise translate(error, self.what) from error
