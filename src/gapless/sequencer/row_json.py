"""Takes a rendered row apart, whatever JSON it holds.

PostgreSQL accepts documents that no decoder of ours does: nested thousands deep, with half a surrogate pair, or with
a number of thousands of digits. Anyone who can write such a value must not be able to stop its table.
"""

import re
from typing import Any

import msgspec
from msgspec import Raw

from gapless.store.row_keys import decode_json

UNDECODABLE = (msgspec.MsgspecError, RecursionError)

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}:,]')


def split_fields(body: bytes) -> dict[str, Raw]:
    try:
        return _decode_fields(body)
    except UNDECODABLE:
        return _scan(body)


def _scan(body: bytes) -> dict[str, Raw]:
    fields: dict[str, Raw] = {}
    depth, start, colon = 0, 1, 0
    for token in _TOKEN.finditer(body):
        text = token[0]
        if depth == 1 and text == b":":
            colon = token.start()
        elif depth == 1 and text in (b",", b"}"):
            fields[decode_json(body[start:colon])] = Raw(body[colon + 1 : token.start()])
            start = token.end()
        depth += (text in (b"{", b"[")) - (text in (b"}", b"]"))
    return fields


def value_or_null(value: Raw | None) -> Any:
    """What cannot be decoded counts as null: it matches no filter, and is no key."""
    try:
        return None if value is None else decode_json(value)
    except UNDECODABLE:
        return None
