"""A mirror's work over all of its tables, where one table's failure does not stop the others."""

import os
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Self

from gapless.errors import ConfigError, GaplessError, TryAgainError, nearest
from gapless.mirroring.bookkeeping import Record, read_records
from gapless.mirroring.client import Client
from gapless.mirroring.destinations import open_destination
from gapless.mirroring.feeds import Feed, Recipe, find_feeds
from gapless.mirroring.paging import Pager
from gapless.mirroring.results import TableResult
from gapless.mirroring.syncing import Copy, Progress


def _quiet(table: str, received: int, total: int | None) -> None:
    pass


class Job:
    """One server and one destination, open until the end of the `with` block."""

    def __init__(
        self,
        url: str,
        dest: str | os.PathLike[str],
        api_key: str | None = None,
        *,
        create: bool = True,
        patient: bool = False,
        progress: Progress = _quiet,
    ) -> None:
        secret = os.environ.get("GAPLESS_API_KEY", "") if api_key is None else api_key
        self.destination = open_destination(dest, create=create)
        self.pager = Pager(Client(url, secret.strip(), patient=patient))
        self.records: dict[str, Record] = {}
        self._progress = progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.pager.client.close()
        self.destination.close()

    def load_records(self) -> None:
        with self.destination.transaction():
            self.records = read_records(self.destination)

    def plan(self, recipe: Recipe, tables: Sequence[str]) -> tuple[list[Feed], list[str]]:
        """The feeds to copy, and the names of copied tables that the server no longer offers."""
        recipe.check(tables)
        offered = find_feeds(self.pager, recipe, tables)
        self.load_records()
        if recipe.style in ("watermark", "position"):
            return offered, []
        by_name = {feed.table_name: feed for feed in offered if feed.table_name} | {feed.name: feed for feed in offered}
        copied = (name for name, record in self.records.items() if record.recipe.root == recipe.root)
        gone = [name for name in copied if all(feed.name != name for feed in offered) and name in (tables or [name])]
        for name in tables:
            if name not in by_name and name not in gone:
                raise ConfigError(f"The server offers this key no table {name!r}.", hint=nearest(name, by_name))
        if not offered and not gone:
            raise ConfigError("The server offers this key no tables.", hint="Ask for a key that may read some.")
        chosen = {by_name[name].name: by_name[name] for name in tables if name in by_name}
        feeds = list(chosen.values()) if tables else offered
        if len({feed.name for feed in feeds}) < len(feeds):
            raise ConfigError("The server offers two tables under one name.", hint="Choose tables with --table.")
        return feeds, gone

    def copy(self, feed: Feed) -> Copy:
        return Copy(feed, self.records.get(feed.name), self.destination, self.pager, self._progress)

    def sync(self, feed: Feed, *, required: bool = False) -> TableResult:
        """A table that is not ready is no failure, unless the user asked for it by name."""
        result, copy = TableResult(feed.name), None
        try:
            if feed.ready:
                copy = self.copy(feed)
                copy.sync(result)
            elif required or feed.name in self.records:
                raise TryAgainError("The server has not finished reading it in.", hint="Try again later.")
            else:
                result.status = "pending"
        except GaplessError as error:
            result.status, result.error = "failed", error
        if copy and copy.record:
            self.records[feed.name] = copy.record
        return result

    def mirror(self, recipe: Recipe, tables: Sequence[str]) -> Iterator[TableResult]:
        feeds, gone = self.plan(recipe, tables)
        yield from (self.sync(feed, required=bool(tables)) for feed in feeds)
        yield from (TableResult(name, "gone") for name in gone)
