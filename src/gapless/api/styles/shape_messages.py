"""Rows as the messages of Electric's protocol, in which every value is the text that PostgreSQL would print."""

import json
import re
from base64 import b64decode
from collections.abc import Callable, Collection

from gapless.api.request.errors import encode
from gapless.api.styles.changes import ChangesPage
from gapless.config.spec import ColumnType, Layout
from gapless.sequencer.row_json import split_fields, split_items
from gapless.store.row_keys import decode_json, key_parts

UP_TO_DATE = b'{"headers":{"control":"up-to-date"}}'
MUST_REFETCH = b'{"headers":{"control":"must-refetch"}}'

_INTEGER = re.compile(rb"-?[0-9]+")
_NUMBER = re.compile(rb"[-0-9].*")
_NOT_FINITE = (b'"NaN"', b'"Infinity"', b'"-Infinity"')


class MistypedError(Exception):
    """These columns hold a value that their type cannot, as SQLite allows. A client would fail to parse it."""

    def __init__(self, fields: set[str]) -> None:
        self.fields = fields


# Each of these takes a value's JSON and gives the JSON of its text. It raises ValueError for a misfit.


def _integer(value: bytes) -> bytes:
    if not _INTEGER.fullmatch(value):
        raise ValueError
    return b'"%s"' % value


def _number(value: bytes) -> bytes:
    if _NUMBER.match(value):
        return b'"%s"' % value
    if value not in _NOT_FINITE:
        raise ValueError
    return value


def _boolean(value: bytes) -> bytes:
    if value not in (b"true", b"false"):
        raise ValueError
    return b'"%s"' % value[:1]


def _text(value: bytes) -> bytes:
    if not value.startswith(b'"'):
        raise ValueError
    return value


def _bytes(value: bytes) -> bytes:
    return encode("\\x" + b64decode(decode_json(_text(value)), validate=True).hex())


def _moment(value: bytes) -> bytes:
    return _text(value).replace(b"T", b" ").replace(b"Z", b"+00")


def _json(value: bytes) -> bytes:
    return encode(value.decode())


_TYPES: dict[ColumnType, tuple[str, Callable[[bytes], bytes]]] = {
    "integer": ("int8", _integer),
    "float": ("float8", _number),
    "decimal": ("numeric", _number),
    "boolean": ("bool", _boolean),
    "text": ("text", _text),
    "bytes": ("bytea", _bytes),
    "date": ("date", _text),
    "time": ("time", _moment),
    "timestamp": ("timestamp", _moment),
    "timestamptz": ("timestamptz", _moment),
    "json": ("jsonb", _json),
    "any": ("jsonb", _json),
}


class Messages:
    """For one table's layout. The `mixed` fields go as jsonb, whatever their type."""

    def __init__(self, layout: Layout, mixed: Collection[str]) -> None:
        types = {column.field: _TYPES["any" if column.field in mixed else column.type] for column in layout.columns}
        # In ASCII, since it goes into a header.
        self.schema = json.dumps({field: {"type": name} for field, (name, _) in types.items()}, separators=(",", ":"))
        self._columns = {field: (encode(field) + b":", to_text) for field, (_, to_text) in types.items()}
        self._key = [column.field for column in layout.key]
        self._misfits: set[str] = set()

    def of(self, changes: ChangesPage, *, replacing: bool) -> list[bytes]:
        """Raises MistypedError.

        The store does not know which rows a client holds, and clients drop an update of a row that they lack. So
        where the client may hold a row, it is deleted and inserted again. Clients show the two as one change.
        """
        messages = []
        for row_key in changes.deleted:
            messages.append(self._message(b"delete", dict(zip(self._key, key_parts(row_key), strict=True))))
        for body in split_items(b"".join([b"[", *changes.parts, b"]"])):
            row = {field: bytes(value) for field, value in split_fields(bytes(body)).items()}
            if replacing:
                messages.append(self._message(b"delete", {field: row[field] for field in self._key}))
            messages.append(self._message(b"insert", row))
        if self._misfits:
            raise MistypedError(self._misfits)
        return messages

    def _message(self, operation: bytes, row: dict[str, bytes]) -> bytes:
        # Decoded and encoded again, since a row and its tombstone may escape the same text differently.
        key = encode(encode([decode_json(row[field]) for field in self._key]).decode())
        values = []
        for field, (name, to_text) in self._columns.items():
            if value := row.get(field):
                try:
                    values.append(name + (value if value == b"null" else to_text(value)))
                except ValueError:
                    self._misfits.add(field)
        return b'{"headers":{"operation":"%s"},"key":%s,"value":{%s}}' % (operation, key, b",".join(values))
