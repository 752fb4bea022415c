"""Makes a page's bytes from the places of its rows. It is the same for every engine.

Most of a large feed is whole chunks. Those need not be split into lines, and are much quicker to frame than other rows.
"""

from collections.abc import Iterable
from itertools import chain, islice

from gapless.store.chunks import SLOTS, Chunks
from gapless.store.framing import closed, framed, to_lines
from gapless.store.model import Frame


def page_parts(
    chunks: Chunks, frame: Frame, places: list[int], loose: Iterable[bytes], endings: list[int]
) -> list[bytes]:
    """A page's `parts`. The rows whose place is 0 or less have the `loose` bodies, in their order.

    Only a frame that has a `closing` needs the `endings`.
    """
    starts = [] if frame.opening else _whole_chunks(places, endings)
    texts = chunks.texts([places[start] // SLOTS for start in starts])
    between = list(map(slice, [0, *(start + SLOTS for start in starts)], [*starts, len(places)]))
    lines = iter(_lines(chunks, list(chain.from_iterable(places[rows] for rows in between)), loose))

    parts = []
    for rows in between:
        if rows.start < rows.stop:
            parts.append(framed(frame, list(islice(lines, rows.stop - rows.start)), endings[rows]))
        if rows.stop < len(places):
            parts.append(closed(frame, next(texts), endings[rows.stop] if endings else 0))
    if parts:
        parts[-1] = parts[-1].removesuffix(b",")
    return parts


def _whole_chunks(places: list[int], endings: list[int]) -> list[int]:
    """The positions at which all the rows of a chunk follow each other, in their order, and end alike."""
    starts = []
    for position in range(0, len(places), SLOTS):  # each such chunk has one of these
        slot = places[position] % SLOTS
        start, first = position - slot, places[position] - slot
        if start < 0 or first <= 0 or places[start] != first:
            continue
        run, its_endings = places[start : start + SLOTS], endings[start : start + SLOTS]
        is_whole = len(run) == SLOTS and run[-1] < first + SLOTS and run == sorted(run)  # no two rows share a place
        if is_whole and (not endings or its_endings.count(its_endings[0]) == SLOTS):
            starts.append(start)
    return starts


def _lines(chunks: Chunks, places: list[int], loose: Iterable[bytes]) -> list[bytes]:
    if min(places, default=1) > 0:
        return chunks.lines(places)
    packed, unpacked = iter(chunks.lines([place for place in places if place > 0])), iter(to_lines(loose))
    return [next(packed if place > 0 else unpacked) for place in places]
