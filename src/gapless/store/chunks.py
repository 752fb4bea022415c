"""Keeps bodies compressed, a few dozen to a chunk. It is the same for every engine.

One body alone is mostly field names, and hardly compresses. So a version either holds its body, and is *loose*, or has
a *place* in a chunk. A large pass packs its rows at once. The rows of small passes stay loose until there are enough.

A chunk is one zstd frame of lines (see `framing`). It needs no other to be read, and is written again as soon as one of
its bodies goes. So what is pruned or erased leaves only an empty line, and nothing waits for a later compaction.
"""

import io
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from gapless.store.framing import closed, framed, to_body, to_line
from gapless.store.model import Frame, NewVersion, Version

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SLOTS = 64  # Part of the stored format: a place is its chunk's number times this, plus its line's.
LARGEST = 2**14  # bytes. A larger body stays loose.
BODY, _OWNER = Version._fields.index("body"), Version._fields.index("owner")

_CHUNK_BYTES = 2**15  # to read one body is to decompress its whole chunk
_FEWEST = 32  # bodies that are worth packing
_STEP = 1024  # places or chunks at a time, which bounds the chunks in memory
_EMPTY = b"\n"
_OPTIONS: Any = {zstd.CompressionParameter.compression_level: 1, zstd.CompressionParameter.checksum_flag: 1}


class ChunkTable(Protocol):
    """Where an engine keeps one table's chunks. Their numbers start at 1."""

    def get(self, numbers: Sequence[int]) -> Iterable[tuple[int, bytes]]: ...

    def last_number(self) -> int:
        """0 if there is no chunk."""

    def put(self, chunks: Mapping[int, bytes]) -> None: ...

    def remove(self, numbers: Sequence[int]) -> None: ...

    def damaged(self, reason: str) -> Exception: ...


class _Opened:
    """A chunk that has been decompressed. A page that mixes many owners' rows comes back to it many times."""

    def __init__(self, text: bytes) -> None:
        self.text = text

    @cached_property
    def lines(self) -> list[bytes]:
        lines = io.BytesIO(self.text).readlines()  # three times as fast as splitlines, and splits at newlines alone
        return lines + [_EMPTY] * (SLOTS - len(lines))


class Chunks:
    """One table's chunks, in one transaction."""

    def __init__(self, table: ChunkTable) -> None:
        self._table = table

    def bodies(self, places: Sequence[int]) -> list[bytes]:
        return [to_body(line) for step, opened in self._steps(places) for line in self._lines(step, opened, iter(()))]

    def filled(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        """These rows end in a body and a place. Returns them as tuples that end in the body, wherever it was."""
        rows = list(rows)
        packed = iter(self.bodies([row[-1] for row in rows if row[-1]]))
        return [(*row[:-2], next(packed)) if row[-1] else row[:-1] for row in rows]

    def page(self, frame: Frame, places: list[int], loose: Iterable[bytes], endings: list[int]) -> bytes:
        """Framed rows, joined by commas. Those whose place is 0 or less have the `loose` bodies, in their order."""
        parts, done, loose_lines = [], 0, map(to_line, loose)
        for step, opened in self._steps(places):
            its_endings, done = endings[done : done + len(step)], done + len(step)
            start = 0
            for whole in () if frame.opening else _whole_chunks(step, its_endings):
                if start < whole:
                    parts.append(
                        framed(frame, self._lines(step[start:whole], opened, loose_lines), its_endings[start:whole])
                    )
                parts.append(closed(frame, opened[step[whole] // SLOTS].text, its_endings[whole] if its_endings else 0))
                start = whole + SLOTS
            if start < len(step):
                parts.append(framed(frame, self._lines(step[start:], opened, loose_lines), its_endings[start:]))
        return b"".join([*parts[:-1], parts[-1][:-1]]) if parts else b""

    def _steps(self, places: Sequence[int]) -> Iterator[tuple[Any, dict[int, _Opened]]]:
        """A few of the places at a time, with their chunks."""
        opened: dict[int, _Opened] = {}
        for start in range(0, len(places), _STEP):
            step = places[start : start + _STEP]
            numbers = {place // SLOTS for place in step if place > 0}
            opened = {n: opened[n] for n in numbers & opened.keys()} | self._open(numbers - opened.keys())
            yield step, opened

    def _lines(self, places: Sequence[int], opened: Mapping[int, _Opened], loose: Iterator[bytes]) -> list[bytes]:
        lines = [opened[place // SLOTS].lines[place % SLOTS] if place > 0 else next(loose) for place in places]
        if _EMPTY in lines:
            raise self._table.damaged("a row is missing from its chunk")
        return lines

    def packed_columns(self, versions: Sequence[NewVersion]) -> list[Sequence[Any]]:
        """Pack these versions' bodies. Returns their columns, with those bodies empty, and then places and sizes."""
        columns: list[Sequence[Any]] = list(zip(*versions, strict=True))
        bodies = columns[BODY]
        places = self._pack(bodies, columns[_OWNER])
        columns[BODY] = [b"" if place else body for place, body in zip(places, bodies, strict=True)]
        return [*columns, places, [place and len(body) for place, body in zip(places, bodies, strict=True)]]

    def _pack(self, bodies: Sequence[bytes], owners: Sequence[bytes | None]) -> list[int | None]:
        """Put bodies in new chunks, and return the place of each. It is None for one that is to stay loose."""
        places: list[int | None] = [None] * len(bodies)
        fit = [n for n, body in enumerate(bodies) if len(body) <= LARGEST]
        if len(fit) < _FEWEST:
            return places
        if any(owners):  # so that one owner's page needs few chunks
            fit.sort(key=lambda n: owners[n] or b"")
        chunks: dict[int, list[bytes]] = {}
        for number, members in enumerate(_groups(fit, bodies), self._table.last_number() + 1):
            chunks[number] = [to_line(bodies[n]) for n in members]
            for place, n in enumerate(members, number * SLOTS):
                places[n] = place
        self._save(chunks)
        return places

    def change(self, bodies: Mapping[int, bytes | None]) -> None:
        """Put other bodies in these places. None empties a place."""
        by_chunk: dict[int, list[int]] = {}
        for place in bodies:
            by_chunk.setdefault(place // SLOTS, []).append(place)
        numbers = sorted(by_chunk)
        for start in range(0, len(numbers), _STEP):
            chunks = {number: one.lines for number, one in self._open(numbers[start : start + _STEP]).items()}
            for number, lines in chunks.items():
                for place in by_chunk[number]:
                    body = bodies[place]
                    lines[place % SLOTS] = to_line(body) if body else _EMPTY
            self._save(chunks)

    def discard(self, places: Iterable[int | None]) -> None:
        """Of versions that have been removed."""
        self.change({place: None for place in places if place})

    def _open(self, numbers: Collection[int]) -> dict[int, _Opened]:
        opened = {}
        for number, data in self._table.get(sorted(numbers)) if numbers else ():
            frame = zstd.ZstdDecompressor()
            try:
                opened[number] = _Opened(frame.decompress(data))
            except zstd.ZstdError as error:
                raise self._table.damaged(f"a chunk of rows cannot be read ({error})") from error
            if not frame.eof:
                raise self._table.damaged("a chunk of rows is cut short")
        if len(opened) < len(numbers):
            raise self._table.damaged("a chunk of rows is missing")
        return opened

    def _save(self, chunks: Mapping[int, list[bytes]]) -> None:
        compressor = zstd.ZstdCompressor(options=_OPTIONS)
        kept = {
            number: compressor.compress(b"".join(lines), compressor.FLUSH_FRAME)
            for number, lines in chunks.items()
            if lines.count(_EMPTY) < len(lines)
        }
        if kept:
            self._table.put(kept)
        if empty := sorted(chunks.keys() - kept):
            self._table.remove(empty)


def _whole_chunks(places: list[int], endings: list[int]) -> Iterator[int]:
    """Where these places run through all of a chunk, in rows that end alike. Such a chunk need not be split."""
    for probe in range(0, len(places), SLOTS):
        start, first = probe - places[probe] % SLOTS, places[probe] // SLOTS * SLOTS
        end = start + SLOTS
        is_whole = start >= 0 and first > 0 and places[start:end] == list(range(first, first + SLOTS))
        if is_whole and len(set(endings[start:end])) <= 1:
            yield start


def _groups(positions: Iterable[int], bodies: Sequence[bytes]) -> Iterator[list[int]]:
    """The positions of the bodies that go in each chunk."""
    group, size = list[int](), 0
    for position in positions:
        if len(group) == SLOTS or size >= _CHUNK_BYTES:
            yield group
            group, size = [], 0
        group.append(position)
        size += len(bodies[position])
    yield group
