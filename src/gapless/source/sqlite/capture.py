"""The triggers and the queue of a SQLite table.

The queue is a ring that trims itself, so the server only reads. Each entry has a random tag: if the last entry read
is no longer there with its tag, the ring has overflowed or the file was restored.
"""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import apsw

from gapless.db import quote
from gapless.db.sqlite import transaction
from gapless.source.plan import Plan, capture_name
from gapless.source.sqlite import catalog, evictions, join_triggers

RING = 65536
_TRIM_EVERY = 1024  # trimming on each write would dirty one more page in each of the application's commits
_QUEUES_AT_ONCE = 50  # in one statement. A longer one would be compiled anew each time, since apsw would not cache it.


def queue_name(table: str) -> str:
    return f"_gapless_{capture_name(table)}"


def width(plan: Plan) -> int:
    """How many values an entry has room for, on each side."""
    return max(1, *(len(tap.columns) for tap in plan.taps))


def _objects(db: apsw.Connection, plan: Plan) -> dict[str, str]:
    """The statement that creates each object. Any difference from it, an older format too, is repaired.

    The ring comes after the triggers that fill it: `ddl` says why.
    """
    queue, objects = queue_name(plan.spec.table), {}
    for event, rows in {"insert": ("NEW", "NEW"), "update": ("OLD", "NEW"), "delete": ("OLD", "OLD")}.items():
        # A null, as from a keyless table, queues the whole table.
        values = ", ".join(value for row in rows for value in _key_of(row, plan))
        name = f"{queue}_0_{event}"
        # A plain append, since the outer statement's OR IGNORE would override any conflict clause here.
        objects[name] = (
            f"CREATE TRIGGER {name} AFTER {event.upper()} ON {plan.table.sql}"
            f" BEGIN INSERT INTO {queue} VALUES (NULL, random(), 0, {values}); END"
        )
    for n, tap in enumerate(plan.taps[1:], 1):
        objects |= join_triggers.triggers(db, queue, n, tap)
    columns = ", ".join(f"{side}{n}" for side in ("old", "new") for n in range(width(plan)))
    ring = {
        queue: f"CREATE TABLE {queue} (/* format 1 */ seq INTEGER PRIMARY KEY, tag, tap, {columns})",
        f"{queue}_trim": f"CREATE TRIGGER {queue}_trim AFTER INSERT ON {queue} WHEN NEW.seq % {_TRIM_EVERY} = 0"
        f" BEGIN DELETE FROM {queue} WHERE seq <= NEW.seq - {RING}; END",
    }
    return objects | evictions.triggers(plan, queue) | ring


def _key_of(row: str, plan: Plan) -> list[str]:
    key = [f"{row}.{quote(column)}" for column in plan.taps[0].columns]
    return key + ["NULL"] * (width(plan) - len(key))


def is_sound(db: apsw.Connection, plan: Plan) -> bool:
    queue = queue_name(plan.spec.table)
    if not db.table_exists("main", queue):  # spares a first start the search below, which reads the whole schema
        return False
    # SQLite rewrites a trigger's text when its table is renamed, so this also finds one that was carried away.
    found = dict(db.execute("SELECT name, sql FROM sqlite_schema WHERE name GLOB ?", (f"{queue}*",)))
    return (
        found == _objects(db, plan)
        and db.pragma("journal_mode") == "wal"
        and db.execute(f"SELECT max(seq) FROM {queue}").get is not None
    )


def last_tags(db: apsw.Connection, tables: Sequence[str]) -> list[int | None]:
    """The tag of the last entry in each table's queue. It is None where the queue cannot be trusted."""
    if db.pragma("journal_mode") != "wal":
        return [None] * len(tables)
    tags: list[int | None] = []
    for start in range(0, len(tables), _QUEUES_AT_ONCE):
        tags += _read_last_tags(db, tuple(tables[start : start + _QUEUES_AT_ONCE]))
    return tags


def _read_last_tags(db: apsw.Connection, tables: tuple[str, ...]) -> Sequence[Any]:
    try:
        return db.execute(_select_last_tags(tables)).fetchall()[0]
    except apsw.SQLError:  # a queue is missing, perhaps for good. Find out which, or all would have work for ever.
        return [None] if len(tables) == 1 else [_read_last_tags(db, (table,))[0] for table in tables]


@lru_cache(maxsize=256)
def _select_last_tags(tables: tuple[str, ...]) -> str:
    return f"SELECT {', '.join(f'(SELECT tag FROM {queue_name(table)} ORDER BY seq DESC LIMIT 1)' for table in tables)}"


def statements(db: apsw.Connection, plan: Plan) -> list[str]:
    """Those that replace a table's capture. Run them in one transaction."""
    queue, objects = queue_name(plan.spec.table), _objects(db, plan)
    present = [name for (name,) in db.execute("SELECT name FROM sqlite_schema WHERE name GLOB ?", (f"{queue}_*",))]
    return [
        *(f"DROP TRIGGER IF EXISTS {quote(name)}" for name in sorted({*present, *objects} - {queue})),
        f"DROP TABLE IF EXISTS {queue}",
        *objects.values(),
        f"INSERT INTO {queue} (tag) VALUES (random())",  # so that there always is a last entry read
    ]


def install(db: apsw.Connection, plan: Plan) -> None:
    """Call it in a transaction. If only joined tables lack their triggers, the others and the queue's entries stay."""
    queue, objects = queue_name(plan.spec.table), _objects(db, plan)
    found = dict(db.execute("SELECT name, sql FROM sqlite_schema WHERE name GLOB ?", (f"{queue}*",)))
    wrong = {name for name in found.keys() | objects.keys() if found.get(name) != objects.get(name)}
    only_joined = wrong and all(re.match(f"{queue}_[1-9]", name) for name in wrong)
    if not (only_joined and db.execute(f"SELECT 1 FROM {queue} LIMIT 1").get):
        db.execute(";".join(statements(db, plan)))
        return
    for name in sorted(wrong):
        db.execute(f"DROP TRIGGER IF EXISTS {quote(name)}; {objects.get(name, '')}")
    # The ring must come last again. It goes only now, so that the new triggers have places that no old one had.
    db.execute(
        f"CREATE TEMP TABLE _gapless_entries AS SELECT * FROM {queue}; DROP TABLE {queue}; {objects[queue]};"
        f"INSERT INTO {queue} SELECT * FROM temp._gapless_entries; DROP TABLE temp._gapless_entries"
    )
    db.execute(objects[f"{queue}_trim"])


def uninstall(db: apsw.Connection, keep: Collection[str]) -> int:
    kept = tuple(map(queue_name, keep))
    shadows = catalog.shadow_tables(db)  # release 0.1 put triggers on some, whatever is to be kept
    ours = f"_gapless_*_{'[0-9a-f]' * 8}*"
    found = db.execute("SELECT name, type, tbl_name FROM sqlite_schema WHERE name GLOB ?", (ours,))
    doomed = {name: kind for name, kind, table in found if not name.startswith(kept) or table.lower() in shadows}
    if doomed:
        with transaction(db, write=True):
            _drop(db, doomed)
    return list(doomed.values()).count("table")


def _drop(db: apsw.Connection, names: Collection[str]) -> None:
    for name in names:
        db.execute(f"DROP TRIGGER IF EXISTS {quote(name)}; DROP TABLE IF EXISTS {quote(name)}")
