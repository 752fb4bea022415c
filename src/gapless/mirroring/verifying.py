"""Comparing a copy with a fresh read of every row.

The source may be written meanwhile. So after the read we ask what has changed since the copy's checkpoint, and leave
those keys out: the next run will overwrite them anyway. Any other difference is real.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from gapless.errors import ConfigError, GaplessError, nearest
from gapless.mirroring.applying import Comparison, compare
from gapless.mirroring.copies import Copy
from gapless.mirroring.destinations.base import NeededMoreRoom
from gapless.mirroring.feeds import Restart
from gapless.mirroring.http import Refusal, shown
from gapless.mirroring.incoming import Incoming
from gapless.mirroring.job import Agenda, Job
from gapless.mirroring.offers import OWN_FEEDS, Offer, Recipe
from gapless.mirroring.results import TableCheck, TableResult, stale_error
from gapless.mirroring.running import Run, StaleTables
from gapless.mirroring.staging import temporary_stage

_MOST_LISTED = 1000


class _RollBack(Exception):
    pass


def verify_tables(job: Job, *, repair: bool) -> Iterator[TableCheck]:
    """Check each table that was mirrored from the job's URL, in the way that it was mirrored."""
    job.load_records()
    recipes: dict[Recipe, list[str]] = {}
    for name, record in job.books.records.items():
        if record.recipe.root != job.recipe.root:
            continue
        if record.recipe.style == OWN_FEEDS and not job.feeds:
            raise ConfigError(
                f"Table {name!r} was copied from a feed.", hint="Give `verify` the same feeds as `mirror`."
            )
        if not job.feeds or (job.books.tables[name].numbered_from or name) in job.feeds:
            recipes.setdefault(record.recipe, []).append(name)
    if not job.books.records and any(table.extras.tenants for table in job.books.tables.values()):
        lacks = "only tables that tenants share" if job.books.tenant is None else f"no tenant {job.books.tenant!r}"
        raise ConfigError(f"{job.destination.label} has {lacks}.", hint="Name one of its tenants with --tenant.")
    if not recipes:
        url = shown(job.recipe.url)
        known = {shown(record.recipe.url) for record in job.books.records.values()}
        hint = nearest(url, known) if known else "Make the copy with `gapless mirror` first."
        raise ConfigError(f"{job.destination.label} has no table that was mirrored from {url}.", hint)
    for recipe, names in recipes.items():
        for tables in [[name] for name in names] if recipe.is_one_feed else [names]:
            agenda = job.agenda(recipe, tables)
            yield from _verify(job, agenda.offers, repair)
            yield from (TableCheck(name, "gone") for name in agenda.gone)


def _verify(job: Job, offers: list[Offer], repair: bool) -> list[TableCheck]:
    checks = {offer.name: TableCheck(offer.name) for offer in offers}
    _note_errors(checks, job.run(Agenda(offers, [], named=True)))
    open_copy, rebuild = job.copy_opener(offers), set[str]()
    for offer in offers:
        # With no checkpoint, the catching up has just compared every row.
        if (check := checks[offer.name]).error or job.books.records[offer.name].checkpoint is None:
            continue
        try:
            comparison = _compare_with_room(job, partial(open_copy, offer))
        except StaleTables:
            check.status, check.error = "stale", stale_error()
        except GaplessError as error:
            check.status, check.error = "failed", error
        else:
            if comparison and comparison.total:
                check.count, check.differences = comparison
                check.status = "repaired" if repair else "differs"
            if comparison is None or check.status == "repaired":
                rebuild.add(offer.name)
    if rebuild:  # with the tables that share their instant
        along = [
            offer for offer in offers if offer.name in rebuild or (offer.uses_sync and not checks[offer.name].error)
        ]
        _note_errors(checks, job.run(Agenda(along, [], named=True), rebuild=rebuild))
    return list(checks.values())


def _note_errors(checks: dict[str, TableCheck], results: list[TableResult]) -> None:
    for result in results:
        if result.error:
            checks[result.name].status = "stale" if result.status == "stale" else "failed"
            checks[result.name].error = result.error


def _compare_with_room(job: Job, open_copy: Callable[[], Copy]) -> Comparison | None:
    with suppress(NeededMoreRoom):
        return _compare(job, open_copy())
    return _compare(job, open_copy())


def _compare(job: Job, copy: Copy) -> Comparison | None:
    """None if all of the table is out of date by the end, so that it can only be replaced."""
    if copy.checkpoint is None:
        return None
    since, comparison = copy.checkpoint, None
    copy.checkpoint = None  # so that even a run that has to start again reads every row
    table = Incoming(copy, temporary_stage(copy))
    run = Run(job.http, {copy.name: table}, [copy.name], begin=lambda: None)
    with suppress(_RollBack), job.destination.transaction():
        for pages in run.pages():
            table.take(pages[copy.name])
            job.progress(copy.name, run.received, run.total)
        job.http.in_hand.clear()
        if _excuse_changes(run, table, since) and table.receiving and copy.keeps_values(copy.held, table.shape):
            comparison = compare(copy, table.stage, table.shape, _MOST_LISTED)
        raise _RollBack
    return comparison


def _excuse_changes(run: Run, table: Incoming, checkpoint: Any) -> bool:
    """Mark the keys that have changed since the checkpoint. False if the server cannot say which they are."""
    with suppress(Refusal, Restart):
        for pages in run.ask({table.copy.name: checkpoint}):
            if (page := pages[table.copy.name]).whole:
                return False
            table.take(page, in_flux=True)
        return True
    return False
