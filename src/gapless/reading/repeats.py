"""A row with several readers is stored under each, and a caller may have more than one of them. It gets the row once.

All the live versions of a row have the same content. So of those that a caller has, the one that reached it first
stands for the row, and the others are *repeats*. A client that has read past the first has the row as it is, so it is
sent nothing when it gains another way to see it.
"""

from collections.abc import Mapping, Sequence

from gapless.config.readers import PUBLIC
from gapless.store.interface import View


def may_repeat(view: View, owners: Mapping[bytes, int]) -> bool:
    spec = view.state.spec
    return bool(spec and spec.readers.may_overlap) and len(owners) - (PUBLIC in owners) > 1


def repeats(view: View, owners: Mapping[bytes, int], stamps: Sequence[int], at: int) -> set[int]:
    """Those of these versions that are repeats at the horizon `at`. `owners` says when the caller joined each."""
    if not (stamps and may_repeat(view, owners)):
        return set()
    return {
        stamp
        for stamp, owner, other_stamp, other_owner in view.owners.twins(stamps, at)
        if other_owner in owners
        and (max(other_stamp, owners[other_owner]), other_stamp) < (max(stamp, owners[owner]), stamp)
    }
