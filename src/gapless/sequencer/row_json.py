"""Takes a rendered row apart, whatever JSON it holds.

PostgreSQL accepts documents that no decoder of ours does: nested thousands deep, with half a surrogate pair, or with
a number of thousands of digits. Anyone who can write such a value must not be able to stop its table.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from gapless.store.row_keys import decode_json

UNDECODABLE = (msgspec.MsgspecError, RecursionError)

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_items = msgspec.json.Decoder(list[Raw]).decode
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}:,]')


def split_fields(body: bytes) -> dict[str, Raw]:
    try:
        return _decode_fields(body)
    except UNDECODABLE:
        return {decode_json(name): Raw(value) for name, value in _scan(body)}


def split_items(array: bytes) -> list[Raw]:
    try:
        return _decode_items(array)
    except UNDECODABLE:
        return [Raw(item) for _, item in _scan(array)]


def _scan(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The name and the value of each member of an object. The items of an array have empty names."""
    depth, start, name = 0, 1, b""
    for token in _TOKEN.finditer(text):
        mark = token[0]
        if depth == 1 and mark == b":":
            name, start = text[start : token.start()], token.end()
        elif depth == 1 and mark in (b",", b"}", b"]"):
            yield name, text[start : token.start()]
            start = token.end()
        depth += (mark in (b"{", b"[")) - (mark in (b"}", b"]"))


def value_or_null(value: Raw | None) -> Any:
    """What cannot be decoded counts as null: it matches no filter, and is no key."""
    try:
        return None if value is None else decode_json(value)
    except UNDECODABLE:
        return None
