"""Keeps bodies compressed, a few dozen to a chunk. It is the same for every engine.

One body alone is mostly field names, and hardly compresses. So a version either holds its body, and is *loose*, or has
a *place* in a chunk. A large pass packs its rows at once. The rows of small passes stay loose until there are enough.

A chunk is one zstd frame of lines (see `framing`). It needs no other to be read, and is written again as soon as one of
its bodies goes. So what is pruned or erased leaves only an empty line, and no erasure waits for a later compaction.
"""

import io
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, Protocol

# Python's own zstd module sets up a new context for every frame, which can take as long as decompressing a chunk.
from zstandard import ZstdCompressor, ZstdDecompressor, ZstdError

from gapless.store.framing import to_bodies, to_lines
from gapless.store.model import NewVersion, Version

SLOTS = 64  # Part of the stored format: a place is its chunk's number times this, plus its line's.
LARGEST = 2**14  # bytes. A larger body stays loose.

_CHUNK_BYTES = 2**15  # to read one body is to decompress its whole chunk
_FEWEST = 32  # bodies that are worth packing
_THIN = 0.75  # a chunk is thin if it is less full than this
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
        return to_bodies(self.lines(places))

    def filled(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        """These rows end in a body and a place. Returns them as tuples that end in the body, wherever it was."""
        rows = list(rows)
        packed = iter(self.bodies([row[-1] for row in rows if row[-1]]))
        return [(*row[:-2], next(packed)) if row[-1] else row[:-1] for row in rows]

    def versions(self, rows: Iterable[Sequence[Any]]) -> list[Version]:
        """The same for rows that have a Version's fields, and then a place."""
        rows = list(rows)
        packed = iter(self.bodies([row[-1] for row in rows if row[-1]]))
        return [
            _as_version((stamp, key, owner, deleted, outdated, next(packed) if place else body))
            for stamp, key, owner, deleted, outdated, body, place in rows
        ]

    def lines(self, places: Sequence[int]) -> list[bytes]:
        """The line in each of these places. Each chunk is decompressed once, in whatever order they come."""
        positions = defaultdict(list)
        for position, place in enumerate(places):
            positions[place // SLOTS].append(position)
        found, numbers = [_EMPTY] * len(places), sorted(positions)
        for number, text in zip(numbers, self.texts(numbers), strict=True):
            lines = _split(text)
            for position in positions[number]:
                found[position] = lines[places[position] % SLOTS]
        if _EMPTY in found:
            raise self._table.damaged("a row is missing from its chunk")
        return found

    def texts(self, numbers: Sequence[int]) -> Iterator[bytes]:
        """These chunks, decompressed."""
        for start in range(0, len(numbers), _STEP):
            step = numbers[start : start + _STEP]
            chunks, decompress = self._table.get(step), ZstdDecompressor().decompress
            if chunks.keys() != set(step):
                raise self._table.damaged("a chunk of rows is missing")
            try:
                yield from (decompress(chunks[number]) for number in step)
            except (ZstdError, MemoryError) as error:  # a damaged header may claim any size
                raise self._table.damaged(f"a chunk of rows cannot be read ({error})") from error

    def pack(self, bodies: Sequence[bytes], owners: Sequence[bytes | None]) -> Packed:
        """Put these versions' bodies in new chunks, unless they are too few or too large."""
        packed = Packed(list(bodies), [None] * len(bodies), [None] * len(bodies))
        sizes = list(map(len, bodies))
        positions = [n for n, size in enumerate(sizes) if size <= LARGEST]
        if len(positions) < _FEWEST:
            return packed
        if any(owners):  # so that one owner's page needs few chunks
            positions.sort(key=[owner or b"" for owner in owners].__getitem__)
        chunks = dict(enumerate(_groups(positions, sizes), self._table.last_number() + 1))
        loose, places, packed_sizes = packed
        for number, members in chunks.items():
            for place, n in enumerate(members, number * SLOTS):
                loose[n], places[n], packed_sizes[n] = b"", place, sizes[n]
        self._save((number, to_lines([bodies[n] for n in members])) for number, members in chunks.items())
        return packed

    def worth_moving(self, places: Mapping[int, int | None]) -> list[int]:
        """Given versions' places by their stamps, the stamps of those that are loose or in a thin chunk."""
        thin: set[int | None] = {None}
        by_chunk = _by_chunk(place for place in places.values() if place)
        doubtful = [number for number, its_places in by_chunk.items() if len(its_places) < _THIN * SLOTS]
        for number, text in zip(doubtful, self.texts(doubtful), strict=True):
            if SLOTS - _split(text).count(_EMPTY) < _THIN * SLOTS and len(text) < _THIN * _CHUNK_BYTES:
                thin.update(by_chunk[number])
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
        by_chunk = _by_chunk(place for place in places if place)
        if whole := [number for number, its_places in by_chunk.items() if len(its_places) == SLOTS]:
            self._table.remove(whole)
        rest = (its_places for its_places in by_chunk.values() if len(its_places) < SLOTS)
        self._overwrite(dict.fromkeys(chain.from_iterable(rest), _EMPTY))

    def _overwrite(self, new_lines: Mapping[int, bytes]) -> None:
        by_chunk = _by_chunk(new_lines)

        def changed() -> Iterator[tuple[int, list[bytes]]]:
            for number, text in zip(by_chunk, self.texts([*by_chunk]), strict=True):
                lines = _split(text)
                for place in by_chunk[number]:
                    lines[place % SLOTS] = new_lines[place]
                yield number, lines

        self._save(changed())

    def _save(self, chunks: Iterator[tuple[int, list[bytes]]]) -> None:
        """Each is given as its number and its lines."""
        while step := dict(islice(chunks, _STEP)):
            compress = ZstdCompressor(level=1, write_checksum=True).compress
            kept = {n: compress(b"".join(lines)) for n, lines in step.items() if lines.count(_EMPTY) < len(lines)}
            if kept:
                self._table.put(kept)
            if empty := sorted(step.keys() - kept):
                self._table.remove(empty)


def _split(text: bytes) -> list[bytes]:
    """A line for every slot."""
    lines = io.BytesIO(text).readlines()  # three times as fast as splitlines, which also splits at carriage returns
    return lines + [_EMPTY] * (SLOTS - len(lines))


def _by_chunk(places: Iterable[int]) -> dict[int, list[int]]:
    """The places under their chunks' numbers, which are in order."""
    by_chunk = defaultdict(list)
    for place in places:
        by_chunk[place // SLOTS].append(place)
    return dict(sorted(by_chunk.items()))


def _groups(positions: list[int], sizes: list[int]) -> Iterator[list[int]]:
    """The positions of the bodies that go in each chunk."""
    start, bytes_before = 0, list(accumulate([sizes[n] for n in positions], initial=0))
    while start < len(positions):
        end = min(start + SLOTS, bisect_left(bytes_before, bytes_before[start] + _CHUNK_BYTES))
        yield positions[start:end]
        start = end
