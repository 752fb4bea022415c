"""From an answer's entries to pages of rows and deleted keys."""

from collections.abc import Iterator
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from msgspec import Raw

from gapless.errors import GaplessError
from gapless.mirroring.feeds import Page
from gapless.mirroring.feeds.described.answers import Answer
from gapless.mirroring.feeds.described.model import TableSettings, listed
from gapless.mirroring.feeds.described.places import Fields, Test, choices, find, opened, places_in, value_of

Key = tuple[str, ...]

_DEEPEST_IGNORED = 20


def comparable(values: Any) -> Key:
    """A key in a form that is the same from the server and from the copy, whose column may have been widened."""
    parts = values if isinstance(values, list | tuple) else [values]
    return tuple(str(part).removesuffix(".0") if isinstance(part, Decimal) else str(part) for part in parts)


def _first_byte(raw: Raw) -> bytes:
    return bytes(memoryview(raw)[:1])


class Entries:
    def __init__(self, table: TableSettings) -> None:
        self._place, self._key = table.row, listed(table.key)
        self._needed = [*self._key, *([table.since.field] if table.since else [])]  # as columns
        self._needs_nested = any("." in name for name in self._needed)
        self._is_deleted, self._is_skipped = Test(table.deleted_when), Test(table.skip_when)
        self._ignored = patterns = listed(table.ignore)
        self._ignores_nested = any(mark in pattern for pattern in patterns for mark in ".*")
        self._is_ignored = lru_cache(10_000)(lambda place: any(fnmatchcase(place, each) for each in patterns))

    def pages(self, answer: Answer) -> list[Page]:
        """At least one. A page's deletions go last, so a row that is deleted and comes back starts another."""
        pages: list[Page] = []
        rows: list[Any] = []
        gone: dict[Key, Any] = {}
        is_deleted, is_skipped = self._is_deleted or None, self._is_skipped or None
        for entry in answer.entries:
            if is_skipped is not None and is_skipped.holds(entry):
                continue
            if is_deleted is not None and is_deleted.holds(entry):
                gone[self.key(entry)] = self._key_for_page(entry)
                continue
            if (gone or not rows) and self.key(entry) in gone:  # for the first row, this checks `key`
                pages.append(Page(rows, list(gone.values())))
                rows, gone = [], {}
            rows.append(self._row(entry))
        listed_keys = [
            self._key_for_page(key) if isinstance(key := opened(raw), dict) else raw for raw in answer.deleted
        ]
        return [*pages, Page(rows, [*gone.values(), *listed_keys])]

    def live(self, answer: Answer) -> Iterator[Fields]:
        return (
            entry for entry in answer.entries if not (self._is_skipped.holds(entry) or self._is_deleted.holds(entry))
        )

    def key(self, entry: Fields) -> Key:
        return comparable([value_of(self.field("key", name, entry)) for name in self._key])

    def field(self, setting: str, name: str, entry: Fields) -> Raw:
        """From the row, or else from the entry around it."""
        raw = find(entry, self._place) if self._place else None
        row = None if raw is None else opened(raw)
        fields = {**entry, **row} if isinstance(row, dict) else entry
        if (found := find(fields, name)) is None:
            if self._place and raw is None and not self._is_deleted.holds(entry):
                raise self._lacks_row(entry)
            raise GaplessError(
                f"A row has no field {name!r}, which `{setting}` names.", choices(name, dict(places_in(fields)))
            )
        return found

    def _key_for_page(self, entry: Fields) -> Any:
        parts = [self.field("key", name, entry) for name in self._key]
        return parts[0] if len(parts) == 1 else parts

    def _row(self, entry: Fields) -> Any:
        row: Any = entry
        if self._place and ((row := find(entry, self._place)) is None or _first_byte(row) != b"{"):
            raise self._lacks_row(entry)
        if self._needs_nested or (self._place and not entry.keys().isdisjoint(self._needed)):
            lifted = {name: self.field("key", name, entry) for name in self._needed}
            row = lifted | (opened(row) if self._place else row)
        return self._without_ignored(row, "", _DEEPEST_IGNORED) if self._ignored else row

    def _lacks_row(self, entry: Fields) -> GaplessError:
        hint = f"{choices(str(self._place), dict(places_in(entry, depth=2)))} Or add `deleted_when` or `skip_when`."
        return GaplessError(f"An entry has no object at {self._place!r}, which `row` names.", hint)

    def _without_ignored(self, value: Any, prefix: str, depth: int) -> Any:
        if isinstance(value, Raw):
            if (prefix and not self._ignores_nested) or not depth or _first_byte(value) not in (b"{", b"["):
                return value
            value = opened(value)
        if isinstance(value, list):
            return [self._without_ignored(item, prefix, depth - 1) for item in value]
        return {
            name: self._without_ignored(member, f"{prefix}{name}.", depth - 1)
            for name, member in value.items()
            if not self._is_ignored(prefix + name)
        }
