"""A table's rows as a caller with several owners sees them. Each row is stored once, under its own owner."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice, takewhile
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gapless.access import members
from gapless.access.members import Memberships
from gapless.access.ranked_rows import ranked_rows
from gapless.access.timeline import Stretch, Timeline
from gapless.store.framing import joined
from gapless.store.interface import View
from gapless.store.model import Departure, Frame, Page, Place, Selection, State, Version, page_bytes
from gapless.store.owners import FOR_EVER, Fetched
from gapless.store.row_keys import key_parts

T = TypeVar("T")

_SMALLEST_BATCH, _LARGEST_BATCH = 64, 10_001


class MergedRows:
    """See `rows.Rows`. `ledger` is the state in which the memberships were read, unless they are the key's own."""

    def __init__(self, view: View, memberships: Memberships, ledger: State | None = None) -> None:
        self._view = view
        self._memberships = memberships
        self.state = seen_by_member(view.state, memberships, ledger) if ledger else view.state
        self.members_known = ledger.horizon if ledger else 0
        self.newest_shown = 0

    def pin(self, members_known: int) -> None:
        self._memberships = members.fixed(tuple(self._memberships.owners_at(members_known)))
        self.state = self._view.state

    def left_after(self, stamp: int) -> bool:
        return self._memberships.last_left > stamp

    def last_change(self) -> int:
        tallies = self._view.owners.tallies(self._memberships.present).values()
        return max([self._memberships.changed, *(tally.changed for tally in tallies)])

    def count(self, selection: Selection) -> int:
        tallies = self._view.owners.tallies(self._memberships.owners_at(self.state.horizon))
        self.newest_shown = max([self.newest_shown, *(tally.changed for tally in tallies.values())])
        if not selection.is_filtered:
            return sum(tally.rows for tally in tallies.values())
        return sum(self._view.count(replace(selection, owner=owner)) for owner in tallies if tallies[owner].rows)

    def find(self, key: bytes) -> Version | None:
        owners, view = self._memberships.owners_at(self.state.horizon), self._view.owners
        versions = [
            Version(max(stamp, owners[owner]), key, owner, deleted, None, body)
            for stamp, _, owner, deleted, _, body in view.fetch(view.stamps_of([key], FOR_EVER), Selection(), FOR_EVER)
            if owner is not None and owner in owners and not (deleted and stamp <= owners[owner])
        ]
        if not versions:
            return self._lost_by_leaving(key)
        found = max(versions, key=lambda version: (not version.deleted, version.stamp))
        self.newest_shown = max(self.newest_shown, found.stamp)
        return found

    def _lost_by_leaving(self, key: bytes) -> Version | None:
        """So that a list can go on after a row of an owner that the caller has left since."""
        view = self._view.owners
        for _, _, owner, *_ in view.fetch(view.stamps_of([key], FOR_EVER), Selection(), FOR_EVER, bodies=False):
            spans = [span for span in self._memberships.spans.get(owner or b"", ()) if not span.is_open]
            if owner is not None and spans and next(self._timeline(1).held(owner, spans, key), None) == key:
                return Version(spans[-1].left, key, owner, True, None, self._key_only(key))
        return None

    def by_key(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page:
        owners = self._memberships.owners_at(self.state.horizon)
        stamps = (stamp for _, stamp in self._timeline(limit).by_key(after, owners))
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
        self, selection: Selection, frame: Frame, *, after: Place, at: int, limit: int, tombstones: bool
    ) -> Page:
        stretches = self._timeline(limit).stretches(after, at, changes=True, joins=True, leaves=tombstones)
        rows, room, last = list[tuple[int, bool, bytes]](), page_bytes.get(), Place(0)
        for stretch, versions in self._resolved(stretches, selection, at, limit, tombstones=tombstones, bodies=True):
            matching = [version for version in versions if version[4]] if selection.is_filtered else versions
            shown = matching[: limit - len(rows)]
            if self.state.may_overfill(limit):
                sizes = list(accumulate(len(version[5]) for version in shown))
                shown = shown[: max(bisect_right(sizes, room), not rows)]  # a row too large for any page goes alone
                room -= sizes[len(shown) - 1] if shown else 0
            if shown:
                rows += [(stretch.stamp or v[0], v[3], v[5]) for v in shown]
                last = stretch.place_of(*shown[-1][:2])
            if more := len(shown) < len(matching):
                break
        else:
            more = False
        return Page(rows=joined(frame, rows), count=len(rows), more=more, last_stamp=last.stamp, within=last.within)

    def departed(self, selection: Selection, *, after: Place, at: int, limit: int) -> list[Departure]:
        # A row that stops matching is a live version, so with filters those must be looked at too.
        stretches = self._timeline(limit).stretches(after, at, changes=selection.is_filtered, joins=False, leaves=True)
        gone = (
            Departure(stretch.stamp or stamp, key, stretch.place_of(stamp, key).within)
            for stretch, versions in self._resolved(stretches, selection, at, limit, tombstones=True, bodies=False)
            for stamp, key, _, deleted, matches, _ in versions
            if deleted or not matches
        )
        return list(islice(gone, limit))

    def _resolved(
        self, stretches: Iterator[Stretch], selection: Selection, at: int, limit: int, *, tombstones: bool, bodies: bool
    ) -> Iterator[tuple[Stretch, list[Fetched]]]:
        """The versions of each stretch, leaving out those that the caller is not to be sent."""
        for batch in _regrouped(stretches, self._batch_sizes(limit)):
            resolved = list(zip(batch, self._versions(batch, selection, at, bodies=bodies), strict=True))
            deleted_keys = [version[1] for _, versions in resolved for version in versions if version[3]]
            if not deleted_keys:
                yield from resolved
                continue
            last_word = self._last_word(deleted_keys, selection, at) if tombstones else {}
            for stretch, versions in resolved:
                if not tombstones or stretch.kind == "joined":  # what was deleted before the joining is not mentioned
                    yield stretch, [version for version in versions if not version[3]]
                else:
                    yield (
                        stretch,
                        [v for v in versions if not v[3] or last_word.get(v[1], 0) <= (stretch.stamp or v[0])],
                    )

    def _versions(
        self, batch: list[Stretch], selection: Selection, at: int, *, bodies: bool
    ) -> Iterator[list[Fetched]]:
        """A list for each stretch, from one statement."""
        stamps = list(chain.from_iterable(stretch.entries for stretch in batch if stretch.kind != "left"))
        fetched = self._view.owners.fetch(stamps, selection, at, bodies=bodies)
        by_stamp = {version[0]: version for version in fetched} if len(batch) > 1 else None
        for kind, entries, stamp, owner in batch:
            if kind == "left":
                yield [(stamp, key, owner, True, True, self._key_only(key) if bodies else b"") for key in entries]
            else:
                yield fetched if by_stamp is None else [by_stamp[entry] for entry in entries if entry in by_stamp]

    def _last_word(self, keys: list[bytes], selection: Selection, at: int) -> dict[bytes, int]:
        """For each key, the stamp before which a deletion must not be sent.

        A row that has moved to another of the caller's owners is not deleted for the caller. Nor is one that is still
        there when the caller has left and joined again.
        """
        owners, view = self._memberships.owners_at(at), self._view.owners
        last_word: dict[bytes, int] = {}
        stamps = [stamp for stamp in view.stamps_of(list(set(keys)), at) if stamp <= at]
        for stamp, key, owner, deleted, matches, _ in view.fetch(stamps, selection, at, bodies=False):
            if owner is None or owner not in owners:
                continue
            if matches and not deleted:
                last_word[key] = FOR_EVER
            elif stamp > owners[owner]:  # it is an entry of the feed itself
                last_word[key] = max(last_word.get(key, 0), stamp)
        return last_word

    def _key_only(self, key: bytes) -> bytes:
        assert self.state.layout
        fields = (column.field for column in self.state.layout.key)
        return msgspec.json.encode(dict(zip(fields, map(Raw, key_parts(key)), strict=True)))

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


def _regrouped(stretches: Iterator[Stretch], sizes: Iterator[int]) -> Iterator[list[Stretch]]:
    """Batches with these numbers of entries. A stretch is split where a batch ends."""
    batch, room = list[Stretch](), next(sizes)
    for stretch in stretches:
        entries = stretch.entries
        while entries:
            batch.append(stretch._replace(entries=entries[:room]))
            entries, room = entries[room:], room - len(batch[-1].entries)
            if not room:
                yield batch
                batch, room = [], next(sizes)
    if batch:
        yield batch


def seen_by_member(table: State, memberships: Memberships, ledger: State) -> State:
    """A member reads no further than the memberships are known: a later row may be from after it left."""
    return replace(
        table,
        layout=table.layout if table.spec and table.spec.ledger else None,  # until then, it keeps no stays
        horizon=min(table.horizon, ledger.horizon),
        # Nothing says which rows it held in an owner that it left before there were stays, so it must start again.
        floor=max(table.floor, ledger.floor, memberships.last_left_before(table.stays_since)),
        born=max(table.born, ledger.born),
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
    return shown, Page(rows=joined(frame, [row[1:] for row in shown]), count=len(shown), more=more)
