"""Finds which rows of a joined table have really changed, so that only the objects that they join are read again.

For each joining value of such a table, the store keeps a *link*: the sum of the digests of the rows with that value,
in the columns that are used. A pass works the sums out again, for the queued values or, if the table was truncated,
rebuilt or altered, for all. Those that differ take the place of its entries in the queue.

A link for each row would tell no more, since a change is followed back by its joining value alone. And children with
no key need none.
"""

import hashlib
from collections.abc import Callable, Iterator

from gapless.config.spec import Spec
from gapless.sequencer.passes.bodies import Bodies
from gapless.sequencer.passes.scratch import MODULUS, Scratch
from gapless.source.interface import BATCH_ROWS, OddKeyError, RowError, TableSnapshot, Taps
from gapless.store.links import LONGEST_VALUE, LinksWriter
from gapless.store.model import Linked

LEAST_ROWS = 1000  # a served table with fewer is rescanned in no time, and needs no links
# A joined table with more than this share of the served one's rows gets none either. They would double the work of
# each write to it, and to read it costs about as much as a rescan anyway.
LARGEST_SHARE = 0.5


class LinksFailedError(Exception):
    """Only a rescan can tell what has changed, after all."""


def can_tell(linked: Linked | None, taps: Taps) -> bool:
    """Whether links make up for all that the queue has missed."""
    if not linked or taps.unwatched is None:
        return False
    return linked.shape == taps.shape and set(taps.unwatched) <= set(linked.taps)


class Linker:
    """For one pass. `linked` is what its state must then say."""

    def __init__(
        self,
        linked: Linked | None,
        store: LinksWriter,
        snapshot: TableSnapshot,
        scratch: Scratch,
        check_stopped: Callable[[], None],
    ) -> None:
        self.linked = linked if linked and linked.shape == snapshot.taps.shape else None
        self._store = store
        self._snapshot = snapshot
        self._scratch = scratch
        self._check_stopped = check_stopped

    def queues(self) -> Iterator[TableSnapshot]:
        """Snapshots whose queues, between them, lead to every row that may have changed. The table's own is first."""
        snapshot, unwatched = self._snapshot, self._snapshot.taps.unwatched or ()
        if not (self.linked and self.linked.taps):
            yield snapshot
            return
        for tap in sorted({*snapshot.taps.queued, *unwatched}):
            try:
                if tap in self.linked.taps:
                    for values in self._update(tap, whole=tap in unwatched):
                        yield snapshot.narrowed(tap, [*values])
                    continue
            except (OddKeyError, RowError):
                self._keep_only([other for other in self.linked.taps if other != tap], self.linked.rows)
                if tap in unwatched:
                    raise LinksFailedError from None
            yield snapshot.narrowed(tap)

    def is_due(self, rows: int) -> bool:
        """Whether to choose again which tables have links, now that the served one has so many rows."""
        return bool(self._snapshot.taps.shape) and (not self.linked or rows > max(2 * self.linked.rows, LEAST_ROWS))

    def renew(self, rows: int) -> None:
        """Make the links anew. The store must have every change in the snapshot."""
        taps, most, kept = self._snapshot.taps, int(rows * LARGEST_SHARE), []
        for tap in range(1, taps.number) if taps.shape and rows >= LEAST_ROWS else ():
            try:
                if self._snapshot.joined_table(tap).count(most + 1) <= most:
                    for _ in self._update(tap, whole=True):
                        pass
                    kept.append(tap)
            except (OddKeyError, RowError):
                continue
        self._keep_only(kept, rows)

    def _keep_only(self, taps: list[int], rows: int) -> None:
        self._store.clear(keep=taps)
        self.linked = Linked(shape, taps, rows) if (shape := self._snapshot.taps.shape) else None

    def _update(self, tap: int, *, whole: bool) -> Iterator[Iterator[bytes]]:
        """Bring a tap's links up to date. Yields the values whose digests have changed, as key-only bodies."""
        table, scratch = self._snapshot.joined_table(tap), self._scratch
        bodies = Bodies(Spec(table=""), table.layout, table.layout)
        scratch.forget_sums()
        for values in self._stored(tap) if whole else (bodies.read(keys)[0] for keys in table.queued_keys()):
            scratch.add_up((value, 0) for value in values)  # which is what remains if no row has it any more
        for batch in table.all_rows() if whole else table.queued_rows():
            self._check_stopped()
            scratch.add_up(zip(bodies.read(batch.bodies)[0], map(_digest, batch.bodies), strict=True))
        while sums := scratch.take_sums(BATCH_ROWS):
            self._check_stopped()
            if max(map(len, sums)) > LONGEST_VALUE:
                raise OddKeyError("")
            held = self._store.digests(tap, [*sums])
            # The empty value is a null, which joins nothing.
            if changed := {value: sums[value] for value in sorted(sums) if value and held.get(value, 0) != sums[value]}:
                self._store.put(tap, changed)
                yield map(bodies.of_key, changed)

    def _stored(self, tap: int) -> Iterator[list[bytes]]:
        values = [b""]
        while values := self._store.values(tap, values[-1], BATCH_ROWS):
            yield values


def _digest(body: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(body, digest_size=8).digest()) % MODULUS
