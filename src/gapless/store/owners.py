"""What a store offers for callers who have several owners, or whose owners change.

These are small reads of indexes. `reading.merged_feed` puts pages together from them, in one way for every engine.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from gapless.store.model import Frame, Selection, Tally

FOR_EVER = 2**62  # a stamp that is never reached

# A version's stamp, key and owner, whether it is deleted, whether it matches the filters, and its body.
# It is a plain tuple because a page holds many thousands.
Fetched = tuple[int, bytes, bytes | None, bool, bool, bytes]


class StampRange(NamedTuple):
    owner: bytes
    after: int
    upto: int
    limit: int


class KeyRange(NamedTuple):
    owner: bytes
    after: bytes
    limit: int


class RankRange(NamedTuple):
    owner: bytes | None  # None for all owners, in each range of a call or in none
    after: bytes
    limit: int


Ranked = tuple[bytes, int]  # a live row's rank and stamp


class Listing(NamedTuple):
    """Some versions, without their bodies. It is in columns, since the store can list thousands in one value."""

    stamps: list[int]
    places: list[int]  # of their bodies among the chunks; 0 for a loose one
    sizes: list[int]  # of their bodies
    deleted: list[int]  # the stamps of the tombstones among them


# A live version's stamp and owner, and then those of another live version of the same row.
Twin = tuple[int, bytes, int, bytes]


class Stay(NamedTuple):
    """A time for which a row was live and one owner's. Stays outlast versions, and hold no content.

    They say which rows a former member could have held, so that it hears of no row that came after it had left.
    """

    key: bytes
    came: int
    went: int  # FOR_EVER while it is there


class OwnersView(Protocol):
    """Part of a `View`. A method that takes ranges returns a list for each, in their order."""

    def tallies(self, owners: Collection[bytes]) -> dict[bytes, Tally]:
        """Of those among them who have ever had a row."""

    def recent(self, after: int, most: int) -> set[bytes] | None:
        """The owners of the versions stamped after `after`, if there are fewer than `most` of those."""

    def stamps(self, ranges: Sequence[StampRange], *, only_deleted: bool = False) -> list[list[int]]:
        """The first stamps in each range, whether or not their versions have been replaced."""

    def sift(
        self, owners: Collection[bytes], after: int, upto: int, most: int, *, only_deleted: bool = False
    ) -> tuple[list[int], int]:
        """The same for many owners at once, by looking through the next `most` versions, or tombstones, of all owners.

        Returns the stamps of those that are theirs, and the stamp up to which it has looked.
        """

    def keys(self, ranges: Sequence[KeyRange]) -> list[list[tuple[bytes, int]]]:
        """The first live rows in each range, each as its key and its stamp."""

    def ranks(self, ranges: Sequence[RankRange], facet: int, equal: Mapping[int, bytes]) -> list[list[Ranked]]:
        """The first live rows in each range that match the filters. It walks the index of the first filter."""

    def stamps_of(self, keys: Sequence[bytes], replaced_after: int) -> list[int]:
        """Every owner's versions of these keys that are current, or were until after `replaced_after`."""

    def twins(self, stamps: Sequence[int], at: int) -> list[Twin]:
        """For each of these live versions, those that other owners had of its row at the horizon `at`."""

    def fetch(self, stamps: Sequence[int], filters: Selection, at: int, *, bodies: bool = True) -> list[Fetched]:
        """Those of these versions that had not been replaced at the horizon `at`, in the order given."""

    def listing(self, stamps: Sequence[int], filters: Selection, at: int) -> Listing:
        """Those of these versions that match the filters and had not been replaced at `at`, in the order given."""

    def framed(self, frame: Frame, places: list[int], loose: Iterable[bytes], endings: list[int]) -> list[bytes]:
        """A page's parts, as `pages.page_parts` makes them."""

    def stays(self, owner: bytes, after: tuple[bytes, int], limit: int) -> list[Stay]:
        """An owner's stays in the order of their key and start, beginning after this key and start."""

    def stays_of(self, owner: bytes, keys: Sequence[bytes]) -> list[Stay]: ...


class StaysWriter(Protocol):
    """Part of a `Writer`. Only a table that has members keeps stays."""

    def begin(self) -> None:
        """Give each current version a stay from the beginning of time, since nothing says when its row came."""

    def note(self, after: int) -> None:
        """Open and close stays, as the versions stamped after `after` require."""

    def prune(self, upto: int, limit: int) -> None:
        """Forget some of the stays that had ended by then."""

    def clear(self) -> None: ...
