"""A mirror's work over all of its tables: which commit together, and who goes on when one fails or is stale."""

import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import NamedTuple, Self

from gapless.errors import ConfigError, GaplessError, TryAgainError, nearest
from gapless.mirroring.bookkeeping import Record, read_records
from gapless.mirroring.changelog import start_changelog
from gapless.mirroring.copies import Copy
from gapless.mirroring.destinations import open_destination
from gapless.mirroring.destinations.base import Described, NeededMoreRoom
from gapless.mirroring.feeds import Feed
from gapless.mirroring.http import Http, Refusal
from gapless.mirroring.offers import OWN_FEEDS, Offer, Recipe, find_offers, with_free_names
from gapless.mirroring.replacing import Replacing, check_source
from gapless.mirroring.results import HeldBack, Status, TableResult, stale_error
from gapless.mirroring.resuming import Unfinished
from gapless.mirroring.running import StaleTables
from gapless.mirroring.transfer import FailedTables, Progress, Transfer

STALE_PAUSES = (0.5, 1.5)  # seconds before each new try, since a table is often behind only for one large write

Results = Mapping[str, TableResult]


class Plan(NamedTuple):
    offers: list[Offer]  # to copy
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
        feeds: Mapping[str, Feed] | None = None,
        headers: Mapping[str, str] | None = None,
        create: bool = True,
        patient: bool = False,
        together: bool | None = None,
        replacing: Replacing = Replacing.GUARDED,
        changelog: bool = False,
        progress: Progress = _quiet,
    ) -> None:
        if api_key is None:  # the environment's key is not meant for whatever server a feed of the user's reads
            api_key = "" if feeds else os.environ.get("GAPLESS_API_KEY", "")
        self.feeds = feeds or {}
        self.destination = open_destination(dest, create=create)
        self.http = Http(url, api_key.strip(), headers, patient=patient)
        self.records: dict[str, Record] = {}
        self.progress = progress
        self._together, self._replacing, self._changelog = together, replacing, changelog

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.http.close()
        self.destination.close()

    def load_records(self) -> None:
        with self.destination.transaction():
            self.records = read_records(self.destination)
            if self._changelog:
                start_changelog(self.destination)

    def plan(self, recipe: Recipe, tables: Sequence[str]) -> Plan:
        recipe.check(tables)
        offered = find_offers(self.http, recipe, tables, self.feeds)
        self.load_records()
        if recipe.is_one_feed:
            return Plan(offered, [], named=True)
        given = {record.numbered_from or name: name for name, record in self.records.items()}
        offered = with_free_names(offered, given, tables, self.destination.naming.max_bytes)
        by_name = {offer.table_name: offer for offer in offered if offer.table_name} | {
            offer.name: offer for offer in offered
        }
        by_name |= {offer.numbered_from: offer for offer in offered if offer.numbered_from}
        copied = {name for name, record in self.records.items() if record.recipe.root == recipe.root}
        if recipe.style == OWN_FEEDS:  # other calls may bring other tables from the same URL
            copied.clear()
        gone = sorted(copied.intersection(tables or copied) - {offer.name for offer in offered})
        for name in tables:
            if name not in by_name and name not in gone:
                raise ConfigError(f"The server offers this key no table {name!r}.", hint=nearest(name, by_name))
        if not offered and not gone:
            raise ConfigError("The server offers this key no tables.", hint="Ask for a key that may read some.")
        chosen = {by_name[name].name: by_name[name] for name in tables if name in by_name}
        offers = list(chosen.values()) if tables else offered
        if len({offer.name for offer in offers}) < len(offers):
            raise ConfigError("The server offers two tables under one name.", hint="Choose tables with --table.")
        if self._together and len(offers) > 1 and not offers[0].is_discovered:
            raise ConfigError(
                "This server cannot show several tables at one instant.",
                hint="--together needs the root URL of a Gapless server, and no --style.",
            )
        return Plan(offers, gone, named=bool(tables))

    def keeps_together(self, offers: Sequence[Offer]) -> bool:
        """Whether all of these change or none. Unless the user says, that is so wherever the server allows it."""
        return any(offer.is_discovered for offer in offers) if self._together is None else self._together

    def describe(self, offers: Sequence[Offer]) -> Mapping[str, Described]:
        with self.destination.transaction():
            return self.destination.describe([offer.name for offer in offers if "\0" not in offer.name])

    def copy(self, offer: Offer, described: Mapping[str, Described]) -> Copy:
        found, record = described.get(offer.name), self.records.get(offer.name)
        return Copy(offer, self.destination, found, record, self.http.fingerprint)

    def run(self, plan: Plan, *, rebuild: Collection[str] = ()) -> list[TableResult]:
        """Bring the plan's tables up to date. A failure is in the table's result."""
        results = {offer.name: TableResult(offer.name) for offer in plan.offers}
        for name in plan.gone:
            error = GaplessError("The server no longer offers it to this key.", "Check what the key may read.")
            results[name] = TableResult(name, "gone", error=error if plan.named else None)
        copies = self._open_copies(plan, results)
        for copy in copies:
            if copy.name in rebuild:
                copy.checkpoint = None
        pauses = iter(STALE_PAUSES)  # for all the tables, so that many stale ones take no longer than one
        for group in [copies] if any(copy.offer.is_discovered for copy in copies) else [[copy] for copy in copies]:
            self._update(group, results, pauses, together=len(results) > 1 and self.keeps_together(plan.offers))
        self._forget_lost_causes(copies, results)
        self.records |= {copy.name: copy.record for copy in copies if copy.record}
        self.http.in_hand.clear()
        return list(results.values())

    def _forget_lost_causes(self, copies: list[Copy], results: Results) -> None:
        """A first copy that met a row which it cannot store would meet it again if it went on, even once mended."""
        errors = {copy.name: results[copy.name].error for copy in copies if copy.is_first}
        if lost := [name for name, error in errors.items() if error and not isinstance(error, TryAgainError | Refusal)]:
            with suppress(GaplessError), self.destination.transaction():
                Unfinished(self.destination).forget(lost)

    def _open_copies(self, plan: Plan, results: Results) -> list[Copy]:
        try:
            described = self.describe(plan.offers)
        except GaplessError as error:
            _mark(results, [offer.name for offer in plan.offers], "failed", error)
            return []
        copies = []
        for offer in plan.offers:
            try:
                if offer.ready:
                    copy = self.copy(offer, described)
                    if self._replacing is not Replacing.ALLOWED:
                        check_source(copy)
                    copies.append(copy)
                elif plan.named or offer.name in self.records:
                    raise TryAgainError("The server has not finished reading it in.", hint="Try again later.")
                else:
                    results[offer.name].status = "pending"
            except GaplessError as error:
                _mark(results, [offer.name], "failed", error)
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
                self.http.in_hand.clear()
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
            transfer = Transfer(self.destination, self.http, copies, results, self.progress, self._replacing)
            transfer.run(accept_stale=accept_stale)
        except NeededMoreRoom:
            return copies
        except FailedTables as failed:
            # Sync puts off a request whose tables have no instant in common, as when one came after another broke.
            behind = {copy.name for copy in copies if copy.offer.uses_sync and not copy.offer.listed_as_fresh}
            if behind and isinstance(failed.error, TryAgainError) and not accept_stale:
                raise StaleTables(behind, lasting=True) from None
            _mark(results, failed.names, "failed", failed.error)
            return [copy for copy in copies if results[copy.name].status != "failed"]
        return []


def _mark(results: Results, names: Collection[str], status: Status, error: GaplessError) -> None:
    for name in names:
        results[name].status, results[name].error = status, error
