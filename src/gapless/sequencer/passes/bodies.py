"""Reads keys and facets out of rendered rows, and cuts rows down to what may still be published."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from operator import attrgetter, methodcaller
from typing import Any

import msgspec
from msgspec import Raw

from gapless.config.spec import MAX_CHILDREN, Column, Layout, Spec
from gapless.sequencer.passes.reshaping import Reshaping
from gapless.sequencer.row_json import UNDECODABLE, split_fields, split_items, value_or_null
from gapless.store.facets import ANY_VALUE, date_facet, facet
from gapless.store.ranks import rank
from gapless.store.row_keys import encode_key, encode_parts, key_parts


class Bodies:
    """For one table under `layout`, whose stored rows were rendered under `before`."""

    def __init__(self, spec: Spec, layout: Layout, before: Layout) -> None:
        self._spec = spec
        self._columns = layout.columns
        fields = {column.name: column.field for column in reversed(layout.columns)}  # a column wins over a field
        self._key = [column.field for column in layout.key]
        self._facets = [(fields[name], facet) for name in spec.filters]
        self._facets += [(fields[spec.date_column], date_facet)] if spec.date_column else []
        self._order = layout.column(spec.ordered_by) if spec.ordered_by else None
        picked = [*self._key, *(field for field, _ in self._facets), *([self._order.field] if self._order else ())]
        self._pick = _picker(tuple(dict.fromkeys(picked)))
        self._reshaping = Reshaping(before.columns, layout.columns, self._key)
        self.narrowed = self._reshaping.changes_something
        self.facet_count = len(self._facets) + bool(self._order)

    def read(self, bodies: list[bytes]) -> tuple[list[bytes], list[list[bytes | None]]]:
        """The rows' keys (none if the table is keyless; empty for a null), and a list of values for each facet."""
        values = self._pick(bodies)
        try:
            parts = [encode_parts(values[field]) for field in self._key]
            keys = parts[0] if len(parts) == 1 else list(map(b"".join, zip(*parts, strict=True)))
        except ValueError:
            rows = zip(*(values[field] for field in self._key), strict=True)
            keys = [b"" if None in row else encode_key(row) for row in rows]
        facets = [list(map(convert, values[field])) for field, convert in self._facets]
        if self._order:
            rank_of = partial(rank, column=self._order, descending=self._spec.list_order != self._spec.ordered_by)
            facets.append(list(map(rank_of, values[self._order.field], keys)))
        return keys, facets

    def facets(self, bodies: list[bytes]) -> list[tuple[bytes | None, ...]]:
        """Each row's facets."""
        return list(zip(*self.read(bodies)[1], strict=True)) if self.facet_count else [()] * len(bodies)

    def tombstone_facets(self, bodies: list[bytes]) -> list[tuple[bytes | None, ...]]:
        """Nothing says what a key-only tombstone would have matched, so it matches every filter."""
        facets = self.facets(bodies)
        if not self._facets or len(self._key) == len(self._columns):
            return facets
        matches_all = (ANY_VALUE, *[None] * (self.facet_count - 1))
        key = set(self._key)
        return [matches_all if split_fields(b).keys() <= key else f for b, f in zip(bodies, facets, strict=True)]

    def of_key(self, key: bytes) -> bytes:
        """A body that holds only this key."""
        return msgspec.json.encode(dict(zip(self._key, map(Raw, key_parts(key)), strict=True)))

    def stored_facets(self, bodies: list[bytes], deleted: Iterable[bool]) -> list[tuple[bytes | None, ...]]:
        """For versions of any kind. A filter that could find withheld content would give it away, guess by guess."""
        if self._spec.withholds and self._facets:
            bodies = [self.key_only(body) if gone else body for body, gone in zip(bodies, deleted, strict=True)]
        return self.tombstone_facets(bodies)  # a live row has more than its key, or nothing else to have

    def key_only(self, body: bytes) -> bytes:
        return msgspec.json.encode({name: value for name, value in split_fields(body).items() if name in self._key})

    def tombstone(self, body: bytes) -> bytes:
        """What a client may be sent of a stored body, once its row is deleted."""
        return self.carry_over(body, deleted=True) if self._spec.whole_tombstones else self.key_only(body)

    def carry_over(self, body: bytes, *, deleted: bool) -> bytes:
        """A stored body as it may be kept now. Only a watermark feed has a use for a tombstone's content."""
        if deleted and not (self._spec.whole_tombstones or self._spec.withholds):
            return self.key_only(body)
        return self._reshaping.apply(body) if self.narrowed else body

    def long_list(self, body: bytes) -> str | None:
        """The path of a list that has too many children. A source gives one more than the limit, and no others."""
        return _long_list(body, self._columns) if len(body) > 2 * MAX_CHILDREN else None


def _long_list(body: bytes, columns: Sequence[Column]) -> str | None:
    """The path of a list in this object that has too many children."""
    values = split_fields(body)
    for column in columns:
        if column.shape == "value" or len(value := bytes(values[column.field])) <= 2 * MAX_CHILDREN:
            continue
        items = [Raw(value)] if column.shape == "object" else split_items(value)
        if len(items) > MAX_CHILDREN:
            return column.field
        for item in items if column.shape != "values" else ():
            if len(item) > 2 * MAX_CHILDREN and (inner := _long_list(bytes(item), column.members)):
                return f"{column.field}.{inner}"
    return None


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
