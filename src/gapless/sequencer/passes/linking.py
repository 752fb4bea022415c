"""Finds which rows of a joined table have really changed, so that only the objects that they join are read again.

The store keeps *links* for such a table: digests of its rows, in the columns that are used. A pass works them out
again, for the queue's entries or, if the table was truncated, rebuilt or altered, for all. The joining values of those
that differ take the place of its entries.

Triggers queue joining values, both old and new. So there a link is the sum of the digests of all rows with one value,
and children need no key. A scan or the log can only say which rows have changed. Then the table goes *by row*: each row
has a link under its primary key, which also remembers its joining value, and so a child's old parent.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from itertools import repeat

from gapless.config.spec import Layout, Spec
from gapless.sequencer.passes.bodies import Bodies
from gapless.sequencer.passes.scratch import MODULUS, Scratch
from gapless.source.interface import BATCH_ROWS, OddKeyError, RowError, TableSnapshot, Taps
from gapless.store.links import LONGEST_KEY, Link, LinksWriter
from gapless.store.model import Linked

LEAST_ROWS = 1000  # a served table with fewer is rescanned in no time, and needs no links
# A joined table with more than this share of the served one's rows gets none either. They would double the work of
# each write to it, and to read it costs about as much as a rescan anyway.
LARGEST_SHARE = 0.5
# A table that goes by row costs a rescan at each write unless it has links. So it goes without only if it is vast.
LARGEST_SHARE_BY_ROW = 100


class LinksFailedError(Exception):
    """Only a rescan can tell what has changed, after all."""


def can_tell(linked: Linked | None, taps: Taps) -> bool:
    """Whether links make up for all that the queue has missed."""
    if not linked or taps.unwatched is None:
        return False
    return linked.signature == taps.signature and set(taps.unwatched) <= set(linked.taps)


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
        self.linked = linked if linked and linked.signature == snapshot.taps.signature else None
        self._store = store
        self._snapshot = snapshot
        self._scratch = scratch
        self._check_stopped = check_stopped

    def queues(self) -> Iterator[TableSnapshot]:
        """Snapshots whose queues, between them, lead to every row that may have changed. The table's own is first."""
        snapshot, unwatched = self._snapshot, self._snapshot.taps.unwatched or ()
        by_row = snapshot.taps.by_row.keys() & snapshot.taps.queued
        if not by_row <= {*(self.linked.taps if self.linked else ())}:
            raise LinksFailedError
        if not (self.linked and self.linked.taps):
            yield snapshot
            return
        for tap in sorted({*snapshot.taps.queued, *unwatched}):
            try:
                if tap in self.linked.taps:
                    for values in self._update(tap, whole=tap in unwatched):
                        yield snapshot.narrowed(tap, values)
                    continue
            except (OddKeyError, RowError):
                self._keep_only([other for other in self.linked.taps if other != tap], self.linked.rows)
                if tap in unwatched or tap in by_row:
                    raise LinksFailedError from None
            yield snapshot.narrowed(tap)

    def is_due(self, rows: int) -> bool:
        """Whether to choose again which tables have links, now that the served one has so many rows."""
        return bool(self._snapshot.taps.signature) and (not self.linked or rows > max(2 * self.linked.rows, LEAST_ROWS))

    def renew(self, rows: int) -> None:
        """Make the links anew. The store must have every change in the snapshot."""
        taps, kept = self._snapshot.taps, []
        for tap in range(1, taps.number) if taps.signature else ():
            if tap not in taps.by_row and rows < LEAST_ROWS:
                continue
            most = max(rows, LEAST_ROWS) * LARGEST_SHARE_BY_ROW if tap in taps.by_row else int(rows * LARGEST_SHARE)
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
        self.linked = Linked(signature, taps, rows) if (signature := self._snapshot.taps.signature) else None

    def _update(self, tap: int, *, whole: bool) -> Iterator[list[bytes]]:
        """Bring a tap's links up to date. Yields the joining values of those that have changed, as bodies."""
        table, joining = self._snapshot.joined_table(tap), self._snapshot.taps.by_row.get(tap)
        keys, values = _bodies(table.layout), _bodies(Layout(table.layout.columns, joining or table.layout.key))
        for links in self._work_out(tap, table, keys, values if joining else None, whole=whole):
            self._check_stopped()
            if changed := self._put(tap, links):
                yield [*map(values.of_key, changed)]

    def _work_out(
        self, tap: int, table: TableSnapshot, keys: Bodies, values: Bodies | None, *, whole: bool
    ) -> Iterator[Mapping[bytes, Link]]:
        """The links that may differ from the store's. Put each batch there before taking the next."""
        scratch = self._scratch
        scratch.forget_links()
        for doubtful in self._stored(tap) if whole else (keys.read(bodies)[0] for bodies in table.queued_keys()):
            scratch.add_up((key, *Link()) for key in doubtful)  # which is what remains if no row has it any more
        for batch in table.all_rows() if whole else table.queued_rows():
            self._check_stopped()
            joins = values.read(batch.bodies)[0] if values else repeat(None)
            scratch.add_up(zip(keys.read(batch.bodies)[0], map(_digest, batch.bodies), joins, strict=False))
        while links := scratch.take_links(BATCH_ROWS):
            yield links

        if not whole and table.taps.loses_rows and (surviving := table.surviving_keys(self._store.count(tap))):
            for bodies in surviving:
                self._check_stopped()
                scratch.add_up((key, *Link()) for key in keys.read(bodies)[0])
            for stored in self._stored(tap):
                yield dict.fromkeys(scratch.without_links(stored), Link())

    def _put(self, tap: int, links: Mapping[bytes, Link]) -> list[bytes]:
        """Returns the joining values, old and new, of those that differ. An empty one is a null, and joins nothing."""
        if max(map(len, links), default=0) > LONGEST_KEY:
            raise OddKeyError("")
        held = self._store.get(tap, [*links]) if links else {}
        changed = {key: links[key] for key in sorted(links) if key and held.get(key, Link()) != links[key]}
        self._store.put(tap, changed)
        sides = ((key, link) for key in changed for link in (held.get(key), changed[key]) if link and link.digest)
        return sorted({key if link.joins is None else link.joins for key, link in sides} - {b""})

    def _stored(self, tap: int) -> Iterator[list[bytes]]:
        keys = [b""]
        while keys := self._store.keys(tap, keys[-1], BATCH_ROWS):
            yield keys


def _bodies(layout: Layout) -> Bodies:
    return Bodies(Spec(table=""), layout, layout)


def _digest(body: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(body, digest_size=8).digest()) % MODULUS or 1
