"""A table's rows as a caller with several owners sees them. Each row is stored once, under its own owner."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gapless.access import members
from gapless.access.members import Memberships
from gapless.access.ranked_rows import ranked_rows
from gapless.access.timeline import JOINED, LEFT, Entry, Timeline, place_of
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
        entries = self._timeline(limit).entries(after, at, live=True, deleted=tombstones)
        rows = (
            (entry, entry[0], deleted, body)
            for batch in self._batches(entries, limit)
            for entry, (_, _, _, deleted, matches, body) in self._resolve(batch, selection, at, tombstones, bodies=True)
            if matches
        )
        shown, page = page_of(rows, frame, limit)
        last = place_of(shown[-1][0]) if shown else Place(0)
        return replace(page, last_stamp=last.stamp, within=last.within)

    def departed(self, selection: Selection, *, after: Place, at: int, limit: int) -> list[Departure]:
        # A row that stops matching is a live version, so with filters those must be looked at too.
        entries = self._timeline(limit).entries(after, at, live=selection.is_filtered, deleted=True)
        gone = (
            Departure(entry[0], key, place_of(entry).within)
            for batch in self._batches((entry for entry in entries if entry[-1] != JOINED), limit)
            for entry, (_, key, _, deleted, matches, _) in self._resolve(batch, selection, at, True, bodies=False)
            if deleted or not matches
        )
        return list(islice(gone, limit))

    def _resolve(
        self, entries: list[Entry], selection: Selection, at: int, tombstones: bool, *, bodies: bool
    ) -> list[tuple[Entry, Fetched]]:
        """The version of each entry, leaving out those that the caller is not to be sent."""
        stamps = [last for _, _, _, last, kind in entries if kind != LEFT]
        fetched = {row[0]: row for row in self._view.owners.fetch(stamps, selection, at, bodies=bodies)}
        resolved, deleted_keys = [], []
        for entry in entries:
            stamp, _, owner, last, kind = entry
            row = (stamp, last, owner, True, True, self._key_only(last)) if kind == LEFT else fetched.get(last)
            if row is None:
                continue
            if row[3]:
                if kind == JOINED or not tombstones:  # what was deleted before the caller joined is not mentioned
                    continue
                deleted_keys.append(row[1])
            resolved.append((entry, row))
        if not deleted_keys:
            return resolved
        last_word = self._last_word(deleted_keys, selection, at)
        return [(entry, row) for entry, row in resolved if not row[3] or last_word.get(row[1], 0) <= entry[0]]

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
        return Timeline(self._view.owners, self._memberships, max(_SMALLEST_BATCH, min(limit + 1, _LARGEST_BATCH)))

    def _batches(self, items: Iterator[T], limit: int) -> Iterator[list[T]]:
        """The first is just enough for a page. If that was not enough, many do not match, so the rest are larger."""
        most = max(1, min(_LARGEST_BATCH, page_bytes.get() // (self.state.widest or 1)))
        size = min(limit + 1, most)
        while batch := list(islice(items, size)):
            yield batch
            size = min(2 * size, most)


def seen_by_member(table: State, memberships: Memberships, ledger: State) -> State:
    """A member reads no further than the memberships are known: a later row may be from after it left."""
    return replace(
        table,
        layout=table.layout if table.spec and table.spec.ledger else None,  # until then, it keeps no stays
        horizon=min(table.horizon, ledger.horizon),
        floor=max(table.floor, ledger.floor),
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
    framed = frame.around([(stamp, deleted, body) for _, stamp, deleted, body in shown])
    return shown, Page(rows=b",".join(framed), count=len(shown), more=more)
