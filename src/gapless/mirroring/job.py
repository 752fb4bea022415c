"""A mirror's work over all of its tables: which commit together, and who goes on when one fails or is stale."""

import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import NamedTuple, Self

from gapless.db import free_name
from gapless.errors import ConfigError, GaplessError, TryAgainError, nearest
from gapless.mirroring.bookkeeping import Record, read_records
from gapless.mirroring.changelog import start_changelog
from gapless.mirroring.client import Client, Refusal
from gapless.mirroring.copies import Copy
from gapless.mirroring.destinations import open_destination
from gapless.mirroring.destinations.base import Described, NeededMoreRoom
from gapless.mirroring.feeds import Feed, Recipe, find_feeds
from gapless.mirroring.incoming import StaleTables
from gapless.mirroring.paging import Pager
from gapless.mirroring.replacing import Replacing, check_source
from gapless.mirroring.results import HeldBack, Status, TableResult, stale_error
from gapless.mirroring.resuming import Unfinished
from gapless.mirroring.transfer import FailedTables, Progress, Transfer

STALE_PAUSES = (0.5, 1.5)  # seconds before each new try, since a table is often behind only for one large write

Results = Mapping[str, TableResult]


class Plan(NamedTuple):
    feeds: list[Feed]  # to copy
    gone: list[str]  # tables that were copied, and that the server no longer offers
    named: bool  # the user chose these tables, so to do without one is a failure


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
        together: bool | None = None,
        replacing: Replacing = Replacing.GUARDED,
        changelog: bool = False,
        progress: Progress = _quiet,
    ) -> None:
        secret = os.environ.get("GAPLESS_API_KEY", "") if api_key is None else api_key
        self.destination = open_destination(dest, create=create)
        self.pager = Pager(Client(url, secret.strip(), patient=patient))
        self.records: dict[str, Record] = {}
        self.progress = progress
        self._together, self._replacing, self._changelog = together, replacing, changelog

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.pager.client.close()
        self.destination.close()

    def load_records(self) -> None:
        with self.destination.transaction():
            self.records = read_records(self.destination)
            if self._changelog:
                start_changelog(self.destination)

    def plan(self, recipe: Recipe, tables: Sequence[str]) -> Plan:
        recipe.check(tables)
        offered = find_feeds(self.pager.client, self.pager.fetch, recipe, tables)
        self.load_records()
        if recipe.is_one_feed:
            return Plan(offered, [], named=True)
        offered = _numbered(offered, tables, self.records, self.destination.naming.max_bytes)
        by_name = {feed.table_name: feed for feed in offered if feed.table_name} | {feed.name: feed for feed in offered}
        by_name |= {feed.numbered_from: feed for feed in offered if feed.numbered_from}
        copied = {name for name, record in self.records.items() if record.recipe.root == recipe.root}
        gone = sorted(copied.intersection(tables or copied) - {feed.name for feed in offered})
        for name in tables:
            if name not in by_name and name not in gone:
                raise ConfigError(f"The server offers this key no table {name!r}.", hint=nearest(name, by_name))
        if not offered and not gone:
            raise ConfigError("The server offers this key no tables.", hint="Ask for a key that may read some.")
        chosen = {by_name[name].name: by_name[name] for name in tables if name in by_name}
        feeds = list(chosen.values()) if tables else offered
        if len({feed.name for feed in feeds}) < len(feeds):
            raise ConfigError("The server offers two tables under one name.", hint="Choose tables with --table.")
        if self._together and len(feeds) > 1 and not feeds[0].sync:
            raise ConfigError(
                "This server cannot show several tables at one instant.",
                hint="--together needs the root URL of a Gapless server, and no --style.",
            )
        return Plan(feeds, gone, named=bool(tables))

    def keeps_together(self, feeds: Sequence[Feed]) -> bool:
        """Whether all of these change or none. Unless the user says, that is so wherever the server allows it."""
        return any(feed.sync for feed in feeds) if self._together is None else self._together

    def describe(self, feeds: Sequence[Feed]) -> Mapping[str, Described]:
        with self.destination.transaction():
            return self.destination.describe([feed.name for feed in feeds if "\0" not in feed.name])

    def copy(self, feed: Feed, described: Mapping[str, Described]) -> Copy:
        found, record = described.get(feed.name), self.records.get(feed.name)
        return Copy(feed, self.destination, found, record, self.pager.client.fingerprint)

    def run(self, plan: Plan, *, rebuild: Collection[str] = ()) -> list[TableResult]:
        """Bring the plan's tables up to date. A failure is in the table's result."""
        results = {feed.name: TableResult(feed.name) for feed in plan.feeds}
        for name in plan.gone:
            error = GaplessError("The server no longer offers it to this key.", "Check what the key may read.")
            results[name] = TableResult(name, "gone", error=error if plan.named else None)
        copies = self._open_copies(plan, results)
        for copy in copies:
            if copy.name in rebuild:
                copy.checkpoint = None
        pauses = iter(STALE_PAUSES)  # for all the tables, so that many stale ones take no longer than one
        for group in [copies] if any(copy.feed.sync for copy in copies) else [[copy] for copy in copies]:
            self._update(group, results, pauses, together=len(results) > 1 and self.keeps_together(plan.feeds))
        self._forget_lost_causes(copies, results)
        self.records |= {copy.name: copy.record for copy in copies if copy.record}
        self.pager.in_hand.clear()
        return list(results.values())

    def _forget_lost_causes(self, copies: list[Copy], results: Results) -> None:
        """A first copy that met a row which it cannot store would meet it again if it went on, even once mended."""
        errors = {copy.name: results[copy.name].error for copy in copies if copy.is_new}
        if lost := [name for name, error in errors.items() if error and not isinstance(error, TryAgainError | Refusal)]:
            with suppress(GaplessError), self.destination.transaction():
                Unfinished(self.destination).forget(lost)

    def _open_copies(self, plan: Plan, results: Results) -> list[Copy]:
        try:
            described = self.describe(plan.feeds)
        except GaplessError as error:
            _mark(results, [feed.name for feed in plan.feeds], "failed", error)
            return []
        copies = []
        for feed in plan.feeds:
            try:
                if feed.ready:
                    copy = self.copy(feed, described)
                    if self._replacing is not Replacing.ALLOWED:
                        check_source(copy)
                    copies.append(copy)
                elif plan.named or feed.name in self.records:
                    raise TryAgainError("The server has not finished reading it in.", hint="Try again later.")
                else:
                    results[feed.name].status = "pending"
            except GaplessError as error:
                _mark(results, [feed.name], "failed", error)
        return copies

    def _update(self, copies: list[Copy], results: Results, pauses: Iterator[float], *, together: bool) -> None:
        """Commit these tables at once. Unless `together`, any that fail or stay stale drop out, and the rest go on."""
        stale: list[Copy] = []
        while copies:
            if together and (culprits := [name for name, result in results.items() if result.error]):
                _mark(results, [copy.name for copy in copies], "stale", HeldBack(culprits))
                return
            try:
                copies = self._transfer(copies, results)
            except StaleTables as behind:
                self.pager.in_hand.clear()
                if not behind.lasting and (pause := next(pauses, None)) is not None:
                    time.sleep(pause)
                    continue
                _mark(results, behind.names, "stale", stale_error())
                stale += [copy for copy in copies if copy.name in behind.names]
                copies = [copy for copy in copies if copy.name not in behind.names]
        while stale and not together:  # what the server does have of them is better than nothing
            stale = self._transfer(stale, results, accept_stale=True)

    def _transfer(self, copies: list[Copy], results: Results, *, accept_stale: bool = False) -> list[Copy]:
        """Make one attempt, and return the tables that need another."""
        try:
            transfer = Transfer(self.destination, self.pager, copies, results, self.progress, self._replacing)
            transfer.run(accept_stale=accept_stale)
        except NeededMoreRoom:
            return copies
        except FailedTables as failed:
            # Sync puts off a request whose tables have no instant in common, as when one came after another broke.
            behind = {copy.name for copy in copies if copy.feed.uses_sync and not copy.feed.listed_as_fresh}
            if behind and isinstance(failed.error, TryAgainError) and not accept_stale:
                raise StaleTables(behind, lasting=True) from None
            _mark(results, failed.names, "failed", failed.error)
            return [copy for copy in copies if results[copy.name].status != "failed"]
        return []


def _numbered(feeds: list[Feed], chosen: Sequence[str], records: Mapping[str, Record], max_bytes: int) -> list[Feed]:
    """Of `Users` and `users`, the one that comes second becomes `users_2`, and keeps that name in later runs."""
    names = {record.numbered_from or name: name for name, record in records.items()}
    taken, offered = {name.lower() for name in records}, {feed.name.lower() for feed in feeds}
    for feed in sorted(feeds, key=lambda feed: feed.name not in chosen):
        if feed.name not in names:
            is_taken = feed.name.lower() in taken
            names[feed.name] = free_name(feed.name, taken | offered, max_bytes) if is_taken else feed.name
            taken.add(names[feed.name].lower())
    return [f if names[f.name] == f.name else replace(f, name=names[f.name], numbered_from=f.name) for f in feeds]


def _mark(results: Results, names: Collection[str], status: Status, error: GaplessError) -> None:
    for name in names:
        results[name].status, results[name].error = status, error
