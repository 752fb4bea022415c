"""Joins bodies into a page. On the way they are *lines*, since one call can then finish thousands of them.

A line is a body with a newline in place of its last brace, where a frame may add fields. JSON may have newlines between
its values, so those become a control character, which it never has.
"""

from collections.abc import Container, Iterable, Sequence
from itertools import groupby

from gapless.clock import SECOND
from gapless.store.model import Frame

ENDING = f"stamp / {SECOND} * 2 + CAST(deleted AS integer)"  # `ending`, in SQL

_ESCAPE = b"\x01"


def to_lines(bodies: Iterable[bytes]) -> list[bytes]:
    return [body[:-1].replace(b"\n", _ESCAPE) + b"\n" for body in bodies]


def to_bodies(lines: Iterable[bytes]) -> list[bytes]:
    return [line.replace(b"\n", b"}").replace(_ESCAPE, b"\n") for line in lines]


def ending(stamp: int, deleted: bool) -> int:
    """All that a frame needs to know of a version, as one number."""
    return stamp // SECOND * 2 + deleted


def endings_of(stamps: Iterable[int], deleted: Container[int]) -> list[int]:
    """`ending` for many versions, without the cost of a call for each."""
    return [stamp // SECOND * 2 + (stamp in deleted) for stamp in stamps]


def joined(frame: Frame, rows: Sequence[tuple[int, bool, bytes]]) -> bytes:
    """Framed rows, joined by commas. Each is given as its stamp, whether it is deleted, and its body."""
    endings = (ending(stamp, deleted) for stamp, deleted, _ in rows)
    return framed(frame, to_lines(body for _, _, body in rows), endings)[:-1]


def framed(frame: Frame, lines: Sequence[bytes], endings: Iterable[int]) -> bytes:
    """The rows, each followed by a comma. The endings matter only to a frame that has a `closing`."""
    if frame.opening:
        lines = [frame.opening + line[1:] for line in lines]
    if not frame.closing:
        return closed(frame, b"".join(lines), 0)
    parts, done = [], 0
    for alike, rows in groupby(endings):  # a large pass leaves many that end alike
        count = len(list(rows))
        parts.append(closed(frame, b"".join(lines[done : done + count]), alike))
        done += count
    return b"".join(parts)


def closed(frame: Frame, lines: bytes, ending: int) -> bytes:
    """The same for lines that are joined already, end alike and need no opening."""
    second, deleted = divmod(ending, 2)
    closing = b"%s%d}," % (frame.closing[deleted], second) if frame.closing else b"},"
    return lines.replace(b"\n", closing).replace(_ESCAPE, b"\n")
