"""Makes a page's bytes from the places of its rows. It is the same for every engine.

Most of a feed is *runs* of rows from one chunk, which are much quicker to frame than the scattered rows between them.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

from gapless.store.chunks import SLOTS, Chunks
from gapless.store.framing import closed, framed, to_lines
from gapless.store.model import Frame

_SHORTEST_RUN = 16


def page_parts(
    chunks: Chunks, frame: Frame, places: list[int], loose: Iterable[bytes], endings: list[int]
) -> list[bytes]:
    """A page's `parts`. The rows whose place is 0 or less have the `loose` bodies, in their order."""
    runs = list(_runs(places))
    gaps = list(map(slice, [0, *(run.stop for run in runs)], [*(run.start for run in runs), None]))
    scattered = list(chain.from_iterable(places[gap] for gap in gaps))
    lines = chunks.lines([place for place in scattered if place > 0])
    loose_lines = iter(to_lines(loose) if min(scattered, default=1) <= 0 else ())
    texts = chunks.texts([places[run.start] // SLOTS for run in runs])

    parts = []
    for gap, run in zip_longest(gaps, runs):
        if its_lines := [lines[place] if place > 0 else next(loose_lines) for place in places[gap]]:
            parts.append(framed(frame, its_lines, endings[gap]))
        if run:
            parts.append(_framed_run(chunks, frame, next(texts), places[run], endings[run]))
    if parts:
        parts[-1] = parts[-1].removesuffix(b",")
    return parts


def _framed_run(chunks: Chunks, frame: Frame, text: bytes, places: list[int], endings: list[int]) -> bytes:
    ending = endings[0] if endings else 0
    if len(places) == SLOTS and not frame.opening and endings.count(ending) == len(endings):
        return closed(frame, text, ending)  # a whole chunk need not be split into lines
    return framed(frame, chunks.lines_in(text, places), endings)


def _runs(places: list[int]) -> Iterator[slice]:
    """Where many of these places in a row rise within one chunk. It may miss some, which only costs time."""
    start = 0
    while start < len(places):
        next_chunk = (places[start] // SLOTS + 1) * SLOTS
        end = bisect_left(places, next_chunk, start, min(start + SLOTS, len(places)))  # a guess, unless they rise
        run = places[start:end]
        if len(run) >= _SHORTEST_RUN and run[0] > 0 and run[-1] < next_chunk and run == sorted(run):
            yield slice(start, end)
            start = end
        else:
            start += _SHORTEST_RUN
