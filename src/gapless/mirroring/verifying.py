"""Comparing a copy with a fresh read of every row.

The source may be written meanwhile. So after the read we ask what has changed since the copy's checkpoint, and leave
those keys out: the next run will overwrite them anyway. Any other difference is real.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from gapless.errors import ConfigError, GaplessError, nearest
from gapless.mirroring.client import shown
from gapless.mirroring.feeds import Feed, Recipe
from gapless.mirroring.job import Job
from gapless.mirroring.paging import StartAgain
from gapless.mirroring.results import TableCheck, TableResult
from gapless.mirroring.staging import Stage
from gapless.mirroring.styles import Step
from gapless.mirroring.syncing import Copy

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
        for tables in [[name] for name in names] if recipe.style in ("watermark", "position") else [names]:
            feeds, gone = job.plan(recipe, tables)
            yield from (_verify(job, feed, repair) for feed in feeds)
            yield from (TableCheck(name, "gone") for name in gone)


def _verify(job: Job, feed: Feed, repair: bool) -> TableCheck:
    check = TableCheck(feed.name)
    try:
        if error := job.sync(feed, required=True).error:
            raise error
        copy = job.copy(feed)
        copy.retrying(copy.first_step(None), partial(_compare, copy, check))
        if copy.checkpoint is None or (check.count and repair):
            copy.sync(TableResult(feed.name), rebuild=True)
        if check.count:
            check.status = "repaired" if repair else "differs"
    except GaplessError as error:
        check.status, check.error = "failed", error
    return check


def _compare(copy: Copy, check: TableCheck, start: Step) -> None:
    """Fill in `check`. If all of the table is out of date by the end, drop the copy's checkpoint instead."""
    with suppress(_RollBack), copy.destination.transaction():
        stage = Stage(copy.destination, copy.feed.name, copy.held, copy.shape)
        for step, page in copy.pages(start):
            copy.take(stage, step, page)
        if copy.checkpoint and _excuse_changes(copy, stage):
            check.count, found = stage.compare(_MOST_LISTED)
            check.differences = tuple(found)
        else:
            copy.checkpoint = None
        raise _RollBack


def _excuse_changes(copy: Copy, stage: Stage) -> bool:
    """Mark the keys that have changed since the checkpoint. False if the server cannot say which they are."""
    copy.pager.known.clear()
    try:
        for step, page in copy.pages(copy.first_step(copy.checkpoint)):
            if page.next and page.next.whole:
                return False
            copy.take(stage, step, page, in_flux=True)
    except StartAgain:
        return False
    return True
