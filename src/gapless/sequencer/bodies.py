"""Reads keys and facets out of rendered rows, and cuts rows down to what may still be published."""

from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter, methodcaller
from typing import Any

import msgspec
from msgspec import Raw

from gapless.config.spec import Layout, Spec
from gapless.errors import GaplessError
from gapless.sequencer.row_json import UNDECODABLE, split_fields, value_or_null
from gapless.store.facets import date_facet, facet
from gapless.store.row_keys import encode_part


class Bodies:
    """For one table under `layout`, whose stored rows were rendered under `before`."""

    def __init__(self, spec: Spec, layout: Layout, before: Layout) -> None:
        self._spec = spec
        fields = {column.name: column.field for column in layout.columns}
        self._key = [column.field for column in layout.key]
        self._facets = [(fields[name], facet) for name in spec.filters]
        self._facets += [(fields[spec.date_column], date_facet)] if spec.date_column else []
        self._pick = _picker(tuple(dict.fromkeys([*self._key, *(field for field, _ in self._facets)])))
        self._kept = {column.field: fields[column.name] for column in before.columns if column.name in fields}
        self._kept |= {field: field for field in self._key}
        self.narrowed = any(self._kept.get(column.field) != column.field for column in before.columns)
        self.facet_count = len(self._facets)

    def read(self, bodies: list[bytes]) -> tuple[list[bytes], list[list[bytes | None]]]:
        """The rows' keys (none if the table is keyless), and a list of values for each facet."""
        values = self._pick(bodies)
        try:
            parts = [list(map(encode_part, values[field])) for field in self._key]
        except ValueError:
            raise GaplessError(
                f"Table {self._spec.table!r} has a row whose key is null.",
                hint='Give the row a key, or name other unique columns with pk = ["…"].',
            ) from None
        keys = parts[0] if len(parts) == 1 else list(map(b"".join, zip(*parts, strict=True)))
        return keys, [list(map(convert, values[field])) for field, convert in self._facets]

    def facets(self, bodies: list[bytes]) -> list[tuple[bytes | None, ...]]:
        """Each row's facets."""
        return list(zip(*self.read(bodies)[1], strict=True)) if self._facets else [()] * len(bodies)

    def carry_over(self, body: bytes, *, deleted: bool) -> bytes:
        """A stored body as it may be kept now. Only a watermark feed has a use for a tombstone's content."""
        key_only = deleted and not self._spec.whole_tombstones
        if not (key_only or self.narrowed):
            return body
        kept = {field: field for field in self._key} if key_only else self._kept
        return msgspec.json.encode({kept[name]: value for name, value in split_fields(body).items() if name in kept})


@lru_cache(maxsize=1024)
def _picker(fields: tuple[str, ...]) -> Callable[[list[bytes]], dict[str, list[Any]]]:
    """Decodes these fields alone, column by column."""
    getters: dict[str, Callable[[Any], Any]]
    row: Any
    try:
        names = {f"c{n}": field for n, field in enumerate(fields)}
        row = msgspec.defstruct("Row", [(name, Any, None) for name in names], rename=names, gc=False)
        getters = {field: attrgetter(name) for name, field in names.items()}
    except ValueError:  # a struct takes no quote or control character in a field's name
        row, getters = dict[str, Any], {field: methodcaller("get", field) for field in fields}
    decode = msgspec.json.Decoder(list[row], float_hook=Raw).decode

    def pick(bodies: list[bytes]) -> dict[str, list[Any]]:
        try:
            rows = decode(b"[%s]" % b",".join(bodies)) if fields else []
        except UNDECODABLE:
            split = list(map(split_fields, bodies))
            return {field: [value_or_null(row.get(field)) for row in split] for field in fields}
        return {field: list(map(get, rows)) for field, get in getters.items()}

    return pick
