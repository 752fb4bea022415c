"""A row with several readers is stored under each, and a caller may have more than one of them. It gets the row once.

All the live versions of a row have the same content. So of those that a caller has, the one that reached it first
stands for the row, and the others are *repeats*. A client that has read past the first has the row as it is, so it is
sent nothing when it gains another way to see it.
"""

from collections.abc import Iterable, Mapping, Sequence

from gapless.store.model import State
from gapless.store.owners import OwnersView


def overlapping(state: State, owners: Iterable[bytes]) -> list[list[bytes]]:
    """These owners as `Readers.groups`, if any row can be under two of them. Otherwise it is empty."""
    readers = state.spec.readers if state.spec else None
    groups = readers.groups(owners) if readers and readers.may_overlap else []
    return groups if len(groups) > 1 else []


def repeats(view: OwnersView, owners: Mapping[bytes, int], stamps: Sequence[int], at: int) -> set[int]:
    """Those of these versions that are repeats at the horizon `at`. `owners` says when the caller joined each.

    There are none unless the owners are `overlapping`, which is much quicker to find out.
    """
    if not stamps:
        return set()
    return {
        stamp
        for stamp, owner, other_stamp, other_owner in view.twins(stamps, at)
        if other_owner in owners
        and (max(other_stamp, owners[other_owner]), other_stamp) < (max(stamp, owners[owner]), stamp)
    }
