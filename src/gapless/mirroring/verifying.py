"""Comparing a copy with a fresh read of every row.

The source may be written meanwhile. So after the read we ask what has changed since the copy's checkpoint, and leave
those keys out: the next run will overwrite them anyway. Any other difference is real.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from gapless.errors import ConfigError, GaplessError, nearest
from gapless.mirroring.applying import Comparison, compare
from gapless.mirroring.channels import Channel, Checkpoints, channels_for
from gapless.mirroring.client import shown
from gapless.mirroring.copies import Copy
from gapless.mirroring.destinations.base import Described, NeededMoreRoom
from gapless.mirroring.feeds import Feed, Recipe
from gapless.mirroring.incoming import Incoming, Run, StaleTables
from gapless.mirroring.job import Job, Plan
from gapless.mirroring.paging import RefusedStep
from gapless.mirroring.results import TableCheck, TableResult, stale_error
from gapless.mirroring.staging import temporary_stage

_MOST_LISTED = 1000


class _RollBack(Exception):
    pass


def verify_tables(job: Job, url: str, *, repair: bool) -> Iterator[TableCheck]:
    """Check each table that was mirrored from `url`, in the way that it was mirrored."""
    job.load_records()
    recipes: dict[Recipe, list[str]] = {}
    for name, record in job.records.items():
        if record.recipe.root == Recipe(url).root:
            recipes.setdefault(record.recipe, []).append(name)
    if not recipes:
        known = {shown(record.recipe.url) for record in job.records.values()}
        hint = nearest(shown(url), known) if known else "Make the copy with `gapless mirror` first."
        raise ConfigError(f"{job.destination.label} has no table that was mirrored from {shown(url)}.", hint)
    for recipe, names in recipes.items():
        for tables in [[name] for name in names] if recipe.is_one_feed else [names]:
            plan = job.plan(recipe, tables)
            yield from _verify(job, plan.feeds, repair)
            yield from (TableCheck(name, "gone") for name in plan.gone)


def _verify(job: Job, feeds: list[Feed], repair: bool) -> list[TableCheck]:
    checks = {feed.name: TableCheck(feed.name) for feed in feeds}
    _note_errors(checks, job.run(Plan(feeds, [], named=True)))
    described, rebuild = job.describe(feeds), set[str]()
    for feed in feeds:
        if (check := checks[feed.name]).error:
            continue
        try:
            comparison = _compare_with_room(job, feed, described)
        except StaleTables:
            check.status, check.error = "stale", stale_error()
        except GaplessError as error:
            check.status, check.error = "failed", error
        else:
            if comparison and comparison.total:
                check.count, check.differences = comparison
                check.status = "repaired" if repair else "differs"
            if comparison is None or check.status == "repaired":
                rebuild.add(feed.name)
    if rebuild:  # with the tables that share their instant
        along = [feed for feed in feeds if feed.name in rebuild or (feed.uses_sync and not checks[feed.name].error)]
        _note_errors(checks, job.run(Plan(along, [], named=True), rebuild=rebuild))
    return list(checks.values())


def _note_errors(checks: dict[str, TableCheck], results: list[TableResult]) -> None:
    for result in results:
        if result.error:
            checks[result.name].status = "stale" if result.status == "stale" else "failed"
            checks[result.name].error = result.error


def _compare_with_room(job: Job, feed: Feed, described: Mapping[str, Described]) -> Comparison | None:
    with suppress(NeededMoreRoom):
        return _compare(job, job.copy(feed, described))
    return _compare(job, job.copy(feed, described))


def _compare(job: Job, copy: Copy) -> Comparison | None:
    """None if all of the table is out of date by the end, so that it can only be replaced."""
    if copy.checkpoint is None:
        return None
    [channel], comparison = channels_for([copy.feed]), None
    since = {copy.name: copy.checkpoint}
    copy.checkpoint = None  # so that even a run that has to start again reads every row
    table = Incoming(copy, temporary_stage(job.destination))
    run = Run(job.pager, channel, {copy.name: table})
    with suppress(_RollBack), job.destination.transaction():
        for delivery in run.pages():
            table.take(delivery.parts[copy.name])
            job.progress(copy.name, run.received, run.total)
        excused = _excuse_changes(job, channel, table, since)
        if excused and table.receiving and copy.keeps_values(copy.held, table.shape):
            comparison = compare(copy, table.stage, table.shape, _MOST_LISTED)
        raise _RollBack
    return comparison


def _excuse_changes(job: Job, channel: Channel, table: Incoming, since: Checkpoints) -> bool:
    """Mark the keys that have changed since the checkpoint. False if the server cannot say which they are."""
    job.pager.in_hand.clear()
    with suppress(RefusedStep):
        for delivery in job.pager.pages(channel, channel.first(since, job.pager.client.now())):
            part = delivery.parts[table.copy.name]
            if part.whole or (delivery.next and delivery.next.whole):
                return False
            table.take(part, in_flux=True)
        return True
    return False
