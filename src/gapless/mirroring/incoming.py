"""Tables' rows on their way from the server into their stages."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec import Struct

from gapless.errors import TryAgainError
from gapless.mirroring.channels import Channel, Checkpoints, Delivery, Part
from gapless.mirroring.client import Params
from gapless.mirroring.columns import Shape
from gapless.mirroring.copies import Copy
from gapless.mirroring.decoding import decode_rows
from gapless.mirroring.paging import Pager, RefusedStep
from gapless.mirroring.staging import Stage
from gapless.mirroring.styles import Marks

_MOST_RESTARTS = 4


class StaleTables(Exception):
    """The server says that these tables are behind their source."""

    def __init__(self, names: set[str], *, lasting: bool = False) -> None:
        self.names = names
        self.lasting = lasting  # it has been asked more than once already


class Incoming:
    """What has arrived for one table since its last commit. That may be several runs, each from the end of the last."""

    def __init__(self, copy: Copy, stage: Stage) -> None:
        self.copy, self.stage, self.shape = copy, stage, copy.shape
        self.checkpoint = copy.checkpoint  # where the next run starts
        self.whole = False  # the stage has every row, so the table must lose the others
        self.receiving = False  # if not, the present run's rows are dropped, and another run must bring them
        self.clear_if_whole = True  # the present run has not begun a read of every row
        self.saw_rows = False

    def begin_run(self) -> None:
        self.receiving = self.clear_if_whole = True

    def start_over(self) -> None:
        """Forget all since the last commit but the shape, and ignore the rest of the present run."""
        self.stage.clear()
        self.whole = self.receiving = False
        self.checkpoint = self.copy.checkpoint if self.copy.keeps_values(self.copy.held, self.shape) else None

    def take(self, part: Part, *, in_flux: bool = False) -> None:
        if self.receiving and part.whole and self.clear_if_whole:
            self.stage.clear()
            self.whole, self.clear_if_whole, self.checkpoint = True, False, None
        if part.rows or part.deleted:
            self.saw_rows = True
            # Rows that are dropped still shape the columns, so that the next run does not have to widen them again.
            rows = decode_rows(part, self.shape, self.copy.feed, self.copy.destination.naming)
            self._widen(rows.shape)
            if self.receiving:
                self.stage.add(rows, in_flux=in_flux)
        if self.receiving and part.checkpoint:
            self.checkpoint = part.checkpoint

    def _widen(self, shape: Shape) -> None:
        if shape == self.shape:
            return
        stage_survives = self.stage.is_empty or self.copy.keeps_values(self.stage.state.shape or self.shape, shape)
        table_survives = self.whole or self.copy.keeps_values(self.copy.held, shape)
        self.shape = shape
        if not (stage_survives and table_survives):
            self.start_over()


class Bookmark(Struct, frozen=True):
    """The middle of a run, for another process to go on from."""

    params: Params
    draft: Marks
    received: int


class Run:
    """A channel's pages, from its tables' checkpoints or from a bookmark, to the end."""

    def __init__(
        self, pager: Pager, channel: Channel, tables: Mapping[str, Incoming], bookmark: Bookmark | None = None
    ) -> None:
        self.channel = channel
        self._pager, self._tables, self._bookmark = pager, tables, bookmark
        self.received = bookmark.received if bookmark else 0
        self.total: int | None = None

    def pages(self, *, accept_stale: bool = False) -> Iterator[Delivery]:
        """The caller passes each part to its table before it asks for the next page."""
        if self._bookmark:
            return self._resumed(self._bookmark)
        return self._from_checkpoints(accept_stale)

    def _resumed(self, bookmark: Bookmark) -> Iterator[Delivery]:
        with suppress(RefusedStep):  # the cursor may be days old, so no refusal of it is a reason to fail
            yield from map(
                self._counted, self._pager.pages(self.channel, self.channel.resume(bookmark.params, bookmark.draft))
            )
            return
        self._start_over()

    def _from_checkpoints(self, accept_stale: bool) -> Iterator[Delivery]:
        now = self._pager.client.now
        step, restarts = self.channel.first(self._checkpoints(), now()), 0
        while True:
            for name in self.channel.names:
                self._tables[name].begin_run()
            try:
                for number, delivery in enumerate(self._pager.pages(self.channel, step)):
                    # If the first page is fresh, the run has every write that was committed before it began.
                    stale = {name for name, part in delivery.parts.items() if part.stale}
                    if stale and number == 0 and not accept_stale:
                        raise StaleTables(stale)
                    yield self._counted(delivery)
                return
            except RefusedStep as refused:
                self._start_over()
                remedy = self.channel.remedy(refused.step, refused.refusal, self._checkpoints(), now())
                if remedy is None:
                    raise refused.refusal from None
                step, restarts = remedy, restarts + 1
                if restarts > _MOST_RESTARTS:
                    message = f"The run had to start again {restarts} times. {refused.refusal.message}"
                    raise TryAgainError(message) from None

    def _checkpoints(self) -> Checkpoints:
        return {name: self._tables[name].checkpoint for name in self.channel.names}

    def _start_over(self) -> None:
        self.received, self.total = 0, None
        for name in self.channel.names:
            self._tables[name].start_over()

    def _counted(self, delivery: Delivery) -> Delivery:
        self.received += sum(len(part.rows) + len(part.deleted) for part in delivery.parts.values())
        self.total = self.total or delivery.total or None
        return delivery
