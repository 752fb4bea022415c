"""A table's rows as one caller may see them. Every style reads through this, so each gets members in the same way."""

from typing import Protocol

from msgspec.structs import replace

from gapless.access.rules.grants import Access
from gapless.access.rules.memberships import fixed
from gapless.reading.merged_rows import MergedRows, page_of
from gapless.reading.ranked_rows import ranked_rows
from gapless.store.facets import ANY_VALUE
from gapless.store.interface import View
from gapless.store.model import Departure, FeedPosition, Frame, Page, Selection, State, Version, page_bytes


class Rows(Protocol):
    """One table in one snapshot of the store. A selection gives only the filters: the owners are the caller's.

    The methods that `View` has too mean what they do there.
    """

    state: State  # with the horizon and the floor that hold for this caller
    members_known: int  # the stamp up to which its memberships are known; 0 if it has none to know
    newest_shown: int  # among what `count`, `find` and the lists have given, since those do not stop at the horizon

    def pin(self, members_known: int) -> int:
        """Read on as if the caller had only ever had the owners that it has had since then. Returns their number."""

    def left_after(self, stamp: int) -> bool:
        """Whether the caller has left an owner since. No read shows that owner's rows, whatever its `at`."""

    def last_change(self) -> int:
        """The last pass or change of membership that the caller can tell from its rows."""

    def count(self, selection: Selection) -> int: ...

    def find(self, key: bytes) -> Version | None: ...

    def by_key(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page: ...

    def by_rank(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page:
        """The same in the table's `list_order`. `after` and the page's `last_key` are then ranks."""

    def by_stamp(
        self, selection: Selection, frame: Frame, *, after: FeedPosition, at: int, limit: int, tombstones: bool
    ) -> Page:
        """Joining brings an owner's live rows at that stamp, and leaving brings key-only tombstones."""

    def departed(self, selection: Selection, *, after: FeedPosition, at: int, limit: int) -> list[Departure]: ...


def rows_for(view: View, access: Access) -> Rows:
    if access.memberships and (access.ledger or len(access.owners) != 1):
        return MergedRows(view, access.memberships, access.ledger)
    spellings = access.grant.owners
    found = tuple(view.owners.tallies(spellings)) if len(spellings) > 1 else ()
    if len(found) > 1:  # the table has had one UUID in several spellings
        return MergedRows(view, fixed(found))
    return OwnerRows(view, next(iter(found or spellings), None))


class OwnerRows:
    """For a caller with one owner, or with all. The store can read each page as one range."""

    members_known = newest_shown = 0

    def __init__(self, view: View, owner: bytes | None) -> None:
        self.view = view
        self.state = view.state
        self.owner = owner

    def pin(self, members_known: int) -> int:
        """Its owner never changes."""
        return 1

    def left_after(self, stamp: int) -> bool:
        return False

    def last_change(self) -> int:
        return self.view.tally(self.owner).changed

    def count(self, selection: Selection) -> int:
        return self.view.count(self.own(selection))

    def find(self, key: bytes) -> Version | None:
        return self.view.find(key, self.owner)

    def by_key(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page:
        return self.view.by_key(self.own(selection), frame, after=after, limit=limit)

    def by_rank(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page:
        shown, page = page_of(ranked_rows(self.view, [self.owner], selection, after, limit), frame, limit)
        return replace(page, last_key=shown[-1][0]) if shown else page

    def by_stamp(
        self, selection: Selection, frame: Frame, *, after: FeedPosition, at: int, limit: int, tombstones: bool
    ) -> Page:
        view, selection = self.view, self.own(selection)
        # A key-only tombstone matches every filter, so it is in another range of the index than the rows that do.
        key_only = Selection(owner=self.owner, equal={0: ANY_VALUE})
        if tombstones and selection.is_filtered and (stamps := view.stamps(key_only, after.stamp, at, limit + 1)):
            stamps = sorted({*stamps, *view.stamps(selection, after.stamp, at, limit + 1)})[: limit + 1]
            size = max(1, page_bytes.get() // (self.state.widest or 1))
            rows = (
                (stamp, stamp, deleted, body)
                for start in range(0, len(stamps), size)
                for stamp, _, _, deleted, _, body in view.owners.fetch(stamps[start : start + size], Selection(), at)
            )
            shown, page = page_of(rows, frame, limit)
            return replace(page, last_stamp=shown[-1][0])
        return view.by_stamp(selection, frame, after=after.stamp, at=at, limit=limit, tombstones=tombstones)

    def departed(self, selection: Selection, *, after: FeedPosition, at: int, limit: int) -> list[Departure]:
        return self.view.departed(self.own(selection), after=after.stamp, at=at, limit=limit)

    def own(self, selection: Selection) -> Selection:
        return replace(selection, owner=self.owner)
