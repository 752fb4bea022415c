"""A key as bytes that sort as the key does (numbers by value, text by bytes), and from which its JSON comes back.

Two keys are one only if they render alike, so 1.0 is not 1.00. Each part is a tag and a payload that shows its own end.
Values are as `decode_json` gives them: a number with a fraction or an exponent stays the text that it was.
"""

import re
from base64 import b64decode
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import ROUND_FLOOR, Decimal
from typing import Any

import msgspec
from msgspec import Raw

from gapless.config.spec import Layout
from gapless.config.spelling import to_source

_FALSE, _TRUE, _TEXT, _NESTED = b"\x02", b"\x03", b"\x50", b"\x60"
_ZERO = 0x20  # an integer's tag is this, plus or minus its length in bytes
_LONG = 9  # from this length on, the length follows the tag
_FRACTION = b"\xfe"  # above every tag, so that 1.5 comes after any composite key that starts with 1

decode_json = msgspec.json.Decoder(float_hook=Raw).decode
_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode


def encode_key(values: Iterable[Any]) -> bytes:
    return b"".join(map(encode_part, values))


def encode_parts(values: Sequence[Any]) -> list[bytes]:
    """As `encode_part` for each. It is much faster for integers of one length, as most batches of ids are."""
    if set(map(type, values)) == {int} and min(values) >= 0:
        size = _size_of(max(values))
        if size == _size_of(min(values)) and size < _LONG:
            tag = (_ZERO + size) << 8 * size
            return [(tag | value).to_bytes(size + 1) for value in values]
    return list(map(encode_part, values))


def encode_part(value: Any) -> bytes:
    """Raises ValueError for a null."""
    kind = type(value)
    if kind is int:
        return _integer(value)
    if kind is str:
        return _TEXT + _terminated(value.encode())
    if kind is bool:
        return _TRUE if value else _FALSE
    if kind is Raw:
        number = Decimal(bytes(value).decode())
        whole = number.to_integral_value(ROUND_FLOOR)
        digits = format(number.copy_abs(), "f").partition(".")[2].rstrip("0")
        if number < 0 and digits:  # what it is above its floor: the complement to one
            digits = "".join(str(9 - int(digit)) for digit in digits[:-1]) + str(10 - int(digits[-1]))
        return _integer(int(whole)) + _FRACTION + _terminated(digits.encode()) + _terminated(bytes(value))
    if value is None:
        raise ValueError("a key cannot be null")
    return _NESTED + _terminated(msgspec.json.encode(value))


def _size_of(value: int) -> int:
    return (value.bit_length() + 7) >> 3


def _integer(value: int) -> bytes:
    size = _size_of(value)
    if value >= 0 and size < _LONG:
        return ((_ZERO + size) << 8 * size | value).to_bytes(size + 1)
    if value >= 0:
        return bytes([_ZERO + _LONG]) + size.to_bytes(4) + value.to_bytes(size)
    head = bytes([_ZERO - size]) if size < _LONG else bytes([_ZERO - _LONG]) + (2**32 - size).to_bytes(4)
    return head + (value + (1 << 8 * size)).to_bytes(size)


def _terminated(data: bytes) -> bytes:
    return data.replace(b"\x00", b"\x00\xff") + b"\x00"


def key_parts(key: bytes) -> list[bytes]:
    """The JSON of each of the key's values."""
    parts = []
    while key:
        tag, key = key[:1], key[1:]
        if tag in (_FALSE, _TRUE):
            part = b"true" if tag == _TRUE else b"false"
        elif tag in (_TEXT, _NESTED):
            part, key = _take_terminated(key)
            part = msgspec.json.encode(part.decode()) if tag == _TEXT else part
        else:
            part, key = _take_number(tag[0] - _ZERO, key)
        parts.append(part)
    return parts


def key_json(key: bytes) -> bytes:
    """The one value that stands for a key: an array if it is composite."""
    parts = key_parts(key)
    return parts[0] if len(parts) == 1 else b"[%s]" % b",".join(parts)


def source_values(layout: Layout, key: bytes) -> list[Any]:
    """By which the source finds the row. Raises ValueError if the key lacks its prefix."""
    parts = zip(layout.key, key_parts(key), strict=True)
    values = [to_source(column, _decode_exactly(part)) for column, part in parts]
    with suppress(ValueError, TypeError):  # in SQLite, a column of blobs may hold anything
        pairs = zip(layout.key, values, strict=True)
        return [b64decode(value, validate=True) if column.source_type == "bytes" else value for column, value in pairs]
    return values


def _take_number(signed_size: int, data: bytes) -> tuple[bytes, bytes]:
    size = abs(signed_size)
    if size == _LONG:
        size, data = int.from_bytes(data[:4]), data[4:]
        size = size if signed_size > 0 else 2**32 - size
    whole, data = int.from_bytes(data[:size]) - (1 << 8 * size if signed_size < 0 else 0), data[size:]
    if data.startswith(_FRACTION):
        return _take_terminated(_take_terminated(data[1:])[1])
    return b"%d" % whole, data


def _take_terminated(data: bytes) -> tuple[bytes, bytes]:
    end = data.index(0)
    while data[end + 1 : end + 2] == b"\xff":
        end = data.index(0, end + 2)
    return data[:end].replace(b"\x00\xff", b"\x00"), data[end + 1 :]


def keys_meant(layout: Layout, text: str) -> list[bytes]:
    """The keys that an id may stand for, the likelier first: 7 may be a number or a text."""
    as_json = []
    with suppress(ValueError, ArithmeticError, RecursionError):
        if not re.search(r"(^|[\[,\s])-?[\d.]+[eE][+-]?0*[1-9]\d{3}", text):  # no key has an exponent to fill memory
            value = decode_json(text)
            if len(layout.key) == 1:
                as_json.append(encode_key([value]))
            elif isinstance(value, list) and len(value) == len(layout.key):
                as_json.append(encode_key(value))
    if len(layout.key) > 1:
        return as_json
    as_text = [encode_key([text])]
    return as_text + as_json if layout.key[0].type == "text" else as_json + as_text
