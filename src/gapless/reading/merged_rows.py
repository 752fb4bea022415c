"""A table's rows as a caller with several owners sees them."""

from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import Any, TypeVar

from msgspec.structs import replace

from gapless.access.rules.memberships import Memberships, fixed
from gapless.reading.merged_feed import MergedFeed, key_only
from gapless.reading.ranked_rows import ranked_rows
from gapless.reading.repeats import overlapping, repeats
from gapless.reading.timeline import Timeline
from gapless.store.framing import joined
from gapless.store.interface import View
from gapless.store.model import OWNER_BYTES, Departure, FeedPosition, Frame, Page, Selection, State, Version, page_bytes
from gapless.store.owners import FOR_EVER

T = TypeVar("T")

_SMALLEST_BATCH, _LARGEST_BATCH = 64, 10_001


class MergedRows:
    """See `rows.Rows`. `ledger` is the state in which the memberships were read, unless they are the key's own."""

    def __init__(self, view: View, memberships: Memberships, ledger: State | None = None) -> None:
        self._view = view
        self._memberships = memberships
        self.members_known = _readable_until(view.state, memberships, ledger) if ledger else 0
        self.state = _seen_until(view.state, memberships, ledger, self.members_known) if ledger else view.state
        self.newest_shown = 0

    def pin(self, members_known: int) -> int:
        self._memberships = fixed(tuple(self._memberships.owners_at(members_known)))
        self.state = self._view.state
        return len(self._memberships.present)

    def left_after(self, stamp: int) -> bool:
        return self._memberships.last_left > stamp

    def last_change(self) -> int:
        tallies = self._view.owners.tallies(self._memberships.present).values()
        return max([self._memberships.changed, *(tally.changed for tally in tallies)])

    def count(self, selection: Selection) -> int:
        tallies = self._view.owners.tallies(self._memberships.owners_at(self.state.horizon))
        self.newest_shown = max([self.newest_shown, *(tally.changed for tally in tallies.values())])
        rows = {owner: tally.rows for owner, tally in tallies.items() if tally.rows}
        if selection.is_filtered:
            rows = {owner: found for owner in rows if (found := self._view.count(replace(selection, owner=owner)))}
        return sum(rows.values()) - self._count_repeats(rows, selection)

    def _count_repeats(self, rows: dict[bytes, int], selection: Selection) -> int:
        """`rows` says how many each owner has. The largest group of owners that share no row is not looked at."""
        if not (groups := overlapping(self.state, rows)):
            return 0
        *smaller, largest = sorted(groups, key=lambda group: sum(rows[owner] for owner in group))
        others = [owner for group in smaller for owner in group]
        reached = dict.fromkeys(largest, 0) | dict.fromkeys(others, FOR_EVER)  # so the repeats are all the others'
        view, live = self._view.owners, self._timeline(_LARGEST_BATCH).live(b"", dict.fromkeys(others, 0))
        return sum(
            len(repeats(view, reached, view.listing(batch, selection, FOR_EVER).stamps, FOR_EVER))
            for batch in self._batches((stamp for _, _, stamp in live), _LARGEST_BATCH)
        )

    def find(self, key: bytes) -> Version | None:
        owners, view = self._memberships.owners_at(self.state.horizon), self._view.owners
        versions = [
            Version(max(stamp, owners[owner]), key, owner, deleted, None, body)
            for stamp, _, owner, deleted, _, body in view.fetch(view.stamps_of([key], FOR_EVER), Selection(), FOR_EVER)
            if owner is not None and owner in owners and not (deleted and stamp <= owners[owner])
        ]
        if not versions:
            return self._lost_by_leaving(key)
        live = [version for version in versions if not version.deleted]
        found = min(live) if live else max(versions)  # by their stamps
        self.newest_shown = max(self.newest_shown, found.stamp)
        return found

    def _lost_by_leaving(self, key: bytes) -> Version | None:
        """So that a list can go on after a row of an owner that the caller has left since."""
        view, timeline = self._view.owners, self._timeline(1)
        for _, _, owner, *_ in view.fetch(view.stamps_of([key], FOR_EVER), Selection(), FOR_EVER, bodies=False):
            leaving = None if owner is None else timeline.last_leaving(owner, FOR_EVER)
            if leaving and next(timeline.held(leaving, key), None) == key:
                return Version(leaving.stamp, key, owner, True, None, key_only(self.state, key))
        return None

    def by_key(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page:
        owners = self._memberships.owners_at(self.state.horizon)
        stamps = self._timeline(limit).by_key(after, owners)
        rows = (
            (key, max(stamp, owners[owner or b""]), False, body)
            for batch in self._batches(stamps, limit)
            for stamp, key, owner, _, matches, body in self._view.owners.fetch(batch, selection, FOR_EVER)
            if matches
        )
        return self._listed(rows, frame, limit)

    def by_rank(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page:
        owners = self._memberships.owners_at(self.state.horizon)
        return self._listed(ranked_rows(self._view, owners, selection, after, limit), frame, limit)

    def _listed(self, rows: Iterable["_Row"], frame: Frame, limit: int) -> Page:
        shown, page = page_of(rows, frame, limit)
        self.newest_shown = max([self.newest_shown, *(stamp for _, stamp, _, _ in shown)])
        return replace(page, last_key=shown[-1][0]) if shown else page

    def by_stamp(
        self, selection: Selection, frame: Frame, *, after: FeedPosition, at: int, limit: int, tombstones: bool
    ) -> Page:
        stretches = self._timeline(limit).stretches(after, at, changes=True, joins=True, leaves=tombstones)
        return self._feed(selection, at, limit).page(stretches, frame, tombstones=tombstones)

    def departed(self, selection: Selection, *, after: FeedPosition, at: int, limit: int) -> list[Departure]:
        # A row that stops matching is a live version, so with filters those must be looked at too.
        stretches = self._timeline(limit).stretches(after, at, changes=selection.is_filtered, joins=False, leaves=True)
        return list(islice(self._feed(selection, at, limit).departures(stretches), limit))

    def _feed(self, selection: Selection, at: int, limit: int) -> MergedFeed:
        owners = self._memberships.owners_at(at)
        return MergedFeed(self._view, self._timeline(limit), owners, selection, at, limit, self._batch_sizes(limit))

    def _timeline(self, limit: int) -> Timeline:
        batch = max(_SMALLEST_BATCH, min(limit + 1, _LARGEST_BATCH))
        return Timeline(self._view.owners, self._memberships, batch, self.state.stays_since)

    def _batches(self, items: Iterator[T], limit: int) -> Iterator[list[T]]:
        return takewhile(bool, (list(islice(items, size)) for size in self._batch_sizes(limit)))

    def _batch_sizes(self, limit: int) -> Iterator[int]:
        """The first is just enough for a page. If that was not enough, many do not match, so the rest are larger."""
        most = max(1, min(_LARGEST_BATCH, page_bytes.get() // (self.state.widest or 1)))
        size = min(limit + 1, most)
        while True:
            yield size
            size = min(2 * size, most)


def _readable_until(table: State, memberships: Memberships, ledger: State) -> int:
    """A member reads no further than the memberships are known: a later row may be from after it left.

    It also stops short of a joining that would bring the last good version of a bad row, overwritten before then.
    """
    newest_first = sorted((row for row in table.bad_rows if row.refused_at), key=lambda row: -row.refused_at)
    refused_at = {owner: row.refused_at for row in newest_first for owner in row.owners}  # each one's oldest
    joinings = memberships.present.items() if refused_at else ()
    held_up = (joined - 1 for owner, joined in joinings if joined >= refused_at.get(owner[:OWNER_BYTES], FOR_EVER))
    return min([ledger.horizon, *held_up])


def seen_by_member(table: State, memberships: Memberships, ledger: State) -> State:
    return _seen_until(table, memberships, ledger, _readable_until(table, memberships, ledger))


def _seen_until(table: State, memberships: Memberships, ledger: State, readable: int) -> State:
    horizon = min(table.horizon, readable)
    downtime = table.downtime_around(horizon, horizon)  # a checkpoint from within one would be refused
    follows_ledger = table.spec and ledger.spec and table.spec.ledger == ledger.spec.table
    return replace(
        table,
        layout=table.layout if follows_ledger else None,  # until then, it keeps no stays
        horizon=downtime.horizon if downtime else horizon,
        # Nothing says which rows it held in an owner that it left before there were stays, so it must start again.
        floor=max(table.floor, ledger.floor, memberships.last_left_before(table.stays_since)),
        born=max(table.born, ledger.born),
        taken_over=table.taken_over and max(table.born, ledger.born) + 1,  # nothing says whose member it was before
        changed=max(table.changed, memberships.changed),
    )


# Where a row is in its list, its stamp, whether it is deleted, and its body.
_Row = tuple[Any, int, bool, bytes]


def page_of(rows: Iterable[_Row], frame: Frame, limit: int) -> tuple[list[_Row], Page]:
    """As many of the rows as go on a page, and that page."""
    shown, size, more = list[_Row](), 0, False
    for row in rows:
        size += len(row[3])
        if more := len(shown) == limit or (size > page_bytes.get() and len(shown) > 0):
            break
        shown.append(row)
    return shown, Page(parts=[joined(frame, [row[1:] for row in shown])], count=len(shown), more=more)
