"""Brings a stored object in line with new settings, at every depth.

A rescan renders the live rows anew. Tombstones and replaced versions have no source any more, yet they too must lose
what is no longer published, and take the new names and spellings.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import msgspec
from msgspec import Raw

from gapless.config.spec import Column
from gapless.config.spelling import respell
from gapless.sequencer.row_json import split_fields, split_items

_Change = Callable[[bytes], bytes]


class Reshaping:
    """From objects with the columns `before` to objects with the columns `now`."""

    def __init__(self, before: Sequence[Column], now: Sequence[Column], key: Collection[str] = ()) -> None:
        """The fields in `key` stay as they are, since a client knows its copy by them."""
        successors = {(column.name, column.origin, column.shape): column for column in now}
        self._names = {field: field for field in key}
        self._changes: dict[str, _Change] = {}
        for old in before:
            new = successors.get((old.name, old.origin, old.shape))
            if new and old.field not in key:
                self._names[old.field] = new.field
                if change := _change(old, new):
                    self._changes[old.field] = change
        self.changes_something = bool(self._changes) or any(self._names.get(old.field) != old.field for old in before)

    def apply(self, body: bytes) -> bytes:
        if body == b"null":
            return body
        kept = {}
        for field, value in split_fields(body).items():
            if field in self._names:
                change = self._changes.get(field)
                kept[self._names[field]] = Raw(change(bytes(value))) if change else value
        return msgspec.json.encode(kept)


def _change(old: Column, new: Column) -> _Change | None:
    if new.shape == "value":
        prefixes = [column.spelling and column.spelling.prefix for column in (old, new)]
        return None if prefixes[0] == prefixes[1] else partial(respell, before=old.spelling, now=new.spelling)
    if new.shape == "values":
        each = _change(old.members[0], new.members[0])
    else:
        members = Reshaping(old.members, new.members)
        each = members.apply if members.changes_something else None
    return partial(_change_each, each) if each and new.shape != "object" else each


def _change_each(change: _Change, array: bytes) -> bytes:
    return b"[%s]" % b",".join(change(bytes(item)) for item in split_items(array))
