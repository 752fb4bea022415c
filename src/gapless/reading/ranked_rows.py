"""A page of live rows in a feed's `list_order`, for a caller with any number of owners."""

from collections.abc import Collection, Iterator
from itertools import groupby, islice
from operator import itemgetter

from msgspec.structs import replace

from gapless.reading.timeline import merged
from gapless.store.interface import View
from gapless.store.model import Selection, page_bytes
from gapless.store.owners import FOR_EVER, Ranked, RankRange

_SAMPLE = 500  # entries of each filter's index that are counted, to choose among several


def ranked_rows(
    view: View, owners: Collection[bytes | None], selection: Selection, after: bytes, limit: int
) -> Iterator[tuple[bytes, int, bool, bytes]]:
    """As `page_of` takes them, with the rank as each row's place. The owner None stands for all."""
    assert view.state.spec
    facet = view.state.spec.rank_facet

    def matches(one_filter: tuple[int, bytes]) -> int:
        ranges = [RankRange(owner, after, _SAMPLE // len(owners) + 1) for owner in owners]
        return sum(map(len, view.owners.ranks(ranges, facet, dict([one_filter]))))

    if len(selection.equal) > 1:  # the store walks the index of the first, which should be the rarest
        selection = replace(selection, equal=dict(sorted(selection.equal.items(), key=matches)))

    def read(wanted: list[tuple[bytes | None, Ranked, int]]) -> list[list[Ranked]]:
        ranges = [RankRange(owner, rank, most) for owner, (rank, _), most in wanted]
        return view.owners.ranks(ranges, facet, selection.equal)

    versions = merged(read, dict.fromkeys(owners, (after, 0)), limit + 1)
    entries = (next(alike) for _, alike in groupby(versions, itemgetter(0)))  # a rank ends in its row's key
    together = max(1, min(limit + 1, page_bytes.get() // (view.state.widest or 1)))
    while ranks := {stamp: rank for rank, stamp in islice(entries, together)}:
        for stamp, *_, body in view.owners.fetch(list(ranks), Selection(), FOR_EVER):
            yield ranks[stamp], stamp, False, body
