"""One table's changes between two horizons, as rows and deleted keys, a page at a time.

The deletions come first. When a key goes from 1.0 to 1.00, a client that compares ids by value then keeps the row.
"""

from typing import NamedTuple

import msgspec

from gapless.reading.rows import Rows
from gapless.store.model import FeedPosition, Frame, Selection

# How far the deletions, and the rows, have been read.
_encode_marks = msgspec.msgpack.encode
_decode_marks = msgspec.msgpack.Decoder(tuple[FeedPosition, FeedPosition]).decode


class ChangesPage(NamedTuple):
    parts: list[bytes]  # of the rows, as in a Page
    deleted: list[bytes]  # row keys
    size: int  # how many there are of both
    resume: bytes | None  # where the next page starts, if more follows


def read_changes(rows: Rows, selection: Selection, *, after: int, at: int, resume: bytes, limit: int) -> ChangesPage:
    """What brings a copy of the selection from the horizon `after` to `at`. From 0, that is every live row.

    A changed row that fails the filters is a deletion, since the copy may hold it. A limit of 0 only finds out whether
    there is anything to read.
    """
    deletions_mark, rows_mark = _decode_marks(resume) if resume else (FeedPosition(after or at), FeedPosition(after))
    end = FeedPosition(at)
    departed = rows.departed(selection, after=deletions_mark, at=at, limit=limit + 1) if deletions_mark != end else []
    deleted = [departure.key for departure in departed[:limit]]
    if len(departed) > limit:
        if limit:
            deletions_mark = FeedPosition(departed[limit - 1].stamp, departed[limit - 1].within)
        return ChangesPage([], deleted, limit, _encode_marks((deletions_mark, rows_mark)))

    room = limit - len(deleted)
    page = rows.by_stamp(selection, Frame(), after=rows_mark, at=at, limit=room or 1, tombstones=False)
    if not room:
        return ChangesPage([], deleted, limit, _encode_marks((end, rows_mark)) if page.count else None)
    following = _encode_marks((end, FeedPosition(page.last_stamp, page.within))) if page.more else None
    return ChangesPage(page.parts, deleted, len(deleted) + page.count, following)
