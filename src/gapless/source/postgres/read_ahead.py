"""Lets PostgreSQL make the next batch of a long read while the last one goes into the store."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from itertools import islice

from gapless.source.interface import Batch

_Coming = Future[Batch | None]


def read_ahead(batches: Iterator[Batch], release: ExitStack) -> Iterator[Batch]:
    """Nothing else may use the connection until the batches have ended, or `release` has been closed."""

    def fetch(coming: _Coming) -> None:
        try:
            coming.set_result(next(batches, None))
        except Exception as error:
            coming.set_exception(error)

    yield from islice(batches, 1)  # most reads have no more, and need no thread
    if not (batch := next(batches, None)):
        return
    release.callback(lambda: thread.join())
    while batch:
        coming = _Coming()
        thread = threading.Thread(target=fetch, args=[coming], name="gapless read ahead", daemon=True)
        thread.start()
        yield batch
        batch = coming.result()
