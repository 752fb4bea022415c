"""The one loop over a feed's pages: where it starts, what it may say, and what happens when it must start again."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.mirroring.feeds import Expired, Page, Restart
from gapless.mirroring.held import Held
from gapless.mirroring.http import Http, Refusal
from gapless.mirroring.incoming import Incoming

MOST_EMPTY_PAGES = 1000
_MOST_RESTARTS = 4

Pages = Mapping[str, Page]  # what one answer says of each table, by its name in the destination


class StaleTables(Exception):
    """The server says that these tables are behind their source."""

    def __init__(self, names: set[str], *, lasting: bool = False) -> None:
        self.names = names
        self.lasting = lasting  # it has been asked more than once already


class Bookmark(Struct, frozen=True):
    """The middle of a first copy, for another process to go on from."""

    checkpoint: Any
    received: int


class Run:
    """The pages of the tables that share a feed, from their checkpoints or from a bookmark, to the end.

    The caller passes each page to its table before it asks for the next.
    """

    def __init__(
        self,
        http: Http,
        tables: Mapping[str, Incoming],
        names: Sequence[str],
        begin: Callable[[], None],
        bookmark: Bookmark | None = None,
    ) -> None:
        self.names = names
        self._http, self._tables, self._begin, self._bookmark = http, tables, begin, bookmark
        self._feed = tables[names[0]].copy.offer.feed
        self.received = bookmark.received if bookmark else 0
        self.total: int | None = None
        self.whole = set(names if bookmark else ())  # the tables of which it brings every row

    def pages(self, *, accept_stale: bool = False) -> Iterator[Pages]:
        return self._resumed(self._bookmark) if self._bookmark else self._from_checkpoints(accept_stale)

    def ask(self, checkpoints: Mapping[str, Any]) -> Iterator[Pages]:
        """The feed's pages, once they are known to be well formed. This changes nothing."""
        names = {self._tables[name].copy.offer.name_in_feed: name for name in self.names}
        held = {own: Held(_as_json(checkpoints[n]), self._tables[n].copy, self._begin) for own, n in names.items()}
        empty_pages = 0
        for given in self._feed.pages(self._http, held):
            pages = {names[own]: _checked(page) for own, page in given.items()}
            empty_pages = 0 if any(page.rows or page.deleted for page in pages.values()) else empty_pages + 1
            if empty_pages > MOST_EMPTY_PAGES:
                raise GaplessError(f"The server sent more than {MOST_EMPTY_PAGES:,} empty pages in a row.")
            yield pages

    def _resumed(self, bookmark: Bookmark) -> Iterator[Pages]:
        with suppress(Refusal, Restart):  # the cursor may be days old, so no refusal of it is a reason to fail
            for pages in self.ask(dict.fromkeys(self.names, bookmark.checkpoint)):
                self._count(pages)
                yield pages
            return
        self._start_over()

    def _from_checkpoints(self, accept_stale: bool) -> Iterator[Pages]:
        expired = False
        for _ in range(_MOST_RESTARTS + 1):
            try:
                yield from self._attempt(expired, accept_stale)
                return
            except Restart as restart:
                expired, reason = expired or isinstance(restart, Expired), str(restart)
                self._start_over()
        raise TryAgainError(f"The run had to start again {_MOST_RESTARTS + 1} times. {reason}".strip())

    def _attempt(self, expired: bool, accept_stale: bool) -> Iterator[Pages]:
        checkpoints = {name: None if expired else self._tables[name].checkpoint for name in self.names}
        for name in self.names:
            self._tables[name].receiving = True
            if checkpoints[name] is None:
                self._begin_whole_read(name)
        exact_at: dict[str, float | None] = dict.fromkeys(self.names, time.time() if self._feed.ends_exact else None)
        stale, with_rows = set[str](), set[str]()
        for number, pages in enumerate(self.ask(checkpoints)):
            # If the first page is fresh, the run has every write that was committed before it began.
            if number == 0 and (stale := {name for name, page in pages.items() if page.stale}) and not accept_stale:
                raise StaleTables(stale)
            for name, page in pages.items():
                if page.whole and name not in self.whole:
                    if name in with_rows:
                        raise GaplessError("The feed began a read of every row in the middle of a run.")
                    self._begin_whole_read(name)
                if page.rows or page.deleted:
                    with_rows.add(name)
                    if not (self._tables[name].shape.key or (name in self.whole and not page.deleted)):
                        raise ConfigError("With no key, a feed can give no checkpoint and name no deleted rows.")
                exact_at[name] = page.exact_at or exact_at[name]
            self._count(pages)
            yield pages
        for name in self.names:
            self._tables[name].exact_at = None if name in stale else exact_at[name]

    def _begin_whole_read(self, name: str) -> None:
        self.whole.add(name)
        self._tables[name].begin_whole_read()

    def _start_over(self) -> None:
        self._http.in_hand.clear()
        self.received, self.total, self.whole = 0, None, set()
        for name in self.names:
            self._tables[name].start_over()

    def _count(self, pages: Pages) -> None:
        for page in pages.values():
            self.received += len(page.rows) + len(page.deleted)
            self.total = self.total or page.total or None


def _checked(page: object) -> Page:
    if not isinstance(page, Page):
        raise ConfigError(f"The feed gave a {type(page).__name__}.", hint="It must yield gapless.Page objects.")
    if isinstance(page.rows, Mapping | str | bytes) or isinstance(page.deleted, Mapping | str | bytes):
        raise ConfigError("A page's `rows` and `deleted` must be lists.")
    rows, deleted = list(page.rows), list(page.deleted)
    return replace(page, rows=rows, deleted=deleted, checkpoint=_as_json(page.checkpoint))


def _as_json(checkpoint: Any) -> Any:
    """A copy that is just what a later run will read back, and that the feed cannot change under us."""
    try:
        return checkpoint and msgspec.json.decode(msgspec.json.encode(checkpoint))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"A checkpoint must be a JSON value: {error}.") from None
