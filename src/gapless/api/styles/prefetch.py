"""Reads a run's next large page while the client is still receiving this one."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from gapless.errors import GaplessError
from gapless.store.interface import Store, View
from gapless.store.model import Frame, Page, Selection, State

_WORTHWHILE = range(2**19, 2**23)  # bytes in a page: a smaller one is quick anyway, and a larger one dear to hold
_HELD = 4  # pages, some of which nobody will come for


class Wanted(Struct, frozen=True):
    """A table, and the arguments of `View.by_stamp`."""

    table: str
    selection: Selection
    frame: Frame
    after: int
    at: int
    limit: int
    tombstones: bool

    def read(self, view: View) -> Page:
        return view.by_stamp(
            self.selection, self.frame, after=self.after, at=self.at, limit=self.limit, tombstones=self.tombstones
        )


class Prefetcher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._threads = ThreadPoolExecutor(2, "gapless ahead")
        self._lock = threading.Lock()
        self._coming: dict[str, Future[tuple[State, Page]]] = {}

    def page(self, view: View, wanted: Wanted) -> Page:
        """What the view would give. A page read ahead is used only if the table's state is still the same."""
        page = self._take(wanted, view.state) or wanted.read(view)
        if page.more and len(page.rows) in _WORTHWHILE:
            following = replace(wanted, after=page.last_stamp)
            with self._lock:
                if repr(following) not in self._coming:
                    self._coming[repr(following)] = self._threads.submit(self._read, following)
                if len(self._coming) > _HELD:
                    self._coming.pop(next(iter(self._coming))).cancel()
        return page

    def _take(self, wanted: Wanted, state: State) -> Page | None:
        with self._lock:
            coming = self._coming.pop(repr(wanted), None) if self._coming else None
        if coming and not coming.cancel():  # one that has not begun would be no faster than reading it here
            with suppress(GaplessError):
                then, page = coming.result()
                return page if then == state else None
        return None

    def _read(self, wanted: Wanted) -> tuple[State, Page]:
        with self._store.read(wanted.table) as view:
            return view.state, wanted.read(view)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
