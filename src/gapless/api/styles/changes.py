"""One table's changes between two horizons, as rows and deleted keys, a page at a time.

The deletions come first. When a key goes from 1.0 to 1.00, a client that compares ids by value then keeps the row.
"""

import struct
from typing import NamedTuple

from gapless.store.interface import View
from gapless.store.model import Frame, Selection

_MARKS = struct.Struct(">qq")  # the stamps up to which the deletions, and the rows, have been read


class Changes(NamedTuple):
    rows: bytes  # JSON objects, joined by commas
    deleted: list[bytes]  # row keys
    size: int  # how many there are of both
    resume: bytes | None  # where the next page starts, if more follows


def read_changes(view: View, selection: Selection, *, after: int, at: int, resume: bytes, limit: int) -> Changes:
    """What brings a copy of the selection from the horizon `after` to `at`. From 0, that is every live row.

    A changed row that fails the filters is a deletion, since the copy may hold it. A limit of 0 only finds out whether
    there is anything to read.
    """
    deletions_mark, rows_mark = _MARKS.unpack(resume) if resume else (after or at, after)
    departed = view.departed(selection, after=deletions_mark, at=at, limit=limit + 1) if deletions_mark < at else []
    deleted = [departure.key for departure in departed[:limit]]
    if len(departed) > limit:
        return Changes(b"", deleted, limit, _MARKS.pack(departed[limit].stamp - 1, rows_mark))

    room = limit - len(deleted)
    page = view.by_stamp(selection, Frame(), after=rows_mark, at=at, limit=room or 1, tombstones=False)
    if not room:
        return Changes(b"", deleted, limit, _MARKS.pack(at, rows_mark) if page.count else None)
    following = _MARKS.pack(at, page.last_stamp) if page.more else None
    return Changes(page.rows, deleted, len(deleted) + page.count, following)
