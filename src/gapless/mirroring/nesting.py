"""JSON that is nested more deeply than the decoder can recurse, which is about a thousand levels.

The deep parts are folded into strings, which the decoder passes over, and unfolded when the value is stored.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

MAX_NESTING = 10_000  # PostgreSQL gives up not far beyond
_FOLD_AT = 50
_MARK = os.urandom(16).hex()  # which no server can know, so no real string looks like a fold
_FOLD = re.compile(f'"{_MARK}([0-9a-f]+)"')
_BRACKET_OR_STRING = re.compile(rb'[][{}]|"[^"\\]*(?:\\.[^"\\]*)*"?')


def decode(text: bytes, type_: Any, float_hook: Callable[[str], Any] | None = None) -> Any:
    """`type_` must take whatever may be deep as `Raw` or `Any`."""
    decoder = msgspec.json.Decoder(type_, float_hook=float_hook)
    try:
        return decoder.decode(text)
    except RecursionError:
        return decoder.decode(_folded(text))


def unfolded(value: str) -> str:
    """A raw value as the server sent it. Raises ValueError past the limit."""
    if _MARK in value:
        value = _FOLD.sub(lambda fold: bytes.fromhex(fold[1]).decode(), value)
    if value.count("[") + value.count("{") > MAX_NESTING and any(d > MAX_NESTING for d, _ in _brackets(value.encode())):
        raise ValueError(f"it is nested more than {MAX_NESTING:,} deep")
    return value


def _folded(text: bytes) -> bytes:
    ends = [place for depth, place in _brackets(text) if depth == _FOLD_AT]
    if len(ends) % 2:
        raise msgspec.DecodeError("A bracket is never closed.")
    parts, done = [], 0
    for opening, closing in zip(ends[::2], ends[1::2], strict=True):
        parts += [text[done:opening], f'"{_MARK}{text[opening : closing + 1].hex()}"'.encode()]
        done = closing + 1
    return b"".join([*parts, text[done:]])


def _brackets(text: bytes) -> Iterator[tuple[int, int]]:
    """Each bracket's depth and place. The two of a pair have the same depth."""
    depth = 0
    for token in _BRACKET_OR_STRING.finditer(text):
        if token[0] in (b"[", b"{"):
            depth += 1
            yield depth, token.start()
        elif token[0] in (b"]", b"}"):
            yield depth, token.start()
            depth -= 1
