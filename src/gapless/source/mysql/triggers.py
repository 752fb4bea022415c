"""The triggers that one served table needs: on each table that it is read from, and on those that cascade to them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gapless.db import quote
from gapless.source.mysql import queue
from gapless.source.mysql.cascades import Ancestry, Chain
from gapless.source.mysql.catalog import OURS, FoundTrigger, MySqlRelation, native
from gapless.source.plan import Plan, Tap, capture_name

# After a migration a trigger may name what is gone. The application's write must not fail for that, so the trigger
# queues the whole table instead. The numbers are: an unknown column, table and index, collations that do not mix,
# a taken id, and a table or column that its definer may no longer read. Without its queue it can do nothing.
_BODY = """BEGIN
    DECLARE CONTINUE HANDLER FOR 1146 BEGIN END;
    BEGIN
        DECLARE EXIT HANDLER FOR 1054, 1146, 1176, 1267, 1062, 1142, 1143 {fallback};
        {statements};
    END;
END"""
_QUEUE = "\0"  # stands for a trigger's queue until that is known. No name can hold it.


class Trigger(NamedTuple):
    name: str
    table: str
    event: str  # such as AFTER INSERT
    queue: str
    label: str  # begins its body. It is a digest, since the server does not give a body back as it was written.
    body: str

    @property
    def statement(self) -> str:
        head = f"CREATE TRIGGER {quote(self.name)} {self.event} ON {quote(self.table)} FOR EACH ROW"
        return f"{head}\n{self.label}: {self.body}"

    def is_same(self, found: FoundTrigger) -> bool:
        return (found.name, found.table) == (self.name, self.table) and found.beginning.startswith(self.label)


class _Step(NamedTuple):
    table: str
    event: str
    statement: str


def triggers(plan: Plan, describe: Callable[[str], MySqlRelation | None], *, is_mariadb: bool) -> list[Trigger]:
    steps = defaultdict[tuple[str, str], list[str]](list)
    for n, tap in enumerate(plan.taps):
        for table, event, statement in (
            *_direct(n, tap),
            *_cascading(n, tap, Ancestry(native(tap.relation), describe)),
        ):
            steps[table, event].append(statement)

    # One label for all, so that any change replaces them all, and none is left behind on a table that needs none.
    label, made = f"gapless_{_digest(repr((_BODY, is_mariadb, sorted(steps.items()))))}", []
    for (table, event), statements in steps.items():
        stem = f"{OURS}{capture_name(plan.spec.table)}_{_digest(table)[:8]}"
        name = f"{stem}_{''.join(word[0] for word in event.lower().split())}"
        # LOCK TABLES also locks what a table's triggers write to, so tables that shared a queue would block each other.
        # In MariaDB not even two triggers can share one: under LOCK TABLES, their writes would fail with error 1442.
        into = name if is_mariadb else stem
        body = _BODY.format(fallback=_append(0, "NULL"), statements=";\n        ".join(statements))
        made.append(Trigger(name, table, event, into, label, body.replace(_QUEUE, quote(into))))
    return made


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _append(n: int, entry: str) -> str:
    # Not AUTO_INCREMENT, whose lock would make the application's bulk writes wait for each other.
    return f"INSERT INTO {_QUEUE} VALUES (UUID_SHORT(), {n}, {entry})"


def _direct(n: int, tap: Tap) -> Iterator[_Step]:
    table = native(tap.relation)
    old, new = _append(n, queue.entry(tap, "OLD")), _append(n, queue.entry(tap, "NEW"))
    update = f"{old}; {_if_changed(table, tap.columns, new)}" if queue.columns(tap) else old
    if n > 0 and not table.partitions:  # any update may move a row to another partition, whose witnesses must know
        update = _if_changed(table, tap.used, update)
    yield _Step(table.name, "AFTER INSERT", new)
    yield _Step(table.name, "AFTER UPDATE", update)
    yield _Step(table.name, "AFTER DELETE", old)


def _cascading(n: int, tap: Tap, ancestry: Ancestry) -> Iterator[_Step]:
    """After a cascade, rows no longer say whose they were. So their old values are read before it."""

    def appending(chain: Chain, written: str) -> str:
        entry, limit = ("NULL", " LIMIT 1") if chain.is_cut_short else (queue.entry(tap, "t0"), "")
        # Only a locking read sees the rows that the cascade will: also those committed since the writer's snapshot.
        rows = f"{chain.rows(written)}{limit} LOCK IN SHARE MODE"
        return f"INSERT INTO {_QUEUE} SELECT UUID_SHORT(), {n}, {entry} FROM {rows}"

    for name, ancestor in ancestry.ancestors.items():
        for chain in ancestry.chains(ancestor, deleting=True):
            yield _Step(name, "BEFORE DELETE", appending(chain, "OLD"))
        for chain in ancestry.chains(ancestor, deleting=False):
            targets = [ancestor.column_named(target) for target in chain.links[0].constraint.targets]
            yield _Step(name, "BEFORE UPDATE", _if_changed(ancestor, targets, appending(chain, "OLD")))
            if not chain.is_cut_short and set(chain.links[-1].constraint.columns) & set(tap.columns):
                yield _Step(name, "AFTER UPDATE", _if_changed(ancestor, targets, appending(chain, "NEW")))


def _if_changed(table: MySqlRelation, columns: Iterable[str], statement: str) -> str:
    same = []
    for column in sorted(columns):
        type_ = table.native[column]
        # A collation may take 'a' and 'A' for equal, and the writer's time zone may give two instants one name.
        exact = "{}" if type_.is_number else "UNIX_TIMESTAMP({})" if type_.kind == "timestamp" else "CAST({} AS BINARY)"
        same.append(" <=> ".join(exact.format(f"{row}.{quote(column)}") for row in ("OLD", "NEW")))
    return f"IF NOT ({' AND '.join(same)}) THEN {statement}; END IF"
