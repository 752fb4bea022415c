"""The rows of a long MySQL result, which must keep flowing even when their reader is slow."""

import os
import pickle
from collections.abc import Iterator
from operator import length_hint
from tempfile import SpooledTemporaryFile
from typing import Any

import pymysql

Row = tuple[Any, ...]

_CHUNK_BYTES = 2**16
# The server sees no progress until a good part of the sockets' buffers is free, and those hold a few megabytes.
_PROGRESS_BYTES = 2**22


class StreamedRows:
    """Gives them in chunks. Those that `read_ahead` takes from the server wait in a file. It is not thread-safe."""

    def __init__(self, arriving: Iterator[Row]) -> None:
        self._arriving = arriving
        self._progress = 0  # bytes received since `read_ahead` was last done
        self._failure: pymysql.Error | None = None
        self._waiting = SpooledTemporaryFile(_PROGRESS_BYTES)  # noqa: SIM115
        self._taken = self._written = 0  # places in that file

    def take(self) -> list[Row]:
        """The next rows, or none at the end."""
        if self._taken < self._written:
            self._waiting.seek(self._taken)
            rows: list[Row] = pickle.load(self._waiting)
            self._taken = self._waiting.tell()
            return rows
        if self._failure:
            raise self._failure
        return self._receive()

    def read_ahead(self) -> None:
        """Make up what the reader has fallen short of since the last call, so that the server sees progress."""
        try:
            while self._progress < _PROGRESS_BYTES and not self._failure and (rows := self._receive()):
                self._waiting.seek(0, os.SEEK_END)
                pickle.dump(rows, self._waiting)
                self._written = self._waiting.tell()
        except pymysql.Error as error:
            self._failure = error
        except OSError as error:
            self._failure = pymysql.OperationalError(0, f"cannot keep its rows in a temporary file: {error.strerror}")
        self._progress = 0

    def _receive(self) -> list[Row]:
        rows, size = [], 0
        for row in self._arriving:
            rows.append(row)
            size += sum(map(length_hint, row)) + 8  # a number counts as nothing, so each row counts for a little
            if size >= _CHUNK_BYTES:
                break
        self._progress += size
        return rows

    def close(self) -> None:
        self._waiting.close()
