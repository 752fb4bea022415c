"""A copy in a SQLite file that the calling process has open too. `gapless.sqlite_process` says why that needs a child.

Only the statements run there. The feeds stay here, since they may be the caller's own functions.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from gapless.db import sqlite
from gapless.errors import GaplessError
from gapless.mirroring.destinations.sqlite import SQLite
from gapless.sqlite_process import Child


def _in_child(method: str) -> Any:
    return lambda self, *arguments: self._call(method, *arguments)


class SQLiteInChild(SQLite):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._child: Child | None = None

    def _call(self, method: str, *arguments: Any) -> Any:
        self._child = self._child or Child()
        return self._child.call(_call_in_child, self.label, method, *arguments)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with sqlite.translating(self.label):
            self._call("begin")
            try:
                yield
            except BaseException:
                with suppress(GaplessError):
                    self._call("roll_back")
                raise
            self._call("commit")

    query, change = _in_child("query"), _in_child("change")
    insert, replace, remove = _in_child("insert"), _in_child("replace"), _in_child("remove")

    def close(self) -> None:
        if self._child:
            with suppress(GaplessError):
                self._call("close")
            self._child.close()
            self._child = None


class _Opened(SQLite):
    def begin(self) -> None:
        self._transaction = ExitStack()
        self._transaction.enter_context(self.transaction())

    def commit(self) -> None:
        self._transaction.close()

    def roll_back(self) -> None:
        with suppress(InterruptedError), self._transaction:
            raise InterruptedError


_opened = cache(_Opened)


def _call_in_child(path: str, method: str, *arguments: Any) -> Any:
    return getattr(_opened(path), method)(*arguments)
