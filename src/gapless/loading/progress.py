"""The progress bar."""

import sys
from typing import Self

from gapless.text import printable


class Bar:
    """Draws on stderr if that is a terminal, and leaves nothing behind."""

    def __init__(self, wanted: bool) -> None:
        self._display = None
        self._step = ""
        if wanted and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

            step = TextColumn("{task.description}", markup=False)  # it holds a table's name
            columns = (step, BarColumn(), "{task.completed:,} rows", TimeElapsedColumn())
            self._display = Progress(*columns, console=Console(stderr=True), transient=True)

    def __enter__(self) -> Self:
        if self._display is not None:
            self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._display is not None:
            self._display.stop()

    def show(self, step: str, rows: int, total: int | None = None) -> None:
        if self._display is None:
            return
        if step != self._step:
            self._step = step
            for task in self._display.task_ids:
                self._display.remove_task(task)
            self._display.add_task(printable(step), total=total)
        self._display.update(self._display.task_ids[0], completed=rows)
