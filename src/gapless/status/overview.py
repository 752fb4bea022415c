"""The part of a report that the console shows at one time. Its size does not grow with the tables and keys."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from gapless.access.keys.key_settings import owner_pairs
from gapless.status.report import CheckpointStatus, KeyStatus, Report, TableStatus

Row = TypeVar("Row")

PAGE = 25  # rows
NOTICES = 20  # problems, and as many warnings


class ListQuery(Struct, forbid_unknown_fields=True):
    """Which rows of one list to show."""

    search: Annotated[str, Meta(max_length=200)] = ""
    sort: str | None = None  # a column. Each list has one to begin with.
    reverse: bool = False
    offset: Annotated[int, Meta(ge=0)] = 0
    # The rows that are on the screen. A refresh gets these again, so that none moves while it is being read.
    keep: Annotated[list[str], Meta(max_length=PAGE)] = []


class Question(Struct, forbid_unknown_fields=True):
    tables: ListQuery = field(default_factory=ListQuery)
    keys: ListQuery = field(default_factory=ListQuery)
    opened: str | None = None  # a key's name
    checkpoints: ListQuery = field(default_factory=ListQuery)  # of that key


class ListPage(Struct, Generic[Row]):
    rows: list[Row]
    sort: str
    offset: int
    matching: int
    in_order: bool  # False if the rows that were kept are no longer those that sorting would put here


class _List(NamedTuple):
    """How one kind of row is named, searched and sorted."""

    name: Callable[[Any], str]
    text: Callable[[Any], str]
    orders: Mapping[str, Callable[[Any], Any]]  # by column, with what most needs a look first; the first is the default

    def page(self, rows: Sequence[Row], wanted: ListQuery) -> ListPage[Row]:
        words = wanted.search.casefold().split()
        matching = [row for row in rows if _has_all(self.text(row), words)] if words else [*rows]
        sort = wanted.sort if wanted.sort and wanted.sort in self.orders else next(iter(self.orders))
        matching.sort(key=lambda row: (self.orders[sort](row), self.name(row)), reverse=wanted.reverse)
        if words:  # company_id=14 before company_id=142
            matching.sort(key=lambda row: len(set(words).difference(self.text(row).casefold().split())))
        matching.sort(key=lambda row: self.name(row) != wanted.search.strip())  # "acme" before "acme-2"
        offset = min(wanted.offset, max(len(matching) - 1, 0) // PAGE * PAGE)
        in_order = matching[offset : offset + PAGE]

        by_name = {self.name(row): row for row in matching}
        names = [name for name in wanted.keep if name in by_name] + [self.name(row) for row in in_order]
        shown = [by_name[name] for name in dict.fromkeys(names)][: len(in_order)]
        return ListPage(shown, sort, offset, len(matching), shown == in_order)


def _has_all(text: str, words: list[str]) -> bool:
    return all(map(text.casefold().__contains__, words))


def _greatest(value: float | datetime | None) -> float:
    """A sort key that puts the greatest or latest first, and the unknown last."""
    return math.inf if value is None else -(value.timestamp() if isinstance(value, datetime) else value)


def _least(value: float | None) -> float:
    return math.inf if value is None else value


_TABLES = _List(
    name=lambda table: table.name,
    text=lambda table: f"{table.name} {table.state}",
    orders={
        "state": lambda table: ("fault", "stalled", "pending", "ok").index(table.state),
        "name": lambda table: table.name.casefold(),
        "rows": lambda table: _greatest(table.rows),
        "changes": lambda table: _greatest(table.changes),
        "last_change": lambda table: _greatest(table.last_change),
        "backlog": lambda table: _greatest(table.backlog),
    },
)
_KEYS = _List(
    name=lambda key: key.name,
    text=lambda key: " ".join(
        [key.name, key.state, *owner_pairs(key.owners), key.webhook.state if key.webhook else ""]
    ),
    orders={
        "lag": lambda key: (key.state != "active", _greatest(key.lag_seconds)),
        "name": lambda key: key.name.casefold(),
        "state": lambda key: key.state,
        "last_request": lambda key: _greatest(key.last_request),
        "expiry": lambda key: (key.state != "active", _least(key.expires_in_seconds)),
        "rate": lambda key: _greatest(key.rate_used),
        "webhook": lambda key: _greatest(key.webhook.failures if key.webhook else None),
    },
)
_CHECKPOINTS = _List(
    name=lambda checkpoint: checkpoint.table,
    text=lambda checkpoint: f"{checkpoint.table} {checkpoint.style} {checkpoint.state}",
    orders={
        "lag": lambda checkpoint: _greatest(checkpoint.lag_seconds),
        "name": lambda checkpoint: checkpoint.table.casefold(),
        "style": lambda checkpoint: checkpoint.style,
        "expiry": lambda checkpoint: _least(checkpoint.expires_in_seconds),
    },
)


def overview(report: Report, question: Question) -> dict[str, Any]:
    tables: ListPage[TableStatus] = _TABLES.page(report.tables, question.tables)
    keys: ListPage[Any] = _KEYS.page(report.keys, question.keys)
    behind = [key for key in report.keys if key.state == "active" and key.lag_seconds]
    furthest = max(behind, key=lambda key: key.lag_seconds or 0, default=None)
    opened = next((key for key in report.keys if key.name == question.opened), None)
    return {
        "time": report.time,
        "problems": report.problems[:NOTICES],
        "warnings": report.warnings[:NOTICES],
        "totals": {
            "problems": len(report.problems),
            "warnings": len(report.warnings),
            "tables": len(report.tables),
            "rows": sum(table.rows for table in report.tables),
            "keys": len(report.keys),
            "keys_behind": len(behind),
            "store_bytes": report.store_bytes,
        },
        "furthest_behind": furthest and _in_brief(furthest),
        "tables": tables,
        "keys": replace(keys, rows=[_in_brief(key) for key in keys.rows]),
        "opened": opened and _in_brief(opened),
        "checkpoints": _CHECKPOINTS.page(opened.checkpoints if opened else [], question.checkpoints),
    }


def _in_brief(key: KeyStatus) -> dict[str, Any]:
    """Of its checkpoints, only the two that its figures come from."""

    def first(order: str) -> CheckpointStatus | None:
        return min(key.checkpoints, key=_CHECKPOINTS.orders[order], default=None)

    brief = asdict(key) | {"owners": owner_pairs(key.owners), "furthest": first("lag"), "expiring": first("expiry")}
    del brief["checkpoints"]
    return brief
