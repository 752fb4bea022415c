"""Keeps bodies compressed, a few dozen to a chunk. It is the same for every engine.

One body alone is mostly field names, and hardly compresses. So a version either holds its body, and is *loose*, or has
a *place* in a chunk. A large pass packs its rows at once. The rows of small passes stay loose until there are enough.

A chunk is one zstd frame of lines (see `framing`). It needs no other to be read, and is written again as soon as one of
its bodies goes. So what is pruned or erased leaves only an empty line, and no erasure waits for a later compaction.
"""

import io
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, islice, zip_longest
from typing import Any, NamedTuple, Protocol

# Python's own zstd module sets up a new context for every frame, which can take as long as decompressing a chunk.
from zstandard import ZstdCompressor, ZstdDecompressor, ZstdError

from gapless.store.framing import closed, framed, to_bodies, to_lines
from gapless.store.model import Frame, NewVersion, Version

SLOTS = 64  # Part of the stored format: a place is its chunk's number times this, plus its line's.
LARGEST = 2**14  # bytes. A larger body stays loose.

_CHUNK_BYTES = 2**15  # to read one body is to decompress its whole chunk
_FEWEST = 32  # bodies that are worth packing
_THIN = 0.75  # a chunk is thin if it is less full than this
_SHORTEST_RUN = 16
_STEP = 256  # chunks in memory at once
_EMPTY = b"\n"

_as_version = partial(tuple.__new__, Version)  # as Version._make, with no Python code run for each row


class ChunkTable(Protocol):
    """Where an engine keeps one table's chunks. Their numbers start at 1."""

    def get(self, numbers: Sequence[int]) -> dict[int, bytes]: ...

    def last_number(self) -> int:
        """0 if there is no chunk."""

    def put(self, chunks: Mapping[int, bytes]) -> None: ...

    def remove(self, numbers: Sequence[int]) -> None: ...

    def damaged(self, reason: str) -> Exception: ...


class Packed(NamedTuple):
    """What is left to store with each of some versions. A loose one has only a body, and any other no body."""

    bodies: list[bytes]
    places: list[int | None]
    sizes: list[int | None]


class Chunks:
    """One table's chunks, in one transaction."""

    def __init__(self, table: ChunkTable) -> None:
        self._table = table

    def bodies(self, places: Sequence[int]) -> list[bytes]:
        lines = self._lines(places)
        return to_bodies(lines[place] for place in places)

    def filled(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        """These rows end in a body and a place. Returns them as tuples that end in the body, wherever it was."""
        rows = list(rows)
        packed = iter(self.bodies([row[-1] for row in rows if row[-1]]))
        return [(*row[:-2], next(packed)) if row[-1] else row[:-1] for row in rows]

    def versions(self, rows: Iterable[Sequence[Any]]) -> list[Version]:
        """The same for rows that have a Version's fields, and then a place."""
        return list(map(_as_version, self.filled(rows)))

    def page(self, frame: Frame, places: list[int], loose: Iterable[bytes], endings: list[int]) -> bytes:
        """Framed rows, joined by commas. Those whose place is 0 or less have the `loose` bodies, in their order.

        Most of a feed is runs of rows from one chunk, which are much quicker to frame than the scattered rows between.
        """
        runs = list(_runs(places))
        gaps = list(map(slice, [0, *(run.stop for run in runs)], [*(run.start for run in runs), None]))
        scattered = list(chain.from_iterable(places[gap] for gap in gaps))
        lines = self._lines([place for place in scattered if place > 0])
        loose_lines = iter(to_lines(loose) if len(lines) < len(scattered) else ())
        texts = self._texts([places[run.start] // SLOTS for run in runs])

        parts = []
        for gap, run in zip_longest(gaps, runs):
            if its_lines := [lines[place] if place > 0 else next(loose_lines) for place in places[gap]]:
                parts.append(framed(frame, its_lines, endings[gap]))
            if run:
                parts.append(self._framed_run(frame, next(texts), places[run], endings[run]))
        return b"".join([*parts[:-1], parts[-1][:-1]]) if parts else b""

    def _framed_run(self, frame: Frame, text: bytes, places: list[int], endings: list[int]) -> bytes:
        ending = endings[0] if endings else 0
        if len(places) == SLOTS and not frame.opening and endings.count(ending) == len(endings):
            return closed(frame, text, ending)  # with no need to split it
        lines = _lines_of(text)
        wanted = [lines[place % SLOTS] for place in places]
        self._require_all(wanted)
        return framed(frame, wanted, endings)

    def pack(self, bodies: Sequence[bytes], owners: Sequence[bytes | None]) -> Packed:
        """Put these versions' bodies in new chunks, unless they are too few or too large."""
        packed = Packed(list(bodies), [None] * len(bodies), [None] * len(bodies))
        sizes = list(map(len, bodies))
        positions = [n for n, size in enumerate(sizes) if size <= LARGEST]
        if len(positions) < _FEWEST:
            return packed
        if any(owners):  # so that one owner's page needs few chunks
            positions.sort(key=lambda n: owners[n] or b"")
        chunks = dict(enumerate(_groups(positions, sizes), self._table.last_number() + 1))
        for number, members in chunks.items():
            for place, n in enumerate(members, number * SLOTS):
                packed.bodies[n], packed.places[n], packed.sizes[n] = b"", place, sizes[n]
        self._save((number, to_lines(bodies[n] for n in members)) for number, members in chunks.items())
        return packed

    def worth_moving(self, places: Mapping[int, int | None]) -> list[int]:
        """Given versions' places by their stamps, the stamps of those that are loose or in a thin chunk."""
        thin: set[int | None] = {None}
        for its_places, lines in self._split(place for place in places.values() if place):
            if SLOTS - lines.count(_EMPTY) < _THIN * SLOTS and sum(map(len, lines)) < _THIN * _CHUNK_BYTES:
                thin.update(its_places)
        stamps = [stamp for stamp, place in places.items() if place in thin]
        return stamps if len(stamps) >= _FEWEST else []

    def take_out(self, rows: Sequence[Sequence[Any]]) -> list[NewVersion]:
        """Empty the places of removed versions, and return those in order, ready to be written again.

        Each row has a Version's fields, a place, and any other columns. It comes back with its body, and no place.
        """
        place = len(Version._fields)
        versions = self.filled(row[: place + 1] for row in rows)
        self.discard(row[place] for row in rows)
        return sorted((*version, *row[place + 1 :]) for version, row in zip(versions, rows, strict=True))

    def change(self, bodies: Mapping[int, bytes]) -> None:
        """Put other bodies in these places."""
        self._overwrite(dict(zip(bodies, to_lines(bodies.values()), strict=True)))

    def discard(self, places: Iterable[int | None]) -> None:
        """Empty the places of versions that have been removed."""
        self._overwrite({place: _EMPTY for place in places if place})

    def _overwrite(self, new_lines: Mapping[int, bytes]) -> None:
        def changed() -> Iterator[tuple[int, list[bytes]]]:
            for places, lines in self._split(new_lines):
                for place in places:
                    lines[place % SLOTS] = new_lines[place]
                yield places[0] // SLOTS, lines

        self._save(changed())

    def _lines(self, places: Iterable[int]) -> dict[int, bytes]:
        found = {place: lines[place % SLOTS] for its_places, lines in self._split(places) for place in its_places}
        self._require_all(found.values())
        return found

    def _require_all(self, lines: Collection[bytes]) -> None:
        if _EMPTY in lines:
            raise self._table.damaged("a row is missing from its chunk")

    def _split(self, places: Iterable[int]) -> Iterator[tuple[list[int], list[bytes]]]:
        """For each chunk that has some of these places: those, and all of its lines."""
        by_chunk = defaultdict(list)
        for place in places:
            by_chunk[place // SLOTS].append(place)
        numbers = sorted(by_chunk)
        for number, text in zip(numbers, self._texts(numbers), strict=True):
            yield by_chunk[number], _lines_of(text)

    def _texts(self, numbers: Sequence[int]) -> Iterator[bytes]:
        for start in range(0, len(numbers), _STEP):
            step = numbers[start : start + _STEP]
            chunks, decompress = self._table.get(step), ZstdDecompressor().decompress
            if chunks.keys() != set(step):
                raise self._table.damaged("a chunk of rows is missing")
            try:
                yield from (decompress(chunks[number]) for number in step)
            except (ZstdError, MemoryError) as error:  # a damaged header may claim any size
                raise self._table.damaged(f"a chunk of rows cannot be read ({error})") from error

    def _save(self, chunks: Iterator[tuple[int, list[bytes]]]) -> None:
        """Each is given as its number and its lines."""
        while step := dict(islice(chunks, _STEP)):
            compress = ZstdCompressor(level=1, write_checksum=True).compress
            kept = {n: compress(b"".join(lines)) for n, lines in step.items() if lines.count(_EMPTY) < len(lines)}
            if kept:
                self._table.put(kept)
            if empty := sorted(step.keys() - kept):
                self._table.remove(empty)


def _lines_of(text: bytes) -> list[bytes]:
    lines = io.BytesIO(text).readlines()  # three times as fast as splitlines, which also splits at carriage returns
    return lines + [_EMPTY] * (SLOTS - len(lines))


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


def _groups(positions: list[int], sizes: list[int]) -> Iterator[list[int]]:
    """The positions of the bodies that go in each chunk."""
    start, bytes_before = 0, list(accumulate((sizes[n] for n in positions), initial=0))
    while start < len(positions):
        end = min(start + SLOTS, bisect_left(bytes_before, bytes_before[start] + _CHUNK_BYTES))
        yield positions[start:end]
        start = end
