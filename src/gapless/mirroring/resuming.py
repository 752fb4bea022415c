"""Lets a first copy go on after it was interrupted.

A new table's stage is an ordinary table. Now and then the stages are committed, with a note of the next request.
The user's tables appear only at the end, all at once.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from gapless.db import quote
from gapless.mirroring.bookkeeping import Books
from gapless.mirroring.columns import Shape
from gapless.mirroring.copies import Copy
from gapless.mirroring.extras import Extras
from gapless.mirroring.incoming import Incoming
from gapless.mirroring.offers import OWN_FEEDS, Origin
from gapless.mirroring.running import Bookmark
from gapless.mirroring.staging import StageState, stage_for

_TABLE = "_gapless_unfinished"


class _Source(Struct, frozen=True):
    """Staged rows are good only while this stays the same."""

    origin: Origin
    filters: tuple[tuple[str, str], ...]
    credential: str | None
    partial: bool = False
    extras: Extras = Extras()
    held: Shape = Shape()  # which another tenant may widen

    @classmethod
    def of(cls, copy: Copy) -> "_Source":
        offer = copy.offer
        # Sync refuses another owner's cursor, so there a new secret may go on. So it may with a feed of the user's.
        any_secret = offer.uses_sync or offer.recipe.style == OWN_FEEDS
        credential = None if any_secret else copy.credential
        return cls(offer.origin, offer.recipe.filters, credential, offer.feed.partial, copy.extras, copy.held)


class _SavedTable(Struct):
    source: _Source
    shape: Shape
    stage: StageState
    checkpoint: Any  # the last that came
    receiving: bool  # from the bookmarked run


class _Saved(Struct):
    tables: dict[str, _SavedTable]
    bookmark: Bookmark
    tenant: str | None = None


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Release 0.2 kept a request and a draft in place of the feed's own bookmark, and wrapped each checkpoint."""
    if "params" in (old := stored["bookmark"]):
        old["tally"] = {"received": 0, "promised": 0}  # it kept none, so the rest of its list is not checked
        stored["bookmark"] = {"received": old.pop("received"), "checkpoint": old}
        for table in stored["tables"].values():
            table["checkpoint"] = table["checkpoint"] and table["checkpoint"]["marks"]
    return stored


def _stages(saved: _Saved) -> set[str]:
    return {table.stage.name for table in saved.tables.values() if table.stage.shape}


class Unfinished:
    """What earlier attempts saved of some tables. Each method needs a transaction."""

    def __init__(self, books: Books) -> None:
        self._destination, self._tenant = books.destination, books.tenant
        self._rows: list[str] = []  # of _TABLE, which the next commit makes out of date
        self._abandoned: set[str] = set()  # stages that those rows name, and that nothing took over

    def restore(self, tables: Mapping[str, Incoming]) -> Bookmark | None:
        """Give the tables their saved stages. Those that are then `receiving` go on from the bookmark."""
        bookmark = None
        for saved in self._find(tables):
            if bookmark is None and _stages(saved) <= self._abandoned:  # the user may have dropped one
                bookmark = saved.bookmark
                for name in saved.tables.keys() & tables.keys():
                    self._restore_table(tables[name], saved.tables[name])
        return bookmark

    def forget(self, names: Collection[str]) -> None:
        """Let these tables start afresh."""
        self._find(names)
        self.finish()

    def _find(self, names: Collection[str]) -> list[_Saved]:
        """What is saved of any of these tables. All of it goes with the next commit, unless it is restored."""
        found = {}
        if self._destination.has_table(_TABLE):
            for row, text in self._destination.query(f"SELECT name, record FROM {_TABLE}"):
                with suppress(msgspec.DecodeError):  # another version's, which costs only a fresh start
                    saved = msgspec.convert(_migrated(msgspec.json.decode(text)), _Saved)
                    if saved.tenant == self._tenant and saved.tables.keys() & names:
                        found[row] = saved
        self._rows = list(found)
        stages = [stage for saved in found.values() for stage in _stages(saved)]
        self._abandoned = set(self._destination.describe(stages) if stages else ())
        return list(found.values())

    def _restore_table(self, table: Incoming, saved: _SavedTable) -> None:
        copy = table.copy
        if copy.is_first and saved.source == _Source.of(copy) and copy.with_server_columns(saved.shape) == saved.shape:
            self._abandoned.discard(saved.stage.name)
            table.stage = stage_for(copy, saved.stage)
            table.shape, table.checkpoint, table.receiving = saved.shape, saved.checkpoint, saved.receiving
            table.whole = True

    def save(self, new_tables: Mapping[str, Incoming], in_run: Collection[str], bookmark: Bookmark) -> None:
        self._discard_earlier()
        tables = {
            name: _SavedTable(_Source.of(t.copy), t.shape, t.stage.state, t.checkpoint, t.receiving and name in in_run)
            for name, t in new_tables.items()
        }
        self._rows = [min(table.stage.name for table in tables.values())]
        self._destination.query(f"CREATE TABLE IF NOT EXISTS {_TABLE} (name text PRIMARY KEY, record text NOT NULL)")
        self._destination.query(
            f"INSERT INTO {_TABLE} VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET record = excluded.record",
            self._rows[0],
            msgspec.json.encode(_Saved(tables, bookmark, self._tenant)).decode(),
        )

    def finish(self) -> None:
        """Leave nothing behind."""
        if self._rows:
            self._discard_earlier()
            if not self._destination.count(_TABLE):
                self._destination.query(f"DROP TABLE {_TABLE}")

    def _discard_earlier(self) -> None:
        for stage in self._abandoned:
            self._destination.query(f"DROP TABLE {quote(stage)}")
        for row in self._rows:
            self._destination.query(f"DELETE FROM {_TABLE} WHERE name = $1", row)
        self._rows, self._abandoned = [], set()
