"""Bringing one table up to date: pages in, transactions out."""

from collections.abc import Callable, Iterator
from itertools import chain

from gapless.errors import ConfigError, GaplessError, TryAgainError, nearest
from gapless.mirroring.batches import read_batches
from gapless.mirroring.bookkeeping import Record, write_record
from gapless.mirroring.columns import Shape, with_declared, with_fields
from gapless.mirroring.destinations.base import MARK, Destination, NeededMoreRoom
from gapless.mirroring.feeds import Feed
from gapless.mirroring.paging import Pager, StartAgain
from gapless.mirroring.results import TableResult
from gapless.mirroring.staging import Stage
from gapless.mirroring.styles import Checkpoint, Page, Step

Progress = Callable[[str, int, int | None], None]  # a table, its rows received so far, and their total if known

_MOST_RESTARTS = 4


class Copy:
    """A feed's table in the destination."""

    def __init__(self, feed: Feed, record: Record | None, destination: Destination, pager: Pager, progress: Progress):
        self.feed, self.record, self.destination, self.pager = feed, record, destination, pager
        self._progress = progress
        self._received = 0
        self.held = self._inspect()
        shape = with_fields(Shape(self.held.columns, feed.key), [*feed.declared, *feed.key], destination.naming)
        self.shape = with_declared(shape, feed.declared, destination.stored_as)
        self.checkpoint = record.checkpoint if record and self._can_continue(record) else None
        if feed.declared:
            self._check_filters(self.shape)

    def _inspect(self) -> Shape:
        """The shape of the table as it stands: the user may have dropped it, or some of its columns."""
        name = self.feed.name
        if name.lower().startswith("_gapless") or "\0" in name or not name:
            raise ConfigError("A mirrored table cannot have that name.")
        with self.destination.transaction():
            found = self.destination.describe(name)
        if found is None:
            return Shape()
        definition, columns = found
        if self.record is None or MARK not in definition:
            raise ConfigError(
                f"{self.destination.label} already has something named {name!r} that is not this mirror's.",
                hint="Rename or drop it, choose other tables with --table, or use another destination.",
            )
        return Shape(tuple(c for c in self.record.shape.columns if c.name in columns), self.record.shape.key)

    def _can_continue(self, record: Record) -> bool:
        same_owner = record.checkpoint["vouched"] or record.credential == self.pager.client.fingerprint
        same_rows = (record.origin, record.recipe.filters) == (self.feed.origin, self.feed.recipe.filters)
        same_table = record.shape == self.held and record.shape.key == self.feed.key
        return same_owner and same_rows and same_table and self._keeps_values(self.held, self.shape)

    def _keeps_values(self, old: Shape, new: Shape) -> bool:
        before = old.by_field
        return all(self.destination.keeps_values(before.get(column.field), column) for column in new.columns)

    def _check_filters(self, shape: Shape) -> None:
        for field, _ in self.feed.recipe.filters:
            if field not in shape.by_field:
                raise ConfigError(f"There is no column {field!r} to filter by.", hint=nearest(field, shape.by_field))

    def first_step(self, checkpoint: Checkpoint | None) -> Step:
        return self.feed.style.first(checkpoint, self.pager.client.now())

    def pages(self, step: Step) -> Iterator[tuple[Step, Page]]:
        self._received = 0
        return self.pager.pages(self.feed.style, step, self.checkpoint)

    def retrying(self, step: Step, run: Callable[[Step], None]) -> None:
        """Call `run` from `step`, and again from wherever it asks to start."""
        restarts = 0
        while True:
            shape = self.shape
            try:
                return run(step)
            except NeededMoreRoom:
                continue
            except StartAgain as again:
                restarts += self.shape == shape  # a column can only widen a few times, so those need no limit
                if restarts > _MOST_RESTARTS:
                    raise TryAgainError(f"The run had to start again {restarts} times. {again.reason}") from None
                step = again.step

    def take(self, stage: Stage, step: Step, page: Page, *, in_flux: bool = False) -> None:
        total = None if page.total is None else self._received + page.total
        for batch in read_batches(page, stage.shape, self.feed, self.destination.naming, self.destination.batch_rows):
            if not self._keeps_values(stage.shape, batch.shape):  # only the server still has those values exactly
                self.shape, self.checkpoint = batch.shape, None
                if not (step.whole and stage.is_empty):
                    raise StartAgain(self.first_step(None), "A column had to widen.")
            stage.add(batch, in_flux=in_flux)
            self._received += batch.received
        self._progress(self.feed.name, self._received, total)

    def sync(self, result: TableResult, *, rebuild: bool = False) -> None:
        """Apply one run, counting into `result` as each part of it commits."""
        self.retrying(self.first_step(None if rebuild else self.checkpoint), lambda step: self._run(step, result))

    def _run(self, start: Step, result: TableResult) -> None:
        pages = self.pages(start)
        for first in pages:  # the transaction starts only once there is something to write
            with self.destination.transaction():
                stage = Stage(self.destination, self.feed.name, self.held, self.shape)
                for step, page in chain([first], pages):
                    self.take(stage, step, page)
                    if page.checkpoint is not None:
                        break
                else:
                    raise GaplessError("The run ended without a checkpoint.")
                if step.whole and self._received:
                    self._check_filters(stage.shape)
                added, changed, removed = stage.merge(whole=step.whole)
                credential = self.pager.client.fingerprint
                record = Record(self.feed.recipe, self.feed.origin, credential, stage.shape, page.checkpoint)
                if record != self.record:
                    write_record(self.destination, self.feed.name, record)
            if step.whole and (start.whole or self.checkpoint is None) and result.status == "current":
                result.status = "rebuilt" if self.held.columns else "created"
            result.added += added
            result.changed += changed
            result.removed += removed
            self.record, self.checkpoint = record, record.checkpoint
            self.held = self.shape = record.shape
