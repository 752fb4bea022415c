"""A mirror's work over all of its tables: which commit together, and who goes on when one fails or is stale."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

from gapless.db import free_name
from gapless.errors import ConfigError, GaplessError, TryAgainError, nearest
from gapless.mirroring.bookkeeping import Books
from gapless.mirroring.changelog import start_changelog
from gapless.mirroring.copies import Copy
from gapless.mirroring.destinations import open_destination
from gapless.mirroring.destinations.base import NeededMoreRoom
from gapless.mirroring.extras import Extras
from gapless.mirroring.feeds import Feed
from gapless.mirroring.feeds.described import resolve
from gapless.mirroring.http import Http, Refusal
from gapless.mirroring.offers import OWN_FEEDS, Offer, Recipe, find_offers, with_free_names
from gapless.mirroring.replacing import Replacing, check_source
from gapless.mirroring.results import HeldBack, Status, TableResult, stale_error
from gapless.mirroring.resuming import Unfinished
from gapless.mirroring.running import StaleTables
from gapless.mirroring.status import StatusTable
from gapless.mirroring.transfer import FailedTables, Progress, Transfer

STALE_PAUSES = (0.5, 1.5)  # seconds before each new try, since a table is often behind only for one large write

Results = Mapping[str, TableResult]


class Agenda(NamedTuple):
    offers: list[Offer]  # to copy
    gone: list[str]  # tables that were copied, and that the server no longer offers
    named: bool  # the user chose these tables, so to do without one is a failure


class Job:
    """One server and one destination, open until the end of the `with` block. `gapless.mirror` explains the options."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        dest: str | os.PathLike[str],
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        feeds: Mapping[str, Feed] | None = None,
        style: str | None = None,
        tables: str | Sequence[str] = (),
        pk: str | Sequence[str] = (),
        list_url: str | None = None,
        filters: Mapping[str, object] | None = None,
        together: bool | None = None,
        replace: bool = False,
        changelog: bool = False,
        tenant: str | None = None,
        history: bool = False,
        synced_at: bool = False,
        verifying: bool = False,
        patient: bool = False,
        progress: Progress = lambda *_: None,
    ) -> None:
        url, self.feeds, headers = resolve(url, feeds, headers, style)
        conditions = tuple(sorted((field, _as_text(value)) for field, value in (filters or {}).items()))
        self.recipe = Recipe(url, OWN_FEEDS if self.feeds else style, _as_tuple(pk), list_url, conditions)
        if tenant is not None and not (isinstance(tenant, str) and tenant.strip() and tenant.isprintable()):
            raise ConfigError("A tenant's name must be a line of text, and not empty.")
        if api_key is None:  # the environment's key is not meant for whatever server a feed of the user's reads
            api_key = "" if self.feeds else os.environ.get("GAPLESS_API_KEY", "")
        self.destination = open_destination(dest, create=not verifying)
        self.http = Http(url, api_key.strip(), headers, patient=patient)
        self.books = Books(self.destination, tenant)
        self.progress, self._tables, self._together = progress, _as_tuple(tables), together
        self._replacing = Replacing.NEVER if verifying else Replacing.ALLOWED if replace else Replacing.GUARDED
        self._changelog, self._history, self._synced_at = changelog, history, synced_at

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.http.close()
        self.destination.close()

    def load_records(self) -> None:
        with self.destination.transaction():
            self.books.load()
            if self._changelog:
                start_changelog(self.destination)

    def agenda(self, recipe: Recipe | None = None, tables: Sequence[str] = ()) -> Agenda:
        """Ask the server what it offers, by the job's own options unless others are given."""
        recipe, tables = recipe or self.recipe, tables or self._tables
        recipe.check(tables)
        try:
            offered = find_offers(self.http, recipe, tables, self.feeds)
        except GaplessError:
            if self.destination.may_hold_a_copy():
                with suppress(GaplessError):
                    self.load_records()
                    self._note_status("failed", [name for name in self._copied(recipe) if name in tables or not tables])
            raise
        self.load_records()
        if recipe.is_one_feed:
            return Agenda(offered, [], named=True)
        given = {table.numbered_from or name: name for name, table in self.books.tables.items()}
        offered = with_free_names(offered, given, self.books.names, tables, self.destination.naming.max_bytes)
        by_name = {offer.table_name: offer for offer in offered if offer.table_name}
        by_name |= {offer.name: offer for offer in offered}
        by_name |= {offer.numbered_from: offer for offer in offered if offer.numbered_from}
        # Other calls may bring other feeds from the same URL.
        copied = set() if recipe.style == OWN_FEEDS else self._copied(recipe)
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
        return Agenda(offers, gone, named=bool(tables))

    def _copied(self, recipe: Recipe) -> set[str]:
        return {name for name, record in self.books.records.items() if record.recipe.root == recipe.root}

    def keeps_together(self, offers: Sequence[Offer]) -> bool:
        """Whether all of these change or none. Unless the user says, that is so wherever the server allows it."""
        return any(offer.is_discovered for offer in offers) if self._together is None else self._together

    def copy_opener(self, offers: Sequence[Offer]) -> Callable[[Offer], Copy]:
        """The destination is asked about all the tables at once, since there may be hundreds."""
        wanted = self._wanted_extras(offers)
        histories = [extras.history for extras in (*wanted.values(), *(t.extras for t in self.books.tables.values()))]
        with self.destination.transaction():
            described = self.destination.describe([name for name in {*wanted, *histories} if name and "\0" not in name])
        return lambda offer: Copy(offer, self.books, described, wanted[offer.name], self.http.fingerprint)

    def _wanted_extras(self, offers: Sequence[Offer]) -> dict[str, Extras]:
        """By the flags. A table that is new to the destination also gets what any other there has."""
        known, wanted = self.books.tables, {}
        any_history = any(table.extras.history for table in known.values())
        any_synced_at = any(table.extras.synced_at for table in known.values())
        taken = {name.lower() for name in (*self.books.names, *(offer.name for offer in offers))}
        for name in (offer.name for offer in offers):
            history = None
            if self._history or (any_history and name not in known):
                history = known[name].extras.history if name in known else None
                history = history or free_name(f"{name}_history", taken, self.destination.naming.max_bytes)
                taken.add(history.lower())
            synced_at = self._synced_at or (any_synced_at and name not in known)
            wanted[name] = Extras(self.books.tenant is not None, synced_at, history)
        return wanted

    def run(self, agenda: Agenda, *, rebuild: Collection[str] = ()) -> list[TableResult]:
        """Bring the agenda's tables up to date. A failure is in the table's result."""
        results = {offer.name: TableResult(offer.name) for offer in agenda.offers}
        for name in agenda.gone:
            error = GaplessError("The server no longer offers it to this key.", "Check what the key may read.")
            results[name] = TableResult(name, "gone", error=error if agenda.named else None)
        copies = self._open_copies(agenda, results)
        for copy in copies:
            if copy.name in rebuild:
                copy.checkpoint = None
        pauses = iter(STALE_PAUSES)  # for all the tables, so that many stale ones take no longer than one
        for group in [copies] if any(copy.offer.is_discovered for copy in copies) else [[copy] for copy in copies]:
            self._update(group, results, pauses, together=len(results) > 1 and self.keeps_together(agenda.offers))
        self._forget_lost_causes(copies, results)
        for status in ("stale", "pending", "gone", "failed"):
            # A table that was refused for its name or its flags may be none of ours.
            ours = (r for r in results.values() if r.name in self.books.records or not isinstance(r.error, ConfigError))
            self._note_status(status, [result.name for result in ours if result.status == status])
        self.http.in_hand.clear()
        return list(results.values())

    def _note_status(self, status: Status, tables: Collection[str]) -> None:
        if tables and self._replacing is not Replacing.NEVER:  # a check that fails says nothing about the copy
            with suppress(GaplessError), self.destination.transaction():
                StatusTable(self.destination, self.books.tenant).note(tables, status)

    def _forget_lost_causes(self, copies: list[Copy], results: Results) -> None:
        """A first copy that met a row which it cannot store would meet it again if it went on, even once mended."""
        errors = {copy.name: results[copy.name].error for copy in copies if copy.is_first}
        if lost := [name for name, error in errors.items() if error and not isinstance(error, TryAgainError | Refusal)]:
            with suppress(GaplessError), self.destination.transaction():
                Unfinished(self.books).forget(lost)

    def _open_copies(self, agenda: Agenda, results: Results) -> list[Copy]:
        try:
            open_copy = self.copy_opener(agenda.offers)
        except GaplessError as error:
            _mark(results, [offer.name for offer in agenda.offers], "failed", error)
            return []
        copies = []
        for offer in agenda.offers:
            try:
                if offer.ready:
                    copy = open_copy(offer)
                    if self._replacing is not Replacing.ALLOWED:
                        check_source(copy)
                    copies.append(copy)
                elif agenda.named or offer.name in self.books.records:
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
            transfer = Transfer(self.books, self.http, copies, results, self.progress, self._replacing)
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


def _as_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _as_text(value: object) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _mark(results: Results, names: Collection[str], status: Status, error: GaplessError) -> None:
    for name in names:
        results[name].status, results[name].error = status, error
