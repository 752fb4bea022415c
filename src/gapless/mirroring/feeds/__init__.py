"""A feed is the one kind of thing that the mirror copies: a function from a checkpoint to pages.

It decides what to ask and what an answer means. The engine does the rest: types, commits, resuming and restarts.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from gapless.errors import ConfigError
from gapless.mirroring.http import Http, Request

if TYPE_CHECKING:
    from gapless.mirroring.held import Held


@dataclass
class Page:
    """Some rows that are new or changed, and the keys of some that are gone. A key of several fields is a list.

    A `checkpoint` is any JSON value but null. It says that a later run may go on from there, if it has every page up
    to this one.
    """

    rows: Sequence[Any] = ()
    deleted: Sequence[Any] = ()
    checkpoint: Any = None
    _: KW_ONLY
    whole: bool = False  # though it had a checkpoint, this run brings every row. Say so before the first row.
    bookmark: Any = None  # like a checkpoint, but good only for going on with an interrupted first copy
    total: int | None = None  # rows in this run, for a progress bar
    stale: bool = False  # on a run's first page: the server says that it is behind its source
    exact_at: float | None = None  # once the run ends, the copy has every change up to this Unix time


class Restart(Exception):
    """Raised by a feed, to drop what the run has not committed and be called again."""


class Expired(Restart):
    """Raised by a feed whose checkpoint is no longer good, to be called again with None."""


class Feed:
    """How to read one table: `read(http, checkpoint)` yields Pages until it has caught up.

    With the checkpoint None it must yield every row, and any row that did not come is then removed. `key` names the
    field or fields that tell rows apart. If rows are `partial`, an absent field keeps its value.
    """

    protocol_fields: tuple[str, ...] = ()  # of a row, which are not its columns
    tombstone_field: str | None = None  # is true in a deleted row
    deletes_last = True  # a key that is in both lists of a page is gone
    digest: str | None = None  # of the settings that choose its rows. Under another, no checkpoint is good.
    ends_exact = True  # a run has every change from before it began. If not, only a page's `exact_at` counts.

    def __init__(
        self, read: Callable[[Http, Any], Iterable[Page]], key: str | Sequence[str] = "id", *, partial: bool = False
    ) -> None:
        self.read, self.partial = read, partial
        self.key = (key,) if isinstance(key, str) else tuple(key or ())
        if not all(isinstance(field, str) for field in self.key) or len(set(self.key)) < len(self.key):
            raise ConfigError("A feed's key must be a field's name, or a list of different ones.")
        if partial and not self.key:
            raise ConfigError("Partial rows need a key.")

    def pages(self, http: Http, tables: Mapping[str, "Held"]) -> Iterator[Mapping[str, Page]]:
        """One run, as the engine sees it. Override this to ask the copy what it holds, or to bring several tables."""
        [(name, held)] = tables.items()
        return ({name: page} for page in self.read(http, held.checkpoint))

    def knows_owner(self, checkpoint: Any) -> bool:
        """Whether the checkpoint is still good with a new secret. If not, the table is read whole."""
        return True

    def long_poll(self, checkpoints: Mapping[str, Any], now: float) -> Request | None:
        """The next run's first request, if the server can hold it until something changes."""
        return None
