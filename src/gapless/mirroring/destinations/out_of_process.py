"""A copy in a SQLite file that the calling process has open too. `gapless.sqlite_process` says why that needs a child.

Only the statements run there. The feeds stay here, since they may be the caller's own functions.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from gapless.db import sqlite
from gapless.errors import GaplessError
from gapless.mirroring.columns import CopyColumn, Shape
from gapless.mirroring.destinations.sqlite import SQLite
from gapless.mirroring.grid import Grid
from gapless.sqlite_process import Child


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

    def query(self, sql: str, *params: Any) -> list[tuple[Any, ...]]:
        return list(self._call("query", sql, *params))

    def change(self, sql: str) -> int:
        return int(self._call("change", sql))

    def insert(self, table: str, shape: Shape, values: Sequence[list[Any]]) -> None:
        self._call("insert", table, shape, values)

    def replace(self, table: str, shape: Shape, rows: Grid) -> None:
        self._call("replace", table, shape, rows)

    def remove(self, table: str, key: Sequence[CopyColumn], values: Sequence[list[Any]]) -> None:
        self._call("remove", table, key, values)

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
