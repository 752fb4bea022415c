r"""Text in which a backslash escapes the next character, as in the dumps of PostgreSQL and MySQL.

The standard library's reader would turn \n into n. So before a line is split, each escape becomes a stand-in that means
nothing to that reader. The stand-ins are lone surrogates, which no decoded text has.
"""

import re
from collections.abc import Iterable, Iterator

_ESCAPE = re.compile(r"\\([0bfnrtvNZ]|[^\w\x80-\U0010ffff])")  # before any other character, a backslash is itself
_MEANINGS = {"0": "\0", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "Z": "\x1a"}
_FIRST_STAND_IN = 0xD800
_RESTORED = {_FIRST_STAND_IN + code: _MEANINGS.get(chr(code), chr(code)) for code in range(128)}
_NULL = chr(_FIRST_STAND_IN + ord("N"))
_DUMPED = re.compile(r"(?:[^\\]*+\\[nrt\\])++[^\\]*")


def hide_escapes(line: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(_FIRST_STAND_IN + ord(escape[1])), line)


def with_escapes_hidden(lines: Iterable[str]) -> Iterator[str]:
    """A line whose end is escaped goes on in the next."""
    pieces = []
    for line in map(hide_escapes, lines):
        pieces.append(line)
        if line.endswith(("\n", "\r")):
            yield "".join(pieces)
            pieces.clear()
    if pieces:
        yield "".join(pieces)


def unescaped(cell: str | None) -> str | None:
    """What a cell of such a line stands for."""
    return None if cell is None or cell == _NULL else cell.translate(_RESTORED)


def looks_escaped(cell: str, delimiter: str) -> bool:
    """Of a file that is read without escapes."""
    return cell == r"\N" or '\\"' in cell or (delimiter == "\t" and bool(_DUMPED.fullmatch(cell)))
