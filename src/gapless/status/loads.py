"""When each table was last loaded from files, and when a load of it was last refused."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec

from gapless.clock import to_datetime
from gapless.config import Config
from gapless.status.report import TableStatus
from gapless.status.terminal import span
from gapless.store.interface import Store

# Two kinds of note, so that loads which end at once cannot overwrite each other's news.
_LOADED, _REFUSED = "loaded", "load refused"
_LONGEST_REASON = 2000


class _Refusal(msgspec.Struct):
    time: int
    reason: str


def note_success(store: Store, tables: Iterable[str]) -> None:
    store.notes.put(_LOADED, dict.fromkeys(tables, b"%d" % store.now()))


def note_refusal(store: Store, reasons: Mapping[str, str]) -> None:
    notes = {}
    for table, reason in reasons.items():
        reason = reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON]}..."
        reason = reason.encode(errors="replace").decode()  # a file's name need not be UTF-8
        notes[table] = msgspec.json.encode(_Refusal(store.now(), reason))
    store.notes.put(_REFUSED, notes)


def add_loads(store: Store, tables: Iterable[TableStatus]) -> None:
    loaded, refused = store.notes.get(_LOADED), store.notes.get(_REFUSED)
    for table in tables:
        if table.name in loaded:
            table.last_load = to_datetime(int(loaded[table.name]))
        if table.name in refused:
            refusal = msgspec.json.decode(refused[table.name], type=_Refusal)
            table.last_refusal, table.refusal = to_datetime(refusal.time), refusal.reason


def overdue_loads(config: Config, tables: Iterable[TableStatus], now: int) -> Iterator[str]:
    for table in tables:
        settings = config.tables[table.name].load if table.name in config.tables else None
        if not settings or not settings.expect_every:
            continue
        age = (to_datetime(now) - table.last_load).total_seconds() if table.last_load else None
        if age is None or age > settings.expect_every:
            since = "none is on record" if age is None else f"the last one succeeded {span(age)} ago"
            yield (
                f"Table {table.name!r} expects a load every {span(settings.expect_every)}, and {since}. "
                "Check its export, and the job that runs `gapless load`."
            )


def refused_loads(tables: Iterable[TableStatus], now: int) -> Iterator[str]:
    """Those that no load has succeeded after. Tables that were refused for one reason share a line."""
    by_reason: dict[str | None, list[TableStatus]] = {}
    for table in tables:
        if table.last_refusal and (not table.last_load or table.last_load < table.last_refusal):
            by_reason.setdefault(table.refusal, []).append(table)
    for reason, refused in by_reason.items():
        age = (to_datetime(now) - max(table.last_refusal for table in refused if table.last_refusal)).total_seconds()
        yield f"The load of {', '.join(repr(table.name) for table in refused)} was refused {span(age)} ago: {reason}"
