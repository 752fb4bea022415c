"""A table's rows on their way from a feed into its stage."""

from dataclasses import replace

from gapless.mirroring.columns import Shape
from gapless.mirroring.copies import Copy
from gapless.mirroring.decoding import decode_rows, fields_in
from gapless.mirroring.feeds import Page
from gapless.mirroring.staging import Stage

_BATCH_ROWS = 2000  # so few that their values stay in the processor's cache from decoding to writing


class Incoming:
    """What has arrived for one table since its last commit. That may be several runs, each from the end of the last."""

    def __init__(self, copy: Copy, stage: Stage) -> None:
        self.copy, self.stage, self.shape = copy, stage, copy.shape
        self.checkpoint = copy.checkpoint  # where the next run starts
        self.whole = False  # the stage has every row, so the table must lose the others
        self.receiving = False  # if not, the present run's rows are dropped, and another run must bring them
        self.saw_rows = False
        self.exact_at: float | None = None
        self._seen_fields: set[str] = set()

    @property
    def sent_fields(self) -> tuple[str, ...]:
        """The fields that the server sends. If it declares none, only a read of every row can show that one is gone."""
        copy = self.copy
        sent = self._seen_fields | (self.shape.by_field.keys() - copy.held.by_field.keys())
        if not (self.whole and self._seen_fields - {*self.shape.key, *copy.offer.feed.protocol_fields}):
            sent |= set(copy.sent_fields)
        return tuple(field for field in self.shape.by_field if field in (copy.offer.declared or sent))

    def begin_whole_read(self) -> None:
        if self.receiving:
            self.stage.clear()
            self.whole, self.checkpoint = True, None

    def start_over(self) -> None:
        """Forget all since the last commit but the shape, and ignore the rest of the present run."""
        self.stage.clear()
        self.whole = self.receiving = False
        self.checkpoint = self.copy.checkpoint if self.copy.keeps_values(self.copy.held, self.shape) else None

    def take(self, page: Page, *, in_flux: bool = False) -> None:
        if page.rows or page.deleted:
            self.saw_rows = True
            for batch in self._batches(page):
                self._take_batch(batch, in_flux)
            self.copy.destination.end_page()
        if self.receiving and page.checkpoint is not None:
            self.checkpoint = page.checkpoint

    def _batches(self, page: Page) -> list[Page]:
        """A page stays in one piece while it has types to tell, or if it may have deletions.

        Those go before or after all of its rows, and not in their order: see `Stage.add`.
        """
        columns = self.shape.columns
        knows_types = columns and all(column.used or column.declared for column in columns)
        if page.deleted or self.copy.offer.feed.tombstone_field or not knows_types:
            return [page]
        return [Page(page.rows[start : start + _BATCH_ROWS]) for start in range(0, len(page.rows), _BATCH_ROWS)]

    def _take_batch(self, batch: Page, in_flux: bool) -> None:
        # Rows that are dropped still shape the columns, so that the next run does not have to widen them again.
        rows = decode_rows(batch, self.shape, self.copy.offer, self.copy.naming)
        self._note_fields(batch)
        self._widen(self.copy.with_room_for_old_values(rows.shape))
        if self.receiving:
            deletes_last = self.copy.offer.feed.deletes_last
            self.stage.add(replace(rows, shape=self.shape), deletes_last=deletes_last, in_flux=in_flux)

    def _note_fields(self, page: Page) -> None:
        """To look into every row is slow, and the first one usually has all the fields."""
        if not self.copy.offer.declared:
            self._seen_fields |= fields_in(page.rows[:1])
            if self.whole and not self._seen_fields.issuperset(self.copy.sent_fields):
                self._seen_fields |= fields_in(page.rows)

    def _widen(self, shape: Shape) -> None:
        if shape == self.shape:
            return
        stage_survives = self.stage.is_empty or self.copy.keeps_values(self.stage.state.shape or self.shape, shape)
        table_survives = self.whole or self.copy.keeps_values(self.copy.held, shape)
        self.shape = shape
        if not (stage_survives and table_survives):
            self.start_over()
